"""Judge tuned vectors at other strengths, alone or summed: python -m bench.quality.scaling --help

The vectors are those that `run --vectors` saved. A sum shows its trait only where it shows each term's.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import steer_kernels as sk
from bench.quality import run
from bench.quality.contenders import BenchmarkTask, Setting
from bench.quality.traits import Trait

CONTENDER = "scaled tune"


def combine_traits(names: list[str]) -> Trait:
    """Return a trait that an answer shows if it shows all of `names`."""
    parts = [run.TRAITS[name] for name in names]
    return replace(parts[0], judge=lambda *text, **options: all(p.judge(*text, **options) for p in parts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traits", nargs="+", help="such as music, or grateful+music for a sum")
    parser.add_argument("--strengths", nargs="+", type=float, required=True)
    parser.add_argument("--vectors", type=Path, required=True)
    parser.add_argument("--results", type=Path, default=run.RESULTS)
    arguments = parser.parse_args()
    model, tokenizer = run.load_benchmark_model("135M")
    for name in arguments.traits:
        trait, records = combine_traits(terms := name.split("+")), run.load_records("135M", arguments.results)
        paths = [run.get_vector_path(arguments.vectors, "135M", term, "tune") for term in terms]
        vector, task = sum(map(sk.load, paths)), BenchmarkTask(model, tokenizer, trait, Path(), None)
        for strength in arguments.strengths:
            setting = Setting(f"{strength:g}", strength * vector)
            measured = run.measure_settings(
                task, [setting], run.find_baseline(records, trait.name), ["facts"]
            )
            run.append_records("135M", arguments.results, name, CONTENDER, measured)


if __name__ == "__main__":
    main()
