"""Every edit at every site, in `steer` and on each path of `generate`, against plain torch hooks."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.generation import dispatch
from steer_kernels.generation.requests import Request
from steer_kernels.models.sites import find_site_layers
from steer_kernels.steering.steer import resolve_edits
from steer_kernels.values.sites import SITES
from tests.support.generation import generate_ids, generate_individually, simulate_graphs
from tests.support.models import WIDTH, make_tiny_model
from tests.support.plain_hooks import decode_greedily, hook_site, restrict_to_tokens
from tests.support.steering import compute_logits, make_random_ids, make_random_vector, snapshot_hooks

pytestmark = pytest.mark.filterwarnings("error:this model's decoding step")

IDS, LAYERS, HEADS_WIDTH = make_random_ids(), [1, 2], 48


@pytest.fixture(scope="module")
def model():
    return make_tiny_model(num_hidden_layers=3, head_dim=HEADS_WIDTH // 4)


def make_site_vector(site, seed=0, layers=LAYERS):
    """Its offsets for negative strengths are unrelated to the positive ones."""
    width = HEADS_WIDTH if site == "heads" else WIDTH
    vector, other = (make_random_vector(layers, seed + k, width, site=site) for k in (0, 100))
    return vector.with_negative_offsets(other.offsets)


def build_edit_and_reference(name, vector, strength):
    """Return an edit, and what it does at `strength` as a function of the hidden states and the layer."""

    def add(hidden, layer):
        return hidden + abs(strength) * (vector.offsets if strength > 0 else vector.negative_offsets)[layer]

    def add_with_same_norm(hidden, layer):
        return torch.nn.functional.normalize(add(hidden, layer), dim=-1) * hidden.norm(dim=-1, keepdim=True)

    def remove(hidden, layer):
        projections = hidden @ vector.directions[layer][:, None]
        excess = (projections + 0.3).relu() if name == "cap" else projections
        return hidden - strength * excess * vector.directions[layer]

    def roll(hidden, layer):
        return hidden.roll(layer, -1).tanh()

    remove_after_first = restrict_to_tokens(remove, [False] + [True] * 99)
    return {
        "add": (sk.Add(vector), add),
        "preserve_norm": (sk.Add(vector, preserve_norm=True), add_with_same_norm),
        "ablate": (sk.Ablate(vector), remove_after_first),
        "cap": (sk.Cap(vector, -0.3), remove_after_first),
        "transform": (sk.Transform(roll, LAYERS, vector.site), lambda h, k: h.lerp(roll(h, k), strength)),
    }[name]


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("name", ["add", "preserve_norm", "ablate", "cap", "transform"])
def test_every_edit_matches_plain_hooks_at_every_site(model, site, name):
    vector, strengths, logits, tokens = make_site_vector(site), [1.5, -0.5], [], []
    prompts, before = [IDS[0].tolist(), IDS[1, :4].tolist()], snapshot_hooks(model)
    for row, strength in enumerate(strengths):
        edit, reference = build_edit_and_reference(name, vector, strength)
        with hook_site(model, site, LAYERS, reference):
            logits.append(compute_logits(model, IDS[row, None])[0])
            tokens.append(decode_greedily(model, prompts[row], 4))
    baseline = compute_logits(model, IDS)
    with sk.steer(model, edit, strengths):
        assert_close(compute_logits(model, IDS), torch.stack(logits), atol=1e-4, rtol=0)
    assert (torch.stack(logits) - baseline).abs().amax((1, 2)).min() > 1e-2
    with sk.steer(model, edit, 0):
        assert torch.equal(compute_logits(model, IDS), baseline)

    requests = [Request(ids, [edit], strength) for ids, strength in zip(prompts, strengths, strict=True)]
    assert generate_ids(model, requests, 4) == tokens
    with mock.patch.object(dispatch, "get_model_profile", return_value=None):
        assert generate_ids(model, requests, 4) == tokens
    assert snapshot_hooks(model) == before


def test_a_graph_is_replayed_with_other_vectors_but_not_for_other_sites_or_a_transform(model):
    def build_requests(seed, sites):
        vectors = [make_site_vector(site, seed) for site in sites]
        edits = [sk.Ablate(vectors), sk.Add(vectors, preserve_norm=True), sk.Cap(vectors[-1], 0.0)]
        return [Request([256, 5, 6], edits, 0.5), Request([256, 7], edits, -0.5)]

    transformed = [Request([256, 5], [sk.Transform(lambda hidden, _: hidden.flip(-1), [1])])]
    calls = [build_requests(0, SITES), build_requests(1, SITES), build_requests(1, ["mlp"]), transformed]
    expected = [generate_individually(model, requests, 8) for requests in calls]
    with simulate_graphs() as created:
        assert [generate_ids(model, requests, 8) for requests in calls] == expected
    assert [graph.replay_count > 1 for graph in created] == [True, True]


@pytest.mark.parametrize("family", ["opt", "gpt2", "bloom", "falcon", "qwen3_moe", "lfm2"])
def test_generate_and_steer_agree_at_the_sites_of_other_families(family):
    model = make_tiny_model(family)
    vectors = [make_random_vector(find_site_layers(model, site)[:1], site=site) for site in SITES[1:]]
    edits = resolve_edits(model, [sk.Ablate(vectors, layers=0), sk.Add(vectors)])
    requests = [Request([256, 5, 6, 9], edits, 2.0), Request([256, 7], edits, -1.0), Request([256, 7])]
    assert generate_ids(model, requests, 3) == generate_individually(model, requests, 3)


def test_rounding_at_one_site_is_not_carried_to_another():
    model = make_tiny_model(num_hidden_layers=3, head_dim=HEADS_WIDTH // 4, dtype=torch.bfloat16)
    residual, heads = make_site_vector("residual"), make_site_vector("heads", 1)
    mlp = make_site_vector("mlp", 2)
    with sk.steer(model, [residual, heads, mlp]):
        actual = compute_logits(model, IDS)
    with (
        sk.steer(model, residual),
        hook_site(model, "heads", LAYERS, lambda h, k: (h + heads.offsets[k]).bfloat16()),
        hook_site(model, "mlp", LAYERS, lambda h, k: (h + mlp.offsets[k]).bfloat16()),
    ):
        assert torch.equal(actual, compute_logits(model, IDS))
    assert generate_ids(model, [Request(IDS[0].tolist(), [sk.Add([residual, heads, mlp])])], 1) == [
        [actual[0, -1].argmax().item()]
    ]


def test_an_edit_at_a_site_is_a_function_of_the_layer():
    mlp, heads, hidden = make_site_vector("mlp"), make_site_vector("heads"), torch.zeros(WIDTH)
    assert_close(sk.Add(mlp)(hidden, layer=2), mlp.offsets[2])
    assert_close(sk.Add([mlp, heads])(hidden, layer=(2, "mlp")), mlp.offsets[2])
    with pytest.raises(sk.InputError, match=r"\(2, 'heads'\)"):
        sk.Add([mlp, heads])(hidden, layer=2)


def test_all_layers_are_those_that_have_the_site():
    model, vector = make_tiny_model("lfm2"), make_random_vector([0], site="attention")
    edits = [sk.Ablate(vector, layers="all"), sk.Transform(lambda hidden, _: hidden, "all", "attention")]
    for edit in resolve_edits(model, edits):
        assert edit.hook_points == [(0, "attention"), (2, "attention")]
    with pytest.raises(sk.InputError, match="layer 1 has no site"):
        resolve_edits(model, replace(make_random_vector([1]), site="attention"))
