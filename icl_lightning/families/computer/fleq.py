"""The FLEQ machine: `mem[c] = f(mem[a], mem[b])`, and jump unless `mem[flag]` is positive, for matrices of reals."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from einops import rearrange, repeat
from torch import Tensor

from icl_lightning import UsageError, check_range
from icl_lightning.families.computer import DEFAULT_LARGEST, MAX_COLUMNS, MAX_SIZE, MAX_VALUE, MIN_SIZE
from icl_lightning.families.computer.blocks import (
    ANCHOR,
    BLOCK_LAYERS,
    ENTRIES,
    Area,
    FunctionBlock,
    Pointers,
    others,
    standard_blocks,
)
from icl_lightning.families.computer.fleq_language import FleqProgram
from icl_lightning.families.computer.linking import FAIL, NOTHING, POINTERS, Layout
from icl_lightning.families.computer.machine import Machine
from icl_lightning.families.computer.running import Loaded
from icl_lightning.families.computer.text import NAME, number_text
from icl_lightning.families.computer.wiring import BIG, MEMORY, SCRATCHPAD, TEMPERATURE, Wiring, from_bits, to_bits

_ADDRESS_BITS = MAX_COLUMNS.bit_length() + 1  # With room for the gap after each list, and for a sign.
_ZERO = 2.0**-40  # A flag up to this counts as 0, since a read is never quite exact.


def _wire(size: int, blocks: Mapping[str, FunctionBlock], temperature: float) -> Wiring:
    """Bits that memory stores are 0 or 1, so that a column without them may hold zeros. Other bits are +1 or -1."""
    bits, functions = _ADDRESS_BITS, len(blocks) + 1
    wiring = Wiring(capacity=20 * bits + (8 * size + 8) * functions, scratchpad=size, temperature=temperature)
    wiring.group(ENTRIES, 0)
    wiring.group(ANCHOR, 0)
    one, field = wiring.one, wiring.field
    address, lane, live, value = field("address", bits), field("lane", size), field("live", size), field("value", size)
    pointer, stored = field("pointer", bits), [field("flag", bits), field("target", bits), field("function", functions)]
    field("row", size)
    pc, fault = field("pc", bits), field("fault", 3)
    no_cell, _, too_large = fault.split(1)

    def temporary(name: str, rows: int) -> Tensor:
        return field(name, rows, SCRATCHPAD)

    a, b, c, flag, target = (temporary(name, bits) for name in ("a", "b", "c", "flag address", "target address"))
    chosen, found, unused = temporary("chosen", functions), temporary("found", 1), temporary("unused", size)
    mem_a, mem_b, mem_c, result = (temporary(name, size + bits) for name in ("mem[a]", "mem[b]", "mem[c]", "result"))
    has, following = temporary("has", size), temporary("pc + 1", bits)
    mem_flag, positive, jump = (temporary(name, 1) for name in ("mem[flag]", "positive", "jump"))

    # A column scores `bits + 2` if its address and lane match the query's.
    place = torch.cat([address, lane])
    only_lane = torch.eye(size, dtype=one.dtype).unsqueeze(-1) * one

    def query(signed_address: Tensor, wanted_lane: Tensor = lane) -> Tensor:
        return torch.cat([signed_address, 2 * wanted_lane])

    def read(layer: str, queries: list[Tensor], what: Tensor, into: list[Tensor]) -> None:
        wiring.site(layer).match(torch.stack(queries), place, bits + 2, what, torch.stack(into), MEMORY)

    # Every lane fetches the whole instruction, and so takes the same decisions as the others.
    read("fetch", [query(pc, only_lane[index]) for index in range(3)], pointer, [a, b, c])
    read("fetch", [query(pc, only_lane[0])], torch.cat(stored), [torch.cat([flag, target, chosen])])
    wiring.site("fetch").round(torch.cat([a, b, c, flag, target, chosen]), low=0)
    wiring.site("fetch").clear(fault)

    # A lane that an operand does not have reads the sink, which pads the operand with zeros.
    into = [torch.cat([mem_a, found, 0 * has]), torch.cat([mem_b, found, 0 * has]), torch.cat([mem_c, found, has])]
    read("read", [query(2 * address - one) for address in (a, b, c)], torch.cat([value, pointer, one, live]), into)
    wiring.site("read").relu(2.5 * one - found - BIG * others(lane)[:1], into=no_cell)
    wiring.site("read").relu(one - 2 * has, into=unused)

    for layer in BLOCK_LAYERS:
        wiring.site(layer)
    for (name, block), idle in zip(blocks.items(), others(chosen).split(1), strict=False):
        part, masked = (slice(size, None), idle) if name == POINTERS else (slice(size), idle + unused)
        area = Area(wiring, name, len(result[part]), idle)
        for operand, own in [(mem_a, area.a), (mem_b, area.b)][: block.operands]:
            wiring.site("read").add(operand[part], into=own, unless=idle)
        block.wire(area)
        wiring.site("select").add(area.out, into=result[part], unless=masked)

    written, cell = torch.cat([2 * c - one, lane]), torch.cat([value, pointer])
    wiring.site("write", MEMORY).match(query(address), written, bits + 2, value=result - mem_c, into=cell)
    wiring.site("write").relu(torch.cat([result[:size], -result[:size]]) - MAX_VALUE * one, into=too_large)
    wiring.site("write").sum_bits((pc + one) / 2, 1, into=following)

    # A step function of a real number: so steep a ramp that no float lies on it.
    read("flag", [query(2 * flag - one, only_lane[0])], value[:1], [mem_flag])
    wiring.site("flag").relu(2.0**100 * (mem_flag - _ZERO * one), into=positive)
    wiring.site("decide").relu(one - positive, into=jump)
    wiring.site("branch").choose(following, 2 * target - one, when=jump, into=pc)

    wiring.site("round").round(pc)
    wiring.site("round", MEMORY).round(pointer, low=0)
    wiring.clear_temporary("round")
    return wiring


class FleqMachine(Machine):
    """A transformer that runs any FLEQ program whose operands and functions it has room for.

    Args:
        size: The most rows and columns of an operand.
        blocks: Functions by name, laid over the standard ones. `None` removes one.
        largest: The largest product, and operand of `inverse`, `sqrt` and `rsqrt`. Products' errors grow with it.
        temperature: The factor on attention scores, lambda. The higher, the sharper.
        dense: Evaluate every head on every pair of columns. The result is the same, and much slower.
    """

    def __init__(
        self,
        *,
        size: int = 8,
        blocks: Mapping[str, FunctionBlock | None] | None = None,
        largest: float = DEFAULT_LARGEST,
        temperature: float = TEMPERATURE,
        dense: bool = False,
    ) -> None:
        check_range("size", size, MIN_SIZE, MAX_SIZE)
        for name, block in (blocks or {}).items():
            if not re.fullmatch(NAME, name) or not (block is None or isinstance(block, FunctionBlock)):
                raise UsageError(f"blocks maps names such as 'tanh' to instances of FunctionBlock, unlike at {name!r}.")
        every = {**standard_blocks(largest), **(blocks or {}), POINTERS: Pointers()}
        kept = {name: block for name, block in every.items() if block is not None}
        super().__init__(_wire(size, kept, temperature), torch.float64, dense)
        self.size, self.blocks = size, kept

    def _load(self, program: Any) -> Loaded:
        if not isinstance(program, FleqProgram):
            raise UsageError("A FLEQ machine runs FLEQ programs from load_program, whose files end in .fleq.")
        return _Linked(self, Layout(program, self.blocks, self.size))


class _Linked(Loaded):
    machine: FleqMachine

    def __init__(self, machine: FleqMachine, layout: Layout) -> None:
        self.machine, self.layout, self.program = machine, layout, layout.program
        self.name, self.columns = layout.program.name, layout.columns

    def fill(self, state: Tensor) -> None:
        machine, layout, rows = self.machine, self.layout, self.machine.rows
        one_hot = torch.eye(machine.size)
        state[machine.columns[SCRATCHPAD], rows["lane"]] = one_hot
        if ENTRIES in machine.columns:
            state[machine.columns[ENTRIES], rows["row"]] = repeat(one_hot, "i f -> (i j) f", j=machine.size)
            state[machine.columns[ENTRIES], rows["lane"]] = repeat(one_hot, "j f -> (i j) f", i=machine.size)

        memory = state[machine.columns[MEMORY]][: self.columns]
        places = [(address, lane) for address in layout.code for lane in range(3)]
        code, functions = memory[: len(places)], [*machine.blocks, NOTHING]
        fields = [
            (pointer, linked.flag, linked.target) for linked in layout.code.values() for pointer in linked.pointers
        ]
        for name, numbers in zip(("pointer", "flag", "target"), torch.tensor(fields).T, strict=True):
            code[:, rows[name]] = to_bits(numbers, _ADDRESS_BITS) > 0
        chosen = [functions.index(linked.function) for linked in layout.code.values()]
        code[::3, rows["function"]] = torch.eye(len(functions))[chosen]

        cells = memory.numpy()
        for name, (_, values) in layout.variables.items():
            count, height, width = values.shape
            places += [(layout.addresses[name] + index, lane) for index in range(count) for lane in range(width)]
            own = cells[layout.spans[name]]
            own[:, rows["value"]][:, :height] = rearrange(values, "count row lane -> (count lane) row")
            own[:, rows["live"]][:, :height] = 1
        addresses, lanes = torch.tensor(places).T
        memory[:, rows["address"]], memory[:, rows["lane"]] = to_bits(addresses, _ADDRESS_BITS), one_hot[lanes]

    def _values(self, name: str, state: Tensor) -> np.ndarray:
        count, height, _ = self.layout.variables[name].values.shape
        columns = state[self.machine.columns[MEMORY]][self.layout.spans[name], self.machine.rows["value"]]
        return rearrange(columns[:, :height].cpu().numpy(), "(count lane) row -> count row lane", count=count)

    def memory(self, state: Tensor) -> dict[str, Any]:
        variables = self.layout.variables.items()
        return {
            name: variable.plain(self._values(name, state)) for name, variable in variables if re.fullmatch(NAME, name)
        }

    def results(self, state: Tensor) -> dict[str, Any]:
        return {name: self.layout.variables[name].plain(self._values(name, state)) for name in self.program.shown}

    def explain_fault(self, pc: int, before: Tensor, after: Tensor) -> str:
        if pc >= len(self.program.instructions):
            return f"there is no instruction at address {pc}."
        instruction, function = self.program.instructions[pc], self.layout.code[pc].function
        no_cell, out_of_range, _ = after[self.machine.columns[SCRATCHPAD], self.machine.rows["fault"]].sum(dim=0)
        if no_cell > 0:
            why = "an address is outside memory, as it is once it has been advanced past the end of its list"
        elif out_of_range > 0 and function in self.machine.blocks:
            why = f"{function} is out of range: {self.machine.blocks[function].limits}"
        else:
            why = f"the result is past the limit of {MAX_VALUE:g}"
        return f"in '{instruction.text}' on line {instruction.line}, {why}."

    def explain_halt(self, pc: int, next_pc: int) -> str | None:
        return self.program.instructions[pc].failure_message if next_pc == FAIL else None

    def describe(self, pc: int, before: Tensor, after: Tensor) -> str:
        instruction = self.program.instructions[pc]
        said = f"line {instruction.line}: {instruction.text}"
        if not instruction.result:
            return said
        name, variable = instruction.result, self.layout.variables[instruction.result]
        c_column = before[self.machine.columns[MEMORY]][3 * list(self.layout.code).index(pc) + 2]
        index = from_bits(c_column[self.machine.rows["pointer"]] - 0.5) - self.layout.addresses[name]
        rows = self._values(name, after)[index]
        numbers = "; ".join(" ".join(map(number_text, row)) for row in (rows.T if rows.shape[1] == 1 else rows))
        return f"{said}: {f'{name}[{index}]' if variable.is_list else name} = {numbers}"

    def label_columns(self, visited: set[int]) -> list[tuple[str, bool]]:
        lines = {pc: f"line {instruction.line}" for pc, instruction in enumerate(self.program.instructions)}
        labels = [(label, True) for pc in self.layout.code for label in (lines.get(pc, ""), "", "")]
        for name, span in self.layout.spans.items():
            labels += [("" if name == NOTHING else name, False)] + [("", False)] * (span.stop - span.start - 1)
        return labels
