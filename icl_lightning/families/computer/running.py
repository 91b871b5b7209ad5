"""Programs under way, and the one loop that steps them, with the cheapest evaluator that gives the dense result."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count
from typing import TYPE_CHECKING, Any, BinaryIO

import torch
from torch import Tensor

from icl_lightning import HaltingRule, LoopState
from icl_lightning.families.computer.circuit import Circuit
from icl_lightning.families.computer.hard_attention import HardAttention, look_ups
from icl_lightning.families.computer.layers import MEMORY, SCRATCHPAD, dense_step
from icl_lightning.families.computer.sparse import Sparse
from icl_lightning.families.computer.wiring import from_bits

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Loaded(ABC):
    """One program as a machine holds it: how to write it into a state (column, row), and how to read that state."""

    machine: Circuit
    name: str
    columns: int

    @abstractmethod
    def fill(self, state: Tensor) -> None: ...

    def pass_input(self, state: Tensor, pc: int, source: BinaryIO) -> None:
        """Put a character into the state, if the instruction at `pc` is about to read one."""
        return None

    def take_output(self, state: Tensor) -> bytes:
        """The character that the last step printed, if any."""
        return b""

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


@dataclass(eq=False)  # Lightning cannot move a frozen one between devices.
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

    def describe(self, before: "Snapshot") -> str:
        """What the step from `before` to this snapshot did, in words."""
        return self._loaded.describe(before.pc, before.state, self.state)

    def plot(self, before: "Snapshot", visited: Collection[int] = ()) -> "Figure":
        """That step as a punchcard. In an image, only the addresses that ran, `visited`, tell code from data."""
        from icl_lightning.families.computer.punchcard import draw_step  # matplotlib is slow to import.

        title = f"Step {self.steps}, pc {before.pc}.  {self.describe(before)[:110]}"
        return draw_step(self._loaded.machine, before.state, self._loaded.label_columns({before.pc, *visited}), title)


@dataclass
class Process:
    """A program under way, with its input and output. Its state changes in place."""

    loaded: Loaded
    state: Tensor
    source: BinaryIO
    sink: BinaryIO | None
    max_steps: int
    steps: int = 0
    pc: int = 0
    error: str | None = None
    output: bytearray = field(default_factory=bytearray)
    hard: HardAttention | None = None

    @property
    def goes_on(self) -> bool:
        return self.pc >= 0 and not self.error and self.steps < self.max_steps

    def snapshot(self) -> Snapshot:
        halted = self.pc < 0 and not self.error
        return Snapshot(self.steps, self.pc, halted, self.error, bytes(self.output), self.state.clone(), self.loaded)

    def look_up(self, limit: int) -> bool:
        """Take up to `limit` steps by look-ups. Once they would not be exact, give them up and return False."""
        if self.hard and (steps := self.hard.advance(min(limit, self.max_steps - self.steps))):
            self._moved(steps)
            return True
        self.hard = None
        return False

    def accept(self, after: Tensor) -> None:
        """Take one step, to a state that an evaluator gave, unless that has the fault flag up."""
        machine = self.loaded.machine
        if after[machine.columns[SCRATCHPAD], machine.rows["fault"]].max().item() > 0:
            self._fail(self.steps + 1, self.loaded.explain_fault(self.pc, self.state, after))
        else:
            self.state.copy_(after)
            self._moved(1)

    def _moved(self, steps: int) -> None:
        machine, last_pc = self.loaded.machine, self.pc
        self.steps += steps
        self.pc = from_bits(self.state[machine.columns[SCRATCHPAD].start, machine.rows["pc"]])
        if reason := self.loaded.explain_halt(last_pc, self.pc):
            self._fail(self.steps, reason)
        if printed := self.loaded.take_output(self.state):
            self.output += printed
            if self.sink is not None:
                self.sink.write(printed)
                self.sink.flush()

    def _fail(self, step: int, reason: str) -> None:
        self.error = f"{self.loaded.name}, step {step}: {reason}"


def evaluator(circuit: Circuit, numpy: bool = False) -> Callable[[Tensor], Tensor]:
    """One step of a batch (program, column, row), with every column taking part."""
    return partial(dense_step, circuit.dense_layers()) if circuit.dense else Sparse(circuit, circuit.layers, numpy)


def execute(
    circuit: Circuit, processes: list[Process], halting: HaltingRule | None, at_once: int, watched: bool
) -> Iterator[dict[int, Process]]:
    """Yield the processes at the start, and after each round those that took part in it, by their index.

    In a round, each takes up to `at_once` steps by look-ups if it can, and the others take one step as a batch. If the
    circuit is `watched`, every step is a call of it.
    """
    running = dict(enumerate(processes))
    if not running:
        return
    on_cpu = circuit.device.type == "cpu"
    step = circuit if watched else evaluator(circuit, numpy=on_cpu and len(processes) == 1)
    if halting is not None:
        rule = _Rule(halting, processes)
    elif on_cpu and not watched and not circuit.dense:
        for process, hard in zip(processes, look_ups(circuit, [process.state for process in processes]), strict=True):
            process.hard = hard
    yield running

    for loop in count(1):
        for process in running.values():
            process.loaded.pass_input(process.state, process.pc, process.source)
        if batch := [process for process in running.values() if not process.look_up(at_once)]:
            before = torch.stack([process.state for process in batch])
            after = step(before)
            for process, state in zip(batch, after, strict=True):
                process.accept(state)
        yield running
        stopped = rule.stops(loop, list(running), before, after) if halting is not None else []
        running = {index: process for index, process in running.items() if process.goes_on and index not in stopped}
        if not running:
            return


class _Rule:
    """A trained model's halting rule, to which all of a program's state is its input, output and answer."""

    def __init__(self, rule: HaltingRule, processes: list[Process]) -> None:
        self.rule, self.start = rule, torch.stack([process.state for process in processes])
        programs = [process.loaded for process in processes]
        lengths = torch.tensor([program.machine.columns[MEMORY].start + program.columns for program in programs])
        self.present = (torch.arange(self.start.shape[1]) < lengths.unsqueeze(1)).to(self.start.device)
        self.caps = rule.max_loops(self.present.sum(dim=1), None)

    def stops(self, loop: int, indices: list[int], before: Tensor, after: Tensor) -> list[int]:
        """The programs that reach the rule's cap in this loop, or of which it has no doubt."""
        present = self.present[indices]
        doubt = self.rule.doubt(LoopState(loop, self.start[indices], present, present, before, after, after))
        stops = (doubt == -torch.inf) | (self.caps[indices] <= loop)
        return [index for index, stop in zip(indices, stops.tolist(), strict=True) if stop]
