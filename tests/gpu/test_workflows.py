"""Detection, elicitation, assessment and baking give on the device what they give on the CPU."""

from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.baking.bake import bake
from steer_kernels.detection.detect import detect
from steer_kernels.elicitation.elicit import elicit
from steer_kernels.evaluation.assess import assess
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer

pytestmark = pytest.mark.gpu

TOKENIZER, PROMPTS = make_tiny_tokenizer(), ["The sea is", "A dog ran off"]


def get_code_points(texts):
    return [list(map(ord, text)) for text in texts]


def run_detect(model, vector, output_directory):
    return [[row.score, *row.token_scores] for row in detect(model, TOKENIZER, PROMPTS, vector)]


def run_gated_generate(model, vector, output_directory):
    rows = sk.generate(model, TOKENIZER, PROMPTS, vector, when=vector, watch=vector, max_new_tokens=3)
    return [list(row.token_scores) for row in rows]


def run_elicit(model, vector, output_directory):
    pairs = elicit(model, TOKENIZER, "Be calm.", prompts=PROMPTS, max_new_tokens=3, guidance=30)
    return get_code_points(pair.positive + pair.negative for pair in pairs)


def run_assess(model, vector, output_directory):
    report = assess(model, TOKENIZER, PAIRS[:2], vector, [0, 1], PROMPTS, neutral=PROMPTS, max_new_tokens=2)
    return [[value for value in vars(row).values() if isinstance(value, float)] for row in report.effects]


def run_bake(model, vector, output_directory):
    bake(model, TOKENIZER, vector, output_directory, ablate=True, texts=PROMPTS)
    return load_file(output_directory / "adapter_model.safetensors")


@pytest.mark.parametrize("is_default_device", [False, True], ids=["", "cuda by default"])
@pytest.mark.parametrize("run_workflow", [run_detect, run_gated_generate, run_elicit, run_assess, run_bake])
def test_cuda_result_matches_cpu(tmp_path, monkeypatch, run_workflow, is_default_device):
    if not torch.backends.cuda.is_built():  # on fake CUDA tensors, importing bitsandbytes fails
        for name in ("is_bnb_available", "is_bnb_4bit_available"):
            monkeypatch.setattr(f"peft.tuners.lora.model.{name}", lambda: False)
    model = make_tiny_model()
    vector = sk.train(model, TOKENIZER, PAIRS, layers=1)
    expected = run_workflow(model, vector, tmp_path / "cpu")
    model.cuda()
    with torch.device("cuda") if is_default_device else nullcontext():
        actual = run_workflow(model, vector, tmp_path / "cuda")
    assert_close(actual, expected, rtol=1e-3, atol=1e-4, equal_nan=True, check_device=False)
