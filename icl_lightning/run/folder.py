"""The run folder: its files, its lock and its record. Nothing here imports torch."""

import json
import os
import platform
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.metadata import version
from itertools import count, filterfalse
from pathlib import Path
from typing import Any, Literal

from icl_lightning.config.merge import Config
from icl_lightning.config.migrate import FORMAT, migrate_record
from icl_lightning.config.yaml_text import read_mapping
from icl_lightning.core.rows import Count, Rows
from icl_lightning.errors import UsageError
from icl_lightning.files import write_atomically
from icl_lightning.report.results_file import read_results
from icl_lightning.run.event_logs import Scalar, log_sizes, read_scalars
from icl_lightning.run.lock import LEASE_FILE, LOCK_FILE, locked
from icl_lightning.run.pretrained import PREFIX, locate, pretrained_name

MAX_RECORD_BYTES = 16 * 2**20

State = Literal["waiting", "running", "finished", "stopped", "diverged", "leaks", "out of memory", "failed"]


class RunFolder:
    """Paths inside a run. None is stored anywhere, so the folder can move."""

    def __init__(self, path: Path | str) -> None:
        self.path = locate(path)
        self.recipe = self.path / "recipe.yaml"
        self.record = self.path / "run.json"
        self.checkpoints = self.path / "checkpoints"
        self.last_checkpoint = self.checkpoints / "last.ckpt"
        self.tensorboard = self.path / "tensorboard"
        self.results = self.path / "results.csv"
        self.figures = self.path / "figures"
        self.evaluations = self.path / "evaluations"
        self.inputs = self.path / "inputs"
        self.log = self.path / "log.txt"

    @classmethod
    def create_numbered(cls, parent: Path, name: str) -> "RunFolder":
        """Make the first of `name`, `name-2`, ... that does not exist. Two processes never get the same one."""
        with _writable(parent):
            while True:
                folder = cls.next_numbered(parent, name)
                with suppress(FileExistsError):
                    folder.path.mkdir()
                    return folder

    @classmethod
    def next_numbered(cls, parent: Path, name: str) -> "RunFolder":
        paths = (parent / (name if number == 1 else f"{name}-{number}") for number in count(1))
        return cls(next(filterfalse(os.path.lexists, paths)))

    @property
    def for_outputs(self) -> "RunFolder":
        """Where this run's later evaluations and figures go: into it or, for a shipped run, under runs/."""
        name = pretrained_name(self.path)
        return self if name is None else RunFolder(Path("runs", f"pretrained-{name.replace('/', '-')}"))

    def require_own(self) -> None:
        """Refuse to write in a shipped run."""
        if (name := pretrained_name(self.path)) is not None:
            raise UsageError(
                f"{PREFIX}{name} is part of the package, and cannot be changed. Choose another folder. "
                f"To train on from its weights, give --init_from={PREFIX}{name}."
            )

    def inside(self, path: Path) -> Path:
        """A path to write at, unless a link takes it out of this folder, which may have come from someone else."""
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.path)):
            raise UsageError(f"{path} leads out of {self.path} through a link, so nothing is written. Remove the link.")
        return path

    @property
    def holds_run(self) -> bool:
        return self.record.is_file() and self.recipe.is_file()

    def require_run(self) -> None:
        if not self.holds_run:
            raise UsageError(f"{self.path} is not a run folder: it lacks recipe.yaml or run.json.")
        self.read_record()

    def require_unused(self, advice: str = "Choose another folder.") -> None:
        """Refuse a folder in which a new run would overwrite something."""
        self.require_own()
        for path in (self.recipe, self.results, self.checkpoints, self.tensorboard, self.figures):
            if path.exists():
                what = "a run" if self.holds_run else path.name
                raise UsageError(f"{self.path} already holds {what}. {advice}")
        if self.record.exists():  # Alone, it is what a run killed in its first instant leaves.
            self.read_record()

    def lock(self, wait: bool = False) -> AbstractContextManager[object]:
        """Be the only writer until the context ends. The lock does not outlast its holder."""
        self.require_own()
        # A file that is written whole replaces a link. Only folders, and files that are opened in place, follow one.
        for name in (LOCK_FILE, LEASE_FILE, "checkpoints", "figures", "evaluations"):
            self.inside(self.path / name)
        for logs in (self.tensorboard, self.path / "lightning_logs"):
            for path in (logs, *logs.rglob("*")):
                self.inside(path)
        with _writable(self.path):
            try:
                return locked(self.path, wait)
            except TimeoutError:
                raise UsageError(f"Another process is writing {self.path}. Wait for it to end, or stop it.") from None

    def stamp(self) -> list[tuple[int, int]]:
        """Changes whenever a run starts, saves or ends here, since each of these replaces a file."""
        files = [path.stat() for path in (self.record, self.last_checkpoint) if path.is_file()]
        return [(file.st_ino, file.st_mtime_ns) for file in files]

    def state(self) -> State:
        """How the run has ended. One that was killed is still `running`.

        Only `results.csv` makes a run finished, since a kill can come between that file and `run.json`.
        """
        if self.results.exists():
            return "finished"
        state: State = self.read_record().get("status", "running") if self.record.exists() else "waiting"
        return "running" if state == "finished" else state

    def await_run(self) -> None:
        """Have `fit` record its status here even if it refuses the run, when it would otherwise write nothing."""
        if not self.holds_run:
            with self.lock():
                self.require_unused()
                self.write_record("", status="waiting")

    def archive_results(self, step: int, with_weights: bool) -> None:
        """Before a finished run trains again: keep its ending, which must not pass for the new one."""
        if with_weights and self.last_checkpoint.exists():
            write_atomically(self.kept_checkpoint(step), [self.last_checkpoint.read_bytes()])
        aside = RunFolder.create_numbered(self.evaluations, f"step-{step}")
        aside.write_record(**self.read_record())
        aside.update_record(step=step)
        write_atomically(aside.recipe, [self.recipe.read_bytes()])
        if self.figures.exists():
            self.figures.rename(aside.figures)
        self.results.rename(aside.results)

    def remove_false_start(self) -> None:
        """Remove what a run writes before its first step. The recipe goes first, since it marks the folder as a run."""
        self.recipe.unlink()
        for folder in (self.checkpoints, self.tensorboard):
            if folder.exists():
                shutil.rmtree(folder)

    def kept_checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}.ckpt"

    def kept_steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d+)", path.stem) for path in self.checkpoints.glob("*.ckpt"))
        return sorted(int(match[1]) for match in matches if match)

    def latest_checkpoint(self) -> Path | None:
        """`last.ckpt` or, without it, the newest kept one."""
        if self.last_checkpoint.exists():
            return self.last_checkpoint
        return self.kept_checkpoint(steps[-1]) if (steps := self.kept_steps()) else None

    def rows(self) -> Rows:
        return Rows(read_results(self.results), self.counts())

    def counts(self) -> dict[str, Count]:
        return {name: Count(**count) for name, count in self.read_record().get("counts", {}).items()}

    def read_record(self) -> Config:
        """The figures' axis, the status, and how each stretch of training ran, in today's format."""
        try:
            with self.record.open("rb") as file:
                return migrate_record(json.loads(file.read(MAX_RECORD_BYTES)), self.record)
        except UsageError:  # A later release wrote it.
            raise
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise UsageError(f"{self.record} is missing, damaged, or not written by icl.") from error

    def axis(self) -> str:
        return str(self.read_record().get("axis"))

    def trained_to(self) -> int | None:
        """Where on the axis the training range ends, if the record says."""
        found = self.read_record().get("trained_to")
        return found if type(found) is int else None

    def copies(self) -> dict[str, Path]:
        """The run's copies of its task's files, by the path that the recipe gives."""
        found = self.read_record().get("inputs")
        names = found if isinstance(found, dict) else {}
        return {path: self.inputs.absolute() / Path(str(name)).name for path, name in names.items()}

    def add_copy(self, file: Path) -> Path:
        """Copy a file into the run, under a name that no earlier copy has."""
        names = (self.inputs.absolute() / f"{number}-{file.name[-50:]}" for number in count(1))
        copy = self.inside(next(filterfalse(os.path.lexists, names)))
        write_atomically(copy, [file.read_bytes()])
        return copy

    def scalars(self) -> list[Scalar]:
        """Every scalar that TensorBoard shows, by name and step. A damaged log is refused."""
        interval = read_mapping(self.recipe).get("trainer", {}).get("log_every_n_steps") or 50
        sizes = self.read_record().get("log_bytes", {})
        return read_scalars(self.tensorboard, sizes, interval, is_finished=self.results.exists())

    def record_log_sizes(self) -> None:
        self.update_record(log_bytes=log_sizes(self.tensorboard))

    def update_record(self, **entries: Any) -> None:
        self.write_record(**self.read_record() | entries)

    def write_record(self, axis: str, **entries: Any) -> None:
        write_atomically(self.record, json.dumps({"format": FORMAT, "axis": axis, **entries}, indent=2) + "\n")


def versions() -> dict[str, str]:
    """Of Python, and of the packages that can change a result."""
    packages = ("icl-lightning", "torch", "lightning", "numpy")
    return {"python": platform.python_version(), **{name: version(name) for name in packages}}


@contextmanager
def _writable(path: Path) -> Iterator[None]:
    """Make a folder if need be, and refuse it if that or the context's own writing fails."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UsageError(f"Cannot write in {path}: {error.strerror}.") from error
