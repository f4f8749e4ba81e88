"""Writers for test files, and the vector that tests/samples holds."""

import csv
import json
import math
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from steer_kernels.values.candidates import Candidate
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.model_info import ModelInfo
from steer_kernels.values.vector import SteeringVector

SAMPLES = Path(__file__).parents[1] / "samples"
CONTAINERS = ("json", "jsonl", "csv", "tsv", "parquet", "xlsx")
MODEL = ModelInfo("owner/name", "0123abc", "llama", 6, "bfloat16", (0.5, -0.25))


def write_rows(path, rows):
    """Write a list of dicts in the container that the suffix names."""
    if path.suffix == ".json":
        path.write_text(json.dumps(rows), encoding="utf-8")
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    elif path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".xlsx":
        write_workbook(path, Sheet=[list(rows[0]), *(list(row.values()) for row in rows)])
    else:
        with path.open("w", newline="", encoding="utf-8") as stream:
            writer = csv.DictWriter(stream, rows[0], delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows(rows)
    return path


def write_workbook(path, **sheets):
    import openpyxl

    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def write_arrays(path, content):
    """Write a tensor, or a dict of tensors, in the container that the suffix names."""
    named = content if isinstance(content, dict) else {"vector": content}
    if path.suffix == ".pt":
        torch.save(content, path)
    elif path.suffix == ".npy":
        np.save(path, np.asarray(content))
    elif path.suffix == ".npz":
        np.savez(path, **{str(name): np.asarray(value) for name, value in named.items()})
    else:
        save_file({str(name): tensor.contiguous().clone() for name, tensor in named.items()}, path)
    return path


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make_random_vector(layers=(1, 2, 4), width=8, seed=0, **attributes):
    generator = torch.Generator().manual_seed(seed)
    offsets = {layer: torch.randn(width, generator=generator) for layer in layers}
    return SteeringVector.from_offsets(offsets, **attributes)


def make_full_vector(version=4):
    """Return a vector with every field of that format version. Its values are exact in every format."""
    vector = SteeringVector(
        {1: torch.tensor([0.5, -0.5, 0.5, 0.5]), 4: torch.tensor([0.0, 0.0, -1.0, 0.0])},
        {1: 0.75, 4: 2.5},
        model=MODEL,
        trait="calm ☕",
        method="pca",
        options={"steps": 64, "center": False},
        encoding=Encoding(True, "last", {"enable_thinking": False}, templated=True),
        accuracies={1: 0.875, 4: 1.0},
        margins={1: 1.5, 4: 5.0},
        shares_total=True,
        candidates=[
            Candidate(1, "caa", math.nan, math.nan, math.nan, failed=True),
            Candidate(4, "pca", 1.0, 4.5, math.inf, True, False, 0.0, 0.25, 0.125),
        ],
    )
    if version == 1:
        return vector
    vector = replace(vector, weight=2.5, levels={1: (-0.5, 1.0), 4: (2.0, 7.0)})
    if version == 2:
        return vector
    vector = replace(
        vector,
        token_levels={4: (3.0, 4.5)},
        threshold_encoding=Encoding(token="mean", templated=False),
        removal_layers=(4,),
        training_pairs={"0123456789ab", "ba9876543210"},
    )
    if version == 3:
        return vector
    return replace(vector, thresholds={4: 0.75}, threshold_window=8, false_positive_rate=0.125)


def assert_same_vector(actual, expected):
    torch.testing.assert_close(actual.directions, expected.directions, rtol=0, atol=0)
    torch.testing.assert_close(actual.negative_directions, expected.negative_directions, rtol=0, atol=0)
    assert repr(list(actual.candidates)) == repr(list(expected.candidates))  # as text, NaN equals NaN
    for name in {field.name for field in fields(expected)} - {
        "directions",
        "negative_directions",
        "candidates",
    }:
        assert getattr(actual, name) == getattr(expected, name), name
