"""Running several `icl fit` commands side by side, each on its own share of the cores or GPUs."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import cycle, islice
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import NamedTuple, cast

import torch

from icl_lightning.config.read import Overrides, format_flags
from icl_lightning.errors import RunFailed
from icl_lightning.run.isolation import stop_signals

Slot = dict[str, str]
"""A share of the machine, as the variables that confine a process to it."""


class Job(NamedTuple):
    """A run to start or continue in `folder`. Its output goes to `log`, or without one to this terminal."""

    name: str
    recipe: str | None
    folder: Path
    overrides: Overrides
    allow: Sequence[str]
    log: Path | None = None


def share_machine(jobs: int, at_once: int | None, devices: int, use_gpus: bool) -> list[Slot]:
    """The environment of each slot that a job can run in. By default a slot has one core or GPU for each device."""
    cores = torch.get_num_threads()
    gpus = []
    if use_gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else list(map(str, range(torch.cuda.device_count())))
    slots = max(1, min(jobs, at_once or (len(gpus) or cores) // devices))
    environments, gpus_in_turn = [], cycle(gpus)
    for _ in range(slots):
        # More threads than cores is far slower than fewer.
        environment = {"OMP_NUM_THREADS": str(max(1, cores // (slots * devices)))}
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(islice(gpus_in_turn, devices))
        environments.append(environment)
    return environments


def run_jobs(jobs: Iterable[Job], slots: Sequence[Slot]) -> Iterator[tuple[Job, int]]:
    """Yield each job with its exit status as it ends. A signal reaches the running ones, which save and stop."""
    waiting, workers = iter(jobs), list(map(_Worker, slots))
    signals: list[int] = []
    with ExitStack() as stack:
        for number in stop_signals():
            stack.callback(signal.signal, number, signal.signal(number, lambda number, _: signals.append(number)))
        stack.callback(_stop, workers)
        while not signals:
            idle = [worker for worker in workers if not worker.job]
            busy = {worker.connection: worker for worker in workers if worker.job}
            if idle and (job := next(waiting, None)):
                idle[0].start(job)
            elif not busy:
                break
            elif ended := wait(busy, timeout=0.1):
                yield busy[cast(Connection, ended[0])].finish()
    if signals:
        raise RunFailed(f"Stopped by {signal.Signals(signals[0]).name}.", 128 + signals[0])


class _Worker:
    """A slot's process, as `worker.py` runs it. It starts with its first job, and again if it has died."""

    process: subprocess.Popen[bytes] | None = None
    job: Job | None = None

    def __init__(self, slot: Slot) -> None:
        # A safe path keeps the current folder off sys.path, unless it is on this program's.
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        self.environment = {**os.environ, "PYTHONSAFEPATH": "1", "PYTHONPATH": path, **slot}

    def start(self, job: Job) -> None:
        if not self.process or self.process.poll() is not None:
            self.connection, theirs = Pipe()
            with theirs:
                command = [sys.executable, "-m", "icl_lightning.run.worker"]
                self.process = subprocess.Popen(command, env=self.environment, stdin=theirs.fileno())
        arguments = ["fit", f"--resume={job.folder}", *(f"--allow={module}" for module in job.allow)]
        if job.recipe:
            arguments.append(f"--recipe={job.recipe}")
        self.job = job
        with suppress(ConnectionError):  # `finish` reports a worker that has died.
            self.connection.send((arguments + format_flags(job.overrides), job.log))

    def finish(self) -> tuple[Job, int]:
        assert self.job and self.process
        job, self.job = self.job, None
        try:
            return job, self.connection.recv()
        except (EOFError, ConnectionError):
            return job, self.process.wait() or 1


def _stop(workers: list[_Worker]) -> None:
    """Signal each busy worker until its job has ended, since the first signal may come before the job's fork."""
    while busy := [worker for worker in workers if worker.job and not worker.connection.poll()]:
        for worker in busy:
            assert worker.process
            worker.process.terminate()
        for worker in busy:
            worker.connection.poll(10)
    for worker in workers:
        if worker.process:
            worker.connection.close()
            worker.process.wait()
