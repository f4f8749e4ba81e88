"""The plug-in's validation and arithmetic, without vLLM. `engine/` tests them inside it."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import steer_kernels as sk
from steer_kernels.models.structure import get_blocks
from steer_kernels.serving.editor import BatchEditor, PlannedSteering
from steer_kernels.serving.options import ServingOptions, get_steered_range
from steer_kernels.serving.planning import EditPlanner
from steer_kernels.serving.schema import parse_steering
from steer_kernels.values.model_info import ModelInfo
from tests.support.models import LAYERS, WIDTH, make_tiny_model
from tests.support.serving import compute_steered_logits, save_vectors
from tests.support.steering import compute_logits, make_random_ids, make_random_vector

NAMES, FRACTIONS = st.sampled_from(["calm", "tuned"]), st.integers(0, 8).map(lambda value: value / 4)
NUMBERS = st.integers(-8, 8).map(lambda value: value / 4)
EDITS = st.one_of(
    st.fixed_dictionaries(
        {"add": NAMES, "strength": NUMBERS},
        optional={"absolute": st.booleans(), "preserve_norm": st.booleans(), "layers": st.just([1])},
    ),
    st.fixed_dictionaries({"ablate": NAMES, "strength": FRACTIONS}, optional={"layers": st.just("all")}),
    st.fixed_dictionaries({"cap": NAMES, "strength": FRACTIONS, "level": NUMBERS}),
)
DOCUMENTS = st.fixed_dictionaries(
    {"edits": st.lists(EDITS, min_size=1, max_size=4)},
    optional={"positions": st.sampled_from(["answer", "prompt"])},
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vectors")
    return directory, save_vectors(directory, WIDTH)


def create_planner(paths, dtype=torch.float32, **options):
    return EditPlanner(ServingOptions(vectors=paths, **options), LAYERS, WIDTH, dtype)


def plan_steering(planner, document, prompt_length=1):
    steering = parse_steering(document)
    terms = planner.plan_terms(steering.edits)
    position_range = get_steered_range(steering.positions, prompt_length)
    return None if terms is None else PlannedSteering(terms.tobytes(), *position_range)


def make_batch(slots, length, padding=0):
    """The fields of vLLM's `InputBatch` that the editor reads, for requests of `length` tokens each."""
    return SimpleNamespace(
        idx_mapping=torch.tensor(slots),
        idx_mapping_np=np.array(slots),
        num_reqs=len(slots),
        query_start_loc=length * torch.arange(len(slots) + 1, dtype=torch.int32),
        num_tokens_after_padding=length * len(slots) + padding,
    )


def test_each_row_equals_steer_while_slots_are_reused(saved):
    (directory, vectors), model, reference = saved, make_tiny_model(), make_tiny_model()
    planner, ids = create_planner(directory, removal_layers="all"), make_random_ids(3, 6)
    editor = BatchEditor(planner, 3, torch.arange(6).repeat(3), torch.float32)
    for layer in planner.layers:
        editor.add_hook(get_blocks(model)[layer], layer)

    @given(st.lists(st.none() | DOCUMENTS, min_size=2, max_size=2), st.permutations(range(3)))
    def check_batch(documents, slots):
        steerings = [document and plan_steering(planner, document, 4) for document in documents]
        editor.assign_slots(dict(zip(slots, steerings, strict=False)))
        editor.prepare_batch(make_batch(slots[:2], 6, padding=6))
        for row, actual, document in zip(ids, compute_logits(model, ids), [*documents, None], strict=True):
            expected = compute_steered_logits(reference, vectors, document, row.tolist(), 4)
            torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)

    check_batch()


def test_bfloat16_carries_additions_that_rounding_loses(tmp_path):
    """At 256 the spacing is 2, so no layer's 0.75 survives alone. The second pass starts afresh."""
    sk.SteeringVector.from_offsets({k: torch.full((WIDTH,), 0.75) for k in range(3)}).save(
        tmp_path / "v.safetensors"
    )
    planner = create_planner(tmp_path, torch.bfloat16)
    editor, blocks = BatchEditor(planner, 1, torch.arange(2), torch.bfloat16), torch.nn.Sequential()
    for layer in planner.layers:
        editor.add_hook(blocks.append(torch.nn.Identity())[layer], layer)
    editor.assign_slots({0: plan_steering(planner, {"edits": [{"add": "v"}]})})
    for _ in range(5):
        editor.prepare_batch(make_batch([0], 2))
        assert blocks(torch.full((2, WIDTH), 256, dtype=torch.bfloat16)).eq(258).all()


def test_equal_steering_has_equal_terms(saved):
    planner = create_planner(saved[0])
    expected = plan_steering(planner, {"edits": [{"add": "calm"}]})
    text = (
        '{"positions": "all", "edits": [{"cap": "calm", "strength": 0}, {"layers": [3, 1], "add": "calm"}]}'
    )
    assert plan_steering(planner, text) == expected
    assert plan_steering(planner, {"edits": [{"add": "calm", "strength": 1.001}]}) != expected
    assert plan_steering(planner, {"edits": [{"add": "calm", "strength": -0.0}]}) is None
    assert plan_steering(planner, {"edits": []}) is None


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({}, 'edits.0: expected exactly one of "add"'),
        ({"add": "calm", "cap": "calm"}, "exactly one"),
        ({"add": "../calm", "strength": 0}, r"unknown vector '../calm'; expected one of \['calm', 'tuned'\]"),
        ({"add": "calm", "strenght": 2}, "edits.0.strenght: Extra inputs"),
        ({"add": "calm", "strength": "2"}, "edits.0.strength: .* number, got '2'"),
        ({"add": "calm", "strength": True}, "number, got True"),
        ({"add": "calm", "strength": float("nan")}, "edits.0.strength"),
        ({"add": "calm", "strength": 10**400}, "edits.0.strength"),
        ({"add": "calm", "strength": 1e4}, r"the limit for the model's dtype is 1.64e\+04"),
        ({"cap": "calm", "level": -1e5}, "a higher level"),
        ({"add": "calm", "level": 1}, '"level" applies only'),
        ({"ablate": "calm", "absolute": True}, "apply only"),
        ({"ablate": "calm", "strength": -1}, "from 0 to 2, got -1"),
        ({"cap": "tuned"}, "Cap needs `level`"),
        ({"add": "calm", "layers": 2}, "layer 2 is not among"),
        ({"ablate": "calm", "layers": "0..999999999"}, "999999998"),
        ({"ablate": "calm", "layers": "all"}, "edits only layers 1..4, not 0; .* removal_layers"),
        ({"add": "x" * 10_000}, "unknown vector"),
        ({"x" * 10_000: 1}, "Extra inputs"),
        ({"add": "x" * 20_000}, "the limit is 16,384"),
        ({"add": {1, 2}}, "JSON values"),
    ],
)
def test_invalid_edit_is_rejected_briefly(saved, edit, message):
    with pytest.raises(sk.InputError, match=message) as error:
        plan_steering(create_planner(saved[0], torch.float16), {"edits": [edit]})
    assert len(str(error.value)) < 300


def test_arbitrary_json_is_planned_or_rejected(saved):
    planner = create_planner(saved[0])
    scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | NAMES
    values = scalars | st.lists(scalars, max_size=2)
    keys = st.sampled_from(["add", "ablate", "cap", "strength", "layers", "level"])

    @given(st.sampled_from(["add", "ablate", "cap"]), st.dictionaries(keys, values, max_size=2))
    def check_edit(kind, fields):
        try:
            terms = planner.plan_terms(parse_steering({"edits": [{kind: "calm"} | fields]}).edits)
        except sk.InputError:
            return
        assert terms is None or (
            np.isfinite(terms[..., :4]).all() and terms[..., 0].max() < len(planner.axes)
        )

    check_edit()


@pytest.mark.parametrize(
    ("vector", "message"),
    [
        (make_random_vector(site="mlp"), "supports only the residual stream"),
        (make_random_vector(["final"], space="embedding"), 'got space="embedding"'),
        (make_random_vector(width=16), "width 16"),
        (make_random_vector([4]), "4"),
        (replace(make_random_vector(), model=ModelInfo(layer_count=6)), "another model.*6 layers"),
    ],
)
def test_vector_that_cannot_be_honoured_is_rejected(tmp_path, vector, message):
    vector.save(tmp_path / "v.safetensors")
    with pytest.raises(sk.InputError, match=f"cannot serve the vector 'v': .*{message}"):
        create_planner(tmp_path)


def test_vectors_with_one_name_are_rejected(tmp_path):
    for name in ("v.safetensors", "v.gguf"):
        make_random_vector().save(tmp_path / name)
    with pytest.raises(sk.InputError, match="distinct names"):
        create_planner(tmp_path)
