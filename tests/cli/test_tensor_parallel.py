"""Every command that loads a model, on two gloo ranks against one process. All cases share one launch."""

import io
import json
import os
import shutil
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from typer.main import get_command

import steer_kernels as sk
from steer_kernels.cli.main import app, main
from steer_kernels.models import loading
from tests.support.concepts import write_concepts
from tests.support.models import PAIRS, save_tiny_model
from tests.support.observation import read_tree
from tests.support.processes import run_on_two_ranks

DATA = "--pairs concepts/c0.json"
JUDGING = "--strength 0.5 --max-new-tokens 2 --prompts prompts.txt"
COMMAND_LINES = {
    "train": f"train {DATA} --output out/train.safetensors",
    "train on an adapter": f"train {DATA} --output out/adapter.safetensors --model ../lora",
    "train on heads": f"train {DATA} --site heads --output out/all-heads.safetensors",
    "train on a multimodal model": f"train {DATA} --output out/multimodal.safetensors --model ../gemma3",
    "train on experts": f"train {DATA} --output out/experts.safetensors --model ../experts",
    "optimize": f"optimize {DATA} --method caa --output out/optimize.safetensors --plot out/plot.svg",
    "select-heads": f"select-heads {DATA} --head-count 3 --output out/heads.safetensors",
    "evaluate": f"evaluate {DATA} --vector v.safetensors",
    "set-threshold": f"set-threshold {DATA} --vector v.safetensors --output out/threshold.safetensors",
    "extract": f"extract {DATA} --output out/activations.safetensors",
    "detect": "detect --vector v.safetensors --prompts prompts.txt --tokens --output out/scores.csv",
    "generate": "generate --vector v.safetensors --prompt Why? --strength 0,2 --max-new-tokens 4",
    "elicit": "elicit --instruction Calm. --prompts prompts.txt --max-new-tokens 6 --output out/pairs.json",
    "assess": f"assess {DATA} --vector v.safetensors {JUDGING} --neutral prompts.txt",
    "assess on heads": f"assess {DATA} --vector heads.safetensors {JUDGING} --neutral prompts.txt",
    "scan-layers": f"scan-layers {DATA} --vector v.safetensors",
    "calibrate": f"calibrate {DATA} {JUDGING} --layers 1 --kl-budget 99 --neutral prompts.txt",
    "tune": f"tune {DATA} {JUDGING} --steps 2 --output out/tune.safetensors",
    "bake": "bake --vector v.safetensors --layers 1 --tolerance inf --output ../adapter",
    "compare": "compare v.safetensors w.safetensors --layers 1 --orthogonalize --output out/compared",
    "inspect": "inspect v.safetensors",
    "sweep": "sweep --pairs concepts --method caa --output out/swept",
    "sweep with tune": f"sweep --pairs concepts --tune {JUDGING} --steps 1 --output out/tuned",
}
REJECTED_LINES = {
    "no tensor-parallel plan": f"evaluate {DATA} --vector v.safetensors --model ../gpt2",
    "plain LoRA": f"evaluate {DATA} --vector v.safetensors --model ../dora",
    "omit --device": f"evaluate {DATA} --vector v.safetensors --device auto",
    "missing.json": "evaluate --pairs missing.json --vector v.safetensors",
}


def run_line(line, *flags):
    name, *arguments = line.split()
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        status = main([name, "--model", "../tiny", "--json", *arguments, *flags])
    return {"status": status, "stdout": stdout.getvalue(), "stderr": stderr.getvalue()}


def run_rank(directory, rank):
    """Each rank has its own copy of the inputs, so that its writes can be told apart."""
    os.chdir(directory / f"rank-{rank}")
    load_model, forward_counts = loading.load_model, iter(range(10**6))

    def load_sharded_model(**keywords):
        model = load_model(**keywords)
        assert any(hasattr(parameter, "placements") for parameter in model.parameters())
        return model

    def load_failing_model(**keywords):
        def run_out_of_memory(*_):
            if rank == 1 and next(forward_counts) == 0:  # only once, so that a retry would go on
                raise torch.OutOfMemoryError

        model = load_model(**keywords)
        model.model.layers[1].register_forward_pre_hook(run_out_of_memory)
        return model

    with mock.patch.object(loading, "load_model", load_sharded_model):
        lines = COMMAND_LINES | REJECTED_LINES
        results = {name: run_line(line, "--tensor-parallel") for name, line in lines.items()}
    with mock.patch.object(loading, "load_model", load_failing_model):
        results["out of memory"] = run_line(COMMAND_LINES["evaluate"], "--tensor-parallel")
    (directory / f"{rank}.json").write_text(json.dumps(results))


@pytest.fixture(scope="module")
def directory(tmp_path_factory, model_directory, model_and_tokenizer):
    """The working directories `single`, `rank-0` and `rank-1`, after the two ranks have run."""
    from peft import LoraConfig, get_peft_model

    directory = tmp_path_factory.mktemp("tensor-parallel")
    (directory / "tiny").symlink_to(model_directory)
    save_tiny_model(directory / "gpt2", "gpt2")
    save_tiny_model(directory / "experts", "qwen3_moe")
    save_tiny_model(directory / "gemma3", "gemma3")
    for name in ("lora", "dora"):
        config = LoraConfig(
            r=2, target_modules="all-linear", init_lora_weights=False, use_dora=name == "dora"
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            get_peft_model(loading.load_model(model_directory), config).save_pretrained(directory / name)
    (inputs := directory / "single").mkdir()
    (inputs / "out").mkdir()
    (write_concepts(inputs / "concepts", 2) / "bad.json").write_text("[")
    (inputs / "prompts.txt").write_text("Who?\nWhere to?\nWhen?\nWhat for?\n")
    sk.train(*model_and_tokenizer, PAIRS, layers="1..3").save(inputs / "v.safetensors")
    sk.train(*model_and_tokenizer, PAIRS, layers="1..3", method="pca").save(inputs / "w.safetensors")
    sk.train(*model_and_tokenizer, PAIRS, layers="1..3", site="heads").save(inputs / "heads.safetensors")
    for rank in (0, 1):
        shutil.copytree(inputs, directory / f"rank-{rank}")
    run_on_two_ranks(run_rank, directory)
    (directory / "adapter").rename(directory / "sharded-adapter")
    return directory


def read_results(directory, name):
    return [json.loads((directory / f"{rank}.json").read_text())[name] for rank in (0, 1)]


def approximate_floats(value):
    """Sharding changes the order of the sums. Their rounding error is about 1e-6 of the hidden states."""
    if isinstance(value, dict):
        return {key: approximate_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(approximate_floats, value))
    return pytest.approx(value, rel=1e-3, abs=1e-4) if isinstance(value, float) else value


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")  # the model is random
@pytest.mark.parametrize("name", COMMAND_LINES)
def test_rank_0_prints_and_writes_the_results_of_one_process(directory, monkeypatch, name):
    monkeypatch.chdir(directory / "single")
    earlier_files = read_tree("out")
    expected, (first, second) = run_line(COMMAND_LINES[name]), read_results(directory, name)
    assert first["status"] == expected["status"] == name.startswith("sweep"), (
        first["stderr"] + second["stderr"]
    )
    assert json.loads(first["stdout"]) == approximate_floats(json.loads(expected["stdout"]))
    assert second == {"status": 0, "stdout": "", "stderr": ""}
    for file_name in read_tree("out").keys() - earlier_files.keys():
        path = directory / "rank-0/out" / file_name
        assert path.is_file()
        if path.suffix == ".safetensors":
            torch.testing.assert_close(load_file(path), load_file(f"out/{file_name}"), rtol=1e-4, atol=2e-5)


@pytest.mark.slow
def test_the_other_rank_writes_nothing(directory):
    assert list((directory / "rank-1/out").iterdir()) == []


@pytest.mark.slow
def test_one_process_resumes_a_sharded_sweep(directory, monkeypatch):
    monkeypatch.chdir(directory / "rank-0")
    rows = json.loads(run_line(COMMAND_LINES["sweep"])["stdout"])["concepts"]
    assert [row["status"] for row in rows] == ["failed", "reused", "reused"]


@pytest.mark.slow
@pytest.mark.parametrize("message", [*REJECTED_LINES, "out of memory"])
def test_an_error_ends_every_rank_and_is_printed_once(directory, message):
    first, second = read_results(directory, message)
    assert (first["status"], second["status"]) == (1, 1)
    (line,) = [line for line in (first["stderr"] + second["stderr"]).splitlines() if "error" in line]
    assert message in line


def test_every_command_with_the_flag_has_a_case():
    commands = get_command(app).commands
    names = {name for name in commands if any("--tensor-parallel" in p.opts for p in commands[name].params)}
    assert names == {line.split()[0] for line in COMMAND_LINES.values()}


def test_the_flag_needs_a_launcher(run_command, working_directory, forbid_weight_loading, monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    line = "train --model tiny --pairs calm.json --output v.safetensors --tensor-parallel"
    assert "torchrun --nproc-per-node" in run_command(line, status=1).err


def test_a_single_rank_loads_the_whole_model(run_command, working_directory, monkeypatch):
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    line = "train --model tiny --pairs calm.json --output v.safetensors"
    assert run_command(line, "--tensor-parallel").out == run_command(line).out
