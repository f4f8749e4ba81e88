"""`bake` under tensor parallelism on two gloo ranks."""

import json

import pytest

import steer_kernels as sk
from tests.support.baking import TOKENIZER, make_perturbed_model, make_small_vector
from tests.support.processes import run_on_two_ranks

pytestmark = pytest.mark.slow

CASES = [
    ("llama", "add", {}),
    ("llama", "add-merged", {"merge": True}),
    ("llama", "remove.gguf", {"ablate": True}),
    ("llama", "remove-merged", {"ablate": True, "merge": True}),
    ("qwen3_moe", "experts", {}),
    ("qwen3_moe", "experts-merged", {"ablate": True, "merge": True}),
]


def bake_cases(directory, prefix, **load_options):
    from transformers import AutoModelForCausalLM

    results = {}
    for family, name, options in CASES:
        model = AutoModelForCausalLM.from_pretrained(directory / family, **load_options)
        results[name] = sk.bake(model, TOKENIZER, make_small_vector(), directory / (prefix + name), **options)
    return model, results


def run_rank(directory, rank):
    from transformers.distributed import DistributedConfig

    model, results = bake_cases(directory, "sharded-", distributed_config=DistributedConfig(tp_plan="auto"))
    assert any(hasattr(parameter, "placements") for parameter in model.parameters())
    with pytest.MonkeyPatch.context() as patch, pytest.raises(sk.InputError, match="Disk failure"):
        patch.setattr("steer_kernels.baking.peft_adapter.save_file", raise_disk_error)
        sk.bake(model, TOKENIZER, make_small_vector(), directory / "failed")  # only rank 0 writes
    summary = {name: [result.kl, result.plain_kl, result.matrices] for name, result in results.items()}
    (directory / f"rank-{rank}.json").write_text(json.dumps(summary))


def raise_disk_error(*_, **__):
    raise OSError("Disk failure")


def test_sharded_model_gives_same_results(tmp_path):
    for family in {family for family, _, _ in CASES}:
        make_perturbed_model(family).save_pretrained(tmp_path / family)
    run_on_two_ranks(run_rank, tmp_path)
    _, expected = bake_cases(tmp_path, "single-")
    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    for name, (kl, baseline_kl, matrices) in first.items():
        assert baseline_kl == pytest.approx(expected[name].plain_kl, rel=1e-3)
        assert kl == pytest.approx(expected[name].kl, abs=1e-3 * baseline_kl)
        assert tuple(matrices) == expected[name].matrices
    assert not [*tmp_path.glob(".*"), *tmp_path.glob("failed")]
