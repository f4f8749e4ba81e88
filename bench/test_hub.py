"""An upload and a first download on a loopback mock, against the bare client with a file that is saved.

The times show what the card, the checks and their requests add. They do not include a network's latency.
"""

from itertools import count

import pytest
import torch
from huggingface_hub import HfApi

import steer_kernels as sk
from bench.measure import record_benchmark
from tests.support.hub import start_mock_hub


@pytest.mark.parametrize("contender", ["steer_kernels", "huggingface_hub"])
@pytest.mark.parametrize(("layer_count", "width"), [(1, 576), (126, 16_384)])
def test_round_trip(benchmark, tmp_path, layer_count, width, contender):
    vector, indices = (
        sk.SteeringVector.from_offsets(dict(enumerate(torch.randn(layer_count, width)))),
        count(),
    )

    def upload_and_load():
        repo_id, name = f"me/vector-{next(indices)}", "vector.safetensors"
        if contender == "steer_kernels":
            return sk.load(vector.push_to_hub(repo_id))
        vector.save(tmp_path / name)
        api = HfApi()
        api.create_repo(repo_id, private=True)
        api.upload_file(path_or_fileobj=tmp_path / name, path_in_repo=name, repo_id=repo_id)
        return sk.load(api.hf_hub_download(repo_id, name))

    with start_mock_hub(tmp_path / "cache"):
        torch.testing.assert_close(upload_and_load().offsets, vector.offsets)
        record_benchmark(
            benchmark, upload_and_load, f"Hub round trip, {layer_count} × {width:,}", contender, 5
        )
