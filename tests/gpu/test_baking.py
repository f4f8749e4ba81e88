import sys

import pytest
import torch

import steer_kernels as sk
from tests.support.baking import (
    TOKENIZER,
    compute_kl,
    compute_logits,
    make_perturbed_model,
    make_small_vector,
    reload_model,
)

pytestmark = pytest.mark.gpu
needs_real_device = pytest.mark.skipif(
    "gpusim.fakecuda" in sys.modules, reason="PEFT and safetensors need a real device"
)
FORMATS = [
    ("out.gguf", False),
    *(pytest.param("out", merge, marks=needs_real_device) for merge in (False, True)),
]


@pytest.mark.parametrize("ablate", [False, True])
@pytest.mark.parametrize(("name", "merge"), FORMATS)
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_bake_on_gpu_passes_verification(tmp_path, family, name, merge, ablate):
    model = make_perturbed_model(family, experts_implementation="eager").to("cuda")
    baked = sk.bake(model, TOKENIZER, make_small_vector(), tmp_path / name, merge=merge, ablate=ablate)
    assert baked.share_left < (1e-3 if baked.exact else 0.1)


@needs_real_device
def test_adapter_from_bf16_gpu_model_steers_on_cpu(tmp_path):
    model, vector = make_perturbed_model(), make_small_vector()
    sk.bake(make_perturbed_model(dtype=torch.bfloat16).to("cuda"), TOKENIZER, vector, tmp_path / "out")
    with sk.steer(model, vector):
        hooked = compute_logits(model)
    assert compute_kl(hooked, compute_logits(reload_model(model, tmp_path / "out"))) < 0.1 * compute_kl(
        hooked, compute_logits(model)
    )
