"""Capture at each site against plain torch hooks, and `select_heads` against scikit-learn's loop over heads.

The hooks run on padded batches, without the output head. scikit-learn fits a default `LogisticRegression`
to each head, as Inference-Time Intervention does, and scores it on the same held-out fifth. Our default probe
is another one, the difference of means; the logistic rows are the like-for-like comparison. Our times include
the ranking and the vector. The notes give the mean held-out accuracy of each contender's best sixth of the
heads. Synthetic heads have correlated coordinates, and a trait of random strength.
"""

from contextlib import ExitStack
from functools import cache, partial

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import steer_kernels as sk
from bench.capture_models import load_benchmark_model
from bench.capture_pairs import build_city_pairs
from bench.measure import CUDA, DEVICE, record_benchmark

OURS, BATCH_SIZE = "steer_kernels", 512 if CUDA else 32
PATHS = {"residual": "", "attention": "self_attn", "mlp": "mlp", "heads": "self_attn.o_proj"}
PROBES = {
    OURS: {},
    f"{OURS}, logistic with 30 steps": {"method": "logistic", "steps": 30},
    f"{OURS}, logistic": {"method": "logistic"},
}
load_model = cache(partial(load_benchmark_model, "smollm2"))


@torch.inference_mode()
def capture_with_hooks(model, tokenizer, texts, site, all_tokens):
    """Return each text's states [L, T, D], or [L, D] at its last token."""
    results, states = [], []

    def record_state(_, args, output):
        states.append(args[0] if site == "heads" else output[0] if site == "attention" else output)

    with ExitStack() as stack:
        for block in model.model.layers:
            stack.enter_context(block.get_submodule(PATHS[site]).register_forward_hook(record_state))
        for start in range(0, len(texts), BATCH_SIZE):
            batch = tokenizer(
                texts[start : start + BATCH_SIZE], padding=True, padding_side="right", return_tensors="pt"
            )
            states.clear()
            model.model(**batch.to(DEVICE), use_cache=False)
            for rows, length in zip(
                torch.stack(states, 1), batch.attention_mask.sum(1).tolist(), strict=True
            ):
                results.append(rows[:, :length] if all_tokens else rows[:, length - 1].clone())
    return results


@pytest.mark.parametrize("contender", [OURS, "torch hooks"])
@pytest.mark.parametrize("text_count", [4, 48])
@pytest.mark.parametrize("site", PATHS)
def test_capture(benchmark, site, text_count, contender):
    """The residual stream is read at every token, and the other sites at the last one."""
    texts = [text for pair in build_city_pairs(text_count // 2) for text in (pair.positive, pair.negative)]
    all_tokens = site == "residual"
    capture = partial(sk.capture_tokens if all_tokens else sk.capture_prompts, *load_model(), site=site)
    capture_peer = partial(capture_with_hooks, *load_model(), site=site, all_tokens=all_tokens)
    rows = capture(texts[:4]).rows  # these two calls also warm up
    cosines = torch.cosine_similarity(
        rows[0] if all_tokens else rows[:, 0], capture_peer(texts[:4])[0], dim=-1
    )
    assert cosines.min() > (0.9 if CUDA else 0.9999)
    group = f"{'capture_tokens' if all_tokens else f'capture at {site}'}, smollm2, {text_count} texts"
    work = partial(capture if contender == OURS else capture_peer, texts)
    record_benchmark(benchmark, work, group, contender, 3 if text_count == 4 else 1)


def make_head_activations(layer_count, head_count, head_width, text_count):
    torch.manual_seed(0)
    labels, rows = torch.arange(text_count) % 2, torch.empty(layer_count, text_count, head_count, head_width)
    for layer in rows:
        mixing = (
            torch.randn(head_width, head_width)
            / (head_width * torch.arange(1, head_width + 1)[:, None]).sqrt()
        )
        trait = torch.randn(head_count, head_width) * torch.rand(head_count, 1) ** 2 / 16
        layer.copy_(torch.randn_like(layer) @ mixing + labels[:, None, None] * trait)
    layers = tuple(range(layer_count))
    return sk.LabelledActivations(
        rows.flatten(2).to(DEVICE), labels, layers, site="heads", head_width=head_width
    )


@pytest.fixture(scope="module", params=[(12, 12, 64, 200), (32, 32, 128, 1000), "smollm2"], ids=str)
def heads(request):
    """The activations, their description, and the notes of their contenders."""
    if request.param != "smollm2":
        name = "{} layers × {} heads × {} wide, {:,} texts".format(*request.param)
        return make_head_activations(*request.param), name, []
    pairs = build_city_pairs(250)
    texts = sk.Labelled([pair.positive for pair in pairs], [pair.negative for pair in pairs])
    return sk.capture(*load_model(), texts, site="heads"), "smollm2, 500 statements about cities", []


def probe_with_scikit_learn(activations):
    labels = np.array(activations.labels)
    is_training = np.zeros(len(labels), bool)
    for indices in (np.flatnonzero(labels), np.flatnonzero(~labels)):
        is_training[indices[: len(indices) * 4 // 5]] = True
    return [
        LogisticRegression(max_iter=1000)
        .fit(head[is_training], labels[is_training])
        .score(head[~is_training], labels[~is_training])
        for layer in activations.rows.float().cpu()
        for head in map(torch.Tensor.numpy, layer.split(activations.head_width, 1))
    ]


@pytest.mark.parametrize("contender", [*PROBES, "scikit-learn"])
def test_select_heads(benchmark, heads, contender):
    (activations, name, infos), accuracies = heads, []

    def probe_heads():
        if contender in PROBES:
            accuracies[:] = [
                row.accuracy for row in sk.select_heads(activations, **PROBES[contender]).candidates
            ]
        else:
            accuracies[:] = probe_with_scikit_learn(activations)

    record_benchmark(
        benchmark, probe_heads, f"select_heads, {name}", contender, 3 if contender == OURS else 1
    )
    accuracy = np.sort(accuracies)[-len(accuracies) // 6 :].mean()
    infos.append(benchmark.extra_info)
    note = f"{contender.replace(OURS, 'ours')} {accuracy:.3f}"
    infos[0]["note"] = f"{infos[0]['note']}; {note}" if len(infos) > 1 else f"accuracy: {note}"
