"""A user's examples, from a file, tensors or a torch `Dataset`, as one checked `Batch`."""

import zipfile
import zlib
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from icl_lightning.core.contracts import Batch
from icl_lightning.errors import UsageError, root_cause, suggest

NAMES = ("inputs", "targets", "scored")
MAX_BYTES = 2**33
MAX_POSITIONS = 2**16


def read_examples(path: Path) -> Batch:
    """The examples in an `.npz` file. A run builds its task several times, so the last file is kept."""
    try:
        found = path.stat()
        return _read(path.absolute(), (found.st_ino, found.st_size, found.st_mtime_ns))
    except OSError as error:
        raise UsageError(f"Cannot read it: {error.strerror}.") from error


@lru_cache(maxsize=1)
def _read(path: Path, stamp: object) -> Batch:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            assert archive.zip
            if sum(each.file_size for each in archive.zip.infolist()) > MAX_BYTES:
                raise UsageError(f"Unpacked, it is larger than the limit of {MAX_BYTES // 2**30} GiB.")
            arrays = {}
            for name in archive.files:
                try:
                    arrays[name] = archive[name]
                except (ValueError, MemoryError) as error:
                    raise UsageError(f"{name} is damaged, or holds Python objects, such as uneven rows.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UsageError("It is not a whole .npz file. Save one with numpy.savez(FILE, inputs=, targets=).") from error
    return as_examples(arrays)


def gather_examples(dataset: Dataset[Any]) -> Batch:
    """From items that are tuples in the order of `NAMES`, or mappings with those keys."""
    rows: dict[str, list[Tensor]] = {}
    for row, item in enumerate(DataLoader(dataset, batch_size=None, generator=torch.Generator())):
        if not isinstance(item, Mapping):
            if not isinstance(item, list | tuple) or len(item) not in (2, 3):
                raise UsageError(f"The dataset's row {row} must be (inputs, targets) or (inputs, targets, scored).")
            item = dict(zip(NAMES, item, strict=False))
        if row and item.keys() != rows.keys():
            raise UsageError(f"The dataset's row {row} has {list(item)}, but row 0 has {list(rows)}.")
        for name, value in item.items():
            rows.setdefault(name, []).append(value := _as_tensor(f"{name}, row {row}", value))
            if value.shape != (first := rows[name][0].shape):
                raise UsageError(f"{name}, row {row}: its shape is {tuple(value.shape)}, but row 0 has {tuple(first)}.")
    return as_examples({name: torch.stack(each) for name, each in rows.items()})


def as_examples(arrays: Mapping[str, Any]) -> Batch:
    """Whole numbers are tokens or classes, and floats are vectors. One target for an example is its last position's."""
    named = {name.strip().lower(): _as_tensor(name, each) for name, each in arrays.items()}
    for name in sorted(named.keys() - {*NAMES}):
        raise UsageError(f"Unknown array '{name}'. {suggest(name, NAMES)}")
    if len(named) < len(arrays) or not {"inputs", "targets"} <= named.keys():
        raise UsageError(f"It needs one array named inputs and one named targets, but has {list(arrays)}.")
    inputs, targets, scored = named["inputs"], named["targets"], named.get("scored")
    if inputs.is_floating_point() and inputs.ndim == 2 and targets.ndim == 1:  # A table, with a row of features each.
        inputs = inputs.unsqueeze(1)
    if inputs.ndim != 2 + inputs.is_floating_point() or not inputs.numel():
        raise _misshapen("inputs", inputs, "whole numbers (example, position), or floats (example, position, feature)")
    count, length = shape = tuple(inputs.shape[:2])
    if length > MAX_POSITIONS:
        raise UsageError(f"inputs has {length:,} positions, more than the limit of {MAX_POSITIONS:,}.")
    if targets.shape == (count,):
        if scored is not None:
            raise UsageError("scored needs targets for every position, but there is one for each example.")
        targets, scored = targets[:, None].expand(shape), (torch.arange(length) == length - 1).expand(shape)
    if targets.shape[:2] != shape or targets.ndim > 2 + targets.is_floating_point() or not targets.numel():
        raise _misshapen("targets", targets, f"({count},) or {shape} or, as floats, ({count}, {length}, output)")
    if scored is None:
        scored = torch.ones(shape, dtype=torch.bool)
    if scored.shape != shape:
        raise _misshapen("scored", scored, str(shape))
    refuse_rows("scored", scored, (scored != 0) & (scored != 1), "is neither true nor false")
    if not (scored := scored.bool()).any(dim=1).all():
        raise UsageError(f"scored, row {int(scored.any(dim=1).byte().argmin())}: no position is scored.")
    if targets.is_floating_point():
        targets = targets.reshape(count, length, -1)
    targets = targets.where(scored.view(*shape, *[1] * (targets.ndim - 2)), 0)  # Elsewhere, -100 or NaN may stand.
    for name, each in (("inputs", inputs), ("targets", targets)):
        refuse_rows(name, each, ~each.isfinite(), "is not a finite number of 32 bits")
    return Batch(inputs, targets, scored)


def refuse_rows(name: str, values: Tensor, wrong: Tensor, problem: str) -> None:
    """Name the first wrong value by its array and row, counted from 0."""
    if wrong.any():
        row = int(wrong.flatten(1).any(dim=1).byte().argmax())
        raise UsageError(f"{name}, row {row}: {values[row][wrong[row]][0].item()} {problem}.")


def _as_tensor(name: str, values: Any) -> Tensor:
    try:
        if not isinstance(values, Tensor):  # torch refuses another byte order, and negative strides.
            values = np.asarray(values)
            values = torch.from_numpy(values.astype(values.dtype.newbyteorder("="), order="C"))
        if values.is_complex():
            raise TypeError("They are complex")
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} must be an array of real numbers. {root_cause(error).partition('.')[0]}.") from error
    return values.detach().to("cpu", torch.float32 if values.is_floating_point() else torch.long)


def _misshapen(name: str, values: Tensor, wanted: str) -> UsageError:
    kind = "floats" if values.is_floating_point() else "whole numbers"
    return UsageError(f"{name} must be {wanted}, but is {kind} of shape {tuple(values.shape)}.")
