"""Jobs for the processes that torchrun or accelerate started, on the queues of torch.distributed's store.

Rank 0 pushes all jobs, and each rank pops one when it is idle. The launcher detects a process that dies. A
rank that is lost unnoticed, as in a network partition, costs a timeout: rank 0 then runs its job itself.
"""

import itertools
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from steer_kernels.errors import warn_user

type JobRunner = Callable[[bytes], bytes]

_STORE_TIMEOUT = timedelta(minutes=3)  # on a cluster, ranks start minutes apart
_CONFIG_TIMEOUT_SECONDS = 2 * 3600  # rank 0 first loads the model, and hashes it and every input
_POLL_SECONDS = 0.05  # a blocking wait in the store would delay the launcher's SIGTERM
_CHUNK_BYTES = 4 << 20  # the store rejects a value above 8 MiB, but `append` can grow one past that
_group_counter = itertools.count()  # the store outlives a group, so each group has its own key prefix


@dataclass
class RankGroup:
    """This process's rank and the store that all ranks share. The default is a single process."""

    rank: int = 0
    world_size: int = 1
    store: Any = None

    def select_local_device(self, device: str | None) -> str | None:
        """Return the GPU of the local rank, unless `device` names a specific device or there is no GPU."""
        if self.world_size == 1 or device not in (None, "auto", "cuda") or not torch.cuda.is_available():
            return device
        index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
        torch.cuda.set_device(index)
        return f"cuda:{index}"

    def distribute_jobs(
        self,
        config: bytes,
        jobs: Sequence[bytes],
        run_job: JobRunner,
        on_result: Callable[[bytes, bytes], None],
        timeout: float = 60,
    ) -> None:
        """On rank 0: publish `config`, run each distinct job, and call `on_result(job, result)` once for it.

        When the queue is empty, it waits for the other ranks for `timeout` seconds plus twice the time of its
        own longest job. It runs the first job itself, so that should be the longest.
        """
        if self.world_size == 1:
            for job in jobs:
                on_result(job, run_job(job))
            return
        unfinished, active_ranks, longest_time = dict.fromkeys(jobs), set(range(1, self.world_size)), 0.0

        def finish_job(job: bytes, result: bytes) -> None:
            if job in unfinished:
                del unfinished[job]
                on_result(job, result)

        def collect_results() -> bool:
            """Return whether every other rank has finished. Raise if one has failed."""
            for message in self._pop_messages("results"):
                rank, key = json.loads(message)
                if key is None:
                    active_ranks.remove(rank)
                else:
                    job, result = self.store.multi_get([f"{key}/job", key])
                    self.store.delete_key(key)
                    finish_job(job, result)
            self._raise_peer_error()
            return not active_ranks

        for job in jobs[1:]:
            self.store.queue_push("jobs", job)
        self.store.set("config", config)
        for job in itertools.chain(jobs[:1], self._pop_messages("jobs")):
            start_time = time.monotonic()
            finish_job(job, run_job(job))
            longest_time = max(longest_time, time.monotonic() - start_time)
            collect_results()
        if not _wait_until(collect_results, timeout := timeout + 2 * longest_time):
            warn_user(
                f"ranks {sorted(active_ranks)} did not finish within {timeout:.0f} s of rank 0, "
                f"which runs the remaining jobs itself ({len(unfinished)})"
            )
        while unfinished:
            finish_job(job := next(iter(unfinished)), run_job(job))
            collect_results()

    def receive_config(self) -> bytes:
        """On the other ranks, before `serve_jobs`: return the `config` of `distribute_jobs`."""

        def has_config() -> bool:
            self._raise_peer_error()
            return self.store.check(["config"])

        if not _wait_until(has_config, _CONFIG_TIMEOUT_SECONDS):
            raise ConnectionError(f"rank 0 published no jobs within {_CONFIG_TIMEOUT_SECONDS} s")
        return self.store.get("config")

    def serve_jobs(self, run_job: JobRunner) -> None:
        """On the other ranks: run jobs until the queue is empty."""
        for index, job in enumerate(self._pop_messages("jobs")):
            result, key = run_job(job), f"result/{self.rank}/{index}"
            self.store.multi_set([f"{key}/job", key], [job, b""])
            for start in range(0, len(result), _CHUNK_BYTES):
                self.store.append(key, result[start : start + _CHUNK_BYTES])
            self.store.queue_push("results", json.dumps([self.rank, key]))
            self._raise_peer_error()
        self.store.queue_push("results", json.dumps([self.rank, None]))

    def publish_error(self, error: BaseException) -> bool:
        """Record that this rank failed. Return False if another rank did so first."""
        message = f"rank {self.rank} failed: {str(error)[:1000] or type(error).__name__}"
        encoded = message.encode(errors="backslashreplace")
        with suppress(dist.DistError):  # the store's host has exited
            return self.store.compare_set("error", "", encoded) == encoded
        return True

    def _raise_peer_error(self) -> None:
        if self.store.check(["error"]):
            raise ConnectionError(self.store.get("error").decode())

    def _pop_messages(self, queue: str) -> Iterator[bytes]:
        with suppress(dist.QueueEmptyError):
            while True:
                yield self.store.queue_pop(queue, block=False)


def connect_ranks() -> RankGroup:
    """Return a new group of the ranks that the launcher's environment describes. Every rank must call it."""
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return RankGroup()
    try:
        store, rank, world_size = _connect_store()
    except (ValueError, RuntimeError) as error:
        raise ConnectionError(f"the rendezvous of the ranks failed: {error}") from error
    prefix = f"steer_kernels/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_group_counter)}"
    return RankGroup(rank, world_size, dist.PrefixStore(prefix, store))


@contextmanager
def open_rank_group() -> Iterator[RankGroup]:
    """Yield `connect_ranks()`. An error in the block stops the other ranks after their current job."""
    ranks = connect_ranks()
    try:
        yield ranks
    except BaseException as error:
        if ranks.world_size > 1:
            ranks.publish_error(error)
        if isinstance(error, dist.DistNetworkError | dist.DistStoreError):
            raise ConnectionError(
                f"rank {ranks.rank} lost its connection to the store at MASTER_ADDR"
            ) from error
        raise


@cache
def _connect_store() -> tuple[Any, int, int]:
    """Connect once per process. torchrun hosts the store; without it rank 0 does, until it exits."""
    return next(dist.rendezvous("env://", timeout=_STORE_TIMEOUT))


def _wait_until(condition: Callable[[], bool], timeout: float) -> bool:
    """Return whether `condition` became true within `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
