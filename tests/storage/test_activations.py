import json
import os
import shutil
from dataclasses import fields, replace
from types import SimpleNamespace

import psutil
import pytest
import torch

from steer_kernels import InputError, load
from steer_kernels.storage import tensors
from steer_kernels.storage.formats import detect_file_kind
from steer_kernels.storage.headers import ActivationsHeader
from steer_kernels.storage.loading import load_activations, load_activations_metadata
from steer_kernels.values.activations import (
    Activations,
    LabelledActivations,
    PromptActivations,
    TokenActivations,
)
from steer_kernels.values.encoding import Encoding
from tests.support.files import MODEL, SAMPLES, make_full_vector

ROWS = torch.arange(48, dtype=torch.bfloat16).reshape(2, 2, 3, 4)
ENCODING = Encoding(token="mean", templated=False)
LATEST_VERSION = ActivationsHeader.model_fields["version"].default
KINDS = {
    "activations": Activations(*ROWS, (1, 4), MODEL, "calm", ENCODING, ("a", "a", "b")),
    "prompt-activations": PromptActivations(ROWS[0], (1, 4), MODEL, ENCODING),
    "labelled-activations": LabelledActivations(
        ROWS[0], (1, 0, 1), (1, 4), MODEL, "calm", ENCODING, ("a", "a", "b")
    ),
    "token-activations": TokenActivations(
        ROWS[0], (("a", "é"), ("b",)), ((1, 2), (3,)), (1, 4), MODEL, ENCODING
    ),
}
FIRST_VERSIONS = {"labelled-activations": 2, "token-activations": 4}


def assert_same_activations(actual, expected):
    assert type(actual) is type(expected)
    for field in fields(expected):
        actual_value, expected_value = getattr(actual, field.name), getattr(expected, field.name)
        if isinstance(expected_value, torch.Tensor):
            torch.testing.assert_close(actual_value, expected_value, rtol=0, atol=0)
        else:
            assert actual_value == expected_value


@pytest.mark.parametrize(
    "activations",
    [
        *KINDS.values(),
        Activations(ROWS[0, :, :, ::2], ROWS[1, :, :, ::2], (0, 1)),
        Activations(ROWS[0], ROWS[0], (0, 1)),
    ],
    ids=[*KINDS, "strided", "shared"],
)
def test_round_trip(tmp_path, activations):
    activations.save(tmp_path / "a.safetensors")
    assert_same_activations(load_activations(tmp_path / "a.safetensors"), activations)
    assert detect_file_kind(tmp_path / "a.safetensors") == "activations"


def add_token_means(activations):
    if isinstance(activations, PromptActivations | TokenActivations):
        return activations
    return replace(activations, token_means=ROWS[1, :, :2].float())


def add_site(activations):
    return replace(
        activations, site="heads", **{"head_width": 2} if hasattr(activations, "head_width") else {}
    )


@pytest.mark.parametrize(
    ("kind", "version"),
    [(k, v) for k in KINDS for v in range(FIRST_VERSIONS.get(k, 1), LATEST_VERSION + 1)],
)
def test_sample_of_every_version_loads_completely(kind, version):
    expected, path = KINDS[kind], SAMPLES / f"{kind}-v{version}.safetensors"
    expected = add_token_means(expected) if version >= 3 else expected
    expected = add_site(expected) if version >= 4 else expected
    assert_same_activations(load_activations(path), expected)
    assert_same_activations(load_activations(path, 4), expected.select(4))


def test_loaded_tensors_do_not_alias_the_file(tmp_path):
    path, original = tmp_path / "a.safetensors", KINDS["activations"]
    original.save(path)
    load_activations(path).positive.zero_()
    loaded = load_activations(path)
    replace(loaded, positive=-loaded.positive).save(path)
    assert_same_activations(loaded, original)


@pytest.mark.parametrize("free_memory", [2**40, 0])
def test_loaded_tensors_survive_file_changes(tmp_path, monkeypatch, free_memory):
    monkeypatch.setattr(tensors, "_MIN_SPILL_BYTES", 0)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free_memory))
    path, original = tmp_path / "a.safetensors", KINDS["activations"]
    original.save(path)
    loaded = load_activations(path)
    for overwritten in (bytes(path.stat().st_size), b""):
        path.write_bytes(overwritten)
        assert_same_activations(loaded, original)


def test_file_modified_during_read_is_rejected(tmp_path):
    KINDS["activations"].save(path := tmp_path / "a.safetensors")
    with pytest.raises(InputError, match="changed while"), tensors.open_tensors(path) as stored:
        os.truncate(path, 8)
        stored.read_rows("positive", [0])


def test_only_requested_layers_are_read():
    path, original = SAMPLES / "activations-v1.safetensors", KINDS["activations"]
    for layers in (1, 4, -2, "1,4"):
        assert_same_activations(load_activations(path, layers), original.select(layers))
    labelled = load_activations(SAMPLES / "labelled-activations-v2.safetensors", 4)
    assert_same_activations(labelled, KINDS["labelled-activations"].select(4))
    assert load_activations_metadata(path).positive.is_meta
    with pytest.raises(InputError, match="layer 2 is not among"):
        load_activations(path, 2)


@pytest.mark.parametrize(
    ("rows", "message"), [(2**29 + 1, "more than 1 TiB"), (2**28, "choose fewer layers")]
)
def test_oversized_file_is_rejected_without_reading(tmp_path, monkeypatch, rows, message):
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: SimpleNamespace(free=0))
    header = ActivationsHeader(model={}, layers=[0], encoding={}).to_json()
    entry = {"dtype": "BF16", "shape": [1, rows, 1024], "data_offsets": [0, rows * 2048]}
    contents = json.dumps({"__metadata__": {"steer_kernels": header}, "rows": entry}).encode()
    (path := tmp_path / "a.safetensors").write_bytes(len(contents).to_bytes(8, "little") + contents)
    os.truncate(path, path.stat().st_size + rows * 2048)  # a sparse file
    with pytest.raises(InputError, match=message):
        load_activations(path)
    path.unlink()


def test_activations_do_not_replace_a_vector(tmp_path):
    make_full_vector().save(tmp_path / "v.safetensors")
    with pytest.raises(InputError, match="other than activations"):
        KINDS["activations"].save(tmp_path / "v.safetensors")


def test_invalid_files_are_rejected(tmp_path):
    with pytest.raises(InputError, match="holds activations, not a steering vector"):
        load(SAMPLES / "activations-v1.safetensors")
    with pytest.raises(InputError, match="holds a steering vector, not activations"):
        load_activations(SAMPLES / "vector-v1.safetensors")
    (tmp_path / "a.safetensors").write_bytes((SAMPLES / "activations-v1.safetensors").read_bytes()[:-1])
    with pytest.raises(InputError, match="truncated"):
        load_activations(tmp_path / "a.safetensors")
    with pytest.raises(InputError, match=r"must end in \.safetensors"):
        KINDS["activations"].save(tmp_path / "a.json")
