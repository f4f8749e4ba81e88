"""The cost of validating every row and value, against the library call that validates nothing.

The activations are copied out of their file on both sides: a mapping alone would change with the file.
"""

import csv
import json
import random

import pytest
import torch
from safetensors.torch import load_file

import steer_kernels as sk
from bench.measure import record_benchmark
from tests.support.files import make_random_vector, write_rows

PAIRS = 100_000


def read_csv_unchecked(path):
    with path.open(newline="", encoding="utf-8") as stream:
        return [sk.Pair(**row) for row in csv.DictReader(stream)]


def read_json_lines_unchecked(path):
    with path.open(encoding="utf-8") as stream:
        return [sk.Pair(**json.loads(line)) for line in stream]


@pytest.fixture(scope="module")
def rows():
    words, generator = ["the", "sea", "is", "calm,", "storm", "waves", "it’s", "loud"], random.Random(0)
    names = ("prompt", "positive", "negative")
    return [{name: " ".join(generator.choices(words, k=10)) for name in names} for _ in range(PAIRS)]


@pytest.mark.parametrize("contender", ["steer_kernels", "standard library, unchecked"])
@pytest.mark.parametrize(
    ("container", "read_unchecked"), [("csv", read_csv_unchecked), ("jsonl", read_json_lines_unchecked)]
)
def test_read_pairs(benchmark, tmp_path, rows, container, read_unchecked, contender):
    path = write_rows(tmp_path / f"pairs.{container}", rows)
    read = sk.load_pairs if contender == "steer_kernels" else read_unchecked
    assert list(read(path)) == [sk.Pair(**row) for row in rows]
    record_benchmark(
        benchmark, lambda: read(path), f"read {PAIRS:,} pairs from {container}", contender, rounds=2
    )


@pytest.mark.parametrize("contender", ["steer_kernels", "safetensors, unchecked"])
def test_load_vector(benchmark, tmp_path, contender):
    vector, path = make_random_vector(range(80), 8192), tmp_path / "v.safetensors"
    vector.save(path)

    def load_file_contents():
        if contender == "steer_kernels":
            return list(sk.load(path).directions.values())
        return list(load_file(path)["directions"].clone())

    assert all(map(torch.equal, load_file_contents(), vector.directions.values()))
    record_benchmark(benchmark, load_file_contents, "load an 80 × 8,192 vector", contender, rounds=20)


@pytest.mark.parametrize("contender", ["steer_kernels", "safetensors, unchecked"])
def test_load_activations(benchmark, tmp_path, contender):
    sides, path = torch.rand(2, 16, 1024, 4096).bfloat16(), tmp_path / "a.safetensors"
    sk.Activations(*sides, tuple(range(16))).save(path)

    def load_file_contents():
        if contender == "steer_kernels":
            return sk.load_activations(path).negative
        return {name: tensor.clone() for name, tensor in load_file(path).items()}["negative"]

    assert torch.equal(load_file_contents(), sides[1])
    record_benchmark(benchmark, load_file_contents, "load 256 MiB of activations", contender, rounds=3)
