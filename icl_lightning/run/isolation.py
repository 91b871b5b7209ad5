"""What training changes in the process, and how it is undone: log levels, signal handlers, seeds, variables."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

# Lightning's own notes are about settings that a recipe makes on purpose, so they are silenced.
# But callbacks and profilers that the user has asked for report through the same log, and must be heard.
_LOG_LEVELS = {
    "lightning.pytorch": logging.WARNING,
    "lightning.fabric": logging.WARNING,
    "lightning.pytorch.callbacks": logging.INFO,
    "lightning.pytorch.profilers": logging.INFO,
    "lightning.fabric.strategies.launchers.subprocess_script": logging.INFO,  # It names a rank that died.
}
_NEEDLESS_WARNINGS = ".*LeafSpec.*is deprecated|GPU available but not|The number of training batches|.*configure_model"


def stop_signals() -> list[signal.Signals]:
    """The signals that save and stop a run, less those that are ignored, as nohup leaves SIGHUP."""
    if threading.current_thread() is not threading.main_thread():  # Only that thread may handle them.
        return []
    # Schedulers send SIGUSR1 ahead of a time limit, and a closed terminal sends SIGHUP. Windows has neither.
    known = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]
    return [number for number in known if signal.getsignal(number) not in (signal.SIG_IGN, None)]


@contextmanager
def isolated() -> Iterator[None]:
    """Silence Lightning's needless notes, and afterwards undo its changes to the process."""
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", message=_NEEDLESS_WARNINGS)
        for name, level in _LOG_LEVELS.items():
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        for number in stop_signals():
            stack.callback(signal.signal, number, signal.getsignal(number))
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        stack.callback(_restore, dict(os.environ), torch.get_num_threads(), torch.get_deterministic_debug_mode())
        yield


def _restore(environment: dict[str, str], threads: int, deterministic: int) -> None:
    for key in os.environ.keys() - environment.keys():
        del os.environ[key]
    os.environ.update(environment)
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    torch.set_deterministic_debug_mode(deterministic)
