"""The accuracy of `detect` by text length: `python -m bench.verdicts_by_length`.

For each trait, 24 model-written sentences a side train a vector, and 24 others on another subject are tested:
alone, and joined at random into texts of 4 and of 20. Each figure is the fraction of correct classifications.
"""

import json
import random
from itertools import product
from pathlib import Path

import steer_kernels as sk
from steer_kernels.models.loading import load_model, load_tokenizer
from steer_kernels.report.tables import format_text_table

TRAITS = json.loads(Path(__file__).with_name("sentences.json").read_text(encoding="utf-8"))["traits"]
MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
TRAINING_COUNT = 24
TEXT_COUNT = 8  # for each side and length
TOKEN_MODES = {"mean": ("mean", None), "last": ("last", None), "last, whole text": ("last", "last")}


def join_sentences(sentences, sentence_count):
    rng = random.Random(sentence_count)
    return (
        sentences
        if sentence_count == 1
        else [" ".join(rng.sample(sentences, sentence_count)) for _ in range(TEXT_COUNT)]
    )


def measure_accuracies(model, tokenizer, layers):
    """Return {(layer, token mode): {sentence count: [accuracy per trait]}}."""
    accuracies = {}
    for sides, (mode, (training_token, detection_token)) in product(TRAITS.values(), TOKEN_MODES.items()):
        pairs = list(zip(*sides.values(), strict=True))[:TRAINING_COUNT]
        vector = sk.train(model, tokenizer, pairs, layers=layers, token=training_token)
        for sentence_count in (1, 4, 20):
            texts = [
                text
                for side in sides.values()
                for text in join_sentences(side[TRAINING_COUNT:], sentence_count)
            ]
            vectors = [vector.select(layer) for layer in layers]
            flagged = (
                sk.detect(model, tokenizer, texts, vectors, tokens=False, token=detection_token).scores > 0.5
            )
            positives, negatives = flagged.float().chunk(2)
            for layer, accuracy in zip(layers, (positives + 1 - negatives).mean(0) / 2, strict=True):
                accuracies.setdefault((layer, mode), {}).setdefault(sentence_count, []).append(
                    accuracy.item()
                )
    return accuracies


def main():
    for name in MODELS:
        model, tokenizer = load_model(name), load_tokenizer(name)
        depth = model.config.num_hidden_layers
        accuracies = measure_accuracies(model, tokenizer, [3 * depth // 10, depth // 2])
        rows = [
            {"layer": layer, "token": mode}
            | {
                f"of {sentence_count}": " / ".join(f"{x:.2f}" for x in by_trait)
                for sentence_count, by_trait in by_length.items()
            }
            for (layer, mode), by_length in sorted(accuracies.items())
        ]
        print(f"{name}: {' / '.join(TRAITS)}\n{format_text_table(rows)}\n", flush=True)


if __name__ == "__main__":
    main()
