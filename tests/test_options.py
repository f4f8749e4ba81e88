"""One declaration of an option yields its validation, its documentation and its flag."""

import inspect
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import FrozenInstanceError, replace
from typing import Literal

import numpy as np
import pytest
import torch
import typer
from hypothesis import given
from hypothesis import strategies as st

from steer_kernels.cli.flags import expand_options
from steer_kernels.errors import InputError
from steer_kernels.options import Options, accepts_options, option
from steer_kernels.values.layers import Layers, parse_layers


class SearchOptions(Options, panel="Search"):
    steps: int = option(24, "The number of steps.", ge=1, le=1000)
    rate: float = option(0.5, "The step size.", gt=0, lt=1)
    budget: float = option(1.0, "The KL budget.", gt=0, le=math.inf)
    strengths: Sequence[float] | None = option(None, "The strengths.", flag="--strength")
    rank: Literal["accuracy", "effect"] = option("accuracy", "The score.")
    center: bool = option(True, "Centre the rows.")
    layers: Layers = option("all", "The layers.", check=parse_layers)
    judge: Callable[[str], float] | None = option(None, "Scores an answer.", flag=False)


class TemplateOptions(Options):
    variables: Mapping[str, object] | None = option(None, "Template variables.", flag="--variable")


class CombinedOptions(SearchOptions, TemplateOptions):
    pass


def parse_flags(*arguments):
    parsed = []

    def record_options(*, options: CombinedOptions):
        parsed.append(options)

    app = typer.Typer(add_completion=False)
    app.command()(expand_options(record_options))
    app(list(arguments), standalone_mode=False)
    return parsed[0]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"step": 1}, 'unknown option "step"; did you mean "steps"?'),
        ({"steps": 0}, "steps must be an integer that is at least 1 and at most 1,000, got 0"),
        ({"steps": True}, "got True"),
        ({"steps": 2.0}, "got 2.0"),
        ({"steps": None}, "got None"),
        ({"steps": "3"}, "got '3'"),
        ({"rate": 1}, "rate must be a finite number that is greater than 0 and less than 1, got 1"),
        ({"budget": math.nan}, "budget must be a number that is greater than 0, got nan"),
        ({"strengths": [1, math.inf]}, "strengths must be a finite number, got inf"),
        ({"strengths": [10**400]}, "strengths must be a finite number"),
        ({"strengths": []}, "strengths must be a non-empty sequence, got []"),
        ({"strengths": "12"}, "got '12'"),
        ({"strengths": b"12"}, "got b'12'"),
        ({"rank": "best"}, "rank must be one of 'accuracy', 'effect', got 'best'"),
        ({"center": "no"}, "center must be True or False, got 'no'"),
        ({"layers": "one"}, "layers must be"),
        ({"judge": 3}, "judge must be a callable, got 3"),
        ({"variables": ["a"]}, "variables must be a mapping"),
    ],
)
def test_an_error_names_the_parameter_the_value_and_the_valid_range(keywords, message):
    with pytest.raises(InputError) as error:
        CombinedOptions(**keywords)
    assert message in str(error.value)


def test_numpy_and_torch_values_become_python_values():
    options = SearchOptions(
        steps=np.int64(3), rate=torch.tensor(0.25), strengths=np.arange(2), center=np.False_, budget=math.inf
    )
    assert repr(options) == repr(
        SearchOptions(steps=3, rate=0.25, strengths=(0.0, 1.0), center=False, budget=math.inf)
    )
    assert SearchOptions(strengths=2).strengths == (2.0,)
    assert SearchOptions(layers=iter([1, 2])).layers == [1, 2]


def test_options_are_immutable_values():
    options = CombinedOptions(steps=3)
    with pytest.raises(FrozenInstanceError):
        options.steps = 4
    assert pickle.loads(pickle.dumps(options)) == options
    with pytest.raises(InputError, match="steps must be"):
        replace(options, steps=0)


def test_to_keywords_returns_the_options_that_differ_from_their_defaults():
    options = CombinedOptions(steps=24, center=False, layers=np.arange(2), variables={"a": 1})
    assert set(options.to_keywords()) == {"center", "layers", "variables"}
    assert options.to_keywords(TemplateOptions) == {"variables": {"a": 1}}


def test_the_signature_and_the_docstring_list_every_option():
    @accepts_options(SearchOptions)
    def search(model, layers="all", **keywords):
        """Search.

        Args:
            model: A model.

        Returns:
            Nothing.
        """

    parameters = inspect.signature(search).parameters
    assert set(parameters) == {"model", *SearchOptions.specs}
    assert (parameters["steps"].default, parameters["steps"].kind) == (24, inspect.Parameter.KEYWORD_ONLY)
    assert parameters["layers"].kind == inspect.Parameter.POSITIONAL_OR_KEYWORD
    assert "    model: A model.\n    layers: The layers.\n    steps: The number of steps.\n" in search.__doc__


@given(
    st.integers(1, 1000),
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1),
    st.booleans(),
)
def test_flags_and_keywords_give_equal_options(steps, strengths, center):
    first, *others = strengths
    flags = [f"--steps={steps}", f"--strength={first}", "--center" if center else "--no-center"]
    flags += [f"--strength={','.join(map(str, others))}"] if others else []
    assert parse_flags(*flags) == CombinedOptions(steps=steps, strengths=strengths, center=center)


def test_a_mapping_flag_takes_json_or_plain_text():
    flags = [f"--variable={text}" for text in ("a=False", "b=2", "c=x=y")]
    assert parse_flags(*flags).variables == {"a": False, "b": 2, "c": "x=y"}
    assert parse_flags() == CombinedOptions()
    with pytest.raises(typer.TyperException, match="--judge"):
        parse_flags("--judge", "mine")
