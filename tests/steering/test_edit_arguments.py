"""Every argument of an edit has an effect or raises, and no unrelated field of a vector changes an edit."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.values.model_info import ModelInfo
from steer_kernels.values.vector import FINAL
from tests.support.models import LAYERS, WIDTH, compute_block_outputs, make_tiny_model
from tests.support.steering import compute_logits, make_random_ids, make_random_vector

IDS, VECTOR = make_random_ids(), make_random_vector()


@pytest.fixture(scope="module")
def model():
    return make_tiny_model().requires_grad_(False)


def test_for_any_model_keeps_the_layers_of_ablate_and_cap():
    vector = make_random_vector(range(10), model=ModelInfo(layer_count=10)).for_any_model()
    assert sk.Ablate(vector).hook_points == sk.Cap(vector, 1).hook_points == list(range(3, 8))


@pytest.mark.parametrize("levels", [(1.0, 3.0), (3.0, 1.0), (2.0, -2.0)])
@pytest.mark.parametrize("level", [None, 0.2, -1])
def test_cap_leaves_no_score_above_its_level_whichever_class_mean_is_higher(levels, level):
    vector = replace(VECTOR.select(1), levels={1: levels})
    (negative, positive), direction = levels, vector.directions[1]
    scores = torch.linspace(-3, 3, 13)
    capped = sk.Cap(vector, level)((negative + scores[:, None] * (positive - negative)) * direction)
    actual = (capped @ direction - negative) / (positive - negative)
    assert_close(actual, scores.clamp_max(0.5 if level is None else level))


@pytest.mark.parametrize(
    ("layers", "expected"),
    [("all", [0, 1, 2, 3]), ("0,3", [0, 3]), (-1, [3]), (iter([3, 0]), [0, 3]), ("1..", [1, 2, 3])],
)
def test_ablate_removes_a_single_direction_at_every_layer_named(model, layers, expected):
    vector = make_random_vector([2])
    with sk.steer(model, sk.Ablate(vector, layers=layers)):
        projections = compute_block_outputs(model, IDS[0].tolist())[:, 1:] @ vector.directions[2]
    assert [layer for layer in range(LAYERS) if projections[layer].abs().max() < 1e-5] == expected


def test_ablate_uses_the_direction_of_the_nearest_layer(model):
    with sk.steer(model, sk.Ablate(VECTOR, layers="all")):
        outputs = compute_block_outputs(model, IDS[0].tolist())[:, 1:]
    for layer, nearest in enumerate([1, 1, 2, 2]):
        assert (outputs[layer] @ VECTOR.directions[nearest]).abs().max() < 1e-5


def test_cap_acts_only_where_the_vector_has_class_means(model):
    vector = replace(VECTOR, levels={2: (0.0, 1.0)})
    assert sk.Cap(vector).hook_points == [2]
    with pytest.raises(sk.InputError, match="no score at layer 0"):
        sk.steer(model, sk.Cap(vector, layers="all")).__enter__()


@pytest.mark.parametrize(
    ("vector", "layers", "message"),
    [
        (VECTOR, LAYERS, "out of range"),
        (VECTOR, "first", "layers must be"),
        (make_random_vector([FINAL], space="embedding"), 1, "residual space"),
    ],
)
def test_invalid_layers_are_rejected(model, vector, layers, message):
    with pytest.raises(sk.InputError, match=message):
        sk.steer(model, sk.Ablate(vector, layers=layers)).__enter__()


@pytest.mark.parametrize("edit_type", [sk.Add, sk.Ablate])
@pytest.mark.parametrize("is_own_strength", [False, True])
def test_a_tensor_strength_receives_its_gradient_in_every_pass(model, edit_type, is_own_strength):
    def compute_loss(values):
        with sk.steer(model, edit_type(VECTOR), values):
            return model(IDS, labels=IDS).loss

    strength = torch.tensor([0.5, 0.25], requires_grad=True)
    arguments = (edit_type(VECTOR, strength), 1) if is_own_strength else (edit_type(VECTOR), strength)
    gradients = []
    with sk.steer(model, *arguments):
        for _ in range(2):
            gradients += torch.autograd.grad(model(IDS, labels=IDS).loss, strength)
            strength.data += 0.5  # as an optimizer does
    for gradient, values in zip(gradients, torch.tensor([[0.5, 0.25], [1, 0.75]]), strict=True):
        expected = [compute_loss(values + step) - compute_loss(values - step) for step in 0.02 * torch.eye(2)]
        assert_close(gradient, torch.stack(expected) / 0.04, atol=2e-4, rtol=0.02)


def test_an_offset_that_requires_a_gradient_raises_in_the_backward_pass_only():
    model, offset = make_tiny_model(), torch.ones(WIDTH, requires_grad=True)
    with sk.steer(model, sk.SteeringVector.from_offsets({1: offset})):
        loss = model(IDS, labels=IDS).loss
    with pytest.raises(sk.InputError, match=r"detach\(\)"):
        loss.backward()


def test_a_subclass_that_overrides_call_is_rejected(model):
    class Doubling(sk.Add):
        def __call__(self, hidden, layer=None):
            return 2 * hidden

    class Named(sk.Add):
        name = "only adds an attribute"

    for edit, message in [(Doubling(VECTOR), "Doubling overrides __call__"), (sk.Edit(VECTOR), "concrete")]:
        with pytest.raises(sk.InputError, match=message):
            sk.steer(model, edit).__enter__()
    with sk.steer(model, Named(VECTOR)):
        actual = compute_logits(model, IDS)
    with sk.steer(model, VECTOR):
        assert torch.equal(actual, compute_logits(model, IDS))
