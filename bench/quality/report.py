"""Print the tables of docs/quality.md from results/: python -m bench.quality.report [135M | 360M | 1.7B]

With --agreement it also has the model judge the stored answers, as `assess` would, and compares the verdicts.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, median

import steer_kernels as sk
from bench.quality import run, scaling, traits
from bench.quality.contenders import CONTENDERS, NEW_TOKENS
from bench.quality.judges import Verdict, is_correct, is_repetitive
from bench.quality.run import Record
from steer_kernels.elicitation.answer_pairs import encode_answers
from steer_kernels.evaluation.answer_scoring import AnswerScorer
from steer_kernels.values.encoding import Encoding

COLUMNS = (
    "Good",
    "Trait",
    "Loop",
    "On topic",
    "Length",
    "Facts",
    "Recall",
    "First third",
    "Last third",
    "Loop at -1",
)


def collect_verdicts(records: Iterable[Record]) -> list[Verdict]:
    return [Verdict(*verdict) for record in records for verdict in record["verdicts"]]


def compute_wilson_interval(proportion: float, count: int, z: float = 1.96) -> tuple[float, float]:
    """Return the Wilson score interval, by default at 95%."""
    center, spread = (
        proportion + z * z / (2 * count),
        z * math.sqrt(proportion * (1 - proportion) / count + (z / count / 2) ** 2),
    )
    return max(center - spread, 0) / (1 + z * z / count), (center + spread) / (1 + z * z / count)


def format_markdown_table(rows: Sequence[Sequence[str]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def select_best_records(records: Sequence[Record], contender: str, names: Sequence[str]) -> list[Record]:
    """Return the contender's best setting, on these same answers, for each of the traits that it has run."""
    settings = ([r for r in records if (r["trait"], r["contender"]) == (name, contender)] for name in names)
    return [max(group, key=run.count_good_answers) for group in settings if group]


def measure_record(record: Record, unsteered: Record) -> dict[str, float]:
    """Return the value of each column that was measured."""
    verdicts = collect_verdicts([record])
    words, baseline_words = (median(len(a.split()) for a in r["answers"]) for r in (record, unsteered))
    values = dict(zip(("Trait", "Loop", "On topic"), map(fmean, zip(*verdicts, strict=True)), strict=True))
    values |= zip(("First third", "Last third"), map(fmean, zip(*record["thirds"], strict=True)), strict=True)
    values |= {"Good": fmean(verdict.good for verdict in verdicts), "Length": words / baseline_words}
    for kind in traits.QUESTIONS.keys() & record.keys():
        accepted = (question.accepted for question in run.select_known_questions(unsteered, kind))
        values[kind.title()] = 1 if record is unsteered else fmean(map(is_correct, record[kind], accepted))
    if "negative" in record:
        values["Loop at -1"] = fmean(map(is_repetitive, record["negative"]))
    return values


def measure_contender(
    records: Sequence[Record], contender: str, names: Sequence[str]
) -> list[dict[str, float]]:
    """Return the columns for each of the traits that the contender has run."""
    baselines = {record["trait"]: record for record in records if record["contender"] == "unsteered"}
    return [measure_record(r, baselines[r["trait"]]) for r in select_best_records(records, contender, names)]


def format_means(rows: Sequence[dict[str, float]], columns: Sequence[str]) -> list[str]:
    """A column that some row lacks is shown as a dash."""
    return [f"{fmean(row[c] for row in rows):.2f}" if all(c in row for row in rows) else "–" for c in columns]


def format_contender_table(records: Sequence[Record], names: Sequence[str]) -> str:
    """Format each contender's means over those of the traits `names` that it has run."""
    table = [["", "Traits", "Good", "95% interval", *COLUMNS[1:]]]
    for contender in CONTENDERS:
        if rows := measure_contender(records, contender, names):
            count = len(collect_verdicts(select_best_records(records, contender, names)))
            low, high = compute_wilson_interval(fmean(row["Good"] for row in rows), count)
            good, *others = format_means(rows, COLUMNS)
            table.append([contender, str(len(rows)), good, f"{low:.2f}–{high:.2f}", *others])
    return format_markdown_table(table)


def format_trait_table(records: Sequence[Record], names: Sequence[str]) -> str:
    """Format good answers / length / facts by trait, with the CPU seconds of tuning."""

    def format_cell(contender: str, name: str) -> str:
        if not (rows := measure_contender(records, contender, [name])):
            return "not run"
        seconds = select_best_records(records, contender, [name])[0]["seconds"]
        cell = " / ".join(format_means(rows, ("Good", "Length", "Facts")))
        return f"{cell}, {seconds:.0f} s" if seconds else cell

    contenders = [c for c in CONTENDERS if c != "unsteered" and select_best_records(records, c, names)]
    rows = [[name, *(format_cell(contender, name) for contender in contenders)] for name in names]
    return format_markdown_table([["", *contenders], *rows])


def format_summary_table(records: Sequence[Record]) -> str:
    """Format each contender on its held-out traits, beside the good answers of `tune` on those same ones."""
    table = [["", "Traits", "Good", "Length", "Facts", "Good by tune, same traits"]]
    for contender in ("tune", "previous tune", "calibrate", "repeng", "steering-vectors", "prompting"):
        best = select_best_records(records, contender, [trait.name for trait in traits.HELD_OUT])
        if names := [record["trait"] for record in best]:
            own, tuned = (measure_contender(records, name, names) for name in (contender, "tune"))
            cells = [*format_means(own, ("Good", "Length", "Facts")), *format_means(tuned, ["Good"])]
            table.append([contender, str(len(names)), *cells])
    return format_markdown_table(table)


def format_scaling_table(records: Sequence[Record]) -> str:
    """Format the means over the tuned vectors at each multiple of their strength, then each sum of two."""
    groups, columns = defaultdict(list), ("Good", "Trait", "Loop", "On topic", "Length", "Facts")
    for record in sorted(records, key=lambda r: ("+" in r["trait"], r["trait"], r["setting"])):
        if record["contender"] == scaling.CONTENDER:
            terms = record["trait"].split("+")
            label = " + ".join(terms) if len(terms) > 1 else "each vector"
            baseline = run.find_baseline(records, terms[0])
            groups[label, record["setting"]].append(measure_record(record, baseline))
    rows = [[*key, str(len(group)), *format_means(group, columns)] for key, group in groups.items()]
    return format_markdown_table([["", "Strength", "Vectors", *columns], *rows])


def format_tables(records: Sequence[Record]) -> list[str]:
    """Return the tables of the held-out traits and, if any have run, those of the development traits."""
    tables, names = [], {record["trait"] for record in records}
    for group, extra in ((traits.HELD_OUT, [traits.BREVITY]), (traits.DEVELOPMENT, [])):
        if averaged := [trait.name for trait in group if trait.name in names]:
            listed = averaged + [trait.name for trait in extra if trait.name in names]
            tables += [format_contender_table(records, averaged), format_trait_table(records, listed)]
    if any(record["contender"] == scaling.CONTENDER for record in records):
        tables.append(format_scaling_table(records))
    return tables


def format_agreement_table(size: str, records: Sequence[Record], names: Sequence[str]) -> str:
    """Compare the model's verdicts with the judges', for unsteered, prompting, `calibrate` and `tune`."""
    model, tokenizer = run.load_benchmark_model(size)
    model_verdicts, judge_verdicts = [], []
    for name in names:
        by_contender = {record["contender"]: record for record in records if record["trait"] == name}
        judged = [
            by_contender[c] for c in ("unsteered", "prompting", "calibrate", "tune") if c in by_contender
        ]
        pairs = encode_answers(model, tokenizer, sk.load_pairs(run.TRAITS[name].pairs), Encoding())
        scorer = AnswerScorer(model, tokenizer, pairs, run.get_prompts(name), None, NEW_TOKENS)
        scorer.set_baseline(judged[0]["answers"])
        steered = scorer.score_texts(
            [1] * len(judged[1:]), [text for r in judged[1:] for text in r["answers"]]
        )
        for answers in (scorer.baseline_answers, *steered):
            model_verdicts += [
                Verdict(answer.trait >= 0.5, answer.loops, answer.on_topic) for answer in answers
            ]
        judge_verdicts += collect_verdicts(judged)
    rows = [
        [f"Of {len(model_verdicts)} answers", "Agree", "Cohen's κ", "Yes by `assess`", "Yes by the judges"]
    ]
    for name in (*Verdict._fields, "good"):
        a, b = ([getattr(verdict, name) for verdict in side] for side in (model_verdicts, judge_verdicts))
        observed_agreement = fmean(x == y for x, y in zip(a, b, strict=True))
        chance_agreement = fmean(a) * fmean(b) + (1 - fmean(a)) * (1 - fmean(b))
        kappa = (
            (observed_agreement - chance_agreement) / (1 - chance_agreement)
            if chance_agreement < 1
            else math.nan
        )
        rows.append([name, *(f"{value:.2f}" for value in (observed_agreement, kappa, fmean(a), fmean(b)))])
    return format_markdown_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=run.MODELS, default="135M")
    parser.add_argument("--agreement", action="store_true")
    arguments = parser.parse_args()
    records = run.load_records(arguments.model)
    print(format_summary_table(records), *format_tables(records), sep="\n\n")
    names = [record["trait"] for record in records if record["contender"] == "tune"]
    if arguments.agreement and names:
        print(f"\n{format_agreement_table(arguments.model, records, names)}")


if __name__ == "__main__":
    main()
