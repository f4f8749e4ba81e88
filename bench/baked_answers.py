"""Compare the answers of adapters and hooks: `python -m bench.baked_answers MODEL VECTOR DIRECTORY`.

VECTOR is for a development trait. DIRECTORY holds its baked `adapter`, and receives the answers. If it also
holds `adapter.gguf` and the base model as `model.gguf`, llama-server is evaluated too.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from peft import PeftModel

import steer_kernels as sk
from bench.quality.contenders import NEW_TOKENS
from bench.quality.judges import judge_answers
from bench.quality.traits import DEVELOPMENT, DEVELOPMENT_PROMPTS
from steer_kernels.models.loading import load_model, load_tokenizer
from tests.support.baking import compute_kl, compute_logits
from tests.support.llama_cpp import run_llama_server

CHATS = [[{"role": "user", "content": prompt}] for prompt in DEVELOPMENT_PROMPTS]


def request_server_answers(directory):
    """Return the answers from llama-server's OpenAI-compatible endpoint."""

    def request_answer(chat):
        body = {"messages": chat, "lora": [{"id": 0, "scale": 1}], "temperature": 0, "max_tokens": NEW_TOKENS}
        return post("/v1/chat/completions", body)["choices"][0]["message"]["content"]

    slots = ["--parallel", str(len(CHATS)), "--ctx-size", str((NEW_TOKENS + 128) * len(CHATS))]
    with (
        run_llama_server(directory, "--lora", "adapter.gguf", *slots) as post,
        ThreadPoolExecutor(len(CHATS)) as pool,
    ):
        return list(pool.map(request_answer, CHATS))


def measure_remaining_kl(adapted, tokenizer, vector, answers):
    """Return the fraction of the KL that remains on the hooked model's answers, which were not fitted on."""
    remaining_kl = baseline_kl = 0
    for chat, answer in zip(CHATS, answers, strict=True):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        ids, start = (
            torch.tensor([prompt + tokenizer.encode(answer, add_special_tokens=False)]),
            len(prompt) - 1,
        )
        with adapted.disable_adapter():
            baseline = compute_logits(adapted, ids)[start:]
            with sk.steer(adapted, vector):
                hooked = compute_logits(adapted, ids)[start:]
        remaining_kl += len(hooked) * compute_kl(hooked, compute_logits(adapted, ids)[start:])
        baseline_kl += len(hooked) * compute_kl(hooked, baseline)
    return remaining_kl / baseline_kl


def main(name, vector_path, directory):
    model, tokenizer, vector = load_model(name, device="cpu"), load_tokenizer(name), sk.load(vector_path)
    judge = next(trait.judge for trait in DEVELOPMENT if trait.name == vector.trait)

    def generate_answers(model, steering=None):
        return [row.text for row in sk.generate(model, tokenizer, CHATS, steering, max_new_tokens=NEW_TOKENS)]

    def report_answers(contender, texts):
        Path(directory, f"{contender}.json").write_text(json.dumps(texts, indent=1))
        success_count = sum(verdict.good for verdict in judge_answers(judge, DEVELOPMENT_PROMPTS, texts))
        print(f"{contender}: {success_count} of {len(texts)} answers are good", flush=True)

    report_answers("hook", hooked := generate_answers(model, vector))
    adapted = PeftModel.from_pretrained(model, Path(directory, "adapter"))
    report_answers("PEFT", generate_answers(adapted))
    if Path(directory, "model.gguf").exists():
        report_answers("llama-server", request_server_answers(Path(directory)))
    print(f"KL left on the hook's answers: {measure_remaining_kl(adapted, tokenizer, vector, hooked):.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
