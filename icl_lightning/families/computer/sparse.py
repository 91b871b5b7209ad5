"""The sparse evaluator: the dense layers' result, without the work that their weights would throw away.

It skips the groups of columns that a head or unit is silent for, and the rows that a matrix ignores. In a read only the
scratchpad's queries matter, and in a write only its keys, so a step is linear in memory.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad

from icl_lightning.families.computer.circuit import Circuit
from icl_lightning.families.computer.layers import Attention, Layer, Relus

Array = Any
"""A tensor or a NumPy array. One program's step is mostly the cost of calls, which is far lower in NumPy."""


class Sparse:
    """Takes a state (program, column, row) through some of a circuit's layers.

    Attributes:
        attention: Each set of heads' latest weights (program, key, head * query). The last key is the sink.
    """

    def __init__(self, circuit: Circuit, layers: Sequence[Layer], numpy: bool = False) -> None:
        self.circuit, self.layers = circuit, layers
        self.attention: dict[Attention, Tensor] = {}
        self._array: Any = Tensor.numpy if numpy else torch.as_tensor
        parts: list[Any] = [part for layer in layers for part in (*layer.attention, *layer.relus)]
        self._matrices = {
            part: [(group, matrix.rows, self._array(matrix.weight)) for group, matrix in part.matrices]
            for part in parts
        }
        self._latest: dict[Attention, tuple[list[bytes], Array]] | None = {} if numpy else None

    @np.errstate(all="ignore")
    def __call__(self, state: Tensor) -> Tensor:
        programs, _, stored = state.shape
        columns = self.circuit.columns
        groups = {}  # Each is (row, program * column), in which a matrix's rows are cheap to pick.
        for name, depth in self.circuit.depths.items():
            group = rearrange(state[:, columns[name], :depth], "program column row -> row (program column)")
            groups[name] = self._array(pad(group, (0, 0, 0, depth - len(group))).contiguous())

        for layer in self.layers:
            # Every head sees the state from before the layer, and every unit the state after the heads.
            self._write({heads: self._heads(heads, groups, programs) for heads in layer.attention}, groups)
            self._write({units: self._read(units, groups)[0].clip(min=0) for units in layer.relus}, groups)

        after = state.clone()
        for name, group in groups.items():
            kept = rearrange(group[:stored], "row (program column) -> program column row", program=programs)
            after[:, columns[name], : len(group)] = torch.as_tensor(kept)
        return after

    def _read(self, part: Attention | Relus, groups: dict[str, Array]) -> list[Array]:
        return [weight @ groups[group][rows] for group, rows, weight in self._matrices[part][:-1]]

    def _write(self, features: dict[Any, Array], groups: dict[str, Array]) -> None:
        for part, found in features.items():
            group, rows, weight = self._matrices[part][-1]
            groups[group][rows] += weight.T @ found

    def _heads(self, heads: Attention, groups: dict[str, Array], programs: int) -> Array:
        if self._latest is None:
            return self._attend(heads, groups, programs)
        # Most heads belong to idle function blocks. Their inputs stay zero, so their last result serves again.
        inputs = [groups[group][rows].tobytes() for group, rows, _ in self._matrices[heads][:-1]]
        if heads not in self._latest or inputs != self._latest[heads][0]:
            self._latest[heads] = inputs, self._attend(heads, groups, programs)
        return self._latest[heads][1]

    def _attend(self, heads: Attention, groups: dict[str, Array], programs: int) -> Array:
        queries, keys, values = self._read(heads, groups)
        queries = rearrange(queries, "(head f) (p query) -> p f (head query)", head=heads.heads, p=programs)
        scores = rearrange(keys, "f (p key) -> p key f", p=programs) @ queries[:, :-1]
        scores = torch.cat([torch.as_tensor(scores), torch.as_tensor(queries[:, -1:])], dim=1)
        weights = self.attention[heads] = scores.softmax(dim=1)
        mixed = rearrange(values, "f (p key) -> p f key", p=programs) @ self._array(weights)[:, :-1]
        return rearrange(mixed, "p f (head query) -> (head f) (p query)", head=heads.heads)
