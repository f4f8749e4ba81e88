"""Run `optimize` or `tune` for every file in a directory, with one loaded model per process."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, dataclass, fields, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from steer_kernels.baking.parallel import run_on_first_rank
from steer_kernels.batching.passes import is_out_of_memory
from steer_kernels.datasets.labelled import load_pairs_or_labelled
from steer_kernels.errors import BackendError, InputError
from steer_kernels.models.sharding import forbid_retries_if_sharded, is_sharded
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.options import accepts_options
from steer_kernels.report.progress import clear_progress_bar, create_progress_bar, suppress_progress
from steer_kernels.report.tables import Records, Table
from steer_kernels.storage.loading import load
from steer_kernels.storage.reading import StrPath
from steer_kernels.sweeps.digests import CHECKSUM_PLACEHOLDER, SweepFingerprint
from steer_kernels.sweeps.directories import ORIGIN_KEY, OutputConflictError, SweepDirectories
from steer_kernels.sweeps.options import ConceptSweepOptions
from steer_kernels.sweeps.ranks import RankGroup, open_rank_group
from steer_kernels.sweeps.tasks import SweepTask, build_task
from steer_kernels.values.layers import Layers
from steer_kernels.values.vector import SteeringVector

_FAILURE_PREFIX = b"failed: "  # starts the result of a job that produced no vector


@dataclass(frozen=True)
class ConceptResult:
    """One row of `sweep_concepts`. The fields that do not apply are None.

    Attributes:
        concept: The name of the input file, normally without its suffix.
        status: "done", "failed", or "reused" if an earlier run had finished the concept.
        pairs: The number of pairs or labelled texts.
        layer: The layer that `optimize` selected.
        method: The method that it selected.
        accuracy: The held-out accuracy.
        margin: The held-out margin.
        effect: The held-out effect.
        auroc: The held-out AUROC, for labelled texts.
        ties: The number of other candidates with the same accuracy.
        p_value: The result of the permutation test.
        strength: The strength that `tune` selected.
        good: The fraction of answers that show the trait, stay on topic and do not repeat.
        trait: The fraction of answers that show the trait.
        loops: The fraction of answers that repeat themselves.
        on_topic: The fraction of answers that stay on topic.
        verdict: Whether the tuned vector steers.
        error: Why the concept failed.
    """

    concept: str
    status: Literal["done", "reused", "failed"]
    pairs: int | None = None
    layer: int | None = None
    method: str | None = None
    accuracy: float | None = None
    margin: float | None = None
    effect: float | None = None
    auroc: float | None = None
    ties: int | None = None
    p_value: float | None = None
    strength: float | None = None
    good: float | None = None
    trait: float | None = None
    loops: float | None = None
    on_topic: float | None = None
    verdict: Literal["steers", "does not steer"] | None = None
    error: str | None = None


@accepts_options(ConceptSweepOptions)
def sweep_concepts(
    model: Model,
    tokenizer: Tokenizer,
    folder: StrPath,
    output: StrPath,
    layers: Layers | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    on_failure: Callable[[ConceptResult], None] | None = None,
    **keywords: Any,
) -> Table[ConceptResult]:
    """Run `optimize` or `tune` on every file in a directory, redoing only what is missing or changed.

    It writes one vector per file and `candidates.csv`. A bad file gives a failed row, and the others
    continue. Under torchrun every rank calls it, and rank 0 writes the files. The ranks divide the concepts,
    or compute each one together if the model is sharded by tensor parallelism.

    Args:
        model: A causal language model.
        tokenizer: Its tokenizer.
        folder: A directory with one file of pairs or labelled texts per concept.
        output: The output directory, which is created if necessary.
        columns: The column keywords of `load_pairs`, and `text`, `label` and `positive_label`.
        on_failure: Called with each failed row as soon as it fails.

    Returns:
        One row per concept on rank 0, and no rows on the other ranks.

    Raises:
        InputError: An option or directory is invalid, or another sweep is writing to `output`.
        ConnectionError: Another rank failed, or the launcher's store is unreachable.

    Example:
        ```python
        rows = sk.sweep_concepts(model, tokenizer, "concepts", "vectors", folds=5)
        ```
    """
    options = ConceptSweepOptions(layers=layers, **keywords)
    with open_sweep(folder, output, options.tune) as (ranks, directories):
        sweep = ConceptSweep(build_task(model, tokenizer, options), Path(folder).expanduser(), columns or {})
        return sweep.run(ranks, directories, on_failure)


@contextmanager
def open_sweep(
    input_directory: StrPath, output_directory: StrPath, tune: bool = False
) -> Iterator[tuple[RankGroup, SweepDirectories | None]]:
    """Connect the ranks, which needs no model. Rank 0 alone gets the directories, validated and locked."""
    with open_rank_group() as ranks:
        if ranks.rank != 0:
            yield ranks, None
            return
        directories = SweepDirectories(input_directory, output_directory)
        with directories.lock_output():
            if not tune:
                directories.reject_tuned_vectors()
            yield ranks, directories


@dataclass
class ConceptSweep:
    """A task, and the files to run it on."""

    task: SweepTask
    input_directory: Path
    columns: Mapping[str, str]

    def run(
        self,
        ranks: RankGroup,
        directories: SweepDirectories | None,
        on_failure: Callable[[ConceptResult], None] | None,
    ) -> Table[ConceptResult]:
        task = self.task
        fingerprint = SweepFingerprint.from_model(
            task.model, task.tokenizer, task.last_layer, [self.columns, *task.digest_inputs]
        )
        if directories is not None:
            return self._coordinate_jobs(ranks, directories, fingerprint, on_failure)
        if is_sharded(task.model):
            with suppress_progress():
                for job in run_on_first_rank(task.model, list[bytes]):
                    self._run_job(fingerprint, job)
            return Table()
        expected = SweepFingerprint(*json.loads(ranks.receive_config()))
        if expected.digest != fingerprint.digest or not fingerprint.matches_probe(expected.probe):
            raise InputError(f"the model or the options of rank {ranks.rank} differ from those of rank 0")
        with suppress_progress():
            ranks.serve_jobs(partial(self._run_job, expected))
        return Table()

    def _coordinate_jobs(
        self,
        ranks: RankGroup,
        directories: SweepDirectories,
        fingerprint: SweepFingerprint,
        on_failure: Callable[[ConceptResult], None] | None,
    ) -> Table[ConceptResult]:
        """On rank 0: find the unfinished concepts, distribute them, and write the results."""
        results, job_sizes = {}, {}

        def record_result(result: ConceptResult) -> None:
            results[result.concept] = result
            if result.error and on_failure:
                clear_progress_bar(bar)
                on_failure(result)
            bar.update()

        with create_progress_bar(len(directories.file_names), "Concepts", "concept") as bar:
            for concept, file_name in directories.file_names.items():
                try:
                    digest = fingerprint.compute_input_digest(path := self.input_directory / file_name)
                    if vector := directories.load_reusable_vector(concept, digest, fingerprint):
                        record_result(self._build_result(concept, "reused", vector))
                    else:
                        job_sizes[json.dumps([concept, file_name, digest]).encode()] = path.stat().st_size
                except (InputError, OSError) as error:
                    record_result(ConceptResult(concept, "failed", error=str(error)))
            jobs = sorted(
                job_sizes, key=lambda job: -job_sizes[job]
            )  # so that no rank starts a long job last
            if is_sharded(self.task.model):  # the ranks act as one process, and each runs every job
                ranks, jobs = RankGroup(), run_on_first_rank(self.task.model, jobs.copy)
            ranks.distribute_jobs(
                json.dumps(astuple(fingerprint)).encode(),
                jobs,
                partial(self._run_job, fingerprint),
                lambda job, data: record_result(self._store_result(directories, json.loads(job)[0], data)),
            )
        table = Table(results[concept] for concept in directories.file_names)
        candidates = self.read_candidates(directories, table)
        rows = ({"concept": concept, **row} for concept, records in candidates for row in records)
        directories.write_csv(["concept", *self.task.header], rows)
        return table

    def read_candidates(
        self, directories: SweepDirectories, results: Table[ConceptResult]
    ) -> Iterator[tuple[str, Records]]:
        """Yield each finished concept with its candidates, loading one vector at a time."""
        for concept in (row.concept for row in results if not row.error):
            yield concept, self.task.list_candidates(load(directories.get_vector_path(concept)))

    def _run_job(self, fingerprint: SweepFingerprint, job: bytes) -> bytes:
        """Run one concept on any rank. Return the vector file's bytes, so that no result is unpickled."""
        _, file_name, input_digest = json.loads(job)
        model, path = self.task.model, self.input_directory / file_name

        def load_texts() -> Any:
            texts = load_pairs_or_labelled(path, **self.columns)
            if fingerprint.compute_input_digest(path) != input_digest:
                raise InputError(f"{path} changed during the sweep, or differs between machines")
            return texts

        try:  # the ranks of a sharded model must agree on the texts, even if the file changes
            vector = self.task.compute_vector(run_on_first_rank(model, load_texts))
        except Exception as error:
            is_input_error = isinstance(error, InputError)
            with forbid_retries_if_sharded(model):
                if isinstance(error, BackendError) or not (is_input_error or is_out_of_memory(error)):
                    raise
            reason = str(error) if is_input_error else "out of memory"
            return (
                _FAILURE_PREFIX + json.dumps(reason if str(path) in reason else f"{path}: {reason}").encode()
            )
        origin = {"inputs": input_digest, "probe": fingerprint.probe, "seal": CHECKSUM_PLACEHOLDER}
        with TemporaryDirectory() as directory:
            vector_path = Path(directory, "vector.safetensors")
            replace(vector, options={**vector.options, ORIGIN_KEY: origin}).save(vector_path)
            return vector_path.read_bytes()

    def _store_result(self, directories: SweepDirectories, concept: str, data: bytes) -> ConceptResult:
        if data.startswith(_FAILURE_PREFIX):
            path = directories.get_vector_path(concept)
            remark = f" ({path} is left from an earlier run, and is stale)" if path.exists() else ""
            return ConceptResult(
                concept, "failed", error=json.loads(data.removeprefix(_FAILURE_PREFIX)) + remark
            )
        try:
            return self._build_result(concept, "done", directories.write_vector(concept, data))
        except OutputConflictError as error:
            return ConceptResult(concept, "failed", error=str(error))

    def _build_result(
        self, concept: str, status: Literal["done", "reused"], vector: SteeringVector
    ) -> ConceptResult:
        best = next(row for row in self.task.list_candidates(vector) if row["selected"])
        return ConceptResult(
            concept, status, **{f.name: best[f.name] for f in fields(ConceptResult) if f.name in best}
        )
