"""Draw the heatmaps of Park, Choe and Veitch (2024) for any causal language model.

    python python/concept_heatmap.py --model openai-community/gpt2 --output heatmap.png

Each .txt file in the directory is one concept, a `base<TAB>target` pair of words per line.
The default directory, word_pairs/ beside this program, is model-written.
"""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import steer_kernels as sk

SENTENCE = "The next word is {}"


def compute_concepts(geometry, word_pairs):
    concepts = {}
    for name, pairs in word_pairs.items():
        try:
            concept = concepts[name] = geometry.concept(pairs, name)
            print(f"{name!r}: kept {concept.kept} pairs, dropped {concept.dropped}")
        except sk.InputError as error:  # a small vocabulary splits every word of some concepts
            print(f"Skipped: {error}", file=sys.stderr)
    return concepts


def train_vectors(model, tokenizer, word_pairs, layers):
    vectors = {}
    for name, pairs in word_pairs.items():
        texts = [(SENTENCE.format(target), SENTENCE.format(base)) for base, target in pairs if base != target]
        vectors[name] = sk.train(model, tokenizer, texts, layers=layers)
    return vectors


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--concepts", type=Path, default=Path(__file__).with_name("word_pairs"))
    parser.add_argument("--layers", help='compare vectors trained at these layers instead, such as "1,6,11"')
    parser.add_argument("--output", type=Path, default=Path("concept_heatmap.png"))
    options = parser.parse_args(arguments)

    word_pairs = {path.stem: sk.load_word_pairs(path) for path in sorted(options.concepts.glob("[!.]*.txt"))}
    if len(word_pairs) < 2:
        parser.error(f"{options.concepts} must hold at least two .txt files of word pairs")
    if options.output.suffix not in (".png", ".svg", ".pdf") or not options.output.parent.is_dir():
        parser.error("--output must be a .png, .svg or .pdf file in an existing directory")

    has_gpu = torch.cuda.is_available()
    model = AutoModelForCausalLM.from_pretrained(
        options.model, device_map="auto" if has_gpu else None, dtype="auto" if has_gpu else torch.float32
    )
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    geometry = sk.CausalGeometry.from_model(model, tokenizer)
    if options.layers is None:
        comparisons = sk.compare(geometry, compute_concepts(geometry, word_pairs))
    else:
        comparisons = sk.compare(geometry, train_vectors(model, tokenizer, word_pairs, options.layers))

    print("Median off-diagonal |cosine|")
    for comparison in comparisons:
        medians = f"Euclidean {comparison.median_euclidean:.3f}, causal {comparison.median_causal:.3f}"
        print(f"{comparison.title}: {medians}")
    sk.plot_similarity(comparisons, options.model).savefig(options.output)
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    try:
        main()
    except (sk.InputError, OSError) as error:
        sys.exit(f"Error: {error}")
