"""`steer-kernels compare`, and the heatmap program."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.cli.main import main
from steer_kernels.models.identity import identify_model
from tests.support.geometry import make_random_vector, make_word_pairs, make_word_tokenizer
from tests.support.models import WIDTH, make_tiny_model

PROGRAM = Path(__file__).parents[2] / "python" / "concept_heatmap.py"
VECTORS = {name: make_random_vector(WIDTH, [1, 3], seed) for seed, name in enumerate("abc")}
WORDS = {
    "$x_$ [red]": make_word_pairs(10),
    "second": [*make_word_pairs(14), ("w3", "unknown")],
    "third": make_word_pairs(16),
}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    make_tiny_model().save_pretrained(directory)
    make_word_tokenizer().save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module")
def geometry():
    return sk.CausalGeometry.from_model(make_tiny_model(), make_word_tokenizer())


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("vectors", "words", "empty"):
        Path(directory).mkdir()
    for name, vector in VECTORS.items():
        vector.save(f"vectors/{name}.safetensors")
    VECTORS["a"].save("a.json")
    for name, pairs in WORDS.items():
        Path(f"words/{name}.txt").write_text("".join(f"{base}\t{target}\n" for base, target in pairs))
    Path("unusable.txt").write_text("no\tsuch\n")


@pytest.fixture
def run_compare(model_directory, capsys):
    def run_compare(arguments, model=model_directory):
        status = main(["compare", *arguments.split(), "--model", model])
        return status, *capsys.readouterr()

    return run_compare


def test_word_files_as_json(run_compare, geometry):
    status, out, _ = run_compare("words --json")
    report = json.loads(out)
    (expected,) = sk.compare(geometry, {name: geometry.concept(pairs) for name, pairs in WORDS.items()})
    assert (status, report["rank"], report["width"]) == (0, WIDTH, WIDTH)
    assert report["concepts"][1] == {"concept": "second", "kept": 4, "dropped": 1}
    (actual,) = report["comparisons"]
    assert (actual["names"], actual["space"]) == (list(WORDS), "unembedding")
    for key in ("euclidean", "causal", "median_euclidean", "median_causal"):
        assert_close(actual[key], getattr(expected, key))


def test_vector_files_as_a_table(run_compare, geometry):
    _, out, _ = run_compare("vectors")
    first = sk.compare(geometry, VECTORS)[0]
    assert ["a", "b", f"{first.euclidean[0][1]:.3f}", f"{first.causal[0][1]:.3f}"] in map(
        str.split, out.split("\n")
    )
    assert f"{first.median_causal:.3f}" in out.partition("Median")[2]
    assert "layer 1 (an extrapolation)" in out and "layer 3\n" in out
    assert "layer 1" not in run_compare("vectors --layers 3")[1]


def test_thousands_of_pairs_are_summarized(run_compare):
    for seed in range(3, 46):
        make_random_vector(WIDTH, [1, 3], seed).save(f"vectors/{seed}.safetensors")
    _, out, err = run_compare("vectors")
    assert "2,070 pairs" in err and out.startswith("Median")


def test_files_with_equal_stems_are_named_by_path(run_compare):
    names = json.loads(run_compare("a.json vectors --json")[1])["comparisons"][0]["names"]
    assert names == ["a.json", "vectors/a.safetensors", "b", "c"]


def test_the_heatmap_shows_both_metrics_and_names_stay_text(run_compare, geometry):
    assert run_compare("words --plot map.svg")[0] == 0
    assert "$x_$ [red]" in Path("map.svg").read_text()  # as a formula it would not parse
    results = sk.compare(geometry, VECTORS)
    plotted = [axes.images[0].get_array().tolist() for axes in sk.plot_similarity(results).axes[:4]]
    assert_close(
        torch.tensor(plotted), torch.tensor([m for r in results for m in (r.euclidean, r.causal)]).abs()
    )


@pytest.mark.parametrize(("arguments", "expected"), [("", [0, 2, 4]), ("--layers 0..5", [0, 1, 2, 3, 4])])
def test_the_heatmap_has_every_layer_that_is_named(run_compare, arguments, expected):
    make_tiny_model(num_hidden_layers=5).save_pretrained("deep")
    make_word_tokenizer().save_pretrained("deep")
    for seed in range(2):
        make_random_vector(WIDTH, range(5), seed).save(f"empty/{seed}.safetensors")
    assert run_compare(f"empty --plot map.svg {arguments}", model="deep")[0] == 0
    assert [layer for layer in range(5) if f"layer {layer}" in Path("map.svg").read_text()] == expected


def test_any_model_skips_the_model_check_and_keeps_the_record(run_compare):
    other_model = identify_model(make_tiny_model(seed=1))
    replace(VECTORS["a"], model=other_model).save("other.safetensors")
    arguments = "other.safetensors --project-out vectors/b.safetensors --output result.safetensors"
    assert "--any-model" in run_compare(arguments)[2]
    assert run_compare(f"{arguments} --any-model")[0] == 0
    assert sk.load("result.safetensors").model == other_model


def test_files_are_projected_out_of_another(run_compare, geometry):
    removed = "--project-out vectors/b.safetensors --project-out vectors/c.safetensors"
    assert run_compare(f"vectors/a.safetensors {removed} --output rest.safetensors")[0] == 0
    expected = geometry.project_out(VECTORS["a"], [VECTORS["b"], VECTORS["c"]])
    assert_close(sk.load("rest.safetensors").offsets, expected.offsets)


@pytest.mark.parametrize(("directory", "space"), [("vectors", "residual"), ("words", "embedding")])
def test_a_set_is_orthogonalized_into_a_directory(run_compare, geometry, directory, space):
    written = json.loads(run_compare(f"{directory} --orthogonalize --output out --json")[1])["written"]
    vectors = [sk.load(path) for path in written]
    assert [vector.space for vector in vectors] == [space] * 3
    assert (geometry.similarity(vectors) - torch.eye(3)).abs().max() < 1e-6


def test_one_word_file_is_saved_as_its_steering_vector(run_compare, geometry):
    assert run_compare("words/third.txt --output third.safetensors")[0] == 0
    assert_close(sk.load("third.safetensors").offsets, geometry.concept(WORDS["third"]).vector.offsets)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.json", "only one direction"),
        ("a.json a.json", "given twice"),
        ("a.json missing.txt", "missing.txt"),
        ("empty", "holds no vector or word-pair files"),
        ("words --layers 1", "--layers is for vector files"),
        ("vectors --layers 2", "layer 2"),
        ("vectors --plot map.bmp", ".png, .svg or .pdf"),
        ("vectors --output out.safetensors", "need a directory"),
        ("vectors --output no/such", "cannot write"),
        ("vectors --orthogonalize --output vectors", "would overwrite the input"),
        ("vectors a.json --output out", "would both be saved"),
        ("words/third.txt --output third.gguf", "save it as .safetensors"),
        ("words vectors", "two different spaces"),
        ("vectors --project-out words", "two different spaces"),
        ("words --any-model", "--any-model is for vector files"),
    ],
)
def test_invalid_arguments_are_rejected_before_the_model_loads(run_compare, arguments, message):
    status, out, err = run_compare(arguments, model="./no-model")
    assert status != 0 and not out and message in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("words unusable.txt", "'unusable' has no usable pair"),
        ("vectors --project-out a.json", "nothing is left of 'a'"),
    ],
)
def test_invalid_directions_are_rejected_and_nothing_is_written(run_compare, arguments, message):
    status, out, err = run_compare(f"{arguments} --output out")
    assert status != 0 and not out and message in err
    assert not Path("out").exists()


@pytest.mark.parametrize(("extra", "title"), [([], "unembedding space"), (["--layers", "3"], "layer 3")])
def test_the_heatmap_program(model_directory, capsys, extra, title):
    runpy.run_path(PROGRAM)["main"](["--model", model_directory, "--concepts", "words", *extra])
    assert f"{title}: Euclidean 0." in capsys.readouterr().out
    assert Path("concept_heatmap.png").read_bytes().startswith(b"\x89PNG")
