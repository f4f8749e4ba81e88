"""Every public function and command rejects an unknown option, and every known one has an effect or raises.

The parameters come from the signatures and the flags from the commands, so a new one fails until it is
given a value here.
"""

import inspect
import shutil
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from typer.main import get_command

import steer_kernels as sk
from steer_kernels.cli.main import app, main
from steer_kernels.models import loading
from steer_kernels.sweeps import tasks
from tests.support.activations import make_sides
from tests.support.models import PAIRS, WIDTH
from tests.support.observation import RECORD_FIELDS, describe_value, read_tree, record_input_ids

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # the model is random

COMMANDS = get_command(app).commands
FUNCTION_NAMES = [*(name for name in sk.__all__ if not name[0].isupper()), "Add", "Ablate", "Cap"]
CHAT_PAIRS = [sk.Pair(*sides, prompt=f"Q{index}?") for index, sides in enumerate(PAIRS)]
PROMPTS = ["Why?", "How so?", "Why not?"]
PREFIXED_TEXTS = [f"Read this report on the weather. {positive}" for positive, _ in PAIRS]
WORDS = [["a", "b"], ["c", "d"], ["e", "g"]]


@pytest.fixture
def workspace(working_directory, model_and_tokenizer):
    """Write the input files of every call."""
    positives, negatives = zip(*PAIRS, strict=True)
    table = pd.DataFrame(
        {"positive": positives, "negative": negatives, "a": negatives[::-1], "g": list("aabbccdd")}
    )
    labelled = pd.DataFrame({"text": positives, "label": [0, 1] * 4, "a": negatives, "b": [0, 0, 1, 1] * 2})
    sheets = {
        "pairs": table,
        "labelled": labelled,
        "prompts": table[["a", "g"]].rename(columns={"a": "prompt"}),
    }
    for name, frame in (sheets | {"words": pd.DataFrame(WORDS, columns=["base", "target"])}).items():
        with pd.ExcelWriter(f"{name}.xlsx") as writer:
            frame.to_excel(writer, sheet_name="first", index=False)
            frame[::-1].to_excel(writer, sheet_name="second", index=False)
    Path("concepts").mkdir()
    table[["positive", "negative"]].assign(prompt="Well?").to_csv("concepts/calm.csv", index=False)
    Path("prompts.txt").write_text("Who?\nWhere to?\nWhen?\nWhat for?\n")
    activations = sk.capture(*model_and_tokenizer, CHAT_PAIRS)
    activations.save("acts.safetensors")
    sk.train(activations, layers="1..4").save("v.safetensors")
    sk.train(activations, layers="1..4", method="pca").save("w.safetensors")
    replace(sk.load("w.safetensors"), model=sk.ModelInfo(layer_count=9)).save("foreign.safetensors")
    torch.save({"a": torch.ones(WIDTH), "b": torch.arange(float(WIDTH))}, "tensors.pt")
    return working_directory


@dataclass
class Variant:
    """A value, and the other keywords without which it could have no effect."""

    value: object
    context: dict = field(default_factory=dict)
    is_rejected: bool = False


def score_by_length(prompts, answers):
    return [len(answer) % 2 * 0.9 + 0.03 for answer in answers]


DEFAULT_VARIANTS = {
    "absolute": True,
    "ablate": True,
    "backend": Variant("triton", is_rejected=True),
    "batch_size": 1,
    "center": False,
    "chat": False,
    "decay": 1.0,
    "false_positive_rate": 0.3,
    "folds": 2,
    "groups": list("abcdabcd"),
    "holdout": 0.5,
    "judge": score_by_length,
    "l2": 0.5,
    "layers": [2],
    "learning_rate": 0.5,
    "max_new_tokens": 3,
    "method": "pca",
    "methods": ["pca"],
    "neutral": ["Good night."],
    "objective": "instruction",
    "permutations": 9,
    "pooling": "max",
    "positions": "answer",
    "prompts": ["Who?", "Where to?"],
    "rank": Variant("effect", {"holdout": 0.1}, is_rejected=True),  # one held-out pair has no effect size
    "seed": Variant(1, {"shuffle": True}),
    "share_prefixes": False,
    "sheet": "second",
    "shuffle": Variant(True, {"holdout": 0.5}),
    "site": "mlp",
    "standardize": True,
    "steps": 1,
    "strength": 2.0,
    "strengths": [0.25],
    "template_options": {"note": "Hi"},
    "token": -2,
    "token_budget": 64,
    "trait": "serene",
    "window": 2,
}


def build_calls(model, tokenizer):
    """Map each function to its required arguments, its base keywords, and its own variants."""
    both, vector, other = (model, tokenizer), sk.load("v.safetensors"), sk.load("w.safetensors")
    sides, geometry = make_sides(3, 8, 12), sk.CausalGeometry.from_model(*both)
    judging = {"strengths": [0.5], "prompts": PROMPTS, "max_new_tokens": 2}
    logistic = {"method": "logistic", "steps": 3}
    recipe = {"center": Variant(False, {"method": "pca"})}
    numbering = {"layers": Variant([7], is_rejected=True)}
    objective = {"objective": Variant("instruction", is_rejected=True)}  # the pairs have prompts
    first_sheet, sampling = {"sheet": "first"}, {"temperature": 1.0, "seed": 0}
    tuning = {"tune": True, "steps": 2, **judging}
    return {
        "Ablate": ((vector,), {}, {"strength": 0.5}),
        "Add": ((vector,), {}, {"preserve_norm": True}),
        "Cap": (
            (vector,),
            {},
            {
                "level": -2.0,
                "strength": Variant(0.5, {"level": -2.0}),
                "layers": Variant([2], {"level": -2.0}),
            },
        ),
        "assess": ((*both, CHAT_PAIRS, vector), judging | {"neutral": PROMPTS}, objective),
        "bake": (
            (*both, vector.select(2), "out"),
            {"tolerance": np.inf},
            {"merge": True, "texts": PROMPTS, "tolerance": Variant(0.0, is_rejected=True)},
        ),
        "calibrate": (
            (*both, CHAT_PAIRS),
            judging | {"layers": [1], "token": "last", "kl_budget": 99, "neutral": PROMPTS, "steps": None},
            {"vector": Variant(other, {"token": None}), "kl_budget": Variant(1e-9, is_rejected=True)}
            | {
                name: Variant(DEFAULT_VARIANTS[name], logistic)
                for name in ("steps", "decay", "l2", "learning_rate", "standardize")
            }
            | recipe,
        ),
        "capture": ((*both, CHAT_PAIRS), {}, {}),
        "capture_prompts": ((*both, PREFIXED_TEXTS), {"chat": True}, {}),
        "capture_tokens": ((*both, PREFIXED_TEXTS), {"chat": True}, {}),
        "compare": ((geometry, {"v": vector, "w": other}), {}, {}),
        "detect": ((*both, PREFIXED_TEXTS, vector), {"chat": True}, {"tokens": False, "layers": 3}),
        "elicit": (
            (*both, "Be calm, and answer in short, quiet sentences."),
            {"prompts": PROMPTS, "max_new_tokens": 6},
            {"negative": "Be wild.", "guidance": 0.0},
        ),
        "evaluate": ((*both, CHAT_PAIRS, vector), {}, {}),
        "example_pairs": (("gloomy",), {}, {}),
        "fit": (sides, logistic, recipe | numbering),
        "generate": (
            (*both, PROMPTS),
            {"vector": 3 * vector, "max_new_tokens": 4},
            {
                "vector": other,
                "per_prompt": Variant(True, {"strength": [0, 1, 2]}),
                "when": other,
                "watch": other,
                "temperature": Variant(1.0, {"seed": 0}),
                "top_p": Variant(0.1, sampling),
                "seed": Variant(1, sampling),
                "stream": Variant(print, is_rejected=True),
            },
        ),
        "load": (
            ("tensors.pt",),
            {"layer": 1, "tensor": "a"},
            {"layer": 2, "tensor": "b", "feature": Variant(1, is_rejected=True)},
        ),
        "load_activations": (("acts.safetensors",), {}, {}),
        "load_labelled": (
            ("labelled.xlsx",),
            first_sheet | {"text": "text", "label": "label"},
            {"text": "a", "label": "b", "positive": 0, "prompt": "a", "group": "b"},
        ),
        "load_pairs": (
            ("pairs.xlsx",),
            first_sheet | {"positive": "positive", "negative": "negative"},
            {"positive": "a", "negative": "a", "prompt": "a", "group": "g"},
        ),
        "load_prompts": (("prompts.xlsx",), first_sheet, {"column": "g"}),
        "load_word_pairs": (("words.xlsx",), first_sheet, {}),
        "optimize": ((*both, CHAT_PAIRS), {"steps": 3}, {}),
        "plot_similarity": (
            (sk.compare(geometry, {"v": vector.select(1), "w": other.select(1)}),),
            {},
            {"title": "Title"},
        ),
        "scan_layers": ((*both, CHAT_PAIRS, vector), {}, {}),
        "score": ((*sides, sk.fit(*sides)), {}, {}),
        "select_heads": ((*both, CHAT_PAIRS), logistic, recipe | {"head_count": 2}),
        "set_threshold": ((*both, CHAT_PAIRS, vector), {}, {}),
        "steer": (
            (model, vector),
            {},
            {
                "prompt_length": Variant(2, {"positions": "answer", "prompt_length": 3}),
                "positions": Variant("answer", {"positions": "all"}),
            },
        ),
        "sweep": (sides, {"steps": 3}, numbering),
        "sweep_concepts": (
            (*both, "concepts", "out"),
            {"steps": 3},
            {
                "tune": Variant(True, {"folds": 2}, is_rejected=True),
                "judge": Variant(score_by_length, tuning, is_rejected=True),
                "rank": Variant("effect", {"holdout": 0.1}),  # the concept fails
                "columns": {"group": "prompt"},
                "on_failure": Variant(lambda row: Path("out/failed.txt").touch(), {"folds": 9}),
            }
            | {
                name: Variant(DEFAULT_VARIANTS[name], tuning)
                for name in (*judging, "batch_size", "objective")
            },
        ),
        "train": ((*both, CHAT_PAIRS), logistic, recipe),
        "tune": ((*both, CHAT_PAIRS), judging | {"steps": 2}, {"seed": 1} | objective),
    }


def observe_call(model, function, arguments, keywords):
    """Return the call's result, forward passes and output files, without mere records of its options."""
    shutil.rmtree("out", ignore_errors=True)
    with record_input_ids(model) as batches:
        result = function(*arguments, **keywords)
        if isinstance(result, sk.Edit):
            result = sk.steer(model, result)
        if hasattr(result, "__enter__"):
            with result, torch.no_grad():
                result = model(torch.arange(6)[None], logits_to_keep=1).logits
    files = {name: data for name, data in read_tree("out").items() if not name.endswith(".safetensors")}
    if isinstance(result, sk.Detections):
        result = [(row, row.token_scores) for row in result]
    return describe_value(result, RECORD_FIELDS), batches, files


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_every_keyword_has_an_effect_or_raises(workspace, model_and_tokenizer, subtests, monkeypatch, name):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    function = getattr(sk, name)
    signature = inspect.signature(function)
    arguments, base_keywords, variants = build_calls(*model_and_tokenizer)[name]
    base_keywords = {key: value for key, value in base_keywords.items() if key in signature.parameters}
    observe = partial(observe_call, model_and_tokenizer[0], function, arguments)
    with pytest.raises((sk.InputError, TypeError), match="no_such_option"):
        observe(base_keywords | {"no_such_option": 1})
    observe(base_keywords)  # the first call can run one-time checks of the model
    baseline = observe(base_keywords)
    assert observe(base_keywords) == baseline
    for parameter in list(signature.parameters)[len(arguments) :]:
        with subtests.test(parameter):
            variant = (DEFAULT_VARIANTS | variants)[parameter]
            variant = variant if isinstance(variant, Variant) else Variant(variant)
            keywords = base_keywords | variant.context
            before = observe(keywords) if variant.context else baseline
            if variant.is_rejected:
                with pytest.raises(sk.InputError):
                    observe(keywords | {parameter: variant.value})
            else:
                has_effect = observe(keywords | {parameter: variant.value}) != before
                assert has_effect


MODEL = "--model tiny"
DATA = f"{MODEL} --pairs concepts/calm.csv"
JUDGING = "--strength 0.5 --max-new-tokens 2 --prompts prompts.txt"
BASE_FLAGS = {
    "assess": f"{DATA} --vector v.safetensors {JUDGING}",
    "bake": f"{MODEL} --vector v.safetensors --output out/adapter --tolerance inf --layers 1",
    "calibrate": f"{DATA} {JUDGING} --layers 1 --token last --kl-budget 99",
    "compare": f"v.safetensors w.safetensors {MODEL}",
    "detect": f"{MODEL} --vector v.safetensors --prompt Why?",
    "doctor": "",
    "elicit": f"{MODEL} --instruction Calm. --max-new-tokens 6 --output out/pairs.json",
    "evaluate": f"{DATA} --vector v.safetensors",
    "export": "v.safetensors --output out/v.gguf",
    "extract": f"{DATA} --output out/acts.safetensors",
    "generate": f"{MODEL} --vector v.safetensors --prompt Why? --prompt How? --max-new-tokens 2",
    "inspect": "v.safetensors",
    "optimize": f"{DATA} --steps 3",
    "select-heads": DATA,
    "scan-layers": f"{DATA} --vector v.safetensors",
    "set-threshold": f"{DATA} --vector v.safetensors --output out/v.safetensors",
    "sweep": f"{MODEL} --pairs concepts --output out --folds 3",
    "train": f"{DATA} --output out/v.safetensors",
    "tune": f"{DATA} {JUDGING} --steps 2 --output out/v.safetensors",
}
FLAG_VALUES = {
    flag: value
    for value, flags in {
        "2": "batch-size feature folds layer layers permutations seed strength weight",
        "0": "guidance",
        "1": "max-new-tokens steps show",
        "0.25": "cap decay holdout kl-budget l2 learning-rate temperature tolerance top-p",
        "-2": "token",
        "64": "token-budget",
        "0.3": "false-positive-rate",
        "max": "pooling",
        "other": "group-column instruction label-column model opposite positive-label prompt revision sheet "
        "tensor text-column trait",
        "negative": "positive-column prompt-column",
        "positive": "negative-column",
        "w.safetensors": "project-out vector watch when",
        "prompts.xlsx": "negative neutral positive prompts texts",
        "calm.json": "pairs",
        "acts.safetensors": "activations",
        "out/other.safetensors": "output",
        "out/plot.svg": "plot",
        "cpu:0": "device",
        "bf16": "dtype",
        "note=Hi": "template-option",
        "reference": "backend",
        "pca": "method",
        "effect": "rank",
        "mlp": "site",
        "3": "head-count window",
        "answer": "objective positions",
    }.items()
    for flag in flags.split()
}
SERVER_COMMANDS = ("playground", "serve")  # they run until interrupted, so their own tests cover their flags
LOADERS = {"load_model", "load_tokenizer"}
MODEL_FUNCTIONS = [
    name for name in FUNCTION_NAMES if "tokenizer" in inspect.signature(getattr(sk, name)).parameters
]


@pytest.fixture
def library_calls(model_and_tokenizer, monkeypatch):
    """Record the arguments with which commands call the library. Each function runs only once."""
    calls, results = [], {"load_model": model_and_tokenizer[0], "load_tokenizer": model_and_tokenizer[1]}

    def record_call(name, function, /, *arguments, **keywords):
        calls.append(describe_value([name, arguments, keywords]))
        if name not in results:
            results[name] = function(*arguments, **keywords)
        return results[name]

    for module, names in ((sk, MODEL_FUNCTIONS), (loading, LOADERS), (tasks, ["optimize"])):
        for name in names:
            monkeypatch.setattr(module, name, partial(record_call, name, getattr(module, name)))
    return calls


@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in SERVER_COMMANDS])
def test_every_flag_has_an_effect_or_raises(workspace, library_calls, capsys, subtests, name):
    """A flag has an effect if it changes the output, or the arguments of a function tested above."""

    def observe_command(*flags):
        shutil.rmtree("out", ignore_errors=True)
        Path("out").mkdir()
        library_calls.clear()
        status = main([name, *BASE_FLAGS[name].split(), *flags])
        stdout, stderr = capsys.readouterr()
        return status, stderr if status else None, stdout, list(library_calls), read_tree("out")

    assert observe_command("--no-such-option")[0] == 2
    status, stderr, *_ = observe_command()  # it fills the cache of results
    assert status == 0, stderr
    baseline = observe_command()
    assert observe_command() == baseline
    if name == "compare":  # it calls no recorded function, so --any-model shows only on a foreign vector
        assert [observe_command("foreign.safetensors", *flags)[0] for flags in ([], ["--any-model"])] == [
            1,
            0,
        ]
    for parameter in COMMANDS[name].params:
        flag = [*parameter.opts, *parameter.secondary_opts][-1]
        if flag.startswith("--") and (name, flag) != ("compare", "--any-model"):
            with subtests.test(flag):
                observation = observe_command(
                    flag if parameter.is_flag else f"{flag}={FLAG_VALUES[flag[2:]]}"
                )
                assert observation[0] in (0, 1), observation[1]
                has_effect = observation != baseline
                assert has_effect
