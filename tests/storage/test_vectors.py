import json
import os
import struct
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file

import steer_kernels as sk
from steer_kernels import FileWarning, InputError, load
from steer_kernels.storage.formats import detect_file_kind
from steer_kernels.storage.headers import VectorHeader
from steer_kernels.storage.reading import MAX_VECTOR_BYTES
from steer_kernels.values.model_info import ModelInfo
from steer_kernels.values.vector import FINAL
from tests.support.files import SAMPLES, assert_same_vector, finish_gguf, make_full_vector, make_random_vector

pytestmark = pytest.mark.filterwarnings("ignore:Ster will refuse")

FORMATS = ("safetensors", "gguf", "json")
STER = {
    "schema_version": 1,
    "product": "ster",
    "model": "owner/name",
    "model_revision": None,
    "trait_name": "calm",
    "method": "caa",
    "hidden_size": 2,
    "vectors": [
        {"layer": 0, "values": [1, 0], "train_margin": 3.0, "train_accuracy": 0.5},
        {"layer": 2, "values": [0.0, -1.0], "train_margin": 5.0, "train_accuracy": 1.0},
    ],
    "metadata": {},
}


def load_ster(directory, **changes):
    (directory / "v.json").write_text(json.dumps(STER | changes))
    return load(directory / "v.json")


def write_foreign_gguf(directory, tensors, architecture="controlvector", keys=()):
    writer = gguf.GGUFWriter(directory / "v.gguf", architecture)
    writer.add_string("controlvector.model_hint", "mistral")
    writer.add_array("other", [1, 2, 3])
    for key, value in dict(keys).items():
        writer.add_string(key, value)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    finish_gguf(writer)
    return directory / "v.gguf"


@pytest.mark.parametrize("suffix", FORMATS)
def test_round_trip_keeps_every_field_and_is_deterministic(tmp_path, suffix):
    first, second = tmp_path / f"a.{suffix}", tmp_path / f"b.{suffix.upper()}"
    make_full_vector().save(first)
    load(first).save(str(second))
    assert_same_vector(load(second), make_full_vector())
    assert first.read_bytes() == second.read_bytes()
    assert detect_file_kind(first) == "vector"


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("version", range(1, VectorHeader().version + 1))
def test_sample_of_every_version_loads_completely(version, suffix):
    assert_same_vector(load(SAMPLES / f"vector-v{version}.{suffix}"), make_full_vector(version))


def test_sample_of_another_site_loads_completely():
    expected = replace(make_full_vector(4), site="heads")
    assert_same_vector(load(SAMPLES / "heads-vector-v4.safetensors"), expected)


@given(
    st.sets(st.integers(1, 200), min_size=1), st.integers(1, 70), st.sampled_from(FORMATS), st.integers(-9, 9)
)
def test_round_trip_keeps_offsets(tmp_path_factory, layers, width, suffix, exponent):
    vector, path = (
        make_random_vector(layers, width) * 10.0**exponent,
        tmp_path_factory.getbasetemp() / f"v.{suffix}",
    )
    vector.save(path)
    loaded = load(path)
    torch.testing.assert_close(loaded.offsets, vector.offsets, rtol=3e-7, atol=0)
    assert (loaded.model, loaded.trait, loaded.margins) == (vector.model, None, {})


def test_only_native_format_holds_embedding_space(tmp_path):
    vector = make_random_vector([FINAL], space="embedding")
    vector.save(tmp_path / "v.safetensors")
    assert_same_vector(load(tmp_path / "v.safetensors"), vector)
    for name in ("v.gguf", "v.json"):
        with pytest.raises(InputError, match="final norm"):
            vector.save(tmp_path / name)


def test_rejected_save_leaves_no_file(tmp_path):
    with pytest.raises(InputError, match=r"must end in \.safetensors"):
        make_random_vector().save(tmp_path / "v.pt")
    with pytest.raises(InputError, match="must be JSON"):
        make_random_vector(options={"f": print}).save(tmp_path / "v.gguf")
    with pytest.raises(InputError, match="cannot hold layer 0"):
        make_random_vector([0]).save(tmp_path / "v.gguf")
    for factor in (0, 1e-60):
        with pytest.raises(InputError, match="the vector is zero"):
            (factor * make_random_vector()).save(tmp_path / "v.gguf")
    assert not list(tmp_path.iterdir())


def test_vector_replaces_only_a_vector(tmp_path):
    (tmp_path / "pairs.json").write_text(json.dumps([{"positive": "a", "negative": "b"}]))
    (tmp_path / "adapter.json").write_text(json.dumps({"product": "ster", "rank": 8}))
    (tmp_path / "config.json").write_text(json.dumps({"hidden_size": 8}))
    (tmp_path / "acts.safetensors").write_bytes((SAMPLES / "activations-v1.safetensors").read_bytes())
    save_file({"weight": torch.ones(2)}, tmp_path / "model.safetensors")
    write_foreign_gguf(tmp_path, {"token_embd.weight": np.float32([1])}, "llama")
    torch.save(torch.ones(2), tmp_path / "renamed.safetensors")
    (tmp_path / "notes.gguf").write_text("notes")
    for path in list(tmp_path.iterdir()):
        before = path.read_bytes()
        with pytest.raises(InputError, match="holds something other than a vector"):
            make_full_vector().save(path)
        assert path.read_bytes() == before
    for suffix in FORMATS:
        data = (SAMPLES / f"vector-v1.{suffix}").read_bytes()
        for old in (data, data[:300], b""):
            (tmp_path / f"old.{suffix}").write_bytes(old)
            make_full_vector().save(tmp_path / f"old.{suffix}")
            assert_same_vector(load(tmp_path / f"old.{suffix}"), make_full_vector())


def test_gguf_omits_layer_zero_without_rescaling(tmp_path):
    vector = make_random_vector([0, 1, 3], model=make_full_vector().model)
    with pytest.warns(FileWarning, match="layer 0 was left out"):
        vector.save(tmp_path / "v.gguf")
    reader = gguf.GGUFReader(tmp_path / "v.gguf")
    assert {t.name: t.data.tolist() for t in reader.tensors} == {
        f"direction.{layer}": vector.offsets[layer].tolist() for layer in (1, 3)
    }
    keys = ("general.architecture", "controlvector.model_hint", "controlvector.layer_count")
    assert [reader.fields[key].contents() for key in keys] == ["controlvector", "llama", 2]


def test_foreign_gguf_tensors_are_offsets(tmp_path):
    tensors = {"direction.5": np.float32([3, 4]), "direction.2": np.float32([0, 0])}
    vector = load(write_foreign_gguf(tmp_path, tensors))
    assert (vector.lengths, vector.model.model_type) == ({5: 5.0}, "mistral")
    torch.testing.assert_close(vector.offsets[5], torch.tensor([3.0, 4.0]))
    with pytest.warns(FileWarning, match="direction.0"):
        assert load(write_foreign_gguf(tmp_path, {"direction.0": np.float32([1, 0])})).layers == (0,)


@pytest.mark.parametrize(
    ("tensors", "architecture", "message"),
    [
        ({"token_embd.weight": np.float32([1])}, "llama", "not a control vector"),
        ({"weight": np.float32([1])}, "controlvector", "named direction.N"),
        ({"direction.1": np.float16([1])}, "controlvector", "is F16"),
        ({"direction.1": np.float32([[1, 2]])}, "controlvector", "one-dimensional"),
        ({"direction.1": np.float32([np.nan])}, "controlvector", "not finite"),
        ({"direction.1": np.float32([1]), "direction.01": np.float32([1])}, "controlvector", "twice"),
        ({}, "controlvector", "no tensors"),
    ],
)
def test_invalid_gguf_is_rejected(tmp_path, tensors, architecture, message):
    with pytest.raises(InputError, match=message):
        load(write_foreign_gguf(tmp_path, tensors, architecture))


@pytest.mark.parametrize("family", ["nemotron_h", "nemotron_h_moe", "gemma3n", "gemma3n_text", "plamo2"])
def test_gguf_is_rejected_for_incompatible_families(tmp_path, family):
    with pytest.raises(InputError, match=r"llama\.cpp .* would not steer as it does here.*bake"):
        make_random_vector(model=ModelInfo(model_type=family)).save(tmp_path / "v.gguf")
    assert not list(tmp_path.iterdir())
    for relative in ("nemotron", "gemma3", "plamo3"):
        make_random_vector(model=ModelInfo(model_type=relative)).save(tmp_path / "v.gguf")


def test_removal_only_vector_is_never_added(tmp_path):
    tensors = {"direction.1": np.float32([3, 4])}
    load(write_foreign_gguf(tmp_path, tensors, keys={"glp.mode": "project"})).save(tmp_path / "v.safetensors")
    vector = 2 * load(tmp_path / "v.safetensors").select(1)
    assert sk.Ablate(vector)(torch.tensor([[[1.0, 1.0], [3.0, 4.0]]]))[0, 1].abs().max() < 1e-6
    for call in (
        lambda: sk.Add(vector),
        lambda: make_random_vector(width=2) - vector,
        lambda: vector.save(tmp_path / "again.gguf"),
        lambda: vector.save(tmp_path / "again.json"),
    ):
        with pytest.raises(InputError, match="marked to be projected out"):
            call()
    assert not load(write_foreign_gguf(tmp_path, tensors, keys={"glp.mode": "add"})).removal_only
    with pytest.raises(InputError, match='mode "rotate"'):
        load(write_foreign_gguf(tmp_path, tensors, keys={"glp.mode": "rotate"}))


def test_gguf_adapter_is_rejected(tmp_path):
    with pytest.raises(InputError, match="is a LoRA adapter"):
        load(write_foreign_gguf(tmp_path, {}, "llama", {"general.type": "adapter"}))


def test_save_records_model_id_for_ster(tmp_path):
    with pytest.warns(FileWarning, match="Ster will refuse .* model= in save"):
        make_random_vector().save(tmp_path / "v.json")
    for name, revision in [("owner/name", "0123abc"), ("other/name", None)]:
        make_full_vector().save(tmp_path / "v.json", model=name)
        document = json.loads((tmp_path / "v.json").read_text())
        assert (document["model"], document["model_revision"]) == (name, revision)
        assert load(tmp_path / "v.json").model.fingerprint == make_full_vector().model.fingerprint


def test_damaged_array_length_does_not_hang_gguf_reader(tmp_path):
    path = write_foreign_gguf(tmp_path, {"direction.1": np.float32([1])})
    path.write_bytes(path.read_bytes().replace(struct.pack("<Qi", 3, 1), struct.pack("<Qi", 2**60, 1)))
    with pytest.raises(InputError, match="truncated"):
        load(path)


def test_json_output_follows_ster_schema(tmp_path):
    make_random_vector().save(tmp_path / "v.json")
    document = json.loads((tmp_path / "v.json").read_text(), parse_constant=pytest.fail)
    for actual, expected in [
        (document, STER | {"precision": None, "chat_template": None}),
        (document["vectors"][0], STER["vectors"][1]),
    ]:
        assert {key: type(value) for key, value in actual.items()} == {
            k: type(v) for k, v in expected.items()
        }
    assert {type(value) for value in document["metadata"].values()} == {str}
    assert np.linalg.norm(document["vectors"][0]["values"]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("template", "chat", "templated", "written"),
    [("applied", True, True, "applied"), ("off", False, False, "off"), ("absent", None, False, "off")],
)
@pytest.mark.parametrize(
    ("precision", "dtype"), [("f32", "float32"), ("f16", "float16"), ("bf16", "bfloat16")]
)
def test_ster_template_and_precision_round_trip(
    tmp_path, template, chat, templated, written, precision, dtype
):
    vector = load_ster(tmp_path, chat_template=template, precision=precision)
    assert (vector.encoding.chat, vector.encoding.templated, vector.model.dtype) == (chat, templated, dtype)
    vector.save(tmp_path / "v.json")
    document = json.loads((tmp_path / "v.json").read_text())
    assert (document["chat_template"], document["precision"]) == (written, precision)
    assert load(tmp_path / "v.json").encoding == vector.encoding


def test_ster_file_adds_one_gap(tmp_path):
    vector = load_ster(tmp_path, chat_template="applied", precision="f32")
    assert (vector.lengths, vector.accuracies) == ({0: 1.5, 2: 2.5}, {0: 0.5, 2: 1.0})
    assert vector.select(2).lengths == {2: 5.0}
    assert (vector.model.id, vector.trait, vector.encoding.templated) == ("owner/name", "calm", True)


@pytest.mark.parametrize(("values", "margin"), [([3, 4], 2.0), ([0, 1], 0.0)])
def test_ster_values_without_valid_margins_are_offsets(tmp_path, values, margin):
    vector = load_ster(tmp_path, vectors=[{"layer": 1, "values": values, "train_margin": margin}])
    assert vector.offsets[1].tolist() == pytest.approx(values)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"schema_version": 2}, "schema version 2"),
        ({"product": "other"}, "not a steering vector"),
        ({"hidden_size": 3}, "has 2 values, but hidden_size is 3"),
        ({"vectors": []}, "at least one layer"),
        ({"vectors": STER["vectors"] * 2}, "appears twice"),
        ({"vectors": [{"layer": 1, "values": ["a", 1]}]}, '"values" cannot be "a"'),
        ({"vectors": [{"layer": -1, "values": [0, 1]}]}, "no layer -1"),
        ({"vectors": [{"values": [0, 1]}]}, '"layer" is missing'),
        ({"model": 7}, '"model" cannot be 7'),
    ],
)
def test_invalid_ster_json_is_rejected(tmp_path, changes, message):
    with pytest.raises(InputError, match=f"v.json.*{message}"):
        load_ster(tmp_path, **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 99}, "format version 99.*upgrade"),
        ({"kind": "activations"}, "holds activations, not a steering vector"),
        ({"width": 5}, "does not describe"),
        ({"layers": [{"layer": 1}]}, '"length" is missing'),
        ({"model": {"fingerprint": ["a"]}}, '"fingerprint" cannot be'),
        ({"candidates": [{}]}, '"layer" is missing'),
    ],
)
def test_newer_or_damaged_header_is_rejected(tmp_path, changes, message):
    with safe_open(SAMPLES / "vector-v1.safetensors", "pt") as sample:
        header = json.loads(sample.metadata()["steer_kernels"]) | changes
        tensors = {"directions": sample.get_tensor("directions")}
    save_file(tensors, tmp_path / "v.safetensors", {"steer_kernels": json.dumps(header)})
    with pytest.raises(InputError, match=message):
        load(tmp_path / "v.safetensors")


@pytest.mark.parametrize("suffix", FORMATS)
def test_damaged_file_loads_or_raises_input_error(tmp_path, suffix):
    path = tmp_path / f"v.{suffix}"
    make_random_vector(trait="calm").save(path)
    data = path.read_bytes().rstrip(b"\n")
    for index in range(0, len(data), 7):
        path.write_bytes(data[:index])
        with pytest.raises(InputError, match=path.name):
            load(path)
        path.write_bytes(data[:index] + b"9" + data[index + 1 :])
        try:
            assert load(path).width  # no format has a checksum, so a changed value still opens
        except InputError as error:
            assert path.name in str(error)


def test_pickle_is_rejected_under_every_suffix(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    for suffix in (*FORMATS, "pt"):
        torch.save(Payload(), tmp_path / f"v.{suffix}")
        with pytest.raises(InputError, match="not"):
            load(tmp_path / f"v.{suffix}")
    assert not (tmp_path / "ran").exists()


def test_content_selects_the_reader(tmp_path):
    for suffix in ("gguf", "safetensors"):
        (tmp_path / "download").write_bytes((SAMPLES / f"vector-v1.{suffix}").read_bytes())
        assert_same_vector(load(tmp_path / "download"), make_full_vector(1))
    (tmp_path / "pairs.json").write_text(json.dumps([{"positive": '"hidden_size": 1', "negative": "b"}]))
    assert detect_file_kind(tmp_path / "pairs.json") == "text"


@pytest.mark.parametrize("suffix", ["gguf", "json"])
def test_oversized_file_is_rejected_without_reading(tmp_path, suffix):
    make_full_vector().save(tmp_path / f"v.{suffix}")
    os.truncate(tmp_path / f"v.{suffix}", MAX_VECTOR_BYTES + 1)
    with pytest.raises(InputError, match="more than 256 MiB"):
        load(tmp_path / f"v.{suffix}")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("fields", "row_fields", "selected_length", "removal_layers"),
    [
        ({"method": "caa", "model": {"layer_count": 10}}, {}, 10, range(3, 8)),
        ({"method": "other", "model": {"layer_count": 10}}, {"margin": 2.0}, 10, range(3, 8)),
        ({"method": "tune", "model": {"layer_count": 12}}, {}, 1, range(10)),
        ({"method": "sum"}, {}, 1, range(10)),
        ({"options": {"mode": "project"}, "model": {"layer_count": 10}}, {}, 1, range(10)),
    ],
)
def test_migration_keeps_behaviour(tmp_path, version, fields, row_fields, selected_length, removal_layers):
    rows = [{"layer": layer, "length": 1.0} | row_fields for layer in range(10)]
    header = {"kind": "vector", "version": version, "width": 10, "layers": rows} | fields
    save_file(
        {"directions": torch.eye(10)},
        path := tmp_path / "v.safetensors",
        {"steer_kernels": json.dumps(header)},
    )
    migrated = load(path)
    migrated.save(path)
    for vector in (migrated, load(path)):
        assert vector.select(4).lengths == {4: selected_length}
        assert vector.removal_layers == tuple(removal_layers)
        assert vector.removal_only == ("options" in fields)


@pytest.mark.parametrize("suffix", FORMATS)
def test_for_any_model_is_not_saved_and_keeps_the_record(tmp_path, suffix):
    make_full_vector().for_any_model().save(tmp_path / f"v.{suffix}")
    assert_same_vector(load(tmp_path / f"v.{suffix}"), make_full_vector())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *(
            (f"v.{suffix}", "version https://git-lfs.github.com/spec/v1\n", "LFS")
            for suffix in ("pt", "gguf")
        ),
        ("v.json", "\n", "is empty"),
    ],
)
def test_placeholder_file_is_identified(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        load(tmp_path / name)
