"""Two CPU processes on loopback."""

import subprocess
import sys

import pytest

from tests.support.concepts import read_directory, write_concepts
from tests.support.processes import build_child_environment, find_free_ports

pytestmark = pytest.mark.slow

# Forked after the import of torch, which would otherwise be most of this file's time.
TWO_RANK_SCRIPT = """
import multiprocessing, os, signal, sys, time, warnings
import torch.distributed
from steer_kernels.sweeps.ranks import open_rank_group

PADDING = bytes(9 << 20)  # more than the store accepts in one value

def run_rank(rank, port, failing_rank, failure_mode):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    started_jobs, results = [], []

    def run_job(job):
        if not started_jobs:
            both_working.wait(60)
        started_jobs.append(job)
        if rank == failing_rank and failure_mode == "raises":
            raise ValueError("no such model")
        if rank == failing_rank and failure_mode == "slow":
            time.sleep(4)  # longer than the timeout of the other cases
        elif rank == failing_rank:
            os.kill(os.getpid(), getattr(signal, failure_mode))
        elif failing_rank == 0:
            first_ended.wait(60)
        return job + str(rank).encode() + PADDING

    def record_result(job, result):
        assert result[:1] == job and result[2:] == PADDING
        results.append(result[:2].decode())

    timeout = 1 if failure_mode.startswith("SIG") else 60
    try:
        with warnings.catch_warnings(record=True) as caught, open_rank_group() as ranks:
            if rank == 0:
                ranks.distribute_jobs(b"hello", [b"a", b"b"], run_job, record_result, timeout)
            else:
                assert ranks.receive_config() == b"hello"
                ranks.serve_jobs(run_job)
        message = " ".join([*sorted(results), *(str(warning.message)[:24] for warning in caught)])
    except (ConnectionError, ValueError) as error:
        message = error
    os.write(1, f"{failure_mode} {failing_rank} {rank}: {message}\\n".encode())
    if failure_mode == "raises":
        first_ended.set()
        both_ended.wait(60)  # the process stays alive, as a notebook's would

cases, fork = [], multiprocessing.get_context("fork")
for port, failing_rank, failure_mode in zip(*[iter(sys.argv[1:])] * 3):
    both_working, both_ended, first_ended = fork.Barrier(2), fork.Barrier(2), fork.Event()
    case = port, int(failing_rank), failure_mode
    processes = [fork.Process(target=run_rank, args=(rank, *case)) for rank in (0, 1)]
    cases.append((processes, first_ended, failure_mode, both_working, both_ended))  # keeps their memory
    for process in processes:
        process.start()
for (first, second), first_ended, failure_mode, *_ in cases:
    first.join()
    first_ended.set()
    if failure_mode == "SIGSTOP":
        second.kill()
    second.join()
"""


@pytest.mark.timeout(180)
def test_no_rank_waits_forever_for_one_that_fails_dies_or_hangs():
    cases = [("1", "SIGKILL"), ("0", "SIGKILL"), ("1", "raises"), ("0", "raises"), ("1", "slow")]
    cases.append(("1", "SIGSTOP"))  # like a network partition: silent, with its connection open
    arguments = [word for port, case in zip(find_free_ports(6), cases, strict=True) for word in (port, *case)]
    outcome = subprocess.run(
        [sys.executable, "-c", TWO_RANK_SCRIPT, *arguments],
        capture_output=True,
        text=True,
        env=build_child_environment(),
    )
    assert dict(line.split(": ", 1) for line in outcome.stdout.splitlines()) == {
        "SIGKILL 1 0": "a0 b0 ranks [1] did not finish",
        "SIGSTOP 1 0": "a0 b0 ranks [1] did not finish",
        "SIGKILL 0 1": "rank 1 lost its connection to the store at MASTER_ADDR",
        "raises 1 0": "rank 1 failed: no such model",
        "raises 1 1": "no such model",
        "raises 0 0": "no such model",
        "raises 0 1": "rank 0 failed: no such model",
        "slow 1 0": "a0 b1",
        "slow 1 1": "",
    }, outcome.stderr
    assert "BrokenBarrierError" not in outcome.stderr


@pytest.mark.timeout(240)
def test_torchrun_gives_the_results_of_one_process(run_command, working_directory):
    write_concepts(working_directory / "concepts", 12)
    (working_directory / "concepts/bad.json").write_text("[")
    sweep = "sweep --model tiny --device cpu --pairs concepts --folds 4 --permutations 9 --output"
    single_process = run_command(f"{sweep} alone", status=1)
    (port,) = find_free_ports(1)
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    command = [sys.executable, *f"{launch} -m steer_kernels {sweep} shared".split()]
    outcome = subprocess.run(command, capture_output=True, text=True, env=build_child_environment())
    assert outcome.returncode == 1
    assert outcome.stdout == single_process.out, outcome.stderr
    assert read_directory("shared") == read_directory("alone")
