"""Vectors from other tools: .npy, .npz, .pt, safetensors and .svec."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from steer_kernels import FileWarning, InputError, load
from steer_kernels.storage.formats import detect_file_kind
from tests.support.files import SAMPLES, write_arrays

ROWS = torch.arange(1.0, 13).reshape(3, 4)


def assert_offsets(vector, offsets):
    torch.testing.assert_close(vector.offsets, offsets)


@pytest.mark.parametrize("suffix", ["npy", "npz", "pt", "safetensors"])
def test_bare_array_requires_layer(tmp_path, suffix):
    path = tmp_path / f"calm.{suffix}"
    for row in (ROWS[0], ROWS[0].half(), ROWS[None, :1], ROWS[0, :, None]):
        assert_offsets(load(write_arrays(path, row), layer=7), {7: ROWS[0]})
        with pytest.raises(InputError, match=r"calm.*does not say which block.*--layer"):
            load(path)
    for rows in (ROWS, ROWS[:, None]):
        assert_offsets(load(write_arrays(path, rows), layer=2), dict(enumerate(ROWS, 2)))
        assert_offsets(load(path, layer="embedding"), {0: ROWS[1], 1: ROWS[2]})
        with pytest.raises(InputError, match=r"which layers its 3 rows.*hidden_states"):
            load(path)
    assert_offsets(load(path, layer=0).select(1), {1: ROWS[1]})
    assert load(path, layer=0).trait == "calm"


@pytest.mark.parametrize("suffix", ["npz", "pt", "safetensors"])
@pytest.mark.parametrize(
    "names",
    [
        (3, 10),
        ("layer_3", "Layer 10"),
        ("model.layers.3", "model.layers.10"),
        ("direction.3", "direction.10"),
        ("blocks.3.hook_resid_post", "blocks.11.hook_resid_pre"),
    ],
)
def test_dict_keys_name_layers(tmp_path, suffix, names):
    path = write_arrays(tmp_path / f"v.{suffix}", dict(zip(names, ROWS, strict=False)))
    assert_offsets(load(path), {3: ROWS[0], 10: ROWS[1]})
    assert_offsets(load(write_arrays(path, {names[1]: ROWS[1]})), {10: ROWS[1]})


@pytest.mark.parametrize("is_zip", [True, False])
def test_torch_save_structures(tmp_path, is_zip):
    path, by_layer = tmp_path / "v.pt", dict(enumerate(ROWS))
    for content, keywords, offsets in [
        (list(ROWS), {"layer": 0}, by_layer),
        (torch.nn.Parameter(ROWS.bfloat16()), {"layer": 0}, by_layer),
        ({"model_type": "llama", "directions": by_layer}, {}, by_layer),
        (by_layer, {"layer": "embedding"}, {0: ROWS[1], 1: ROWS[2]}),
        ({"vector": ROWS[0], "layer": 5}, {}, {5: ROWS[0]}),
        ({"calm": by_layer, "wild": {0: -ROWS[0]}}, {"tensor": "calm"}, by_layer),
        ({"mean": ROWS[0], "diff": ROWS[1]}, {"tensor": "diff", "layer": 4}, {4: ROWS[1]}),
        (ROWS[0], {"layer": 1}, {1: ROWS[0]}),
        (ROWS.T[1:], {"layer": 0}, dict(enumerate(ROWS.T[1:]))),
        ({"v": ROWS[2].half(), "shape": ROWS.shape, "dtype": torch.half}, {"layer": 1}, {1: ROWS[2]}),
        (
            {"v": ROWS[2], "mask": ROWS > 1, "empty": ROWS[:0].long()},
            {"layer": 1, "tensor": "v"},
            {1: ROWS[2]},
        ),
    ]:
        torch.save(content, path, _use_new_zipfile_serialization=is_zip)
        assert_offsets(load(path, **keywords), offsets)
    with pytest.warns(FileWarning, match="embedding was left out"):
        assert load(write_arrays(path, {f"blocks.{k}.hook_resid_pre": ROWS[k] for k in range(3)})).layers == (
            0,
            1,
        )


@pytest.mark.parametrize(
    ("name", "content", "keywords", "message"),
    [
        ("v.pt", {"mean": ROWS[0], "diff": ROWS[1]}, {}, 'holds "mean", "diff".*--tensor'),
        ("v.pt", {"mean": ROWS[0]}, {"tensor": "other"}, 'holds "mean".*--tensor'),
        ("v.pt", {0: ROWS, 1: ROWS}, {}, "several rows for layer 0"),
        ("v.pt", {"a": {0: ROWS[0]}, "b": {1: ROWS[1]}}, {}, 'holds "a/0", "b/1"'),
        ("v.pt", {-1: ROWS[0], -2: ROWS[1]}, {}, "counts layers from the end"),
        ("v.pt", {"hidden_states.3": ROWS[0]}, {}, "does not say which block"),
        ("v.pt", {"layers.3.mlp": ROWS[0]}, {}, "does not say which block"),
        ("v.pt", dict(enumerate(ROWS)), {"layer": 3}, "names the layer of each row"),
        ("v.safetensors", {"norm.weight": ROWS[0], "head.weight": ROWS}, {}, "weights of a model"),
        ("v.pt", {"layers": [8, 16], "v": ROWS}, {}, "which layers its 3 rows"),
        ("v.pt", {"layers": [8, 16], "v": ROWS[0]}, {}, "does not say which block"),
        ("v.pt", {"layers": 32, "v": ROWS[0]}, {}, "does not say which block"),
        ("v.pt", {"layers": [8, 8, 9], "v": ROWS}, {}, "expected distinct indices"),
        ("v.pt", {"layers": [-3, -2, -1], "v": ROWS}, {}, "expected distinct indices"),
        ("v.pt", {"layers": [2, 8, 16], "v": ROWS}, {"layer": 0}, r"lists the layers \[2, 8, 16\]"),
        ("v.pt", {"note": "none"}, {}, "holds no tensor"),
        ("v.pt", torch.ones(2, 3, 4), {"layer": 0}, r"shape \[2, 3, 4\]"),
        ("v.pt", torch.ones(4).long(), {"layer": 0}, "does not hold floats"),
        ("v.pt", torch.ones(1).expand(2**40), {"layer": 0}, "more than 256 MiB"),
        ("v.pt", [torch.ones(1).expand(2**40)] * 2, {"layer": 0}, "more than 256 MiB"),
        ("v.pt", ROWS[0], {"layer": "embedding"}, "belongs to the embedding"),
        ("v.pt", ROWS[0], {"layer": -1}, "integer of at least 0"),
        ("v.npy", ROWS[0] * torch.nan, {"layer": 0}, "not finite"),
        ("v.npy", [1, 2], {"layer": 0}, "does not hold floats"),
        ("v.npy", ROWS, {"feature": 0}, "no features"),
        ("v.safetensors", {"W_dec": ROWS}, {"layer": 0}, "features 0 to 2; give --feature"),
        ("v.safetensors", {"W_dec": ROWS}, {"feature": 3}, "features 0 to 2"),
        ("v.safetensors", {"W_dec": ROWS}, {"feature": 0}, "does not say which block"),
        ("v.safetensors", {"W_dec": ROWS, "b_dec": torch.ones(5)}, {"feature": 0}, "does not match b_dec"),
    ],
)
def test_ambiguous_or_invalid_arrays_are_rejected(tmp_path, name, content, keywords, message):
    with pytest.raises(InputError, match=message):
        load(write_arrays(tmp_path / name, content), **keywords)


def test_self_describing_formats_reject_keywords():
    with pytest.raises(InputError, match="cannot be given"):
        load(SAMPLES / "vector-v1.gguf", layer=1)


@pytest.mark.parametrize("name", ["v.pt", "v.npy", "v.npz"])
def test_pickled_code_is_not_executed(tmp_path, name):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(InputError, match="never loaded"):
        load(write_arrays(tmp_path / name, {1: Payload()}), layer=0)
    assert not (tmp_path / "ran").exists()


@given(st.sampled_from(["npy", "npz", "pt", "safetensors"]), st.floats(0, 0.999), st.booleans())
def test_damaged_file_loads_or_raises_input_error(tmp_path_factory, suffix, fraction, truncate):
    path = write_arrays(tmp_path_factory.getbasetemp() / f"damaged.{suffix}", ROWS)
    data = path.read_bytes()
    index = int(fraction * len(data))
    path.write_bytes(data[:index] + (b"" if truncate else b"9" + data[index + 1 :]))
    try:
        assert load(path, layer=0).width and not truncate
    except InputError as error:
        assert path.name in str(error)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("v.pt", {"layers": [16, 2, 8], "vectors": ROWS}),
        ("v.pt", {"layer_ids": (16, 2, 8), "vectors": list(ROWS)}),
        ("v.pt", {"metadata": {"layers": [16, 2, 8]}, "vectors": ROWS[:, None]}),
        ("v.pt", {"layers": [0, 1, 2], "calm": {"layers": [16, 2, 8], "vectors": ROWS}}),
        *((f"v.{s}", {"layers": torch.tensor([16, 2, 8]), "v": ROWS}) for s in ("pt", "npz", "safetensors")),
    ],
)
def test_listed_layers_are_used(tmp_path, name, content):
    path = write_arrays(tmp_path / name, content)
    for layer in (None, 16):
        assert_offsets(load(path, layer=layer), {16: ROWS[0], 2: ROWS[1], 8: ROWS[2]})
    assert load(path, layer="embedding").layers == (1, 7, 15)


def test_safetensors_metadata_names_layers(tmp_path):
    save_file({"mask": ROWS > 1, "v": ROWS[:2]}, path := tmp_path / "v.safetensors", {"layers": "[8, 16]"})
    assert_offsets(load(path), {8: ROWS[0], 16: ROWS[1]})
    save_file({"v": ROWS[0]}, path, {"layer": "8"})
    assert_offsets(load(path), {8: ROWS[0]})


def test_svec_loads_as_a_vector(tmp_path):
    document = {"model_type": "llama", "directions": {3: [0.6, 0.8], 10: [0, 2]}, "explained_variances": {}}
    for name in ("calm.svec", "calm.json"):
        (path := tmp_path / name).write_text(json.dumps(document))
        vector = load(path)
        assert_offsets(vector, {3: torch.tensor([0.6, 0.8]), 10: torch.tensor([0.0, 2.0])})
        assert (vector.trait, vector.model.model_type, detect_file_kind(path)) == ("calm", "llama", "vector")
    (path := tmp_path / "other.svec").write_text('{"model_type": "llama"}')
    with pytest.raises(InputError, match=r'other\.svec: "directions" is missing'):
        load(path)


def test_legacy_pt_executes_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({1: Payload()}, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    (tmp_path / "pickle.pt").write_bytes(pickle.dumps(Payload()))
    for name in ("legacy.pt", "pickle.pt"):
        with pytest.raises(InputError, match="never loaded"):
            load(tmp_path / name, layer=0)
    assert not (tmp_path / "ran").exists()


def test_damaged_legacy_pt_is_rejected(tmp_path):
    torch.save(ROWS, path := tmp_path / "v.pt", _use_new_zipfile_serialization=False)
    data = path.read_bytes()
    too_many_elements = data.replace(b"K\x0cNt", b"J\xff\xff\xff\x7fNt")
    shape_past_storage = data.replace(b"K\x03K\x04\x86", b"K\x09K\x04\x86")
    for damaged in (too_many_elements, shape_past_storage, *(data[:size] for size in range(0, len(data), 5))):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            load(path, layer=0)
