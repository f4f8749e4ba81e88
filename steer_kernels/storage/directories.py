"""Expands the files and directories that a user lists. The module imports no torch."""

from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from steer_kernels.errors import InputError
from steer_kernels.storage.hub import is_hub_path


def find_named_files(paths: Iterable[Path], suffixes: Collection[str], description: str) -> dict[str, Path]:
    """Expand directories to their files with `suffixes`. Name each by its stem, or its path on a clash."""
    files: list[Path] = []
    for path in map(Path.expanduser, paths):
        matches = [path]
        if path.is_dir():  # a sweep's output directory also holds candidates.csv
            visible = (p for p in path.glob("[!.]*") if p.is_file() and p.name != "candidates.csv")
            matches = sorted(file for file in visible if file.suffix.lower() in suffixes)
        if not matches:
            raise InputError(f"the directory {path} holds no {description} files")
        files += matches
    for file, count in Counter(files).items():
        if count > 1:
            raise InputError(f"{file} is given twice")
    # A repository's name or revision can contain a dot, as in hf://owner/calm@v1.2.
    stems = {file: file.name if is_hub_path(file) and len(file.parts) == 3 else file.stem for file in files}
    stem_counts = Counter(stems.values())
    return {stem if stem_counts[stem] == 1 else str(file): file for file, stem in stems.items()}
