"""Every CSV dialect and workbook layout gives the same pairs, or an error that locates the defect."""

import csv
import datetime
import io
import os
import sys
import zipfile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steer_kernels import FileWarning, InputError, Pair, load_pairs
from steer_kernels.datasets import cells, containers
from steer_kernels.datasets.pairs import load_word_pairs
from steer_kernels.datasets.prompts import load_prompts
from steer_kernels.storage.reading import MAX_DATA_BYTES
from tests.support.files import CONTAINERS, write_rows, write_workbook

pytestmark = pytest.mark.filterwarnings("error::steer_kernels.errors.FileWarning")

CLEAN = 'positive,negative\n€5 señor,café\n It’s NA,"two\nlines"\n'
EXPECTED = [Pair("€5 señor", "café"), Pair(" It’s NA", "two\nlines")]
HEADER = ["positive", "negative"]


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="p.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        f"\ufeff{CLEAN}".encode("utf-16-be"),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r")),
        *(CLEAN.replace(",", delimiter) for delimiter in ";\t|"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        '"Calm" pairs\n\n' + CLEAN,
        "Calm pairs,\n,\n" + CLEAN.replace("café\n", "café,,\n,\n\n  \n"),
        CLEAN.replace("positive,negative", "Positive , NEGATIVE "),
        ',negative,note,positive\n0,café,,€5 señor\n1,"two\nlines",x, It’s NA',
    ],
)
def test_saved_forms_give_the_same_pairs(write_file, content):
    assert list(load_pairs(write_file(content))) == EXPECTED


texts = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), min_size=1).filter(str.strip)


@given(
    st.lists(st.tuples(texts, texts), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_any_text_round_trips(tmp_path_factory, rows, delimiter, encoding):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter).writerows([HEADER, *rows])
    path = tmp_path_factory.getbasetemp() / "typed.csv"
    path.write_bytes(stream.getvalue().encode(encoding))
    assert list(load_pairs(path)) == [Pair(*row) for row in rows]


def test_a_very_long_cell(write_file):
    assert load_pairs(write_file(f"positive,negative\n{'a' * 200_000},b"))[0].positive == "a" * 200_000
    assert csv.field_size_limit() == 131_072  # other code's parsers keep their guard


def test_data_above_the_header_is_not_dropped_silently(write_file):
    with pytest.warns(FileWarning, match="skipped row 1 as a title"):
        assert list(load_pairs(write_file("a calm sea,a storm\n" + CLEAN))) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", CLEAN + "yes, really,no\n", "row 4: 3 cells under a header of 2"),
        ("p.csv", CLEAN + "\nalone\n", "row 5: negative is empty"),
        ("p.csv", CLEAN + '"open,b\nc,d\n', "row 4: a cell starts with a quote"),
        ("p.csv", CLEAN + CLEAN, "row 4: the header appears again"),
        ("p.csv", 'positive, negative\na, b\nc, d\ne,"f"\n', "row 2: a space follows the separators"),
        ("p.csv", 'positive, negative\na,"b"\nc, d\n', "row 3: a space follows the separators"),
        ("p.csv", "positive,negative,Positive\na,b,c\n", "row 1: 2 columns are named"),
        ("p.csv", "Title\ngood;bad\na;b\n", 'row 2: expected the columns.*found "good", "bad"'),
        ("p.csv", "happy,sad\nglad,glum\n", "row 1: expected the columns"),
        ("p.tsv", "The sea is calm.\tThe sea is wild.\n", "row 1: expected the columns"),
        ("p.tsv", "very happy\tvery sad\nI agree\tI disagree\n", "row 1: expected .* add that header"),
        ("p.txt", "king\tqueen\n", "row 1: expected .* add that header"),
        ("p.csv", "\x1b[2J,b\n", r"found \"\\u001b\[2J\""),
        ("p.csv", "positive,negative\n", "holds no pairs"),
        ("p.csv", b"", "holds no pairs"),
        ("p.csv", b"positive,negative\n\x81,b", "not text in UTF-8"),
        ("p.csv", CLEAN.encode("utf-16-le"), "line 1: a NUL byte"),
        ("p.json", '[\n["a", "b"],\n["c"', "line 3: invalid JSON"),
        ("p.json", "[" * 100_000, "nested too deeply"),
        ("p.jsonl", '["a","b"]\n\n["c",""]', "line 3: negative is empty"),
        ("p.jsonl", '["a","b"]\n["c","d"\n["e","f"]', "starts on line 2"),
        ("p.jsonl", '{"positive":"a","negative":"b","positive":"c"}', '"positive" appears twice'),
        ("p.xlsx", CLEAN, "not an xlsx workbook"),
        ("p.parquet", CLEAN, "not a Parquet file"),
        ("p.xls", CLEAN, "pairs are read from JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_broken_files_name_the_file_the_row_and_the_cause(write_file, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load_pairs(write_file(content, name))


def test_unreadable_paths(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*No such file"):
        load_pairs(tmp_path / "missing.csv")
    with pytest.raises(InputError, match="it is a directory"):
        load_pairs(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/fd")
def test_a_pipe():
    read_fd, write_fd = os.pipe()
    os.write(write_fd, CLEAN.encode())
    os.close(write_fd)
    assert list(load_pairs(f"/dev/fd/{read_fd}")) == EXPECTED
    os.close(read_fd)


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_file_past_the_limit_is_rejected_without_reading(write_file, container):
    path = write_file(b"", f"p.{container}")
    os.truncate(path, MAX_DATA_BYTES + 1)
    with pytest.raises(InputError, match="more than 1,024 MiB"):
        load_pairs(path)


@pytest.mark.parametrize("container", ["xlsx", "parquet"])
def test_the_limit_counts_unpacked_bytes(tmp_path, monkeypatch, container):
    path = write_rows(
        tmp_path / f"p.{container}",
        [{"positive": f"{i % 99}" + "a" * 30_000, "negative": "b"} for i in range(99)],
    )
    monkeypatch.setattr(containers, "MAX_DATA_BYTES", 2**20)
    assert path.stat().st_size < 2**20
    with pytest.raises(InputError, match="more than 1 MiB"):
        load_pairs(path)


def test_the_row_limit(monkeypatch):
    monkeypatch.setattr(cells, "MAX_ROWS", 5)
    with pytest.raises(InputError, match="more than 5 rows"):
        load_pairs(iter(lambda: ("a", "b"), None))


@pytest.mark.parametrize("container", ["csv", "json", "jsonl", "parquet"])
def test_too_many_rows_are_rejected_before_parsing(tmp_path, monkeypatch, container):
    monkeypatch.setattr(cells, "MAX_ROWS", 5)
    rows = [{"positive": "two\nlines", "negative": "b"}] * 5
    assert len(load_pairs(write_rows(tmp_path / f"p.{container}", rows))) == 5
    with pytest.raises(InputError, match="more than 5 rows"):
        load_pairs(write_rows(tmp_path / f"p.{container}", [{"positive": "a", "negative": ""}, *rows]))


def test_formatting_in_the_last_column_makes_no_cells(tmp_path):
    workbook = openpyxl.Workbook()
    for number, row in enumerate([HEADER, ["a", "b"]], 1):
        workbook.active.append(row)
        workbook.active.cell(number, 16384).number_format = "0.00"
    workbook.save(tmp_path / "p.xlsx")
    assert containers.read_workbook_rows(tmp_path / "p.xlsx", None) == {
        "Sheet": [(1, HEADER), (2, ["a", "b"])]
    }


def test_a_merged_cell_belongs_to_every_row_that_shows_it(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["Title"], ["prompt", *HEADER], ["Q", "a", "b"], [None, "c", "d"], [], ["R", "e", "f"]]:
        workbook.active.append(row)
    workbook.active.merge_cells("A1:C1")
    workbook.save(tmp_path / "apart.xlsx")
    workbook.active.merge_cells("A3:A5")
    workbook.save(tmp_path / "merged.xlsx")
    assert [pair.prompt for pair in load_pairs(tmp_path / "merged.xlsx")] == ["Q", "Q", "R"]
    with pytest.raises(InputError, match="row 4: some pairs have a prompt and some have none"):
        load_pairs(tmp_path / "apart.xlsx")


def test_a_missing_extra_is_named(write_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(InputError, match=r"pip install 'steer-kernels\[tables\]'"):
        load_pairs(write_file(b"", "p.xlsx"))


def test_workbook_cells_read_as_displayed(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the next sheet"])
    sheet = workbook.create_sheet("Pairs")
    for row in [["Title"], [], [None, *HEADER, "date"], [None, True, 7, datetime.date(2024, 1, 2)], []]:
        sheet.append(row)
    sheet.append([None, 1.5, "a_x000D_\nb"])
    sheet["C4"].number_format = "000"
    workbook.save(tmp_path / "p.xlsx")
    assert list(load_pairs(tmp_path / "p.xlsx")) == [Pair("TRUE", "007"), Pair("1.5", "a\nb")]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (datetime.date(2024, 1, 2), "stored as the date"),
        ("#NAME?", "spreadsheet error"),
        ("=1+1", "no saved result"),
    ],
)
def test_workbook_cells_without_usable_text(tmp_path, value, message):
    with pytest.raises(InputError, match=f"row 3: positive .*{message}"):
        load_pairs(write_workbook(tmp_path / "p.xlsx", Pairs=[HEADER, ["a", "b"], [value, value]]))


def test_a_formula_reads_as_its_saved_result(tmp_path):
    source = write_workbook(tmp_path / "f.xlsx", Pairs=[HEADER, ['="a"&"b"', "c"]])
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(tmp_path / "p.xlsx", "w") as new:
        for name in old.namelist():  # openpyxl cannot calculate, so put in what a spreadsheet would save
            content = old.read(name).replace(b'<c r="A2">', b'<c r="A2" t="str">')
            new.writestr(name, content.replace(b"<v />", b"<v>ab</v>").replace(b"<v></v>", b"<v>ab</v>"))
    assert list(load_pairs(tmp_path / "p.xlsx")) == [Pair("ab", "c")]


def test_several_sheets_need_a_choice(tmp_path):
    path = write_workbook(tmp_path / "p.xlsx", Calm=[HEADER, ["a", "b"]], Kind=[HEADER, ["c", "d"]])
    assert list(load_pairs(path, sheet="Kind")) == [Pair("c", "d")]
    with pytest.raises(InputError, match='sheets "Calm", "Kind"; choose one'):
        load_pairs(path)
    with pytest.raises(InputError, match='no sheet "Other"'):
        load_pairs(path, sheet="Other")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("w.txt", "king\tqueen\r\n\r\nfiancé \t fiancée\r\n"),
        ("w.csv", "king;queen\nfiance\u0301;fiance\u0301e"),
        ("w.csv", "Gender\nTarget,Base\nqueen,king\nfiancée,fiancé"),
        ("w.json", '[["king", "queen"], {"base": "fiancé", "target": "fiancée"}]'),
    ],
)
def test_word_pairs(write_file, name, content):
    assert load_word_pairs(write_file(content, name)) == [("king", "queen"), ("fiancé", "fiancée")]


def test_word_pairs_point_from_base_to_target(write_file):
    path = write_file("sad\thappy\nnegative\tpositive\nbad\tgood\n", "w.txt")
    assert load_word_pairs(path) == [("sad", "happy"), ("negative", "positive"), ("bad", "good")]
    for broken in ("a\tb\nc\nd\te\n", "a\tb\n\tc\n\td\n"):
        with pytest.raises(InputError, match="row 2: expected a base word and a target word"):
            load_word_pairs(write_file(broken, "w.txt"))


def test_published_word_pairs_are_read_whole(outside_data):
    for path in (outside_data / "word_pairs").iterdir():
        lines = [tuple(line.split("\t")) for line in path.read_text(encoding="utf-8").splitlines()]
        assert load_word_pairs(path) == lines


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.json", '{"prompts": ["Yes, go", " 007"]}'),
        ("p.json", '["Yes, go", " 007"]'),
        ("p.jsonl", '"Yes, go"\n{"text": " 007", "id": 2}'),
        ("p.json", '[{"instruction": "Yes, go", "category": null}, {"instruction": " 007"}]'),
        ("p.json", '{"train": [{"question": "Yes, go"}], "test": [{"question": " 007"}]}'),
        ("p.txt", "Yes, go\r\n\r\n 007\r\n"),
        ("p.csv", "Prompt\nYes, go\n 007\n"),
        ("p.csv", 'id,prompt\n1,"Yes, go"\n2, 007\n'),
    ],
)
def test_prompts(write_file, name, content):
    assert load_prompts(write_file(content, name)) == ["Yes, go", " 007"]


def test_prompts_in_memory():
    chat = [{"role": "user", "content": "Hi"}]
    assert load_prompts(["a", chat]) == ["a", chat]
    assert load_prompts([{"q": "a"}], column="q") == ["a"]
    assert load_prompts(chat) == [chat]
    with pytest.raises(InputError, match="item 1: expected a prompt, not a pair"):
        load_prompts([["a", "b"]])
    with pytest.raises(InputError, match='it has no column "q"'):
        load_prompts(["a"], column="q")
    with pytest.raises(InputError, match='found "q"; name the column with --prompt-column'):
        load_prompts([{"q": "a"}])
    with pytest.raises(InputError, match="item 2: the prompt is empty"):
        load_prompts(["a", ""])
