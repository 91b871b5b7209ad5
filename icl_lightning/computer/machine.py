"""What both computers share: the forward pass, and the loop that repeats it until each program halts."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, BinaryIO

import lightning
import torch
from torch import Tensor, nn

from icl_lightning.computer.layers import SINK, DenseLayer
from icl_lightning.computer.limits import DEFAULT_STEPS
from icl_lightning.computer.wiring import MEMORY, SCRATCHPAD, Wiring, from_bits
from icl_lightning.errors import UsageError, check_range
from icl_lightning.layers.halting import MAX_LOOPS, HaltingRule, LoopState
from icl_lightning.layers.looping import Loop


class Loaded(ABC):
    """One program as a machine holds it: how to write it into a state (column, row), and how to read that state."""

    name: str
    columns: int

    @abstractmethod
    def fill(self, state: Tensor) -> None: ...

    @abstractmethod
    def memory(self, state: Tensor) -> Any: ...

    @abstractmethod
    def results(self, state: Tensor) -> dict[str, Any]: ...

    @abstractmethod
    def explain_fault(self, pc: int, before: Tensor, after: Tensor) -> str:
        """Why the instruction at `pc` raised the fault flag."""

    def explain_halt(self, pc: int, next_pc: int) -> str | None:
        """What went wrong, if the instruction at `pc` says so by the way it halts."""
        return None

    @abstractmethod
    def describe(self, pc: int, before: Tensor, after: Tensor) -> str:
        """What the instruction at `pc` did, for a trace."""

    @abstractmethod
    def label_columns(self, visited: set[int]) -> list[tuple[str, bool]]:
        """For a figure: each used memory column's name, and whether it is part of an instruction."""


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A program after some steps.

    Attributes:
        steps: The steps done, the halting one included.
        pc: The address of the next instruction.
        halted: Whether the program ran to its end.
        error: Why it cannot go on, if so. A step that fails changes nothing, and is not counted.
        output: The bytes printed so far.
        state: The transformer's state (column, row).
    """

    steps: int
    pc: int
    halted: bool
    error: str | None
    output: bytes
    state: Tensor = field(repr=False)
    _loaded: Loaded = field(repr=False)

    @cached_property
    def memory(self) -> Any:
        """In SUBLEQ, a list of every cell. In FLEQ, every variable by name."""
        return self._loaded.memory(self.state)

    @cached_property
    def results(self) -> dict[str, Any]:
        """What the program's `show` lines name."""
        return self._loaded.results(self.state)


class ProgramHalting(HaltingRule):
    """Stop a program when its `pc` is negative or its fault flag is up, or when another rule stops it sooner."""

    def __init__(self, cap: int, sooner: HaltingRule | None) -> None:
        super().__init__(cap=cap)
        self.sooner = sooner

    def doubt(self, state: LoopState) -> Tensor:
        pc, fault, _ = state.outputs[:, 0].unbind(dim=-1)
        doubt = torch.full_like(pc, -state.loop) if self.sooner is None else self.sooner.doubt(state)
        return doubt.masked_fill((pc < 0) | (fault != 0), -torch.inf)

    def caps(self, positions: Tensor) -> Tensor:
        caps = super().caps(positions)
        return caps if self.sooner is None else caps.minimum(self.sooner.caps(positions))


class Machine(lightning.LightningModule, ABC):
    """A transformer with fixed weights, one forward pass of which is one instruction of every program in a batch."""

    def __init__(self, wiring: Wiring, dense: bool) -> None:
        super().__init__()
        self.dense, self.rows, self.width = dense, wiring.rows, wiring.width
        self._stack = wiring.layers()
        self.layers = nn.ModuleList(self._stack)
        self.columns: dict[str, slice] = {}
        first = 0
        for group, count in wiring.columns.items():
            if group != MEMORY:
                self.columns[group], first = slice(first, first + count), first + count
        self.columns[MEMORY] = slice(first, None)
        self.to(torch.float64)  # Lightning learns the type only from a cast.

    @abstractmethod
    def _load(self, program: Any) -> Loaded:
        """Check that a program fits this machine, and lay it out."""

    def _pass_input(self, state: Tensor, running: Tensor, sources: Sequence[BinaryIO]) -> None:
        """Give a character to each program that is about to read one."""

    def _printed(self, state: Tensor) -> Tensor:
        """The byte that each program has just printed, or -1."""
        return torch.full((len(state),), -1, device=state.device)

    def forward(self, state: Tensor) -> Tensor:
        """One step, from a state (program, column, row) to the next."""
        if self.dense:
            for plain in self.dense_layers():
                state = plain(state)
            return state
        state = state.clone()
        groups = self._groups(state)
        for layer in self._stack:
            layer.update(groups)
        return state

    def dense_layers(self) -> list[DenseLayer]:
        """The weights as those of a plain transformer, in which every column attends to all."""
        rows = torch.eye(self.width, dtype=self.dtype, device=self.device)  # type: ignore[arg-type]
        return [layer.dense({group: rows[self.rows[group]] for group in self.columns}) for layer in self._stack]

    def run(
        self,
        programs: Sequence[Any],
        *,
        inputs: Sequence[bytes | BinaryIO] | None = None,
        max_steps: int = DEFAULT_STEPS,
        halting: HaltingRule | None = None,
    ) -> list[Snapshot]:
        """Run a batch of programs at once, and return the last snapshot of each.

        Args:
            programs: What `load_program` returns. For SUBLEQ, a list of integers also serves.
            inputs: The characters that each program may read.
            max_steps: Where to stop a program that has not halted.
            halting: A rule that may stop programs sooner.
        """
        last: dict[int, Snapshot] = {}
        for snapshots in self.trace(programs, inputs=inputs, max_steps=max_steps, halting=halting):
            last |= snapshots
        return list(last.values())

    def predict_step(self, batch: Sequence[Any]) -> list[Snapshot]:
        return self.run(batch)

    @torch.inference_mode()
    def trace(
        self,
        programs: Sequence[Any],
        *,
        inputs: Sequence[bytes | BinaryIO] | None = None,
        max_steps: int = DEFAULT_STEPS,
        halting: HaltingRule | None = None,
    ) -> Iterator[dict[int, Snapshot]]:
        """As `run`, but yield at the start and after every step: the programs that took it, by their index."""
        check_range("max_steps", max_steps, 1, MAX_LOOPS)
        inputs = [b""] * len(programs) if inputs is None else inputs
        if not isinstance(programs, list | tuple) or hasattr(programs, "_fields"):
            raise UsageError("A machine runs a list of programs. For one, write run([program]).")
        if len(inputs) != len(programs) or isinstance(inputs, bytes | str):
            raise UsageError(f"inputs must be a list with one entry for each of the {len(programs)} programs.")
        if not programs:
            return
        loaded = [self._load(program) for program in programs]
        loop = self._loop(loaded, [io.BytesIO(each) if isinstance(each, bytes) else each for each in inputs])
        now = {i: Snapshot(0, 0, False, None, b"", loop.start[i], each) for i, each in enumerate(loaded)}
        yield now
        for running, state, doubt in loop.states(ProgramHalting(max_steps, halting)):
            outcomes = zip(running.tolist(), state.hidden, state.outputs[:, 0].tolist(), doubt.tolist(), strict=True)
            # A copy for a program that stops, or it would keep this step of the whole batch alive.
            now = {
                index: _advance(now[index], hidden.clone() if doubt == -torch.inf else hidden, *outputs)
                for index, hidden, outputs, doubt in outcomes
            }
            yield now

    def _loop(self, loaded: Sequence[Loaded], sources: Sequence[BinaryIO]) -> Loop:
        lengths = torch.tensor([self.columns[MEMORY].start + each.columns for each in loaded])
        start = torch.zeros(len(loaded), int(lengths.max()), self.width, dtype=torch.float64)
        for group, columns in self._groups(start).items():
            columns[..., self.rows[group]] = 1
            columns[..., self.rows["one"]] = float(group != SINK)
        for each, state in zip(loaded, start, strict=True):
            each.fill(state)
        start = start.to(self.device, self.dtype)  # type: ignore[arg-type]
        present = (torch.arange(start.shape[1]) < lengths.unsqueeze(1)).to(self.device)

        def step(state: Tensor, running: Tensor) -> Tensor:
            self._pass_input(state, running, sources)
            return self(state)

        answer = start[..., self.rows[SCRATCHPAD].start] == 1
        return Loop(step, self._read_out, start, start, present, answer)

    def _read_out(self, state: Tensor) -> Tensor:
        """(program, 1, 3): `pc`, the fault flag, and the byte printed."""
        fault = state[:, self.columns[SCRATCHPAD], self.rows["fault"]].sum(dim=(1, 2))
        return torch.stack([self._pc(state).double(), fault, self._printed(state)], dim=-1).unsqueeze(1)

    def _pc(self, state: Tensor) -> Tensor:
        return from_bits(state[:, self.columns[SCRATCHPAD].start, self.rows["pc"]])

    def _groups(self, state: Tensor) -> dict[str, Tensor]:
        return {group: state[:, columns] for group, columns in self.columns.items()}


def _advance(before: Snapshot, state: Tensor, pc: float, fault: float, printed: float) -> Snapshot:
    loaded, step = before._loaded, before.steps + 1
    if fault != 0:
        why = f"{loaded.name}, step {step}: {loaded.explain_fault(before.pc, before.state, state)}"
        return Snapshot(before.steps, before.pc, False, why, before.output, before.state.clone(), loaded)
    complaint = loaded.explain_halt(before.pc, int(pc)) if pc < 0 else None
    error = complaint and f"{loaded.name}, step {step}: {complaint}"
    output = before.output if printed < 0 else before.output + bytes([int(printed)])
    return Snapshot(step, int(pc), pc < 0 and not error, error, output, state, loaded)
