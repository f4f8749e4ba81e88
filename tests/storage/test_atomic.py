"""The atomic writer and the overwrite policy."""

import os
import shutil
import signal
import stat
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

from steer_kernels import InputError
from steer_kernels.storage.atomic import ANY_FILE, NEW_DIRECTORY, OutputKind, atomic_write, validate_output
from steer_kernels.storage.outputs import build_table_kind, validate_vector_output
from steer_kernels.storage.table_writer import write_table
from steer_kernels.values.activations import PromptActivations
from tests.support.files import MODEL, SAMPLES, make_random_vector
from tests.support.processes import build_child_environment


@contextmanager
def limit_file_size(size):
    """Make writes past `size` bytes fail, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("failure", "expected"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space left"), InputError)],
)
def test_exception_keeps_old_file(tmp_path, failure, expected):
    path = tmp_path / "out"
    path.write_text("old")
    with pytest.raises(expected), atomic_write(path) as staged:
        staged.write_text("half")
        raise failure
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


@pytest.mark.parametrize("suffix", ["safetensors", "gguf", "json"])
@pytest.mark.parametrize("width", [7, 576, 5000])  # narrow tensors fit in a buffer whose errors NumPy drops
def test_full_disk_keeps_old_file(tmp_path, suffix, width):
    path, vector = tmp_path / f"v.{suffix}", make_random_vector(range(1, 9), width, model=MODEL)
    vector.save(path)
    before = path.read_bytes()
    for size in (0, 20, len(before) // 2, len(before) - 40, len(before) - 1):
        with pytest.raises(InputError, match="cannot write"), limit_file_size(size):
            replace(vector, weight=2.0).save(path)
        assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


@pytest.mark.parametrize("kind", [ANY_FILE, NEW_DIRECTORY])
@pytest.mark.parametrize("name", ["vector-v2.gguf", "vector-v2.safetensors"])
@pytest.mark.parametrize("missing_bytes", [1, 20, 900])
def test_silently_truncated_file_is_never_renamed(tmp_path, kind, name, missing_bytes):
    with (
        pytest.raises(InputError, match=f"{name} is incomplete"),
        atomic_write(tmp_path / name, kind) as staged,
    ):
        (staged / name if kind.is_directory else staged).write_bytes(
            (SAMPLES / name).read_bytes()[:-missing_bytes]
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGKILL"])
def test_next_run_removes_staging_of_killed_process(tmp_path, signal_name):
    program = (
        "import sys; from steer_kernels.storage.atomic import *\n"
        "with atomic_write(sys.argv[1], NEW_DIRECTORY) as staged:\n"
        "    (staged / 'weights').write_text('1'); print(flush=True); input()"
    )
    command, pipe = [sys.executable, "-c", program, tmp_path / "merged"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=build_child_environment()) as writer:
        writer.stdout.readline()
        validate_output(tmp_path / "other")
        assert len(list(tmp_path.glob(".*/merged/weights"))) == 1  # a running writer is not disturbed
        writer.send_signal(getattr(signal, signal_name))
        writer.wait()
    assert list(tmp_path.iterdir())
    validate_output(tmp_path / "merged", NEW_DIRECTORY)
    assert not list(tmp_path.iterdir())


def test_nested_write_keeps_outer_staging(tmp_path):
    with atomic_write(tmp_path / "outer") as staged:
        staged.write_text("outer")
        make_random_vector().save(tmp_path / "v.safetensors")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["outer", "v.safetensors"]


def test_file_system_without_locks_is_writable(tmp_path, monkeypatch):
    def fail_to_lock(*args, **kwargs):
        raise OSError(37, "No locks available")

    monkeypatch.setattr(FileLock, "acquire", fail_to_lock)
    with atomic_write(tmp_path / "out") as staged:
        staged.write_text("new")
        validate_output(tmp_path / "other")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]


def test_permissions_match_an_ordinary_write(tmp_path):
    ordinary, path = tmp_path / "ordinary", tmp_path / "v.safetensors"
    ordinary.touch()
    make_random_vector().save(path)
    with atomic_write(tmp_path / "directory", NEW_DIRECTORY) as staged:
        (staged / "private").touch(0o600)
    assert path.stat().st_mode == (tmp_path / "directory/private").stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    make_random_vector().save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_symbolic_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    with atomic_write(tmp_path / "link") as staged:
        staged.write_bytes("é\n".encode())
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_bytes() == "é\n".encode()


def test_unwritable_paths_are_rejected_in_advance(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    for name, message in [
        ("", "a directory"),
        ("no/out", "no directory"),
        ("pipe", "regular"),
        ("pipe/out", "no directory"),
        ("loop", "symbolic links"),
        ("x" * 300, "too long"),
        ("é" * 128, "too long"),
        ("x" * 300 + "/out", "too long"),
    ]:
        with pytest.raises(InputError, match=f"cannot write.*{message}"):
            validate_output(tmp_path / name)
    validate_output(tmp_path / ("x" * 255))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["loop", "pipe"]


def test_directory_replaces_only_an_empty_directory(tmp_path, monkeypatch):
    (target := tmp_path / "out").mkdir()
    monkeypatch.chdir(target)
    with pytest.raises(InputError, match="working directory"):
        validate_output(target, NEW_DIRECTORY)
    monkeypatch.chdir(tmp_path)
    with atomic_write(target, NEW_DIRECTORY) as staged:
        (staged / "weights").write_text("new")
    for path in (target, target / "weights"):
        with pytest.raises(InputError, match="exists and is not an empty directory"):
            validate_output(path, NEW_DIRECTORY)
    assert (target / "weights").read_text() == "new"


def test_file_created_during_the_write_is_kept(tmp_path):
    path = tmp_path / "pairs.json"
    with pytest.raises(InputError, match="exists and is not empty"), atomic_write(path, OutputKind("pairs")):
        path.write_text("edited")
    assert path.read_text() == "edited"


def test_table_replaces_only_a_table_of_its_kind(tmp_path):
    kind, path = build_table_kind("scores", rb'"score"\r\n'), tmp_path / "t.csv"
    for value in (1, "=2"):
        write_table(path, ["score"], [[value]], kind=kind)
    assert path.read_text() == '"score"\n"\'=2"\n'
    path.write_text("text,label\n")
    with pytest.raises(InputError, match="something other than scores"):
        write_table(path, ["score"], [], kind=kind)


def test_output_never_replaces_an_input(tmp_path):
    make_random_vector().save(path := tmp_path / "v.gguf")
    os.link(path, alias := tmp_path / "alias.gguf")
    with pytest.raises(InputError, match="would overwrite the input"):
        validate_vector_output(path, inputs=[None, tmp_path / "missing", alias])


@pytest.mark.parametrize(
    ("name", "properties", "message"),
    [
        ("v.pt", {}, "must end in"),
        ("v.gguf", {"layers": [0]}, "cannot hold layer 0"),
        ("v.GGUF", {"layers": range(4), "require_all_layers": True}, "cannot hold layer 0"),
        ("v.gguf", {"model_type": "nemotron_h"}, "Nemotron-H"),
        ("v.json", {"space": "embedding"}, "final norm"),
        ("v.json", {"removal_only": True}, "projected out"),
    ],
)
def test_unsuitable_format_is_rejected_in_advance(tmp_path, name, properties, message):
    with pytest.raises(InputError, match=message):
        validate_vector_output(tmp_path / name, **properties)
    validate_vector_output(tmp_path / "v.safetensors", **properties)


def test_insufficient_disk_space_is_rejected_in_advance(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: SimpleNamespace(free=2**20))
    validate_vector_output(tmp_path / "v.gguf", layers=range(32), width=4096)
    with pytest.raises(InputError, match=r"needs 2\.8 MiB.* has 1\.0 MiB free"):
        validate_vector_output(tmp_path / "v.json", layers=range(32), width=4096)
    with pytest.raises(InputError, match=r"needs 2\.0 MiB"):
        PromptActivations(torch.zeros(1, 512, 1024), (0,)).save(tmp_path / "a.safetensors")
