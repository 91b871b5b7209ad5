"""What users call on both computers: a forward pass, which is one instruction, and running programs to their end."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from icl_lightning import HaltingRule, UsageError, check_range
from icl_lightning.families.computer import DEFAULT_STEPS, MAX_STEPS
from icl_lightning.families.computer.circuit import Circuit
from icl_lightning.families.computer.running import Loaded, Process, Snapshot, evaluator, execute

_STEPS_AT_ONCE = 1024  # Between reports of progress.


class Machine(Circuit, ABC):
    """A transformer with fixed weights, one forward pass of which is one instruction of every program in a batch."""

    _handles: tuple[RemovableHandle, ...] = ()

    @abstractmethod
    def _load(self, program: Any) -> Loaded:
        """Check that a program fits this machine, and lay it out."""

    def forward(self, state: Tensor) -> Tensor:
        """One step, from a state (program, column, row) to the next. Rows that are left off count as zeros."""
        return evaluator(self)(state)

    @torch.inference_mode()
    def run(
        self,
        programs: Sequence[Any],
        *,
        inputs: Sequence[bytes | BinaryIO] | None = None,
        max_steps: int = DEFAULT_STEPS,
        halting: HaltingRule | None = None,
        outputs: Sequence[BinaryIO] | None = None,
        progress: Callable[[int], object] | None = None,
    ) -> list[Snapshot]:
        """Run a batch of programs, and return the last snapshot of each.

        Args:
            programs: What `load_program` returns. For SUBLEQ, a list of integers also serves.
            inputs: The characters that each program may read.
            max_steps: Where to stop a program that has not halted.
            halting: A rule that may stop programs sooner.
            outputs: Files that get each program's characters as it prints them.
            progress: Called now and then, and before any input is read, with the steps of all programs so far.
        """
        processes = self._start(programs, inputs, outputs, max_steps)
        for _ in execute(self, processes, halting, _STEPS_AT_ONCE, self._watched()):
            if progress is not None:
                progress(sum(process.steps for process in processes))
        return [process.snapshot() for process in processes]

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
        outputs: Sequence[BinaryIO] | None = None,
    ) -> Iterator[dict[int, Snapshot]]:
        """As `run`, but yield at the start and after every step: the programs that took it, by their index."""
        for moved in execute(self, self._start(programs, inputs, outputs, max_steps), halting, 1, self._watched()):
            yield {index: process.snapshot() for index, process in moved.items()}

    def _start(self, programs: Sequence[Any], inputs: Any, outputs: Any, max_steps: int) -> list[Process]:
        check_range("max_steps", max_steps, 1, MAX_STEPS)
        if not isinstance(programs, list | tuple) or hasattr(programs, "_fields"):
            raise UsageError("A machine runs a list of programs. For one, write run([program]).")
        streams = _one_each("inputs", inputs, b"", len(programs)), _one_each("outputs", outputs, None, len(programs))
        self.check_precision()
        loaded = [self._load(program) for program in programs]
        blank, processes = self.blank_state(max((program.columns for program in loaded), default=0)), []
        for program, source, sink in zip(loaded, *streams, strict=True):
            program.fill(state := blank.clone())
            source = io.BytesIO(source) if isinstance(source, bytes) else source
            processes.append(Process(program, state.to(self.device), source, sink, max_steps))
        return processes

    def register_forward_hook(self, *arguments: Any, **options: Any) -> RemovableHandle:
        self._handles += (super().register_forward_hook(*arguments, **options),)
        return self._handles[-1]

    def register_forward_pre_hook(self, *arguments: Any, **options: Any) -> RemovableHandle:
        self._handles += (super().register_forward_pre_hook(*arguments, **options),)
        return self._handles[-1]

    def _watched(self) -> bool:
        """Whether a hook or a subclass must see every step, so that no evaluator may go round `forward`."""
        hooked = any(handle.id in (handle.hooks_dict_ref() or ()) for handle in self._handles)
        return hooked or type(self).forward is not Machine.forward


def _one_each(name: str, values: object, default: object, programs: int) -> Sequence[Any]:
    if values is None:
        return [default] * programs
    if not isinstance(values, Sequence) or isinstance(values, bytes | str) or len(values) != programs:
        raise UsageError(f"{name} must be a list with one entry for each of the {programs} programs.")
    return values
