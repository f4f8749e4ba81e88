"""Tables and plots."""

import html
import io
import math
import re
import unicodedata
from dataclasses import dataclass, field, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import steer_kernels as sk
from steer_kernels.calibration.plot import plot_settings
from steer_kernels.calibration.results import Setting
from steer_kernels.probing.plot import compute_error_band, plot_candidates
from steer_kernels.report.tables import Table, escape_control_characters, format_html_table, format_text_table
from steer_kernels.sweeps.plot import plot_concepts, plot_tuned_concepts
from steer_kernels.values.candidates import Candidate
from tests.support.models import PAIRS

NAN = math.nan
ROWS = Table(
    [
        Candidate(2, "caa", 0.75, 1.0, 0.5),
        Candidate(2, "pca", NAN, NAN, NAN, failed=True),
        Candidate(10, "caa", 0.5, 2.0, 2.0),
        Candidate(10, "pca", 1.0, 3e-5, 1.0, selected=True),
    ]
)
UNSAFE_LABEL = "$\\nope{$ <b>\x1b"


def test_a_table_is_a_tuple_that_prints_aligned():
    assert repr(ROWS[1:]).splitlines() == [
        "layer  method  accuracy    margin  effect  selected  failed",
        "    2  pca            -         -       -            yes",
        "   10  caa        0.500     2.000   2.000",
        "   10  pca        1.000  3.00e-05   1.000  yes",
    ]
    assert isinstance(ROWS, tuple)
    assert format_text_table([{"a": "海", "b": 1}, {"a": "abc", "b": 2}]).splitlines()[1:] == [
        "海   1",
        "abc  2",
    ]


def test_long_fields_are_in_the_records_but_not_shown():
    @dataclass
    class Row:
        text: str
        tokens: list = field(repr=False)

    table = Table([Row("a", ["hidden"])])
    assert table.records() == [{"text": "a", "tokens": ["hidden"]}]
    assert "hidden" not in repr(table) + table._repr_html_()


def test_a_table_holds_no_markup_and_is_never_truncated(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    text = " [red]a[/b] :smile: " + "long words " * 500 + "end"
    assert format_text_table([{"[b]": text, "n": 1}]).splitlines() == [
        f"{'[b]':{len(text)}}  n",
        f"{text}  1",
    ]


@given(st.text(st.characters(exclude_categories=[]) | st.sampled_from("<>&\"'\x1b\n\u202e"), min_size=1))
def test_any_text_is_escaped_into_one_cell(text):
    records = [{"name": text}]
    assert not any(
        unicodedata.category(c) in ("Cc", "Cs") or c == "\u202e" for c in escape_control_characters(text)
    )
    assert (
        format_text_table(records)
        == f"name\n{escape_control_characters(text)}".rstrip()
        + "\n" * escape_control_characters(text).isspace()
    )
    (cell,) = re.findall("<td>([^<>]*)</td>", format_html_table(records))
    assert html.unescape(cell) == escape_control_characters(text)


def test_results_show_as_tables_in_a_notebook(model_and_tokenizer):
    activations = sk.capture(*model_and_tokenizer, PAIRS)
    best = sk.optimize(activations)
    sweep_result = sk.sweep(activations.positive, activations.negative)
    calibration = sk.calibrate(
        *model_and_tokenizer,
        PAIRS,
        layers=1,
        strengths=[0.1],
        kl_budget=9,
        token="last",
        max_new_tokens=0,
        neutral=["Good day."],
    )
    report = sk.evaluate(activations, vector=best.vector)
    for result, rows in ((best, 12), (sweep_result, 12), (calibration, 1), (report, 1)):
        assert result._repr_html_().count("<tr>") == rows + 1


def render_figure(figure):
    figure.savefig(io.BytesIO(), format="svg")
    return figure


def test_scores_by_layer():
    accuracy = render_figure(plot_candidates(ROWS, 4, UNSAFE_LABEL)).axes[0]
    lines = {line.get_label(): line.get_xydata().tolist() for line in accuracy.lines}
    assert lines["caa"] == [[2, 0.75], [10, 0.5]]
    assert lines["selected"] == [[10, 1.0]]
    assert len(accuracy.collections) == 2


def test_error_bands():
    assert compute_error_band(replace(ROWS[0], effect_std=0.25), "effect", 4) == (0.25, 0.75)
    assert compute_error_band(ROWS[0], "margin", 4) == (
        0.0,
        2.0,
    )  # a standard deviation of 2, over four pairs
    assert compute_error_band(ROWS[3], "accuracy", 4) == pytest.approx((0.8, 1.0))


def test_effect_against_kl():
    settings = [
        Setting(1, 1, 0.2, 0.1, True, True),
        Setting(1, 2, -50, 2, False),
        Setting(2, 1, NAN, NAN, False),
    ]
    axes = render_figure(plot_settings(settings, 0.5, UNSAFE_LABEL)).axes[0]
    assert axes.lines[0].get_xydata().tolist() == [[0.1, 0.2], [2, -50]]
    assert axes.get_ylim()[0] == -0.2


def test_a_bar_for_each_tuned_concept():
    rows = [
        {"good": 0.1, "selected": False},
        {"good": 0.7, "selected": True},
        {"good": 0.2, "selected": False},
    ]
    axes = render_figure(plot_tuned_concepts(iter([(UNSAFE_LABEL, rows)]))).axes[0]
    assert [bar.get_width() for bar in axes.patches] == [0.7]
    assert axes.collections[0].get_offsets().tolist() == [[0.1, 0]]


def test_the_heatmap_holds_the_best_method():
    accuracy = render_figure(
        plot_concepts(iter([(UNSAFE_LABEL, ROWS.records()), ("b" * 500, ROWS.records())]))
    ).axes[0]
    assert accuracy.images[0].get_array().tolist() == [[0.75, 1.0]] * 2
    assert [text.get_text() for text in accuracy.get_xticklabels()] == ["2", "10"]
    assert len(accuracy.get_yticklabels()[1].get_text()) == 40
