"""Running several `icl fit` commands side by side, each on its own share of the cores or GPUs."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import NamedTuple

import torch

from icl_lightning.config.read import Overrides, format_flags
from icl_lightning.errors import RunFailed
from icl_lightning.run.isolation import stop_signals


class Job(NamedTuple):
    """A run to start or continue in `folder`. Its output goes to `log`, or without one to this terminal."""

    name: str
    recipe: str | None
    folder: Path
    overrides: Overrides
    allow: Sequence[str]
    log: Path | None = None


def share_machine(jobs: int, at_once: int | None, devices: int, use_gpus: bool) -> list[dict[str, str]]:
    """The environment of each slot that a job can run in. By default a slot has one core or GPU for each device."""
    cores = torch.get_num_threads()
    gpus = []
    if use_gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else [str(index) for index in range(torch.cuda.device_count())]
    slots = max(1, min(jobs, at_once or (len(gpus) or cores) // devices))
    environments = []
    for slot in range(slots):
        # More threads than cores is far slower than fewer.
        environment = {"OMP_NUM_THREADS": str(max(1, cores // (slots * devices)))}
        if gpus:
            own = (gpus[(slot * devices + index) % len(gpus)] for index in range(devices))
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(own)
        environments.append(environment)
    return environments


def run_jobs(jobs: Iterable[Job], slots: Sequence[dict[str, str]]) -> Iterator[tuple[Job, int]]:
    """Yield each job with its exit status as it ends. A signal reaches the running ones, which save and stop."""
    waiting, workers = iter(jobs), [_Worker(slot) for slot in slots]
    signals: list[int] = []
    with ExitStack() as stack:
        for number in stop_signals():
            stack.callback(signal.signal, number, signal.signal(number, lambda number, _: signals.append(number)))
        stack.callback(_stop, workers)
        while not signals:
            busy = {each.connection: each for each in workers if each.job}
            if len(busy) < len(workers) and (job := next(waiting, None)):
                next(each for each in workers if not each.job).start(job)
            elif not busy:
                break
            elif ended := wait(list(busy), timeout=0.1):
                yield busy[ended[0]].finish()  # type: ignore[index]
    if signals:
        raise RunFailed(f"Stopped by {signal.Signals(signals[0]).name}.", 128 + signals[0])


class _Worker:
    """A slot's process, as `worker.py` runs it. It starts with its first job, and again if it has died."""

    connection: Connection

    def __init__(self, slot: dict[str, str]) -> None:
        # A safe path keeps the current folder off sys.path, unless it is on this program's.
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        self.environment = {**os.environ, "PYTHONSAFEPATH": "1", "PYTHONPATH": path, **slot}
        self.process: subprocess.Popen[bytes] | None = None
        self.job: Job | None = None

    def start(self, job: Job) -> None:
        if self.process is None or self.process.poll() is not None:
            self.connection, theirs = Pipe()
            with theirs:
                command = [sys.executable, "-m", "icl_lightning.run.worker"]
                self.process = subprocess.Popen(command, env=self.environment, stdin=theirs.fileno())
        options = [f"--resume={job.folder}", *(f"--allow={module}" for module in job.allow)]
        options += [f"--recipe={job.recipe}"] if job.recipe else []
        self.job = job
        with suppress(ConnectionError):  # `finish` reports a worker that has died.
            self.connection.send((["fit", *options, *format_flags(job.overrides)], job.log and str(job.log)))

    def finish(self) -> tuple[Job, int]:
        assert self.job and self.process
        job, self.job = self.job, None
        try:
            return job, self.connection.recv()
        except (EOFError, ConnectionError):
            return job, self.process.wait() or 1


def _stop(workers: Sequence[_Worker]) -> None:
    """Signal each busy worker until its job has ended, since the first signal may come before the job's fork."""
    started = {each: each.process for each in workers if each.process}
    while busy := [each for each in started if each.job and not each.connection.poll()]:
        for worker in busy:
            started[worker].terminate()
        for worker in busy:
            worker.connection.poll(10)
    for worker, process in started.items():
        worker.connection.close()
        process.wait()
