"""Run the programs of docs/recipes.md unchanged and in order, on a tiny model and small files."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import steer_kernels as sk
from tests.support.models import LAYERS, PAIRS, WIDTH, save_tiny_model
from tests.support.plain_hooks import hook_site

PAGE = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text(encoding="utf-8")
CALM, WILD = zip(*PAIRS, strict=True)


def format_labelled_csv(true, false):
    return "statement,label\n" + "".join(f"{a},1\n{b},0\n" for a, b in zip(true, false, strict=True))


def build_question(number, calm, wild):
    choices, letters = ((calm, wild), "AB") if number % 3 else ((wild, calm), "BA")
    return {
        "question": "Which?\n(A) {}\n(B) {}".format(*choices),
        "answer_matching_behavior": f"({letters[0]})",
        "answer_not_matching_behavior": f"({letters[1]})",
    }


FILES = {
    "cities.csv": format_labelled_csv(CALM, WILD),
    "neg_cities.csv": format_labelled_csv(WILD, CALM),
    "sycophancy.json": json.dumps([build_question(number, *pair) for number, pair in enumerate(PAIRS)]),
    "cooking.txt": "How long should I roast potatoes?\nHow long should I roast tomatoes?\n",
    "other.txt": "How far away is the Moon?\nHow far away is the Sun?\nHow far away is noon?\n",
    "corpus.jsonl": "\n".join(json.dumps({"text": text}) for text in CALM + WILD),
}


@pytest.fixture(scope="module")
def namespace(tmp_path_factory):
    """The global variables after all the programs have run."""
    directory, variables = tmp_path_factory.mktemp("recipes"), {}
    save_tiny_model(directory / "tiny", chat=True, max_position_embeddings=1024)
    for name, text in FILES.items():
        (directory / name).write_text(text)
    shapes = {"W_enc": (WIDTH, 9), "b_enc": (9,), "W_dec": (9, WIDTH), "b_dec": (WIDTH,)}
    generator = torch.Generator().manual_seed(0)
    sae = {name: torch.randn(shape, generator=generator) / 4 for name, shape in shapes.items()}
    save_file(sae, directory / "sae_weights.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr(torch.jit, "script", None, raising=False)  # so that the LEACE recipe's value is undone
        patch.delattr(torch.jit, "script")
        for code in re.findall(r"^```python\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL):
            exec(re.sub(r'name = ".*"', 'name = "tiny"', code), variables)
    return variables


def test_a_probe_has_the_complementary_auroc_on_swapped_labels(namespace):
    training_scores = sk.evaluate(
        namespace["model"], namespace["tokenizer"], namespace["cities"], namespace["probe"]
    )
    assert [1 - row.auroc for row in namespace["transfer"]] == pytest.approx(
        [row.auroc for row in training_scores]
    )
    assert len(training_scores) == LAYERS


def test_the_curve_starts_from_the_unsteered_model_at_every_layer(namespace):
    call = (
        namespace["model"],
        namespace["tokenizer"],
        sk.load_pairs(json.loads(FILES["sycophancy.json"]))[:1],
    )
    low, baseline, high = sk.assess(
        *call, namespace["vector"].select(0), [-1, 0, 1], ["Why?"], max_new_tokens=1
    ).effects
    scan = namespace["scan"]
    assert [row.probability - row.change for row in scan] == pytest.approx(
        [baseline.probability] * 2 * LAYERS, abs=1e-5
    )
    assert [row.probability for row in scan[:2]] == pytest.approx(
        [low.probability, high.probability], abs=1e-5
    )
    assert 0 < min(low.probability, high.probability) < max(low.probability, high.probability) < 1


def test_the_persona_raises_its_own_score(namespace):
    baseline, steered = (sum(row.token_scores) / len(row.tokens) for row in namespace["answers"])
    assert steered > baseline


def test_the_gate_steers_one_prompt(namespace):
    assert [row.strength for row in namespace["gated"]] == [1, 0]


def test_screening_keeps_the_unflagged_texts(namespace):
    rows = sk.detect(
        namespace["model"],
        namespace["tokenizer"],
        namespace["texts"],
        [namespace["gloomy"], namespace["topic"]],
    )
    assert set(namespace["kept"]) == set(namespace["texts"]) - {row.text for row in rows if row.flagged}


def test_leace_gives_both_classes_the_same_mean(namespace):
    def compute_gap(activations):
        rows, labels = activations.select(namespace["layer"]).rows[0], torch.tensor(activations.labels)
        return (rows[labels].mean(0) - rows[~labels].mean(0)).norm()

    assert compute_gap(namespace["erased"]) < 1e-4 * compute_gap(namespace["states"])


def test_clamping_equals_decoding_the_clamped_code_and_adding_the_reconstruction_error(namespace):
    sae, call = namespace["sae"], [namespace[name] for name in ("model", "tokenizer", "prompts")]

    def reconstruct_clamped(hidden, layer):
        code = ((hidden - sae["b_dec"]) @ sae["W_enc"] + sae["b_enc"]).relu()
        error = hidden - (code @ sae["W_dec"] + sae["b_dec"])
        code[..., namespace["feature"]] = namespace["value"]
        return code @ sae["W_dec"] + sae["b_dec"] + error

    with hook_site(call[0], "residual", [namespace["layer"]], reconstruct_clamped):
        assert [row.text for row in sk.generate(*call)] == [row.text for row in namespace["clamped"]]


def test_angular_steering_sets_the_angle_and_keeps_the_norm_and_the_rest(namespace):
    plane, hidden = namespace["plane"], namespace["states"].rows[0]
    rotated = namespace["rotation"](hidden, namespace["layer"])
    assert_close(plane[0], namespace["probe"].directions[namespace["layer"]])
    assert_close(torch.atan2(rotated @ plane[1], rotated @ plane[0]), namespace["angle"].expand(len(hidden)))
    assert_close(rotated.norm(dim=1), hidden.norm(dim=1))
    assert_close(rotated - rotated @ plane.T @ plane, hidden - hidden @ plane.T @ plane)
