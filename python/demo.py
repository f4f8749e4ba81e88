"""Tune a vector and steer a real model: python python/demo.py [formal | gloomy | poetic]"""

import argparse

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import AutoModelForCausalLM, AutoTokenizer

import steer_kernels as sk

PROMPTS = ["Describe a walk through the city.", "What is coffee?", "How do I make new friends?"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trait", nargs="?", default="poetic", choices=["formal", "gloomy", "poetic"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--max-new-tokens", type=int, default=192)
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
    pairs, max_new_tokens = sk.example_pairs(arguments.trait), arguments.max_new_tokens
    print(f'{arguments.model} on {device}, {len(pairs)} pairs for the trait "{pairs.trait}"')

    tuned = sk.tune(model, tokenizer, pairs, steps=arguments.steps, max_new_tokens=max_new_tokens)
    print(
        "\nHow many answers show the trait, stay on topic and do not repeat themselves, at each strength?\n"
    )
    print(tuned.candidates, end="\n\n")

    answers = sk.generate(
        model, tokenizer, PROMPTS, tuned.vector, strength=[0, 1], max_new_tokens=max_new_tokens
    )
    table = Table(
        "prompt",
        "plain",
        "steered",
        show_lines=True,
        caption=f"Whole answers, up to {max_new_tokens} tokens",
    )
    for baseline, steered in zip(answers[::2], answers[1::2], strict=True):
        table.add_row(Text(baseline.prompt), Text(baseline.text), Text(steered.text))
    Console().print(table)


if __name__ == "__main__":
    main()
