"""A user's examples, from a file, tensors or a torch `Dataset`, as arrays of checked shapes."""

import zipfile
import zlib
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from numpy.lib.npyio import NpzFile
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from icl_lightning.core.contracts import Batch
from icl_lightning.errors import UsageError, check_choice, root_cause

NAMES = ("inputs", "targets", "scored")
MAX_BYTES = 2**33
MAX_POSITIONS = 2**16
UNSCORED = -100
"""A whole target that is not scored, as in torch's cross-entropy."""


class Examples(NamedTuple):
    """Arrays with the shapes of a `Batch`. They keep the user's types, so that a byte takes one byte."""

    inputs: ndarray
    targets: ndarray
    scored: ndarray

    def batch(self, rows: Tensor) -> Batch:
        """Some of them, as tensors."""
        inputs, targets, scored = (array[rows.numpy()] for array in self)
        targets[~scored] = 0  # Anything may stand there, such as NaN.
        return Batch(torch.from_numpy(_widened(inputs)), torch.from_numpy(_widened(targets)), torch.from_numpy(scored))

    def fingerprints(self) -> Tensor:
        """A number for each example, which those with equal inputs share, in any file."""
        # Files may be filled up with zeros to different lengths.
        contents = (_widened(row).tobytes().rstrip(b"\0") for row in self.inputs)
        digests = (blake2b(content, digest_size=8).digest() for content in contents)
        return torch.from_numpy(np.fromiter(digests, "S8").view(np.int64))


def is_float(values: ndarray) -> bool:
    return values.dtype.kind == "f"


def _widened(values: ndarray) -> ndarray:
    """In the type that a model gets. Adding 0 turns -0.0 into 0.0."""
    return values.astype(np.float32 if is_float(values) else np.int64, order="C") + 0


def read_examples(path: Path) -> Examples:
    """The examples in an `.npz` file. A run builds its task several times, so the last file is kept."""
    try:
        found = path.stat()
        return _read(path.absolute(), (found.st_ino, found.st_size, found.st_mtime_ns))
    except OSError as error:
        raise UsageError(f"Cannot read it: {error.strerror}.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UsageError("It is not a whole .npz file. Save one with numpy.savez(FILE, inputs=, targets=).") from error


@lru_cache(maxsize=1)
def _read(path: Path, stamp: object) -> Examples:
    arrays = {}
    with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
        assert archive.zip
        if sum(entry.file_size for entry in archive.zip.infolist()) > MAX_BYTES:
            raise UsageError(f"Unpacked, it is larger than the limit of {MAX_BYTES // 2**30} GiB.")
        for name in archive:
            try:
                arrays[name] = archive[name]
            except (ValueError, MemoryError) as error:
                raise UsageError(f"{name} is damaged, or holds Python objects, such as uneven rows.") from error
    return as_examples(arrays)


def gather_examples(dataset: Dataset[Any]) -> Examples:
    """From items that are tuples in the order of `NAMES`, or mappings with those keys."""
    columns: dict[str, Any] = defaultdict(list)
    for row, item in enumerate(DataLoader(dataset, batch_size=None, generator=torch.Generator())):
        if isinstance(item, list | tuple) and len(item) in (2, 3):
            item = dict(zip(NAMES, item, strict=False))
        if not isinstance(item, Mapping):
            raise UsageError(f"The dataset's row {row} must be (inputs, targets) or (inputs, targets, scored).")
        if row and item.keys() != columns.keys():
            raise UsageError(f"The dataset's row {row} has {list(item)}, but row 0 has {list(columns)}.")
        for name, given in item.items():
            place, column = f"{name}, row {row}", columns[name]
            column.append(_as_array(place, given))
            if column[-1].shape != column[0].shape:
                raise UsageError(f"{place}: its shape is {column[-1].shape}, but row 0 has {column[0].shape}.")
    return as_examples(columns)


def as_examples(arrays: Mapping[str, Any]) -> Examples:
    """Whole numbers are tokens or classes, and floats are vectors. One target for an example is its last position's."""
    named = {name.strip().lower(): _as_array(name, values) for name, values in arrays.items()}
    for name in named:
        check_choice("array", name, NAMES)
    if len(named) < len(arrays) or not {"inputs", "targets"} <= named.keys():
        raise UsageError(f"It needs one array named inputs and one named targets, but has {list(arrays)}.")
    inputs, targets, scored = named["inputs"], named["targets"], named.get("scored")

    if targets.shape[1:] == (1,) and scored is None:
        targets = targets[:, 0]
    if is_float(inputs) and inputs.ndim == 2 and targets.ndim == 1:  # A table, with a row of features for each.
        inputs = inputs[:, None]
    if inputs.ndim != 2 + is_float(inputs) or not inputs.size:
        raise _misshapen("inputs", inputs, "whole numbers (example, position), or floats (example, position, feature)")
    count, length = shape = inputs.shape[:2]
    if length > MAX_POSITIONS:
        raise UsageError(f"inputs has {length:,} positions, more than the limit of {MAX_POSITIONS:,}.")

    if targets.shape == (count,):
        if scored is not None:
            raise UsageError("scored needs targets for every position, but there is one for each example.")
        targets = np.broadcast_to(targets[:, None], shape)
        scored = np.broadcast_to(np.arange(length) == length - 1, shape)
    if targets.shape[:2] != shape or targets.ndim > 2 + is_float(targets) or not targets.size:
        raise _misshapen("targets", targets, f"({count},) or {shape} or, as floats, ({count}, {length}, output)")
    return Examples(inputs, np.atleast_3d(targets) if is_float(targets) else targets, _scored(scored, targets))


def _scored(given: ndarray | None, targets: ndarray) -> ndarray:
    """Booleans (example, position): where `given` is true, if there is one, and the target is not marked."""
    scored = np.broadcast_to(True, targets.shape[:2]) if given is None else given
    if scored.shape != targets.shape[:2]:
        raise _misshapen("scored", scored, str(targets.shape[:2]))
    if scored.dtype != bool:
        refuse_rows("scored", scored, (scored != 0) & (scored != 1), "is neither true nor false")
        scored = scored != 0
    if not is_float(targets) and targets.min() <= UNSCORED:
        scored = scored & (targets != UNSCORED)
    if not (has_any := scored.any(axis=1)).all():
        raise UsageError(f"scored, row {has_any.argmin()}: no position is scored.")
    return scored


def refuse_rows(name: str, values: ndarray, wrong: ndarray, problem: str) -> None:
    """Name the first wrong value by its array and row, counted from 0."""
    if wrong.any():
        place = np.unravel_index(wrong.argmax(), wrong.shape)
        raise UsageError(f"{name}, row {place[0]}: {values[place]} {problem}.")


def _as_array(name: str, values: Any) -> ndarray:
    try:
        if isinstance(values, Tensor):  # numpy has no bfloat16.
            values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} must be an array of real numbers. {root_cause(error).partition('.')[0]}.") from error
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{name} must be an array of real numbers, but holds {array.dtype.name}.")
    return array


def _misshapen(name: str, values: ndarray, wanted: str) -> UsageError:
    kind = "floats" if is_float(values) else "whole numbers"
    return UsageError(f"{name} must be {wanted}, but is {kind} of shape {values.shape}.")
