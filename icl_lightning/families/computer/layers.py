"""The weights of layers of softmax attention and ReLUs, and the dense evaluator, which the others must equal.

The state is (program, column, row). Its columns fall into groups, and each head or ReLU unit works for one group.
`dense` spells the weights out as those of a plain transformer, where huge scores and biases keep the other groups out.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from einops import einsum, rearrange, repeat
from torch import Tensor, nn

SINK = "sink"
"""The column that holds zeros. Every head may attend to it, and so do nothing."""

SCRATCHPAD, MEMORY = "scratchpad", "memory"

_SILENCE = 1e30


class Heads(NamedTuple):
    """Plain attention heads: four matrices (head, feature, row)."""

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor

    def __call__(self, state: Tensor) -> Tensor:
        queries, keys, values = (
            einsum(state, weight, "p column row, head f row -> p head column f") for weight in self[:3]
        )
        mixed = (queries @ keys.mT).softmax(dim=-1) @ values
        return einsum(mixed, self.output, "p head column f, head f row -> p column row")


class DenseLayer(NamedTuple):
    """A plain transformer layer, without normalisation. `hidden` and `output` are (unit, row)."""

    heads: list[Heads]
    hidden: Tensor
    output: Tensor

    def __call__(self, state: Tensor) -> Tensor:
        state = state + sum(heads(state) for heads in self.heads)
        return state + (state @ self.hidden.T).relu() @ self.output


def dense_step(layers: Sequence[DenseLayer], state: Tensor) -> Tensor:
    state = nn.functional.pad(state, (0, layers[0].hidden.shape[1] - state.shape[2]))
    for layer in layers:
        state = layer(state)
    return state


class Matrix(nn.Module):
    """A matrix (feature, row), stored without most of the rows on which it is zero."""

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        used = matrix.any(dim=0).nonzero().flatten().tolist() or [0]
        self.end = used[-1] + 1
        # A slice needs no copy, which is worth some zeros.
        self.rows = slice(used[0], self.end) if self.end - used[0] < 16 + 1.5 * len(used) else np.array(used)
        self.weight = nn.Buffer(matrix[:, self.rows].clone())

    def whole(self, width: int) -> Tensor:
        matrix = self.weight.new_zeros(len(self.weight), width)
        matrix[:, self.rows] = self.weight
        return matrix


class Attention(nn.Module):
    """Heads through which the columns of `group` look at those of `source`, and at the sink.

    The heads share `key` and `value`. `query` is (head, feature, row), and its last feature is the sink's score.
    """

    def __init__(self, group: str, source: str, query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> None:
        super().__init__()
        self.group, self.source, self.heads = group, source, len(query)
        self.query, self.output = Matrix(query.flatten(0, 1)), Matrix(output.flatten(0, 1))
        self.key, self.value = Matrix(key), Matrix(value)
        self.matrices = [(group, self.query), (source, self.key), (source, self.value), (group, self.output)]

    def dense(self, marks: Mapping[str, Tensor]) -> Heads:
        width = marks[SINK].shape[1]
        query, output = (
            rearrange(matrix.whole(width), "(head f) row -> head f row", head=self.heads)
            for matrix in (self.query, self.output)
        )
        # Other groups' queries go to the sink, and no query goes to other groups' keys.
        gates = torch.cat([_outside(marks, self.group), marks[self.group]])
        silence = _SILENCE * torch.cat([marks[SINK], -_outside(marks, self.source, SINK)])
        # The sink's mark serves these gates alone, so the sink has no key or value of its own.
        key, value = (matrix.whole(width) * (1 - marks[SINK]) for matrix in (self.key, self.value))
        key = torch.cat([key, marks[SINK], silence])
        gates, key, value = (repeat(weight, "f row -> head f row", head=self.heads) for weight in (gates, key, value))
        return Heads(torch.cat([query, gates], dim=1), key, value, output)


class Relus(nn.Module):
    """ReLU units that work on the columns of `group`."""

    def __init__(self, group: str, hidden: Tensor, output: Tensor) -> None:
        super().__init__()
        self.group, self.hidden, self.output = group, Matrix(hidden), Matrix(output)
        self.matrices = [(group, self.hidden), (group, self.output)]

    def dense(self, marks: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        width = marks[SINK].shape[1]
        return self.hidden.whole(width) - _SILENCE * _outside(marks, self.group), self.output.whole(width)


class Layer(nn.Module):
    """Attention, then one hidden layer of ReLUs. Each adds to the state."""

    def __init__(self, name: str, attention: list[Attention], relus: list[Relus]) -> None:
        super().__init__()
        self.name, self.attention, self.relus = name, attention, relus
        self.parts = nn.ModuleList([*attention, *relus])
        self.matrices = [matrix for part in attention for matrix in part.matrices]
        self.matrices += [matrix for part in relus for matrix in part.matrices]

    def dense(self, marks: Mapping[str, Tensor]) -> DenseLayer:
        """The plain weights. `marks` holds, for each group, the row (1, row) that is 1 in its columns."""
        none = marks[SINK][:0]
        hidden, output = zip((none, none), *(units.dense(marks) for units in self.relus), strict=True)
        return DenseLayer([heads.dense(marks) for heads in self.attention], torch.cat(hidden), torch.cat(output))


def _outside(marks: Mapping[str, Tensor], *groups: str) -> Tensor:
    # Not `1 - inside`: the two huge terms would cancel, and take the digits of the other terms with them.
    return sum((mark for group, mark in marks.items() if group not in groups), torch.zeros_like(marks[SINK]))
