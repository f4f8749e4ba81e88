"""A tuning gradient by autograd through the whole model: the test oracle and benchmark baseline."""

from contextlib import ExitStack

import torch

from steer_kernels.models.structure import get_blocks, get_hidden_states, replace_hidden_states
from steer_kernels.tuning import loss_terms

# A random model predicts the first too rarely, and the second too often.
TRAIT_TOKENS = {5: (0.7, 0.4), 6: (0.3, 1e-9)}


def build_loss_terms(model, positives, negatives, neutral, rollouts):
    """Return the trainer's terms for the loss of `compute_reference_gradient`."""

    def build_pair_term(texts, trait):
        lengths = [len(text.ids) - text.answer for text in texts]
        weights = [[1 / sum(lengths)] * length for length in lengths]
        return loss_terms.build_nll_term(model, texts, weights, trait)

    def build_rollout_term(text):
        losses = [
            (5, loss_terms.build_repetition_loss(loss_terms.find_repeated_ngrams(text, 3))),
            (0.1, loss_terms.build_stopping_loss([3], 5)),
            (0.2, loss_terms.build_frequency_loss(model, TRAIT_TOKENS, 0.5)),
        ]
        return loss_terms.combine_losses(text, losses)

    distillations = [
        loss_terms.combine_losses(text, [(0.4, loss_terms.build_distillation_loss(reference, [(0, 3)]))])
        for text, reference in zip(neutral, loss_terms.predict_answers(model, neutral), strict=True)
    ]
    pair_terms = [build_pair_term(positives, True), build_pair_term(negatives, False)]
    return [*pair_terms, *distillations, *map(build_rollout_term, rollouts)]


def predict_answers(model, texts, offsets):
    """Return log-probabilities at each answer, from one right-padded batch. Offsets may be [B, T, D]."""
    width = max(len(text.ids) for text in texts)
    ids = torch.tensor([text.ids + [0] * (width - len(text.ids)) for text in texts], device=model.device)

    def build_hook(offset):
        return lambda _, __, output: replace_hidden_states(
            output, get_hidden_states(output) + offset.to(model.dtype)
        )

    with ExitStack() as stack:
        for layer, offset in offsets.items():
            stack.enter_context(get_blocks(model)[layer].register_forward_hook(build_hook(offset)))
        logits = model(input_ids=ids, use_cache=False).logits
    lengths = [len(text.ids) - text.answer for text in texts]
    positions = [
        row * width + p for row, text in enumerate(texts) for p in range(text.answer - 1, len(text.ids) - 1)
    ]
    return logits.flatten(0, 1)[positions].float().log_softmax(-1).split(lengths)


def compute_reference_gradient(model, layers, start, positives, negatives, neutral, rollouts, reference=None):
    """Return [2, L, D], with the trait's offsets at `start` and the style's at zero.

    Every token of a side has the same weight. Token 3 is the stop token.
    """
    offsets = torch.stack([start, 0 * start]).to(model.device).requires_grad_()
    trait = dict(zip(layers, offsets[0], strict=True))

    def compute_nll(texts, with_trait):
        positions = torch.arange(max(len(text.ids) for text in texts), device=model.device)
        in_answer = torch.stack([positions >= text.answer for text in texts])[..., None]
        added = {k: with_trait * v + in_answer * u for k, v, u in zip(layers, *offsets, strict=True)}
        rows = zip(predict_answers(model, texts, added), texts, strict=True)
        return -torch.cat([row[range(len(row)), text.ids[text.answer :]] for row, text in rows]).mean()

    def compute_unlikelihood(row, answer):
        pairs = [
            (position, token)
            for position in range(2, len(answer))
            for token in {
                answer[i] for i in range(2, position) if answer[i - 2 : i] == answer[position - 2 : position]
            }
        ]
        positions, tokens = torch.tensor(pairs, device=row.device).T
        probabilities = row.new_zeros(len(row)).index_add(0, positions, row[positions, tokens].exp())
        return -5 * (1.001 - probabilities).log().mean() - 0.1 * (1.001 - row[:5, 3].exp()).log().sum()

    def compute_frequency_loss(row):
        frequencies = (row.exp().square() / row.exp().square().sum(1, keepdim=True)).mean(0)
        rare, frequent = frequencies[5] / 0.2 + 1e-9, frequencies[6]
        return 0.7 * (rare - rare.log()) + 0.3 * 0.3 * frequent.log()

    if reference is None:
        with torch.no_grad():
            reference = torch.cat(predict_answers(model, neutral, {}))
    loss, steered = (
        compute_nll(positives, 1) + compute_nll(negatives, 0),
        predict_answers(model, neutral, trait),
    )
    for row, targets in zip(steered, reference.exp().split([len(row) for row in steered]), strict=True):
        targets[0, 3] = 0
        targets = targets * (targets >= targets.sort(descending=True).values[:, 31:32])
        loss = loss - 0.4 * (targets / targets.sum(1, keepdim=True) * row).sum(1).mean()
    for row, text in zip(predict_answers(model, rollouts, trait) if rollouts else [], rollouts, strict=True):
        loss = loss + compute_unlikelihood(row, text.ids[text.answer :]) + 0.2 * compute_frequency_loss(row)
    return torch.autograd.grad(loss, offsets)[0]
