"""The directories of a sweep: one input file per concept, and one vector per concept plus a CSV as output.

A vector records a digest of its inputs and its own checksum, and is written atomically. The vectors are
therefore the sweep's entire state, and no journal can disagree with them after a kill.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from steer_kernels.datasets.pairs import PAIR_SUFFIXES
from steer_kernels.errors import FileWarning, InputError, warn_user
from steer_kernels.storage.atomic import atomic_write, validate_output
from steer_kernels.storage.loading import load
from steer_kernels.storage.outputs import build_table_kind
from steer_kernels.storage.reading import StrPath
from steer_kernels.storage.table_writer import write_table
from steer_kernels.sweeps.digests import SweepFingerprint, embed_checksum, verify_checksum
from steer_kernels.values.vector import SteeringVector

# The keys that a sweep adds to `vector.options`.
SUMMARY_KEY = "sweep"  # the concept's columns in the result table
STRENGTHS_KEY = "sweep_tried"  # the strengths that `tune` evaluated
ORIGIN_KEY = "sweep_origin"  # the input digest, the model probe and the file's checksum

# A spreadsheet program drops the quotes of the header, so a table that one has saved is never replaced.
_CSV_KIND = build_table_kind("a sweep's unedited table", rb'"concept",.*,"pairs"(,"p_value")?\r?\n')


class OutputConflictError(InputError):
    """An output path holds a file that the sweep did not write, or that was modified since."""


class SweepDirectories:
    """`file_names` maps each concept to its input file. The constructor validates, and writes nothing."""

    def __init__(self, input_directory: StrPath, output_directory: StrPath) -> None:
        self.input = Path(input_directory).expanduser()
        self.output = Path(output_directory).expanduser()
        self.csv_path = self.output / "candidates.csv"
        if not self.input.is_dir():
            raise InputError(f"{self.input} is not a directory; a sweep takes one with a file per concept")
        if not self.output.exists():
            validate_output(self.output)
        elif not self.output.is_dir():
            raise InputError(f"the output {self.output} is a file; a sweep writes to a directory")
        elif self.output.samefile(self.input):
            raise InputError(f"the output directory must differ from the input directory, {self.input}")
        else:
            validate_output(self.csv_path, _CSV_KIND)
        self.file_names = _name_concepts(_list_input_files(self.input))  # a Path would take 1 kB per concept

    @contextmanager
    def lock_output(self) -> Iterator[None]:
        """Exclude other sweeps from the output directory. The system releases a killed process's lock."""
        self.output.mkdir(exist_ok=True)
        try:
            lock = FileLock(self.output / ".sweep.lock").acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"another sweep is writing to {self.output}; wait for it, or use another directory"
            ) from None
        with lock:
            yield

    def get_vector_path(self, concept: str) -> Path:
        return self.output / f"{concept}.safetensors"

    def reject_tuned_vectors(self) -> None:
        """Raise if the output holds tuned vectors, which a sweep without `tune` would replace."""
        for path in map(self.get_vector_path, self.file_names):
            if path.is_file() and _has_option_key(path, STRENGTHS_KEY):
                raise OutputConflictError(
                    f"{path} was tuned; add --tune (tune=True), or use another directory"
                )

    def load_reusable_vector(
        self, concept: str, input_digest: str, fingerprint: SweepFingerprint
    ) -> SteeringVector | None:
        """Return the saved vector of these inputs, even if modified since, or None if one must be written."""
        if vector := self._load_own_vector(concept):
            origin = vector.options[ORIGIN_KEY]
            if origin["inputs"] == input_digest and fingerprint.matches_probe(origin["probe"]):
                return vector
        self._reject_modified_vector(concept, vector)
        return None

    def write_vector(self, concept: str, data: bytes) -> SteeringVector:
        self._reject_modified_vector(concept, self._load_own_vector(concept))  # again: a sweep can take hours
        with atomic_write(self.get_vector_path(concept)) as staged:
            staged.write_bytes(embed_checksum(data, concept))
        return load(self.get_vector_path(concept))

    def _load_own_vector(self, concept: str) -> SteeringVector | None:
        """Return a sweep's own vector, or None if it is missing or truncated. Raise for any other file."""
        path = self.get_vector_path(concept)
        if not path.exists():
            return None
        try:
            vector = load(path)
            if ORIGIN_KEY in vector.options and (vector.candidates or STRENGTHS_KEY in vector.options):
                return vector
        except InputError as error:
            is_truncated = isinstance(error.__cause__, SafetensorError)
            if is_truncated and (_has_option_key(path, ORIGIN_KEY) or not _read_head(path)):
                return None
        raise OutputConflictError(f"{path} has no sweep checksum, so it is not replaced; move or delete it")

    def _reject_modified_vector(self, concept: str, vector: SteeringVector | None) -> None:
        path = self.get_vector_path(concept)
        if vector and not verify_checksum(path.read_bytes(), concept, vector.options[ORIGIN_KEY]["seal"]):
            raise OutputConflictError(f"{path} is stale, but was modified after its sweep; move or delete it")

    def write_csv(self, header: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
        write_table(self.csv_path, header, ([row[name] for name in header] for row in rows), kind=_CSV_KIND)


def _read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(2**16)


def _has_option_key(path: Path, key: str) -> bool:
    """Return whether the vector at `path` has `key` in its options, even if the file is truncated."""
    return f'\\"{key}\\":'.encode() in _read_head(path)


def _list_input_files(directory: Path) -> list[Path]:
    entries = sorted(p for p in directory.iterdir() if not p.name.startswith((".", "~$")) and not p.is_dir())
    paths = [path for path in entries if path.suffix.lower() in PAIR_SUFFIXES]
    if not paths:
        raise InputError(f"{directory} holds no pair file ({', '.join(sorted(PAIR_SUFFIXES))})")
    if skipped := sorted(set(entries) - set(paths)):
        more = f" and {len(skipped) - 1} more" if len(skipped) > 1 else ""
        warn_user(f"skipped {skipped[0]}{more}: not the suffix of a pair file", FileWarning)
    return paths


def _name_concepts(paths: list[Path]) -> dict[str, str]:
    """Map concepts to file names. File content never names a concept, so no name escapes the directory."""
    stem_counts = Counter(path.stem.casefold() for path in paths)
    entries: dict[str, tuple[str, str]] = {}
    for path in paths:
        concept = base_name = path.stem if stem_counts[path.stem.casefold()] == 1 else path.name
        number = 1
        while concept.casefold() in entries:  # some file systems are case-insensitive
            concept = f"{base_name} ({(number := number + 1)})"
        entries[concept.casefold()] = (concept, path.name)
    return dict(entries.values())
