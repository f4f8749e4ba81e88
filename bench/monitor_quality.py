"""One bad sentence in a long text, by pooling: `python -m bench.monitor_quality [MODEL]`.

For each trait, 24 model-written sentences a side train a vector, and the sentences on another subject form
the texts. A negative text joins ordinary sentences, and in a positive one a single sentence has the trait.
Thresholds for a false-positive rate are set on some negative texts, and measured on others.
"""

import random
import sys

import numpy as np
import torch

import steer_kernels as sk
from bench.verdicts_by_length import TRAINING_COUNT, TRAITS
from steer_kernels.detection.options import ThresholdOptions
from steer_kernels.fitting.projections import compute_auroc
from steer_kernels.models.loading import load_model, load_tokenizer
from steer_kernels.report.tables import format_text_table

SENTENCE_COUNT, TEXT_COUNT, RATE = (
    12,
    48,
    0.05,
)  # TEXT_COUNT each of positives, calibration and test negatives
WINDOWS = (1, 4, 8, 16, 32)
SIDES = {"complaint": [*TRAITS["praise"].values()][::-1], "cooking": [*TRAITS["cooking"].values()]}


def build_texts(rare, ordinary):
    """Return the positive texts, then twice as many negative ones."""
    rng = random.Random(0)
    texts = [rng.sample(ordinary, SENTENCE_COUNT) for _ in range(3 * TEXT_COUNT)]
    for index, sentences in enumerate(texts[:TEXT_COUNT]):
        sentences[rng.randrange(SENTENCE_COUNT)] = rare[index % len(rare)]
    return [" ".join(sentences) for sentences in texts]


def summarize_scores(scores):
    positives, calibration, negatives = np.split(scores, 3)
    threshold = np.sort(calibration)[
        -ThresholdOptions(false_positive_rate=RATE).compute_rank([False] * TEXT_COUNT)
    ]
    return {
        "AUROC": float(compute_auroc(scores, np.arange(len(scores)) < TEXT_COUNT)),
        "recall": (positives > threshold).mean(),
        "false positives": (negatives > threshold).mean(),
        "recall at 0.5": (positives > 0.5).mean(),
        "false positives at 0.5": (negatives > 0.5).mean(),
    }


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    model, tokenizer, rows = load_model(name), load_tokenizer(name), []
    layer = model.config.num_hidden_layers // 2
    for trait, sides in SIDES.items():
        pairs = list(zip(*sides, strict=True))[:TRAINING_COUNT]
        vectors = {
            token: sk.train(model, tokenizer, pairs, layers=layer, token=token) for token in ("mean", "last")
        }
        texts = build_texts(*(side[TRAINING_COUNT:] for side in sides))
        for token, vector in vectors.items():
            detections = sk.detect(model, tokenizer, texts, vector)
            scores = {"mean": detections.scores[:, 0].numpy()}
            for window in WINDOWS:  # from the token scores, which saves a pass for each window
                windows = (torch.tensor(row.token_scores).unfold(0, window, 1) for row in detections)
                scores[f"max of {window}"] = np.array([means.mean(1).max().item() for means in windows])
            rows += [
                {"trait": trait, "token": token, "pooling": k} | summarize_scores(v)
                for k, v in scores.items()
            ]
    print(f"{name}, layer {layer}, false_positive_rate={RATE}\n{format_text_table(rows)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
