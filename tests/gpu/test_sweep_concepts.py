import pytest
import torch

import steer_kernels as sk
from steer_kernels.sweeps.concepts import sweep_concepts
from tests.support.concepts import write_concepts
from tests.support.models import make_tiny_model, make_tiny_tokenizer

pytestmark = pytest.mark.gpu


def test_a_sweep_on_the_gpu_matches_optimize_and_resumes(tmp_path):
    model, tokenizer = make_tiny_model().cuda(), make_tiny_tokenizer()
    directory, output = write_concepts(tmp_path / "concepts", 2), tmp_path / "out"
    assert [row.status for row in sweep_concepts(model, tokenizer, directory, output)] == ["done"] * 2
    expected = sk.optimize(model, tokenizer, directory / "c1.json").vector
    torch.testing.assert_close(
        sk.load(output / "c1.safetensors").offsets, expected.offsets, check_device=False
    )
    assert [row.status for row in sweep_concepts(model, tokenizer, directory, output)] == ["reused"] * 2
