from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.models.identity import identify_model
from steer_kernels.models.structure import get_blocks
from steer_kernels.values.model_info import ModelInfo
from steer_kernels.values.vector import FINAL
from tests.support.models import FAMILIES, LAYERS, WIDTH, compute_block_outputs, make_tiny_model
from tests.support.steering import (
    WRAPPERS,
    add_offsets,
    compute_logits,
    make_identity_model,
    make_random_ids,
    make_random_vector,
    snapshot_hooks,
)

IDS = make_random_ids()
VECTOR = make_random_vector()


@pytest.fixture(scope="module")
def model():
    return make_tiny_model()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_steered_and_strength_zero_changes_nothing(family, dtype):
    model = make_tiny_model(family, dtype)
    baseline = compute_logits(model, IDS)
    with add_offsets(model, VECTOR.offsets):
        expected = compute_logits(model, IDS)
    with sk.steer(model, VECTOR):
        steered = compute_logits(model, IDS)
    with sk.steer(model, VECTOR, 0):
        assert torch.equal(compute_logits(model, IDS), baseline)
    assert steered.dtype == baseline.dtype
    shift, error = (expected - baseline).norm(), (expected - steered).norm()
    assert shift > 0.05 * baseline.norm()
    assert error < (1e-5 if dtype == torch.float32 else 0.2) * shift


@given(
    layer=st.integers(0, LAYERS - 1),
    strength=st.floats(-4, 4),
    absolute=st.booleans(),
    seed=st.integers(0, 99),
)
def test_block_output_shifts_by_the_requested_offset(model, layer, strength, absolute, seed):
    vector, ids = make_random_vector([layer], seed), IDS[0].tolist()
    baseline = compute_block_outputs(model, ids)
    with sk.steer(model, vector, strength, absolute):
        steered = compute_block_outputs(model, ids)
    requested = strength * (vector.directions if absolute else vector.offsets)[layer]
    assert torch.equal(steered[:layer], baseline[:layer])
    assert_close(steered[layer], baseline[layer] + requested)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("depth", [1, 80])
def test_a_16_bit_model_gets_the_full_shift_at_any_layer_count(depth, dtype):
    model, ids = make_identity_model(depth, dtype), IDS[0].tolist()
    total = make_random_vector([0], width=256, scale=0.01 if dtype == torch.bfloat16 else 0.001).offsets[0]
    vector = sk.SteeringVector.from_offsets(dict.fromkeys(range(depth), total / depth))
    baseline = compute_block_outputs(model, ids)[-1].float()

    def compute_error():
        return ((compute_block_outputs(model, ids)[-1] - baseline - total).norm(dim=-1) / total.norm()).max()

    with sk.steer(model, vector):
        assert compute_error() < 0.1
    if depth > 1:
        with add_offsets(model, vector.offsets):
            assert compute_error() > 0.3  # what plain addition would lose


def test_no_remainder_leaks_from_a_pass_that_failed_into_the_next():
    model = make_tiny_model(dtype=torch.bfloat16)
    with sk.steer(model, make_random_vector([0, 3])):
        first = compute_logits(model, IDS)
        with get_blocks(model)[1].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            compute_logits(model, make_random_ids(3, 2))
        assert torch.equal(compute_logits(model, IDS), first)


def test_recorded_hidden_states_are_the_steered_ones(model):
    baseline = model(IDS, output_hidden_states=True).hidden_states  # installs transformers' own hooks first
    with sk.steer(model, VECTOR):
        steered = model(IDS, output_hidden_states=True).hidden_states
    assert_close(steered[2], baseline[2] + VECTOR.offsets[1])


def test_several_vectors_are_summed(model):
    other = make_random_vector([2, 3], seed=1)
    with sk.steer(model, [VECTOR, -2 * other], 0.5):
        batched = compute_logits(model, IDS)
    with sk.steer(model, VECTOR, 0.5), sk.steer(model, other, -1):
        assert_close(compute_logits(model, IDS), batched)
    with sk.steer(model, VECTOR / 2 - other):
        assert_close(compute_logits(model, IDS), batched)


@pytest.mark.parametrize("ablate", [False, True])
def test_each_row_gets_its_own_strength(model, ablate):
    ids, strengths = make_random_ids(3), torch.tensor([-1.0, 0.5, 2.0])
    with sk.steer(model, VECTOR, strengths, ablate=ablate):
        batched = compute_logits(model, ids)
    for row, strength in enumerate(strengths):
        with sk.steer(model, VECTOR, strength, ablate=ablate):
            assert_close(compute_logits(model, ids[row, None])[0], batched[row])


def test_strengths_follow_their_rows_through_beam_search(model):
    def run_beam_search(ids, strength):
        with sk.steer(model, VECTOR, strength):
            return model.generate(ids, attention_mask=torch.ones_like(ids), num_beams=3, max_new_tokens=4)

    assert torch.equal(
        run_beam_search(IDS, [2, -2]), torch.cat([run_beam_search(IDS[:1], 2), run_beam_search(IDS[1:], -2)])
    )


@pytest.mark.parametrize("fraction", [1.0, 0.25])
def test_ablation_removes_the_span_and_nothing_else(model, fraction):
    a, b, ids = make_random_vector([1]), make_random_vector([1], seed=1), IDS[0].tolist()
    baseline = compute_block_outputs(model, ids)[1]
    with sk.steer(model, [a, a + b, -a], fraction, ablate=True):
        ablated = compute_block_outputs(model, ids)[1]
    span = torch.stack([a.directions[1], b.directions[1]])
    assert_close(ablated[1:], (baseline - fraction * baseline @ torch.linalg.pinv(span) @ span)[1:])
    assert torch.equal(ablated[0], baseline[0])


@pytest.mark.parametrize(
    ("vector_layers", "layers", "expected"),
    [
        ("all", None, range(3, 8)),
        ("1..10", None, range(3, 8)),
        ("all", "all", range(10)),
        ("all", -1, [9]),
        ("0,5,9", None, [0, 5, 9]),
        ("5..10", None, range(5, 10)),
    ],
)
def test_a_vector_of_every_depth_is_ablated_in_the_middle_layers(vector_layers, layers, expected):
    vector = make_random_vector(range(10), model=ModelInfo(layer_count=10)).select(vector_layers)
    assert sk.Ablate(vector, layers=layers).hook_points == list(expected)


@pytest.mark.hub
def test_ablating_a_default_vector_leaves_the_model_fluent():
    from steer_kernels.models.loading import load_model, load_tokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = load_model(name, device="cpu"), load_tokenizer(name)
    vector = sk.train(model, tokenizer, sk.example_pairs("gloomy")[:8])
    text = "Bread is made from flour, water and yeast. The dough rises for an hour, and is then baked."
    ids = tokenizer(text, return_tensors="pt").input_ids
    with torch.no_grad():
        baseline = model(ids, labels=ids).loss
        with sk.steer(model, vector, ablate=True):
            assert 1 != (model(ids, labels=ids).loss - baseline).exp() < 1.5


@pytest.mark.parametrize("factor", [0, 5, -0.5])
def test_a_factor_scales_absolute_directions(model, factor):
    with sk.steer(model, factor * VECTOR, absolute=True):
        weighted = compute_logits(model, IDS)
    with sk.steer(model, VECTOR, factor, absolute=True):
        assert_close(weighted, compute_logits(model, IDS))


@given(level=st.none() | st.floats(0, 1), fraction=st.sampled_from([1, 0.5]), is_negated=st.booleans())
def test_a_cap_lowers_only_what_is_above_its_level(model, level, fraction, is_negated):
    ids = make_random_ids(1, 40)[0].tolist()
    baseline = compute_block_outputs(model, ids)[1]
    low, high = (baseline @ VECTOR.directions[1]).quantile(torch.tensor([0.2, 0.8])).tolist()
    vector = replace(VECTOR.select(1), levels={1: (low, high)})
    vector, low, high = (-vector, -high, -low) if is_negated else (vector, low, high)
    ceiling = low + (high - low) * (0.5 if level is None else level)
    with sk.steer(model, sk.Cap(vector, level, strength=fraction)):
        capped = compute_block_outputs(model, ids)[1]
    excess = baseline @ vector.directions[1] - ceiling
    above = (excess > 0) & (torch.arange(40) > 0)
    assert 0 < above.sum() < 39
    assert torch.equal(capped[~above], baseline[~above])
    assert_close(capped[above], (baseline - fraction * excess[:, None] * vector.directions[1])[above])


def test_a_cap_on_a_vector_without_levels_takes_a_raw_projection():
    unit = VECTOR.directions[1]
    assert_close(sk.Cap(VECTOR, 2)(torch.stack([5 * unit, -9 * unit]), 1), torch.stack([2 * unit, -9 * unit]))
    with pytest.raises(sk.InputError, match="no class means"):
        sk.Cap(VECTOR)


def test_a_zero_vector_has_nothing_to_ablate(model):
    baseline = compute_logits(model, IDS)
    with sk.steer(model, 0 * VECTOR, ablate=True):
        assert torch.equal(compute_logits(model, IDS), baseline)


@pytest.mark.parametrize("run", ["forward", "generate"])
def test_strengths_are_repeated_only_for_rows_that_generation_repeats(model, run):
    with (
        pytest.raises(sk.InputError, match="2 strengths were given for a batch of 4"),
        sk.steer(model, VECTOR, [1, 2]),
    ):
        getattr(model, run)(make_random_ids(4))


@pytest.mark.parametrize("positions", ["all", "answer"])
def test_drafting_with_the_first_layers_gives_the_same_text(positions):
    model = make_tiny_model()
    with sk.steer(model, make_random_vector([1, 3]), positions=positions):
        expected = model.generate(IDS[:1], max_new_tokens=6)
        assert torch.equal(model.generate(IDS[:1], max_new_tokens=6, assistant_early_exit=2), expected)
    assert model.config.num_hidden_layers == LAYERS


def test_edits_apply_in_the_order_given(model):
    a, b, ids = make_random_vector([1]), make_random_vector([1], seed=1), IDS[0].tolist()
    baseline, unit = compute_block_outputs(model, ids)[1, 1:], a.directions[1]

    def ablate_first(hidden):
        return hidden - (hidden @ unit)[:, None] * unit

    with sk.steer(model, [sk.Ablate(a), sk.Add(b, strength=2)]):
        assert_close(compute_block_outputs(model, ids)[1, 1:], ablate_first(baseline) + 2 * b.offsets[1])
    with sk.steer(model, [sk.Add(b, 4, absolute=True), b, sk.Ablate(a, 2)], strength=0.5):
        added = 2 * b.directions[1] + b.offsets[1] / 2
        assert_close(compute_block_outputs(model, ids)[1, 1:], ablate_first(baseline + added))


@given(shape=st.lists(st.integers(1, 3), max_size=4), strength=st.floats(-4, 4))
def test_an_edit_is_a_function_of_hidden_states_alone(shape, strength):
    hidden, unit = (
        torch.randn(*shape, WIDTH, generator=torch.Generator().manual_seed(0)),
        VECTOR.directions[2],
    )
    assert_close(sk.Add(VECTOR, strength)(hidden, layer=2), hidden + strength * VECTOR.offsets[2])
    assert_close(sk.Ablate(VECTOR.select(2))(hidden), hidden - (hidden @ unit)[..., None] * unit)
    assert sk.Add(VECTOR)(hidden.bfloat16(), 1).dtype == torch.bfloat16
    with pytest.raises(sk.InputError, match=r"one of the edit's, \[1, 2\]"):
        sk.Add(VECTOR)(hidden)


@pytest.mark.parametrize(
    ("family", "config"),
    [("llama", {}), ("gpt2", {}), ("opt", {"word_embed_proj_dim": 16, "do_layer_norm_before": False})],
)
def test_an_embedding_vector_is_added_after_the_final_norm(family, config):
    model = make_tiny_model(family, **config)
    head = model.get_output_embeddings().weight
    vector = make_random_vector([FINAL], width=head.shape[1], space="embedding")
    baseline, shift = compute_logits(model, IDS), head @ vector.offsets[FINAL]
    with sk.steer(model, vector, 2):
        assert_close(compute_logits(model, IDS), baseline + 2 * shift)
    with sk.steer(model, vector, positions="answer", prompt_length=IDS.shape[1]):
        assert_close(
            compute_logits(model, IDS, logits_to_keep=2), baseline[:, -2:] + torch.stack([0 * shift, shift])
        )


@pytest.mark.parametrize("positions", ["all", "answer"])
def test_hooks_are_removed_after_an_exception(model, positions):
    baseline, before = compute_logits(model, IDS), snapshot_hooks(model)
    with pytest.raises(KeyError), sk.steer(model, VECTOR, positions=positions):
        raise KeyError
    assert snapshot_hooks(model) == before
    assert torch.equal(compute_logits(model, IDS), baseline)


def test_gradients_pass_through_steering():
    model = make_tiny_model(dtype=torch.bfloat16)
    with sk.steer(model, VECTOR):
        model(IDS, labels=IDS).loss.backward()
    assert model.get_input_embeddings().weight.grad.norm() > 0


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_wrapped_models_match_the_unwrapped_model(model, wrap, tmp_path):
    vectors = [
        make_random_vector(model=identify_model(model)),
        make_random_vector([FINAL], space="embedding"),
    ]
    wrapped = wrap(make_tiny_model(), tmp_path)
    baseline = compute_logits(wrapped, IDS)  # a compiled model ignores hooks that come after this call
    before = snapshot_hooks(wrapped)

    def compute_results(model):
        with sk.steer(model, vectors, [1, -1], positions="answer"):
            generated = model.generate(input_ids=IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=4)
            return compute_logits(model, IDS), generated

    assert_close(compute_results(wrapped), compute_results(model))
    assert snapshot_hooks(wrapped) == before
    assert torch.equal(compute_logits(wrapped, IDS), baseline)


def test_a_block_that_never_runs_is_an_error():
    model = make_tiny_model("opt", layerdrop=1.0).train()
    with pytest.raises(sk.InputError, match="did not call block 1"), sk.steer(model, VECTOR):
        model(IDS)


@pytest.mark.parametrize("sample", [False, True])
def test_fp16_overflow_names_the_layer_and_suggests_bf16(sample):
    model = make_tiny_model(dtype=torch.float16)
    with (
        pytest.raises(sk.InputError, match=r"layer 2 overflowed.*bf16"),
        sk.steer(model, make_random_vector([2]), 1e6),
    ):
        model.generate(IDS[:1], max_new_tokens=2, do_sample=sample)


@pytest.mark.parametrize(
    ("vector", "options", "message"),
    [
        (make_random_vector(width=WIDTH + 1), {}, "width 33"),
        (make_random_vector([LAYERS]), {}, "layer 4 is out of range"),
        (make_random_vector([FINAL], space="unembedding"), {}, "to_steering"),
        (torch.ones(WIDTH), {}, "expected a SteeringVector"),
        ([], {}, "no steering vector"),
        (VECTOR, {"strength": float("nan")}, "finite number"),
        (VECTOR, {"strength": "2"}, "finite number"),
        (VECTOR, {"strength": []}, "no strength"),
        (VECTOR, {"strength": 1e40}, "too large"),
        (VECTOR, {"strength": [1, 2, 3]}, "3 strengths were given for a batch of 2"),
        (replace(VECTOR, removal_only=True), {}, "projected out, not added"),
        (sk.Add(VECTOR), {"ablate": True}, "for bare vectors"),
        (sk.Add(VECTOR, [1, 2, 3]), {"strength": [1, 2]}, "different sizes"),
        (VECTOR, {"positions": "last"}, "positions must be"),
        (VECTOR, {"prompt_length": 3}, "applies only"),
        (VECTOR, {"positions": "answer", "prompt_length": 0}, "at least 1"),
        (VECTOR, {"ablate": True, "absolute": True}, "does not apply"),
    ],
)
def test_invalid_input_is_rejected(model, vector, options, message):
    before = snapshot_hooks(model)
    with pytest.raises(sk.InputError, match=message), sk.steer(model, vector, **options):
        model(IDS)
    assert snapshot_hooks(model) == before


def test_a_vector_from_another_model_is_rejected(model):
    with pytest.raises(sk.InputError, match="another model"):
        sk.steer(model, make_random_vector(model=identify_model(make_tiny_model(seed=1)))).__enter__()
