"""Calibration's metrics from one full forward pass per candidate: the test oracle and benchmark baseline."""

import torch

from steer_kernels.batching.prefixes import count_common_prefix
from tests.support.steering import add_offsets


def encode_text(tokenizer, text, prompt=None):
    if prompt:
        text = [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]
    if isinstance(text, str):
        return tokenizer(text).input_ids
    return tokenizer.apply_chat_template(text, continue_final_message=True, return_dict=False)


@torch.no_grad()
def predict_spans(model, texts, spans, offsets):
    """Return log-probabilities at each text's span, from one right-padded batch."""
    width = max(map(len, texts))
    ids = torch.tensor([text + [0] * (width - len(text)) for text in texts], device=model.device)
    with add_offsets(model, offsets):
        logits = model(input_ids=ids, use_cache=False).logits
    return [row[span].float().log_softmax(-1) for row, span in zip(logits, spans, strict=True)]


def compute_divergence(reference, other):
    return sum((p.exp() * (p - q)).sum() for p, q in zip(reference, other, strict=True))


def build_answer_scorer(model, positives, negatives):
    starts = [count_common_prefix(p, n) for p, n in zip(positives, negatives, strict=True)] * 2
    texts = positives + negatives
    spans = [slice(start - 1, len(text) - 1) for text, start in zip(texts, starts, strict=True)]

    def compute_preference(offsets):
        rows = zip(predict_spans(model, texts, spans, offsets), texts, starts, strict=True)
        totals = torch.stack([row[range(len(row)), text[start:]].double().sum() for row, text, start in rows])
        return (totals[: len(positives)] - totals[len(positives) :]).mean()

    before = compute_preference({})
    return lambda offsets: compute_preference(offsets) - before


def build_instruction_scorer(model, positives, negatives):
    shared = [count_common_prefix(p[::-1], n[::-1]) for p, n in zip(positives, negatives, strict=True)]

    def predict_suffixes(texts, offsets):
        spans = [slice(len(text) - count, len(text)) for text, count in zip(texts, shared, strict=True)]
        return predict_spans(model, texts, spans, offsets)

    target = predict_suffixes(positives, {})
    before = compute_divergence(target, predict_suffixes(negatives, {}))
    return lambda offsets: 1 - compute_divergence(target, predict_suffixes(negatives, offsets)) / before


def score_candidates_naively(model, tokenizer, pairs, vector, strengths, neutral, objective):
    """Return [candidates, 2]: the score and the KL, by layer and then by strength; the whole vector last."""
    positives = [encode_text(tokenizer, pair.positive, pair.prompt) for pair in pairs]
    negatives = [encode_text(tokenizer, pair.negative, pair.prompt) for pair in pairs]
    score = {"answer": build_answer_scorer, "instruction": build_instruction_scorer}[objective](
        model, positives, negatives
    )

    def find_first_scored_token(text):
        if isinstance(text, str):
            return 0
        return (
            len(tokenizer.apply_chat_template(text[:-1], add_generation_prompt=True, return_dict=False)) - 1
        )

    texts = [encode_text(tokenizer, text) for text in neutral]
    spans = [slice(find_first_scored_token(text), len(ids)) for text, ids in zip(neutral, texts, strict=True)]
    baseline = predict_spans(model, texts, spans, {})
    rows = []
    single_layers = [
        {layer: offset * (len(vector.layers) if vector.margins else 1)}
        for layer, offset in vector.offsets.items()
    ]
    for selection in [*single_layers, vector.offsets] if len(single_layers) > 1 else single_layers:
        for strength in strengths:
            offsets = {layer: strength * offset for layer, offset in selection.items()}
            kl = compute_divergence(baseline, predict_spans(model, texts, spans, offsets)) / sum(
                map(len, baseline)
            )
            rows.append([score(offsets).item(), kl.item()])
    return torch.tensor(rows)


def get_candidate_scores(calibration):
    return torch.tensor([[row.score, row.kl] for row in calibration.candidates])
