"""What an installation contains. The wheel is built from the sdist, as pip does, and without a compiler."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import warnings
from importlib.metadata import Distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import steer_kernels as sk
from steer_kernels.cli.main import main
from tests.support.models import save_tiny_model

ROOT = Path(__file__).parents[1]
NO_COMPILER = {"CC": "false", "CXX": "false"}  # compiling the C++ loops would take most of a minute
BUILD_ARTIFACTS = shutil.ignore_patterns(
    ".git", ".venv*", ".*_cache", "__pycache__", "*.so", "*.egg-info", "build", "dist", "offline-wheels"
)
# The README's example then runs unchanged, except that `tune` takes fewer steps.
EXAMPLE_PREAMBLE = """
import functools, json, sys
sys.modules["triton"] = None  # as on macOS and Windows
import steer_kernels as sk
from steer_kernels.backends.registry import list_backend_availability
sk.tune = functools.partial(sk.tune, steps=2, strengths=[1], max_new_tokens=4)
print(json.dumps([sk.__file__, list_backend_availability()["native"]]))
"""


def list_files(directory):
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}


def run_process(*command, cwd, **variables):
    process = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def install_package(requirement, target):
    options = "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--no-cache-dir"
    command = sys.executable, "-m", "pip", "install", *options, "--target", target, requirement
    run_process(*command, cwd=target.parent, **NO_COMPILER)
    return target


def run_readme_example(site_directory, working_directory):
    """Run it on a tiny model, and return why the native backend is unavailable, or None."""
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    model_name = re.search(r'name = "(.*)"', example)[1]
    save_tiny_model(working_directory / model_name, chat=True, max_position_embeddings=1024)
    command = sys.executable, "-c", EXAMPLE_PREAMBLE + example
    header, _, answers = run_process(*command, cwd=working_directory, PYTHONPATH=site_directory).partition(
        "\n"
    )
    package_file, reason = json.loads(header)
    assert Path(package_file).is_relative_to(site_directory)
    prompts = json.loads(re.search(r"prompts = (\[.*\])", example)[1])
    assert [prompt for prompt in prompts if f"> {prompt}\n" in answers] == prompts
    return reason


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout, with the sdist and the wheel in dist/."""
    copy = shutil.copytree(ROOT, tmp_path_factory.mktemp("packaging") / "source", ignore=BUILD_ARTIFACTS)
    run_process(sys.executable, "-m", "build", "--no-isolation", cwd=copy, **NO_COMPILER)
    return copy


@pytest.fixture(scope="module")
def site_directory(source):
    return install_package(next(source.glob("dist/*.whl")), source.parent / "site")


def test_the_sdist_holds_what_builds_and_tests_the_package(source):
    with tarfile.open(next(source.glob("dist/*.tar.gz"))) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    directories = ("csrc", "steer_kernels", "tests", "python", "docs")
    assert {
        f"{directory}/{name}" for directory in directories for name in list_files(source / directory)
    } <= names
    assert {"LICENSE", "README.md", "CHANGELOG.md", "Makefile", "constraints.txt", "setup.py"} <= names
    assert {".python-version", ".ci/create-venv", ".importlinter"} <= names  # the Makefile needs them


def test_the_wheel_holds_the_package_and_nothing_else(source, site_directory):
    names = list_files(site_directory / "steer_kernels")
    assert names == list_files(source / "steer_kernels")
    assert {"py.typed", "data/neutral.json"} <= names
    record = f"steer_kernels-{sk.__version__}.dist-info"
    assert {path.name for path in site_directory.iterdir()} == {"steer_kernels", record, "bin"}
    assert Distribution.at(site_directory / record).entry_points["steer-kernels"].load() is main


def test_the_readme_example_runs_from_a_wheel_built_without_a_compiler(site_directory, tmp_path):
    assert "not built" in run_readme_example(site_directory, tmp_path)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_readme_example_runs_from_a_git_url(tmp_path):
    repository = shutil.copytree(ROOT, tmp_path / "repository", ignore=BUILD_ARTIFACTS)
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for arguments in (["init"], ["add", "--all"], ["commit", "--message=Snapshot"]):
        run_process(*git, *arguments, cwd=repository)
    site_directory = install_package(f"git+{repository.as_uri()}", tmp_path / "site")
    assert "not built" in run_readme_example(site_directory, tmp_path)


def test_every_dependency_is_pinned_within_its_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    lines = re.findall(r"^([\w-]+)==(.+)", (ROOT / "constraints.txt").read_text("utf-8"), re.MULTILINE)
    pins = {canonicalize_name(name): version for name, version in lines}
    extras = [line for extra in project["optional-dependencies"].values() for line in extra]
    for requirement in map(Requirement, project["dependencies"] + extras):
        if requirement.name not in ("steer-kernels", "setuptools"):  # torch caps setuptools
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier


@pytest.mark.parametrize(
    ("category", "module", "message"),
    [
        (DeprecationWarning, "steer_kernels.models.loading", "`torch_dtype` is deprecated"),
        (FutureWarning, "torch.nn.modules.module", "`cache_params` is deprecated"),
        (UserWarning, "triton.knobs", "The default will change to DISABLED in Triton 3.10"),
    ],
)
def test_a_deprecation_that_our_call_causes_is_an_error(category, module, message):
    with pytest.raises(category):
        warnings.warn_explicit(message, category, "caller.py", 1, module=module)


def test_every_public_name_loads_and_no_package_hides_one():
    assert not set(sk.__all__) & {path.stem for path in Path(sk.__file__).parent.iterdir()}
    assert all(getattr(sk, name).__name__ == name for name in sk.__all__)
