"""The run folder: its files, its lock, its record and its TensorBoard logs. Nothing here imports torch."""

import json
import os
import platform
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from itertools import chain, count
from pathlib import Path
from typing import Any, Literal, NamedTuple

from icl_lightning.config.migrate import FORMAT, migrate_record
from icl_lightning.config.yaml_text import read_mapping
from icl_lightning.core.rows import Count, Rows
from icl_lightning.errors import UsageError
from icl_lightning.files import write_atomically
from icl_lightning.report.results_file import read_results
from icl_lightning.run.lock import LEASE_FILE, LOCK_FILE, locked
from icl_lightning.run.pretrained import PREFIX, locate, pretrained_name

MAX_RECORD_BYTES = 16 * 2**20

State = Literal["waiting", "running", "finished", "stopped", "diverged", "leaks", "out of memory", "failed"]


class Status(NamedTuple):
    """How a run has ended, and why. A run that was killed is still `running`."""

    state: State
    reason: str = ""


class Scalar(NamedTuple):
    """One point of a curve in TensorBoard."""

    name: str
    step: int
    value: float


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
            parent.mkdir(parents=True, exist_ok=True)
            while True:
                folder = cls.next_numbered(parent, name)
                with suppress(FileExistsError):
                    folder.path.mkdir()
                    return folder

    @classmethod
    def next_numbered(cls, parent: Path, name: str) -> "RunFolder":
        paths = (parent / (name if number == 1 else f"{name}-{number}") for number in count(1))
        return cls(next(path for path in paths if not os.path.lexists(path)))

    @property
    def for_outputs(self) -> "RunFolder":
        """Where this run's later evaluations and figures go: into it or, for a shipped run, under runs/."""
        name = pretrained_name(self.path)
        return self if name is None else RunFolder(Path("runs", f"pretrained-{name.replace('/', '-')}"))

    def require_own(self) -> None:
        """Refuse to write in a shipped run."""
        if (name := pretrained_name(self.path)) is not None:
            advice = f"Choose another folder. To train on from its weights, give --init_from={PREFIX}{name}."
            raise UsageError(f"{PREFIX}{name} is part of the package, and cannot be changed. {advice}")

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
            raise UsageError(f"{self.path} is not a run folder: it lacks {self.recipe.name} or {self.record.name}.")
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

    @contextmanager
    def lock(self, wait: bool = False) -> Iterator[None]:
        """Be the only writer. The lock does not outlast its holder."""
        self.require_own()
        # A file that is written whole replaces a link. Only folders, and files that are opened in place, follow one.
        logs = [self.tensorboard, self.path / "lightning_logs"]
        own = [self.path / LOCK_FILE, self.path / LEASE_FILE, self.checkpoints, self.figures, self.evaluations, *logs]
        for path in chain(own, *(folder.rglob("*") for folder in logs)):
            self.inside(path)
        with ExitStack() as stack:
            with _writable(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(locked(self.path, wait))
                except TimeoutError:
                    raise UsageError(
                        f"Another process is writing {self.path}. Wait for it to end, or stop it."
                    ) from None
            yield

    def stamp(self) -> list[tuple[int, int]]:
        """Changes whenever a run starts, saves or ends here, since each of these replaces a file."""
        files = [path.stat() for path in (self.record, self.last_checkpoint) if path.is_file()]
        return [(each.st_ino, each.st_mtime_ns) for each in files]

    def status(self) -> Status:
        """From `run.json`. Only `results.csv` makes a run finished, since a kill can come between the two."""
        record = self.read_record() if self.record.exists() else {"status": "waiting"}
        state: Any = record.get("status", "running")
        if (state == "finished") != self.results.exists():
            return Status("finished" if self.results.exists() else "running")
        return Status(state, str(record.get("reason", "")))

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
        names = (re.fullmatch(r"step-(\d+)\.ckpt", path.name) for path in self.checkpoints.glob("*.ckpt"))
        return sorted(int(name[1]) for name in names if name)

    def latest_checkpoint(self) -> Path | None:
        """`last.ckpt` or, without it, the newest kept one."""
        if self.last_checkpoint.exists():
            return self.last_checkpoint
        return self.kept_checkpoint(steps[-1]) if (steps := self.kept_steps()) else None

    def rows(self) -> Rows:
        return Rows(read_results(self.results), self.counts())

    def counts(self) -> dict[str, Count]:
        return {name: Count(**count) for name, count in self.read_record().get("counts", {}).items()}

    def read_record(self) -> dict[str, Any]:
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
        copy = self.inside(next(path for path in names if not os.path.lexists(path)))
        write_atomically(copy, [file.read_bytes()])
        return copy

    def scalars(self) -> list[Scalar]:
        """Every scalar that TensorBoard shows, by name and step. A damaged log is refused."""
        from tensorboard.compat.proto.event_pb2 import SessionLog  # Slow to import.

        logs = [(path, *_read_events(path)) for path in self._logs()]
        logs.sort(key=lambda log: log[1][0].wall_time if log[1] else 0)
        interval = read_mapping(self.recipe).get("trainer", {}).get("log_every_n_steps") or 50
        sizes = self.read_record().get("log_bytes", {})
        scalars: list[Scalar] = []
        torn = None  # A kill may cut off the last record. That loses nothing from before the last checkpoint.
        for path, events, is_torn in logs:
            if path.stat().st_size < sizes.get(path.name, 0):
                raise _damaged(path, "its end is missing")
            for event in events:
                if event.session_log.status == SessionLog.START:  # A resume, which repeats the steps from here on.
                    if torn and event.step - max((each.step for each in scalars), default=0) > interval:
                        raise _damaged(torn, "its end is missing")
                    scalars, torn = [each for each in scalars if each.step < event.step], None
                values = [each for each in event.summary.value if each.HasField("simple_value")]
                scalars += [Scalar(each.tag, event.step, each.simple_value) for each in values]
            torn = path if is_torn else torn
        if torn and self.results.exists():
            raise _damaged(torn, "its end is missing")
        return sorted(scalars, key=lambda each: each[:2])

    def record_log_sizes(self) -> None:
        """A log that was cut between two records has valid checksums, so only its size gives it away."""
        self.update_record(log_bytes={log.name: log.stat().st_size for log in self._logs()})

    def _logs(self) -> list[Path]:
        return [path for path in self.tensorboard.glob("*tfevents*") if path.is_file()]

    def update_record(self, **entries: Any) -> None:
        self.write_record(**self.read_record() | entries)

    def write_record(self, axis: str, **entries: Any) -> None:
        write_atomically(self.record, json.dumps({"format": FORMAT, "axis": axis, **entries}, indent=2) + "\n")


def _read_events(path: Path) -> tuple[list[Any], bool]:
    """A log's events, and whether its last record is cut off. `EventFileLoader` would hide this reader's errors."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow

    reader, events = pywrap_tensorflow.PyRecordReader_New(str(path)), []
    try:
        while True:
            reader.GetNext()
            events.append(Event.FromString(reader.record()))
    except errors.OutOfRangeError:
        return events, not events
    except (errors.DataLossError, MemoryError, OverflowError) as error:
        if "has truncated record" in str(error):
            return events, True
        raise _damaged(path, "a checksum does not match") from error


def _damaged(path: Path, cause: str) -> UsageError:
    return UsageError(f"The TensorBoard log {path} is damaged ({cause}). Restore a copy, or move it away.")


def versions() -> dict[str, str]:
    """Of Python, and of the packages that can change a result."""
    packages = ("icl-lightning", "torch", "lightning", "numpy")
    return {"python": platform.python_version(), **{name: version(name) for name in packages}}


@contextmanager
def _writable(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write in {path}: {error.strerror}.") from error
