from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.generation import dispatch
from tests.support.generation import simulate_graphs
from tests.support.models import CONTEXT, compute_block_outputs, make_tiny_model, make_tiny_tokenizer
from tests.support.plain_hooks import decode_greedily, hook_site
from tests.support.steering import compute_logits, make_random_vector

TOKENIZER, VECTOR = make_tiny_tokenizer(), make_random_vector()
DETECTOR = replace(make_random_vector([2], seed=5), levels={2: (-1.0, 3.0)})
PROMPTS = ["The sea", "Ah", "It was a dark night", "The sky", "Good morning", "No more"]


@pytest.mark.parametrize("family", ["llama", "gpt2", "mamba"])
@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "seed": 1}], ids=["greedy", "sampled"])
def test_every_new_token_gets_the_score_of_its_steered_state_and_the_text_is_unchanged(family, options):
    model, call = make_tiny_model(family), (TOKENIZER, PROMPTS[:3], VECTOR)
    fed = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: fed.append(ids[0])):
        (row,) = sk.generate(
            model, TOKENIZER, PROMPTS[0], VECTOR, watch=DETECTOR, max_new_tokens=5, **options
        )
    with sk.steer(model, VECTOR):
        states = compute_block_outputs(model, torch.cat(fed, 1)[0].tolist())[2, -5:]
    assert_close(torch.tensor(row.token_scores), (states @ DETECTOR.directions[2] + 1) / 4, atol=1e-4, rtol=0)

    rows = sk.generate(model, *call, watch=DETECTOR, max_new_tokens=5, **options)
    assert [r.text for r in rows] == [r.text for r in sk.generate(model, *call, max_new_tokens=5, **options)]
    assert rows[0].token_scores == pytest.approx(row.token_scores, abs=1e-4)
    assert all(len(r.tokens) == len(r.token_scores) for r in rows)


def test_several_vectors_are_watched_at_their_own_layers_and_sites_on_every_path():
    model, ids = make_tiny_model(), TOKENIZER(PROMPTS[1]).input_ids
    points = [(2, "residual"), (1, "mlp"), (2, "residual"), (0, "heads"), (1, "residual")]
    vectors = [
        make_random_vector([layer], seed, site=site, levels={layer: (seed, seed + 2.0)})
        for seed, (layer, site) in enumerate(points)
    ]
    expected, states = [], []
    with sk.steer(model, VECTOR):
        text = torch.tensor([ids + decode_greedily(model, ids, 7)])
        for seed, (layer, site) in enumerate(points):
            with hook_site(model, site, [layer], lambda hidden, _: states.append(hidden[0, -7:])):
                compute_logits(model, text)
            expected.append((states[-1] @ vectors[seed].directions[layer] - seed) / 2)

    def compute_scores(watch):
        return sk.generate(model, TOKENIZER, PROMPTS[:2], VECTOR, watch=watch, max_new_tokens=7)[
            1
        ].token_scores

    by_name = compute_scores(dict(zip("abcde", vectors, strict=True)))
    assert list(by_name) == list("abcde")
    results = [list(by_name.values())]
    with mock.patch.object(dispatch, "get_model_profile", return_value=None):
        results.append(compute_scores(vectors))
    with simulate_graphs() as created:
        compute_scores([-vector for vector in vectors])
        results.append(compute_scores(vectors))
    assert len(created) == 1
    assert_close(torch.tensor(results), torch.stack(expected).expand(3, -1, -1), atol=1e-4, rtol=0)


def test_watch_and_detect_agree_on_the_same_tokens():
    model = make_tiny_model()
    model.lm_head.weight.data[90:] = 0  # the model then writes letters, which encode to the same tokens again
    (row,) = sk.generate(model, TOKENIZER, "The sea", watch=DETECTOR, max_new_tokens=8)
    (read,) = sk.detect(model, TOKENIZER, "The sea" + row.text, DETECTOR)
    assert list(read.tokens[-8:]) == row.tokens
    assert list(read.token_scores[-8:]) == pytest.approx(row.token_scores, abs=1e-4)


def test_answers_that_end_early_fill_the_context_or_stream_are_watched():
    model, pieces = make_tiny_model("gpt2"), []
    (full,) = sk.generate(
        model, TOKENIZER, "x" * (CONTEXT - 4), watch=DETECTOR, max_new_tokens=3, stream=pieces.append
    )
    assert (len(full.token_scores), "".join(pieces)) == (3, full.text)
    model.generation_config.eos_token_id = list(range(260))
    (empty,) = sk.generate(model, TOKENIZER, "The sea", watch=DETECTOR)
    assert (empty.text, empty.tokens, empty.token_scores) == ("", [], [])


def test_only_flagged_prompts_are_steered():
    model = make_tiny_model()
    raw = sorted(row.score for row in sk.detect(model, TOKENIZER, PROMPTS, replace(DETECTOR, levels={})))
    gate = replace(DETECTOR, levels={2: raw[2:4]})
    flags = [row.flagged for row in sk.detect(model, TOKENIZER, PROMPTS, gate)]
    baseline, steered = (sk.generate(model, TOKENIZER, PROMPTS, VECTOR, s, max_new_tokens=5) for s in (0, 3))
    assert sum(flags) == 3
    assert all(a.text != b.text for a, b in zip(baseline, steered, strict=True))
    gated = sk.generate(model, TOKENIZER, PROMPTS, VECTOR, 3, when=gate, max_new_tokens=5)
    assert list(gated) == [(steered if flag else baseline)[i] for i, flag in enumerate(flags)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"when": DETECTOR}, "without a vector"),
        ({"vector": VECTOR, "when": VECTOR}, "set_threshold"),
        ({"vector": VECTOR, "when": [DETECTOR]}, "one SteeringVector"),
        ({"watch": []}, "non-empty list"),
        ({"watch": {"calm": "calm.safetensors"}}, "must be a SteeringVector"),
        ({"watch": make_random_vector(width=5)}, "width 5"),
    ],
)
def test_invalid_input_is_rejected(options, message):
    with pytest.raises(sk.InputError, match=message):
        sk.generate(make_tiny_model(), TOKENIZER, "The sea", **options)
