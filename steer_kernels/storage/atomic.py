"""The atomic writer and the overwrite policy, for every file and directory that the package outputs.

An output is written to a hidden staging directory beside its target, verified, and then renamed. The writer
holds a lock on that directory, so an unlocked one was left by a killed process and can be removed.
"""

import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from steer_kernels.errors import InputError
from steer_kernels.storage.formats import is_complete
from steer_kernels.storage.reading import StrPath

_STAGING_NAME = ".steer-kernels-{}.tmp"


@dataclass(frozen=True)
class OutputKind:
    """A kind of output. It replaces an empty target, or a file for which `is_replaceable` is true."""

    description: str
    suffixes: tuple[str, ...] = ()  # empty: any name
    is_replaceable: Callable[[Path], bool] | None = None
    is_directory: bool = False


ANY_FILE = OutputKind("a file", is_replaceable=lambda path: True)
NEW_DIRECTORY = OutputKind("a directory", is_directory=True)


def validate_output(
    path: StrPath, kind: OutputKind = ANY_FILE, *, inputs: Iterable[StrPath | None] = (), size: int = 0
) -> None:
    """Raise InputError if `path` cannot take `size` bytes of this kind, or is one of the `inputs`.

    Call it before any long computation. It also removes the staging directories of killed processes.
    """
    with _resolve_target(path, kind) as target:
        sources = (Path(source).expanduser() for source in inputs if source is not None)
        if target.exists() and any(source.exists() and target.samefile(source) for source in sources):
            raise InputError(f"cannot write {path}: it would overwrite the input; choose another name")
        _remove_stale_staging(target.parent)
        with _create_staging(target.parent) as staging:
            (staging / target.name).touch()
        if size and size > (free := shutil.disk_usage(target.parent).free):
            sizes = f"{size / 2**20:,.1f} MiB, and {target.parent} has {free / 2**20:,.1f} MiB free"
            raise InputError(f"cannot write {path}: it needs {sizes}; free space or choose another disk")


@contextmanager
def atomic_write(path: StrPath, kind: OutputKind = ANY_FILE) -> Iterator[Path]:
    """Yield a staged path, which replaces `path` if the block raises nothing and its files are complete."""
    with _resolve_target(path, kind) as target, _create_staging(target.parent) as staging:
        staged = staging / target.name
        (staged.mkdir if kind.is_directory else staged.touch)()
        yield staged
        for file in staged.rglob("*") if kind.is_directory else [staged]:
            if file.is_file() and not file.is_symlink():
                file.chmod(staging.stat().st_mode & 0o666)  # safetensors ignores the umask
                with file.open("r+b") as stream:
                    os.fsync(stream.fileno())
                if not is_complete(file):
                    raise OSError(f"{file.name} is incomplete after writing; check the free disk space")
        _validate_target(target, kind)  # again, because the block can take minutes
        if target.is_dir():
            target.rmdir()
        elif target.exists():
            shutil.copymode(target, staged)
        staged.replace(target)


@contextmanager
def _resolve_target(path: StrPath, kind: OutputKind) -> Iterator[Path]:
    """Yield the validated path behind any symbolic links, and convert write errors to InputError."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected a path to write to, not {type(path).__name__}")
    if kind.suffixes and Path(path).suffix.lower() not in kind.suffixes:
        suffixes = " or ".join(filter(None, [", ".join(kind.suffixes[:-1]), kind.suffixes[-1]]))
        raise InputError(f"cannot write {path}: a file name for {kind.description} must end in {suffixes}")
    try:
        target = Path(os.path.realpath(Path(path).expanduser()))
        _validate_target(target, kind)
        yield target
    except (OSError, SafetensorError) as error:  # safetensors has its own type for a full disk
        raise InputError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error


def _validate_target(target: Path, kind: OutputKind) -> None:
    """Apply the overwrite policy. Raise OSError with the reason why `target` must not be replaced."""
    try:
        status = target.stat()  # unlike `exists`, it reports errors such as a name that is too long
    except (FileNotFoundError, NotADirectoryError):
        if not target.parent.is_dir():
            raise OSError(f"there is no directory {target.parent}; create it first") from None
        return
    if kind.is_directory:
        if not stat.S_ISDIR(status.st_mode) or any(target.iterdir()):
            raise OSError("it exists and is not an empty directory; remove it or choose another name")
        if os.path.ismount(target) or target.samefile("."):
            raise OSError("it is a mount point or the working directory; name a new directory inside it")
    elif not stat.S_ISREG(status.st_mode):
        raise OSError("it is a directory" if stat.S_ISDIR(status.st_mode) else "it is not a regular file")
    elif not os.access(target, os.W_OK):
        raise OSError("it is read-only; choose another name")
    elif status.st_size and kind.is_replaceable is None:
        raise OSError("it exists and is not empty; remove it or choose another name")
    elif status.st_size and kind.is_replaceable and not kind.is_replaceable(target):
        raise OSError(f"it holds something other than {kind.description}; choose another name")


@contextmanager
def _create_staging(parent: Path) -> Iterator[Path]:
    """Yield a new, locked staging directory, and remove it afterwards."""
    staging = parent / _STAGING_NAME.format(secrets.token_hex(8))
    with ExitStack() as stack:
        stack.callback(_remove_staging, staging)
        with suppress(OSError, NotImplementedError):  # on a file system without locks, nothing is stale
            stack.enter_context(FileLock(staging.with_suffix(".lock"), timeout=0))
        staging.mkdir()
        yield staging


def _remove_stale_staging(parent: Path) -> None:
    for staging in parent.glob(_STAGING_NAME.format("[0-9a-f]" * 16)):
        with suppress(OSError, NotImplementedError):  # in use, or owned by another user
            FileLock(staging.with_suffix(".lock"), timeout=0).acquire().lock.release()
            _remove_staging(staging)


def _remove_staging(staging: Path) -> None:
    shutil.rmtree(staging, ignore_errors=True)
    with suppress(OSError):
        staging.with_suffix(".lock").unlink()
