"""A finished wiring: its layers, and the names of the state's rows and columns."""

import zlib
from collections.abc import Sequence
from itertools import chain
from typing import cast

import lightning
import torch
from torch import Tensor, nn

from icl_lightning import UsageError
from icl_lightning.families.computer.layers import MEMORY, SCRATCHPAD, SINK, DenseLayer, Layer
from icl_lightning.families.computer.wiring import Wiring


class Circuit(lightning.LightningModule):
    """Fixed weights for a state (column, row) whose scratchpad has the fields `pc` and `fault`.

    Attributes:
        rows: The rows of each field.
        columns: The columns of each group. Memory comes last, and is as long as a program needs.
        depths: For each group, the number of rows that its weights reach.
        dense: Whether a step must be evaluated as a plain transformer's.
    """

    def __init__(self, wiring: Wiring, dtype: torch.dtype, dense: bool) -> None:
        super().__init__()
        self.rows, self.width, self.dense = wiring.rows, wiring.width, dense
        self.layers = cast(Sequence[Layer], nn.ModuleList(wiring.layers()))
        self.columns: dict[str, slice] = {}
        first = 0
        for group, count in wiring.columns.items():
            if count:
                self.columns[group], first = slice(first, first + count), first + count
        self.columns[MEMORY] = slice(first, None)
        self.depths: dict[str, int] = {}
        for group, matrix in chain.from_iterable(layer.matrices for layer in self.layers):
            self.depths[group] = max(self.depths.get(group, 0), matrix.end)
        self.to(dtype)
        self._least_dtype, self._persistent, self._as_wired = dtype, wiring.persistent, self._last_layer_checksums()

    def dense_layers(self) -> list[DenseLayer]:
        """The weights as those of a plain transformer, in which every column attends to all."""
        rows = torch.eye(self.width, dtype=self.dtype, device=self.device)  # type: ignore[arg-type]
        return [layer.dense({group: rows[self.rows[group]] for group in self.columns}) for layer in self.layers]

    def blank_state(self, memory: int) -> Tensor:
        """A state with so many empty columns of memory, and `pc` at 0."""
        # The rows that the last layer clears need not be stored, unless its weights have been changed.
        rows = self._persistent if not self.dense and self._last_layer_checksums() == self._as_wired else self.width
        state = torch.zeros(self.columns[MEMORY].start + memory, rows, dtype=self.dtype)  # type: ignore[arg-type]
        for group, columns in self.columns.items():
            state[columns, self.rows[group]] = 1
            state[columns, self.rows["one"]] = float(group != SINK)
        state[self.columns[SCRATCHPAD], self.rows["pc"]] = -1
        return state

    def _last_layer_checksums(self) -> list[int]:
        return [zlib.crc32(weight.double().numpy(force=True).tobytes()) for weight in self.layers[-1].buffers()]

    def check_precision(self) -> None:
        backend = torch.backends.cuda if self.device.type == "cuda" else torch.backends.mkldnn
        precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)  # Older torch has one setting.
        lowered = (precision or torch.get_float32_matmul_precision()) not in ("none", "ieee", "highest")
        reduced = lowered or torch.is_autocast_enabled(self.device.type)
        if self.dtype != torch.float64 and (self.dtype != self._least_dtype or reduced):
            raise UsageError(
                f"This machine gives wrong answers without every digit of {self._least_dtype}. Do not cast it down. "
                "Under autocast or a lowered matmul precision, call machine.double()."
            )
