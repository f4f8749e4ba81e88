"""`Transform` and `Add(preserve_norm=True)`. test_sites.py compares both with plain hooks at every site."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.steering.edits import plan_changes
from steer_kernels.steering.table import EditTable, Program, apply_edits
from tests.support.models import WIDTH, make_tiny_model, make_tiny_tokenizer
from tests.support.plain_hooks import hook_site, restrict_to_tokens
from tests.support.steering import compute_logits, make_random_ids, make_random_vector

IDS, VECTOR = make_random_ids(), make_random_vector([1])


@pytest.fixture(scope="module")
def model():
    return make_tiny_model()


@pytest.mark.parametrize("site", ["residual", "heads"])
def test_gradients_reach_the_function_and_the_layers_below_it(model, site):
    weight = torch.eye(WIDTH).roll(1, 0).requires_grad_()
    parameters = [weight, model.get_input_embeddings().weight]

    def multiply(hidden, layer):
        return (hidden @ weight).tanh()

    with sk.steer(model, sk.Transform(multiply, "1..3", site)):
        actual = torch.autograd.grad(model(IDS, labels=IDS).loss, parameters)
    with hook_site(model, site, [1, 2], multiply):
        assert_close(actual, torch.autograd.grad(model(IDS, labels=IDS).loss, parameters))
    assert all(gradient.any() for gradient in actual)


def test_a_function_that_writes_to_its_argument_changes_only_the_selected_tokens(model):
    mask = [False, True, True, False, False, True, False]
    with sk.steer(model, sk.Transform(lambda hidden, _: hidden.neg_(), -3), positions=torch.tensor(mask)):
        actual = compute_logits(model, IDS)
    with hook_site(model, "residual", [1], restrict_to_tokens(lambda hidden, _: -hidden, mask)):
        assert_close(actual, compute_logits(model, IDS))


def test_non_finite_results_do_not_reach_unsteered_rows_or_tokens(model):
    edit, baseline = sk.Transform(lambda hidden, _: hidden / 0, 1), compute_logits(model, IDS)
    with sk.steer(model, edit, [0, 1]):
        assert torch.equal(compute_logits(model, IDS)[0], baseline[0])
    with sk.steer(model, edit, positions=torch.zeros(7, dtype=torch.bool)):
        assert torch.equal(compute_logits(model, IDS), baseline)


def test_a_16_bit_model_passes_fp32_to_the_function_and_keeps_its_dtype():
    model, dtypes = make_tiny_model(dtype=torch.bfloat16), []
    with sk.steer(model, sk.Transform(lambda hidden, _: dtypes.append(hidden.dtype) or hidden + 1, [1, 2])):
        assert compute_logits(model, IDS).dtype == torch.bfloat16
    assert dtypes == [torch.float32] * 2


def test_generate_gives_each_prompt_its_own_edit(model):
    call = (model, make_tiny_tokenizer(), ["The sea", "A", "The sea"])
    vector = 4 * VECTOR
    adding = sk.Transform(lambda hidden, layer: hidden + vector.offsets[layer], 1)
    actual, expected = (
        sk.generate(*call, [first, -vector, None], per_prompt=True, max_new_tokens=4)
        for first in (adding, vector)
    )
    assert actual == expected
    assert actual[0].text != actual[2].text


def test_a_transform_is_a_function_at_explicit_layers():
    assert sk.Transform(torch.add, iter([3, 5]), strength=0.5)(torch.ones(2), layer=5).tolist() == [3.5] * 2
    with pytest.raises(sk.InputError, match="only by a model"):
        sk.Transform(torch.add, "all")(torch.ones(2), layer=5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((VECTOR, 1), "must be callable"),
        ((torch.add, 4), "out of range"),
        ((torch.add, None), "layers must be"),
        ((torch.add, 1, "norm"), "site must be"),
        ((lambda hidden, _: None, 1), r"shape \[2, 7, 32\], got NoneType at layer 1"),
        ((lambda hidden, _: hidden[0], 1), r"got shape \[7, 32\]"),
    ],
)
def test_an_invalid_transform_is_rejected(model, arguments, message):
    with pytest.raises(sk.InputError, match=message), sk.steer(model, sk.Transform(*arguments)):
        compute_logits(model, IDS)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(seed=st.integers(0, 99), strength=st.floats(-1e3, 1e3), exponent=st.integers(-6, 6))
def test_preserve_norm_keeps_the_norm_and_the_direction_of_the_sum(seed, strength, exponent):
    hidden = 10.0**exponent * torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(seed))
    edit, ones = sk.Add(VECTOR, strength, preserve_norm=True), torch.ones(3, dtype=torch.long)
    table = EditTable.from_programs([Program(plan_changes([edit]))], 2, WIDTH).select_point(1)
    for edited in (edit(hidden), apply_edits(hidden, table, ones, ones)[0]):
        assert_close(edited.norm(dim=1), hidden.norm(dim=1), rtol=1e-5, atol=0)
        total = hidden + strength * VECTOR.offsets[1]
        assert_close(edited / hidden.norm(dim=1, keepdim=True), total / total.norm(dim=1, keepdim=True))


def test_bake_rejects_what_no_weights_can_apply(model, tmp_path):
    for edit in (sk.Add(VECTOR, preserve_norm=True), sk.Transform(torch.add, 1)):
        with pytest.raises(sk.InputError, match="use `steer`"):
            sk.bake(model, make_tiny_tokenizer(), [VECTOR, edit], tmp_path / "adapter")


def test_preserve_norm_is_finite_at_zero_and_passes_gradients():
    hidden = torch.stack([-VECTOR.offsets[1], torch.zeros(WIDTH)])
    assert sk.Add(VECTOR, preserve_norm=True)(hidden).isfinite().all()
    hidden = torch.linspace(-1, 1, WIDTH, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(sk.Add(VECTOR, preserve_norm=True), [hidden])
