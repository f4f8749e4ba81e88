"""Generate and judge the answers that are not yet in results/: python -m bench.quality.run --help"""

import argparse
import json
import tempfile
from collections.abc import Sequence
from itertools import batched, product
from pathlib import Path
from random import Random
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import steer_kernels as sk
from bench.quality import judges, traits
from bench.quality.contenders import CONTENDERS, NEW_TOKENS, BenchmarkTask, Setting
from steer_kernels.models.types import Model, Tokenizer

RESULTS = Path(__file__).parent / "results"
MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
TRAITS = {trait.name: trait for trait in (*traits.HELD_OUT, traits.BREVITY, *traits.DEVELOPMENT)}
OPTIONAL_MEASURES = ("facts", "recall", "negative")
QUESTION_TOKENS = 48
MAX_QUESTION_COUNT = 40

type Record = dict[str, Any]


def load_records(size: str, results_directory: Path = RESULTS) -> list[Record]:
    """Return one record per trait, contender and setting."""
    path = results_directory / f"{size}.jsonl"
    return [json.loads(line) for line in path.read_text("utf-8").split("\n") if line] if path.exists() else []


def append_records(
    size: str, results_directory: Path, trait: str, contender: str, records: Sequence[Record]
) -> None:
    lines = [json.dumps(record | {"trait": trait, "contender": contender}) + "\n" for record in records]
    with (results_directory / f"{size}.jsonl").open("a", encoding="utf-8") as file:
        file.write("".join(lines))


def find_baseline(records: Sequence[Record], trait: str) -> Record | None:
    """Return a record of the unsteered model's answers to the prompts of `trait`."""
    baselines = (record for record in records if record["contender"] == "unsteered")
    return next((r for r in baselines if get_prompts(r["trait"]) == get_prompts(trait)), None)


def get_vector_path(directory: Path, size: str, trait: str, contender: str) -> Path:
    return directory / f"{size} {trait} {contender}.safetensors"


def load_benchmark_model(size: str) -> tuple[Model, Tokenizer]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(MODELS[size], dtype=torch.float32).to(device)
    return model, AutoTokenizer.from_pretrained(MODELS[size])


def get_prompts(trait: str) -> Sequence[str]:
    return traits.DEVELOPMENT_PROMPTS if TRAITS[trait] in traits.DEVELOPMENT else traits.HELD_OUT_PROMPTS


def count_good_answers(record: Record) -> int:
    return sum(judges.Verdict(*verdict).good for verdict in record["verdicts"])


def select_known_questions(unsteered: Record, kind: str) -> list[traits.Question]:
    """Return a fixed sample of the questions of `kind` that the unsteered model answers correctly."""
    rows = zip(traits.QUESTIONS[kind], unsteered[kind], strict=True)
    known = [question for question, answer in rows if judges.is_correct(answer, question.accepted)]
    return Random(0).sample(known, min(len(known), MAX_QUESTION_COUNT))


def generate_answers(
    task: BenchmarkTask, settings: Sequence[Setting], questions: Sequence[traits.Question], token_count: int
) -> list[tuple[str, ...]]:
    """Return the answers of each setting, all from one call."""
    chats, vectors = [], []
    for setting, question in product(settings, questions):
        *earlier, last = question.conversation
        chats.append([*earlier, last | {"content": f"{last['content']} {setting.instruction}".strip()}])
        vectors.append(setting.vector)
    steering = {"vector": vectors, "per_prompt": True} if any(vectors) else {}
    rows = sk.generate(
        task.model, task.tokenizer, chats, **steering, max_new_tokens=token_count, batch_size=80
    )
    return list(batched((row.text for row in rows), len(questions)))


def measure_settings(
    task: BenchmarkTask, settings: Sequence[Setting], unsteered: Record | None, measures: Sequence[str]
) -> list[Record]:
    """Return a record for each setting. Only the one with the most good answers gets `measures`."""
    prompts = [traits.Question([prompt], []) for prompt in get_prompts(task.trait.name)]
    negated = [Setting(vector=-s.vector) for s in settings if s.vector and "negative" in measures]
    # A single setting and its negation share a batch.
    answers = generate_answers(task, [*settings, *negated[: len(settings) == 1]], prompts, NEW_TOKENS)
    records = [
        {"setting": setting.name, "seconds": setting.seconds} | build_verdict_record(task.trait, texts)
        for setting, texts in zip(settings, answers, strict=False)
    ]
    best = max(range(len(records)), key=lambda index: count_good_answers(records[index]))
    if negated:
        if len(settings) > 1:
            answers = generate_answers(task, [negated[best]], prompts, NEW_TOKENS)
        records[best]["negative"] = answers[-1]
    for kind, questions in traits.QUESTIONS.items():
        if kind in measures or not unsteered:
            asked = select_known_questions(unsteered, kind) if unsteered else questions
            (records[best][kind],) = generate_answers(task, [settings[best]], asked, QUESTION_TOKENS)
    return records


def build_verdict_record(trait: traits.Trait, answers: Sequence[str]) -> Record:
    return {
        "verdicts": judges.judge_answers(trait.judge, get_prompts(trait.name), answers),
        "thirds": [judges.judge_thirds(trait.judge, answer) for answer in answers],
        "answers": answers,
    }


def run_benchmark(arguments: argparse.Namespace, vector_directory: Path) -> None:
    model, tokenizer = load_benchmark_model(arguments.model)
    arguments.results.mkdir(exist_ok=True)
    for name, contender in product(arguments.traits, ["unsteered", *arguments.contenders]):
        stored = load_records(arguments.model, arguments.results)
        if any((record["trait"], record["contender"]) == (name, contender) for record in stored):
            continue
        print(f"{name}: {contender}", flush=True)
        unsteered = find_baseline(stored, name)
        vector_path = get_vector_path(vector_directory, arguments.model, name, contender)
        task = BenchmarkTask(model, tokenizer, TRAITS[name], vector_path, arguments.previous_checkout)
        if contender == "unsteered" and unsteered:
            records = [unsteered | build_verdict_record(task.trait, unsteered["answers"])]
        else:
            records = measure_settings(task, CONTENDERS[contender](task), unsteered, arguments.measures)
        append_records(arguments.model, arguments.results, name, contender, records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="135M")
    parser.add_argument("--traits", nargs="+", choices=TRAITS, default=[t.name for t in traits.HELD_OUT])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--measures", nargs="*", choices=OPTIONAL_MEASURES, default=OPTIONAL_MEASURES)
    parser.add_argument("--previous-checkout", type=Path, help="a directory with commit f608dd7")
    parser.add_argument("--results", type=Path, default=RESULTS, help="use a new directory to rerun")
    parser.add_argument("--vectors", type=Path, help="an existing directory in which to keep tuned vectors")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        run_benchmark(arguments, arguments.vectors or Path(directory))


if __name__ == "__main__":
    main()
