import pytest
import torch

from steer_kernels import SteeringVector, load
from steer_kernels.storage.loading import load_activations
from steer_kernels.values.activations import Activations

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


@pytest.mark.filterwarnings("ignore:Ster will refuse")
@pytest.mark.parametrize("suffix", ["safetensors", "json"])
def test_device_vector_saves_and_adds_to_loaded_vector(tmp_path, suffix):
    vector = SteeringVector.from_offsets({k: torch.randn(64, device=DEVICE).bfloat16() for k in (1, 2)})
    vector.save(tmp_path / f"v.{suffix}")
    torch.testing.assert_close((vector + load(tmp_path / f"v.{suffix}")).offsets, (2 * vector).offsets)


def test_device_activations_load_on_cpu(tmp_path):
    rows = torch.randn(2, 3, 5, 64, device=DEVICE).bfloat16()
    Activations(*rows, (0, 1, 2)).save(tmp_path / "a.safetensors")
    loaded = load_activations(tmp_path / "a.safetensors")
    assert torch.equal(torch.stack([loaded.positive, loaded.negative]), rows.cpu())
