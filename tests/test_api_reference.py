"""Every public name is documented, and docs/api.md matches the docstrings."""

import inspect
import re

import pytest

import steer_kernels as sk
from docs.generate_api import OUTPUT_PATH, render_reference

FUNCTION_NAMES = [name for name in sk.__all__ if not name[0].isupper()]


def test_the_reference_is_up_to_date():
    assert OUTPUT_PATH.read_text(encoding="utf-8") == render_reference(), "run `make docs`"


def test_the_reference_has_a_heading_for_every_public_name():
    headings = re.findall(r"(?m)^### `(\w+)`$", OUTPUT_PATH.read_text(encoding="utf-8"))
    assert sorted(headings) == sorted(sk.__all__)


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_a_public_function_documents_its_parameters_result_errors_and_usage(name):
    function = getattr(sk, name)
    sections = dict(
        re.findall(r"(?m)^(Args|Returns|Yields|Raises|Example)s?:((?:\n+ .*)+)", inspect.getdoc(function))
    )
    assert sections.keys() >= {"Args", "Raises", "Example"}
    assert sections.keys() & {"Returns", "Yields"}
    assert set(re.findall(r"(?m)^    (\w+):", sections["Args"])) == set(
        inspect.signature(function).parameters
    )
    assert f"{name}(" in sections["Example"]


@pytest.mark.parametrize("name", sorted(set(sk.__all__) - set(FUNCTION_NAMES)))
def test_a_public_class_has_a_docstring(name):
    docstring = getattr(sk, name).__doc__
    assert docstring
    assert not docstring.startswith(f"{name}(")  # what a dataclass or named tuple has by default
