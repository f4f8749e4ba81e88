"""Write the tables of docs/performance.md from the saved results."""

import ast
import csv
import json
import math

from bench.results import RESULTS, ROOT, get_suite_path

PAGE_PATH = ROOT / "docs" / "performance.md"
GENERATED_MARKER = "<!-- Generated from bench/results/ by `python -m bench.report`. -->"
OURS, NO_ONEDNN = "steer_kernels", "steer_kernels, without oneDNN"
FIRST_SUITES = (
    "fitting",
    "generation",
    "workflows",
    "capture",
)  # the other suites follow in alphabetical order


def format_duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def format_group(group, rows):
    """Ours, then everything else that ran beside it as a multiple of our time."""
    best = {row["contender"]: row for row in sorted(rows, key=lambda row: -row["seconds"])}
    ours = best.pop(OURS if OURS in best else NO_ONEDNN)
    if "first_sweep_seconds" in ours:
        first, second = (
            format_duration(ours["first_sweep_seconds"]),
            format_duration(ours["next_shape_seconds"]),
        )
        return [group, first, f"then a new N and D: {second}", "", "", ""]
    others = [
        f"{name.replace(f'{OURS}, ', 'ours, ')} {row['seconds'] / ours['seconds']:.3g}×"
        for name, row in reversed(best.items())
    ]
    if ratio := ours.get("time_over_unsteered_taking_turns"):
        others = [f"unsteered, in alternating runs {1 / ratio:.3f}×"]
    return [
        group,
        format_duration(ours["seconds"]),
        "; ".join(others),
        f"{ours['share_of_ceiling']:.0%}" if "share_of_ceiling" in ours else "",
        f"{ours['extra_memory_mb']} MB" if "extra_memory_mb" in ours else "",
        ours.get("note", ""),
    ]


def format_suite_table(rows):
    groups = {}
    for row in rows:
        groups.setdefault(row["group"], []).append(row)
    body = [format_group(group, members) for group, members in groups.items()]
    header = ["Work", "Ours", "Others, as multiples of our time", "Share of ceiling", "Extra memory", "Note"]
    return format_markdown_table(header, body)


def format_markdown_table(header, body):
    """Without the columns that are empty."""
    columns = [(title, "---", *cells) for title, *cells in zip(header, *body, strict=True) if any(cells)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True))


def summarize_speedups(rows, peer):
    """How many cases have a lead of 2×, and the lowest lead. A stopped peer counts as its limit."""
    found = [
        (float(row[peer].lstrip(">")) / float(row[dtype]), row[peer], row, dtype)
        for row in rows
        for dtype in ("fp32", "bf16")
        if row[peer]
    ]
    if not found:
        return ["", ""]
    ratio, cell, row, dtype = min(found, key=lambda case: case[0])
    size = " × ".join(f"{count:,}" for count in parse_shape(row))
    lowest = f"{'over ' if cell.startswith('>') else ''}{ratio:.2g}× at {size}, {dtype}"
    return [f"{sum(case[0] >= 2 for case in found)} of {len(found)}", lowest]


def parse_shape(row):
    return [int(row[axis]) for axis in ("layers", "pairs", "width")]


def format_grid_table(path):
    groups = {}
    for row in csv.DictReader(path.read_text().splitlines()):
        size = "over 256 MB" if 8 * math.prod(parse_shape(row)) > 256e6 else "up to 256 MB"
        groups.setdefault(row["work"], {}).setdefault(size, []).append(row)
    body = [
        [f"{work}, {size}", *summarize_speedups(rows, "torch"), *summarize_speedups(rows, "scikit-learn")]
        for work, sizes in groups.items()
        for size, rows in sizes.items()
    ]
    return format_markdown_table(
        ["Work, size in fp32", "2× torch", "Lowest", "2× scikit-learn", "Lowest"], body
    )


def describe_setup(results):
    versions = ", ".join(f"{name} {number}" for name, number in results["versions"].items())
    text = (
        f"At commit {results['commit']}, with {versions}." if results.get("commit") else f"With {versions}."
    )
    if ceilings := results.get("ceilings"):
        text += (
            f" Ceilings: {ceilings['bytes_per_second'] / 1e9:,.0f} GB/s and "
            f"{ceilings['flop_per_second'] / 1e9:,.0f} GFLOP/s."
        )
    return text


def format_device_section(directory, described_suites):
    """One device. A suite's method is its module's docstring, given where the suite first appears."""
    found = {path.stem: json.loads(path.read_text()) for path in sorted(directory.glob("*.json"))}
    suites = [name for name in dict.fromkeys([*FIRST_SUITES, *found]) if "benchmarks" in found.get(name, {})]
    if not suites:
        return []
    parts = [f"## {found[suites[0]]['hardware']}"]
    for name in suites:
        parts += [f"### {name.replace('_', ' ').capitalize()}"]
        if name not in described_suites:
            described_suites.add(name)
            parts += [ast.get_docstring(ast.parse(get_suite_path(name).read_text()))]
        parts += [describe_setup(found[name])]
        parts += [format_suite_table(found[name]["benchmarks"])]
        if name == "fitting" and (directory / "grid.csv").exists():
            parts += ["### Fitting, the whole grid", format_grid_table(directory / "grid.csv")]
    return parts


def render_page():
    described_suites, directories = set(), sorted(RESULTS.iterdir(), reverse=True)
    parts = [part for directory in directories for part in format_device_section(directory, described_suites)]
    return "\n\n".join([PAGE_PATH.read_text().split(GENERATED_MARKER)[0] + GENERATED_MARKER, *parts]) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page())
