"""The README's examples run as printed, and the pages agree with the package and with each other."""

import re
import shlex
from functools import partial
from pathlib import Path

import pytest
import typer

import steer_kernels as sk
from bench.quality import report, run
from steer_kernels.cli.main import app, main
from tests.support.models import save_tiny_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read_page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def extract_code_blocks(text, language):
    return [code for kind, code in FENCED.findall(text) if kind == language]


def extract_first_cells(page):
    """The names that start the rows of a page's tables."""
    return set(re.findall(r"^\| `(\w[\w-]*)", read_page(page), re.MULTILINE))


def extract_anchors(page):
    headings = re.findall(r"^#+ (.+)", FENCED.sub("", read_page(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture
def model_name(tmp_path, monkeypatch):
    """The name of a random model, on which `tune` is cut short."""
    monkeypatch.chdir(tmp_path)
    save_tiny_model(tmp_path / "tiny", chat=True, max_position_embeddings=512)
    monkeypatch.setattr(sk, "tune", partial(sk.tune, steps=2, strengths=[1], max_new_tokens=4))
    return "tiny"


@pytest.mark.filterwarnings("ignore:nothing steers")
def test_the_readmes_example_answers_the_prompts_that_it_shows(model_name, capsys):
    readme = read_page("README.md")
    exec(re.sub(r'name = ".*"', f'name = "{model_name}"', extract_code_blocks(readme, "python")[0]), {})
    printed, prompts = (
        capsys.readouterr().out,
        re.findall(r"^> .+\n", extract_code_blocks(readme, "text")[0], re.MULTILINE),
    )
    assert [prompt in printed for prompt in prompts] == [True, True]


def test_the_readmes_quality_is_that_of_the_stored_answers():
    for size in run.MODELS:
        for table in report.format_tables(run.load_records(size)):
            assert table in read_page("docs/quality.md").replace("`", "")
    assert report.format_summary_table(run.load_records("135M")) in read_page("README.md")


@pytest.mark.filterwarnings("ignore:nothing steers")
def test_the_readmes_commands_turn_its_spreadsheet_into_an_adapter(model_name, tmp_path, capsys):
    from openpyxl import Workbook

    section = read_page("README.md").partition("## From a spreadsheet")[2].partition("\n## ")[0]
    book = Workbook()
    for row in re.findall(r"^\| (.+) \|$", section, re.MULTILINE):
        book.active.append(row.split(" | "))
    book.save("keen.xlsx")
    for command in re.findall(r"^steer-kernels (.+)", extract_code_blocks(section, "sh")[0], re.MULTILINE):
        words = shlex.split(command.replace("$MODEL", model_name), comments=True)
        assert main(words + ["--tolerance", "inf"] * (words[0] == "bake")) == 0, (
            command
        )  # the model is random
    assert "[strength 1]" in capsys.readouterr().out
    assert sk.load("keen.safetensors").trait == "keen"
    assert (tmp_path / "keen-lora.gguf").read_bytes().startswith(b"GGUF")


def test_the_pages_list_every_command_and_page():
    assert extract_first_cells("docs/command.md") == set(typer.main.get_command(app).commands)
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in read_page("README.md")] == []
    assert f"## {sk.__version__}\n" in read_page("CHANGELOG.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", FENCED.sub("", read_page(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in extract_anchors(target), link
