"""A process that imports the libraries once, and then forks for each `icl` command that it is sent.

Every command starts from the same untouched state, so it gives a lone command's numbers, and its crash harms no other.
`multiprocessing`'s own fork server would import the user's script again, and gives all its forks one environment.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, wait
from pathlib import Path
from threading import Thread
from typing import Any

import psutil

_PRELOADED = ["icl_lightning.run.fit", "icl_lightning.cli.main", "torch._dynamo", "torch.utils.tensorboard"]


def serve(requests: Connection) -> None:
    """Answer each command's arguments and log file with its exit status, until the other end closes."""
    forks = sys.platform != "darwin"  # The libraries of macOS can crash in a fork, so there a command starts afresh.
    if forks:
        _warm_up()
    processes: Any = multiprocessing.get_context("fork" if forks else "spawn")
    from icl_lightning.run.isolation import stop_signals

    def pass_on(number: int, _: object) -> None:
        if number == signal.SIGTERM:  # The others come from a terminal or a scheduler, which sends the fork its own.
            for child in multiprocessing.active_children():
                child.terminate()

    handlers = {number: signal.signal(number, pass_on) for number in stop_signals()}
    with suppress(EOFError, ConnectionError):
        while True:
            fork = processes.Process(target=_run, args=(requests, handlers, *requests.recv()))
            fork.start()
            fork.join()
            requests.send(fork.exitcode)


def _warm_up() -> None:
    """Do what each command would do first. It must start neither CUDA nor torch's threads, which no fork can use."""
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    gc.disable()
    for name in _PRELOADED:
        import_module(name)
    from icl_lightning.config.build import parameters_of
    from icl_lightning.core.rows import MODEL, Row, Rows
    from icl_lightning.nn.loop.transformer import LoopedTransformer
    from icl_lightning.nn.transformer import Transformer
    from icl_lightning.report.figures import draw_table, rendered

    for model in (Transformer, LoopedTransformer):
        parameters_of(model)  # They are found by reading the source, and then kept.
    # This loads the fonts, the parser of formulas, and the parts of pandas that it imports on first use.
    list(rendered(draw_table(Rows(Row("", MODEL, "", x, 100.0**x) for x in (0, 1)).table(), "")))
    gc.freeze()  # Or each fork would copy all the memory that a collection visits.
    gc.enable()


def _run(requests: Connection, handlers: Any, arguments: list[str], log: Path | None) -> None:
    """Be one `icl` command, with the signal `handlers` that the worker started with."""
    import numpy as np
    import torch

    Thread(target=_end_with_parents, args=[requests], daemon=True).start()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    np.random.seed()  # As in a new process.
    torch.default_generator.seed()
    if log:
        with log.open("ab") as file:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())
    sys.argv[1:] = arguments
    runpy.run_module("icl_lightning.cli", run_name="__main__", alter_sys=True)  # So Lightning can start more ranks.


def _end_with_parents(requests: Connection) -> None:
    """If the sweep or the worker is killed, end as suddenly, so that the run's lock is free for a repeat.

    No request comes while a command runs, so the connection becomes ready only when the sweep's end has closed.
    """
    worker: Any = multiprocessing.parent_process()
    wait([requests, worker.sentinel])
    own = psutil.Process()
    for process in (*own.children(recursive=True), own):  # Other ranks may be stuck, waiting for this one.
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    connection = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    serve(connection)
    os._exit(0)  # Nothing is left to save, and unloading torch takes a second.
