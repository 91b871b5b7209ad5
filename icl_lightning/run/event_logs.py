"""Reading the scalars in a run's TensorBoard logs, and telling a damaged log from one that a kill has cut off."""

from pathlib import Path
from typing import Any, NamedTuple

from icl_lightning.errors import UsageError


class Scalar(NamedTuple):
    """One point of a curve in TensorBoard."""

    name: str
    step: int
    value: float


def log_sizes(folder: Path) -> dict[str, int]:
    """Each log's bytes, by its name. A log that was cut between two records has valid checksums, but not its size."""
    return {log.name: log.stat().st_size for log in folder.glob("*tfevents*") if log.is_file()}


def read_scalars(folder: Path, sizes: dict[str, int], interval: int, is_finished: bool) -> list[Scalar]:
    """By name and step. `sizes` are those that the logs once had, and `interval` the steps between logged points."""
    from tensorboard.compat.proto.event_pb2 import SessionLog  # Slow to import.

    logs = []
    for name, size in log_sizes(folder).items():
        logs.append((*_read_events(folder / name), folder / name))
        if size < sizes.get(name, 0):
            raise _damaged(folder / name)
    logs.sort(key=lambda log: log[0][0].wall_time if log[0] else 0)

    scalars: list[Scalar] = []
    torn = None  # A kill may cut off the last record. That loses nothing from before the last checkpoint.
    for events, is_torn, path in logs:
        for event in events:
            if event.session_log.status == SessionLog.START:  # A resume, which repeats the steps from here on.
                if torn and event.step - max((scalar.step for scalar in scalars), default=0) > interval:
                    raise _damaged(torn)
                scalars = [scalar for scalar in scalars if scalar.step < event.step]
                torn = None
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    scalars.append(Scalar(value.tag, event.step, value.simple_value))
        if is_torn:
            torn = path
    if torn and is_finished:
        raise _damaged(torn)
    return sorted(scalars, key=lambda scalar: scalar[:2])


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


def _damaged(path: Path, cause: str = "its end is missing") -> UsageError:
    return UsageError(f"The TensorBoard log {path} is damaged ({cause}). Restore a copy, or move it away.")
