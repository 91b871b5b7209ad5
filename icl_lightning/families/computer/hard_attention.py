"""The look-up evaluator: where attention on memory is one-hot, a step touches few columns. It runs in NumPy or C.

It applies to weights whose heads read memory into one scratchpad column, and then write one column back. A step equals
the dense one if every head is one-hot and every column of memory is *settled*: the rows that the write can change are
+1 or -1, which absorb the little that it leaks, and the ReLUs add nothing to the column. All of memory is checked at
the start, and then each head and the written column in each step. Nothing here knows what the weights compute.
"""

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from pathlib import Path

import numpy as np
from einops import einsum, rearrange
from torch import Tensor

from icl_lightning.families.computer.circuit import Circuit
from icl_lightning.families.computer.layers import MEMORY, SCRATCHPAD, Matrix

MARGIN = 52
"""One-hot attention has a key that outscores the sink by this much, as the sink does all other keys.

`1 + e^-52` is 1 even in float64, and `e^-104` is 0 in float32.
"""

COMPILE_AFTER = 4096  # Steps, which NumPy takes in about the time that the compiler needs.
RELUS, READ, WRITE = range(3)  # As in hard_attention.c.
_PORT = 0  # The column of memory through which characters pass. The caller may change it between calls.
_TILE = 8


class NotHard(Exception):
    """These weights, or this state, need every column of memory."""


def look_ups(circuit: Circuit, states: list[Tensor]) -> list["HardAttention | None"]:
    """An evaluator for each state (column, row), if the weights and that state allow one."""
    found: list[HardAttention | None] = [None] * len(states)
    with suppress(NotHard), np.errstate(all="ignore"):
        stages = Stages(circuit, stored=states[0].shape[1])
        for index, state in enumerate(states):
            (scratchpad,), memory = (state[circuit.columns[group]].numpy() for group in (SCRATCHPAD, MEMORY))
            with suppress(NotHard):
                found[index] = HardAttention(stages, scratchpad, memory)
    return found


class Stage:
    """Half a layer: features `input @ x` of the scratchpad x, and an `output` matrix. Matrices are (feature, row).

    | kind  | features                             | `output` takes                  | and adds to              |
    | RELUS | hidden units                         | their ReLUs                     | x                        |
    | READ  | each head's query, and sink's score  | the columns found, side by side | x                        |
    | WRITE | a key, a zero, and a value           | the value                       | the column that is found |

    `keys` gives what a column of memory is found by: its key in a read, and its query in a write.
    """

    def __init__(self, kind: int, input: np.ndarray, output: np.ndarray, keys: np.ndarray | None = None) -> None:
        self.kind, self.input, self.output, self.keys = kind, input, output, keys
        self._reads, written = np.flatnonzero(input.any(axis=0)), np.flatnonzero(output.any(axis=0))
        self._writes = slice(written.min(initial=output.shape[1]), written.max(initial=0) + 1)
        self._input, self._output = input[:, self._reads].T.copy(), output[:, self._writes].copy()
        self._zeros = np.zeros(len(input), input.dtype)

    def features(self, x: np.ndarray) -> np.ndarray:
        features: np.ndarray = x.take(self._reads, -1).dot(self._input)
        return np.maximum(features, self._zeros) if self.kind == RELUS else features

    def add(self, features: np.ndarray, x: np.ndarray) -> None:
        rows = x[self._writes]
        rows += features.dot(self._output)

    @cached_property
    def tiled(self) -> tuple["_Struct", "_Struct"]:
        return _tiled(self.input, every_block=True), _tiled(self.output.T, every_block=False)


class Stages:
    """A circuit's weights, for a state whose first `stored` rows last between steps.

    The caller must see the state after a step that makes a row in `pauses` positive. The row `fault` undoes the step.
    """

    def __init__(self, circuit: Circuit, stored: int) -> None:
        layers, width, fields = circuit.layers, circuit.width, circuit.rows

        def whole(*matrices: Matrix, rows: int = width) -> np.ndarray:
            matrix = np.concatenate([part.whole(width).numpy(force=True) for part in matrices])
            if matrix[:, rows:].any() or not np.isfinite(matrix).all():
                raise NotHard
            return matrix[:, :rows]

        routes = [[(heads.group, heads.source) for heads in layer.attention] for layer in layers if layer.attention]
        if routes != [[(SCRATCHPAD, MEMORY)]] * (len(routes) - 1) + [[(MEMORY, SCRATCHPAD)]]:
            raise NotHard
        self.width, self.scratchpad, self.memory = width, list[Stage](), list[Stage]()
        self.pauses = [fields["pc"].stop - 1, fields["printed"].start]  # A halt is the sign bit of `pc`.
        self.fault = fields["fault"].start
        self.steps = 0  # Taken with these weights, by all programs.
        for layer in layers:
            for part in layer.attention:
                if part.group == SCRATCHPAD:
                    output = rearrange(whole(part.output), "(head f) row -> head f row", head=part.heads)
                    output = einsum(whole(part.value, rows=stored), output, "f cell, head f row -> head cell row")
                    stage = Stage(READ, whole(part.query), output.reshape(-1, width), whole(part.key, rows=stored))
                elif part.heads == 1:
                    features = np.insert(whole(part.key, part.value), len(part.key.weight), 0, axis=0)
                    stage = Stage(WRITE, features, whole(part.output, rows=stored), whole(part.query, rows=stored))
                else:
                    raise NotHard
                self.scratchpad.append(stage)
            for group, rows, stages in ((SCRATCHPAD, width, self.scratchpad), (MEMORY, stored, self.memory)):
                if units := [relus for relus in layer.relus if relus.group == group]:
                    hidden = whole(*(relus.hidden for relus in units), rows=rows)
                    output = whole(*(relus.output for relus in units), rows=rows)
                    if layer is layers[-1]:  # What it adds to the other rows is not kept.
                        output = output[:, :stored]
                    stages.append(Stage(RELUS, hidden[output.any(axis=1)], output[output.any(axis=1)]))

        (write,) = (stage for stage in self.scratchpad if stage.kind == WRITE)
        self.written = np.flatnonzero(write.output.any(axis=0))
        if any(stage.keys is not None and stage.keys[:, self.written].any() for stage in self.scratchpad):
            raise NotHard

    def settled(self, columns: np.ndarray) -> bool:
        return not np.count_nonzero(abs(columns.take(self.written, -1)) != 1) and not any(
            np.count_nonzero(units.features(columns).dot(units.output)) for units in self.memory
        )


class SignIndex:
    """Finds the best match among the columns of memory, if their keys are distinct and all `+scale` or `-scale`.

    The key with a query's signs scores `scale * sum |query|`, and any other at least `2 scale min |query|` less.
    A key's signs, read as bits, are its code. The low bits of a code are its place in a table, which no two may share.
    """

    def __init__(self, keys: np.ndarray, is_write: bool) -> None:
        self.sink = 0.0  # In a write it is memory's columns that score the sink, and all must score it alike.
        if is_write:
            keys, sinks, self.sink = keys[:, :-1], keys[:, -1], float(keys[0, -1])
            if (sinks != self.sink).any():
                raise NotHard
        self.size, self.dtype, self.scale = keys.shape[1], keys.dtype, abs(float(keys[0, 0]))
        codes, self.mask = self._code(keys), (1 << len(keys).bit_length()) - 1
        self.codes, self.columns = np.full(self.mask + 1, -1, np.int64), np.zeros(self.mask + 1, np.intp)
        self.codes[codes & self.mask], self.columns[codes & self.mask] = codes, np.arange(len(keys))
        if np.count_nonzero(self.codes >= 0) < len(keys) or (abs(keys) != self.scale).any():
            raise NotHard
        self.find = lru_cache(len(keys))(self._find)

    def _code(self, vectors: np.ndarray) -> np.ndarray:
        return (vectors > 0).dot(1 << np.arange(self.size, dtype=np.int64))

    def _find(self, packed: bytes) -> int:
        """The column that takes all the attention of a query, which is followed by the sink's score; or else -1."""
        *query, sink = np.frombuffer(packed, self.dtype).tolist()
        best, gap = self.scale * sum(map(abs, query)), 2 * self.scale * min(map(abs, query))
        code = self._code(np.array(query))
        place = code & self.mask
        one_hot = self.codes[place] == code and best - gap + MARGIN <= sink + self.sink <= best - MARGIN
        return int(self.columns[place]) if one_hot else -1


class HardAttention:
    """Steps a scratchpad (row,) and memory (column, row) in place, in a time that does not grow with memory."""

    def __init__(self, stages: Stages, scratchpad: np.ndarray, memory: np.ndarray) -> None:
        if not np.isfinite(memory).all() or not stages.settled(memory):
            raise NotHard
        self.stages, self.scratchpad, self.memory = stages, scratchpad, memory
        self.indexed = [
            (stage, None if stage.keys is None else SignIndex(memory.dot(stage.keys.T), stage.kind == WRITE))
            for stage in stages.scratchpad
        ]
        self._advance: Callable[[int], int] | None = None

    @np.errstate(all="ignore")
    def advance(self, limit: int) -> int:
        """Take up to `limit` steps, and count them. None is taken if the next one would not be exact, or is a fault."""
        if self._advance is None and self.stages.steps >= COMPILE_AFTER:
            self._advance = _in_c(self) or self._in_numpy
        steps = (self._advance or self._in_numpy)(limit) if self.stages.settled(self.memory[_PORT]) else 0
        self.stages.steps += steps
        return steps

    def _in_numpy(self, limit: int) -> int:
        memory, stored = self.memory, len(self.scratchpad)
        for steps in range(limit):
            x = np.zeros(self.stages.width, memory.dtype)
            x[:stored] = self.scratchpad
            for stage, index in self.indexed:
                features = stage.features(x)
                if index is None:
                    stage.add(features, x)
                elif stage.kind == READ:
                    queries, size = features.tobytes(), (index.size + 1) * x.itemsize
                    found = [index.find(queries[start : start + size]) for start in range(0, len(queries), size)]
                    if -1 in found or (steps and _PORT in found):
                        return steps
                    stage.add(memory.take(found, 0).ravel(), x)
                else:
                    if (target := index.find(features[: index.size + 1].tobytes())) < 0:
                        return steps
                    column = memory[target].copy()
                    stage.add(features[index.size + 1 :], column)
            if x.item(self.stages.fault) > 0 or not self.stages.settled(column):
                return steps
            self.scratchpad[:], memory[target] = x[:stored], column
            if any(x.item(row) > 0 for row in self.stages.pauses):
                return steps + 1
        return limit


def _in_c(hard: HardAttention) -> Callable[[int], int] | None:
    """`hard._in_numpy` in C, if there is a compiler. The structs are those of hard_attention.c."""
    advance = compile_kernel(os.environ.get("CC") or "cc", "float" if hard.memory.dtype == np.float32 else "double")
    if advance is None:
        return None
    stages = hard.stages
    longest = max(max(*stage.input.shape, len(stage.output)) for stage in (*stages.scratchpad, *stages.memory))
    on_scratchpad = [_stage(stage, index) for stage, index in hard.indexed]
    on_memory = [_stage(stage, None) for stage in stages.memory]
    lists = on_scratchpad, on_memory, stages.written.tolist(), stages.pauses
    sizes = len(hard.scratchpad), stages.width, longest + _TILE
    counted = (_Struct(len(items), _Struct(*items)) for items in lists)
    machine = _Struct(hard.scratchpad, hard.memory, *sizes, _PORT, stages.fault, *counted)
    return lambda limit: advance(machine.address, limit)


@cache
def compile_kernel(compiler: str, real: str) -> Callable[[int, int], int] | None:
    """Once for each process, from a fixed source, in a private folder that is gone as soon as the library is loaded."""
    source = str(Path(__file__).with_suffix(".c"))
    for processor in (["-march=native"], []):  # A quarter faster, but not every compiler has it.
        with (
            suppress(OSError, ValueError, AttributeError, subprocess.SubprocessError),
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        ):
            library = str(Path(folder) / "kernel.so")
            options = ["-O2", *processor, "-shared", "-fPIC", f"-Dreal={real}", f"-DTILE={_TILE}"]
            command = [*shlex.split(compiler), *options, source, "-o", library]
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=60)
            advance = ctypes.CDLL(library).advance
            advance.argtypes, advance.restype = [ctypes.c_void_p, ctypes.c_ssize_t], ctypes.c_ssize_t
            return advance
    return None


class _Struct:
    """A C struct of integers and pointers, which keeps alive the arrays and structs that it points to."""

    def __init__(self, *members: "int | np.ndarray | _Struct") -> None:
        self.members = [
            np.ascontiguousarray(member) if isinstance(member, np.ndarray) else member for member in members
        ]
        self.words = np.array([_word(member) for member in self.members], dtype=np.uintp)
        self.address: int = self.words.ctypes.data


def _word(member: int | np.ndarray | _Struct) -> int:
    return member.address if isinstance(member, _Struct) else member if isinstance(member, int) else member.ctypes.data


def _stage(stage: Stage, index: SignIndex | None) -> _Struct:
    if index is None:
        return _Struct(stage.kind, len(stage.input), *stage.tiled, 0)
    scores = np.array([index.scale, MARGIN, index.sink], dtype=np.float64)
    found_by = _Struct(index.size, index.mask, index.codes, index.columns, scores)
    return _Struct(stage.kind, len(stage.input), *stage.tiled, found_by)


def _tiled(matrix: np.ndarray, every_block: bool) -> _Struct:
    """A matrix (output, input) without its tiles of zeros. A block of only zeros matters if it must set its outputs."""
    tiles = rearrange(np.pad(matrix, [(0, -len(matrix) % _TILE), (0, 0)]), "(block i) input -> block input i", i=_TILE)
    blocks, inputs = np.nonzero(tiles.any(axis=2))
    kept = np.arange(len(tiles)) if every_block else np.unique(blocks)
    return _Struct(len(kept), kept * _TILE, blocks.searchsorted(kept, "right"), inputs, tiles[blocks, inputs])
