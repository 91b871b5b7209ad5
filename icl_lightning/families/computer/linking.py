"""Laying a FLEQ program out in memory: an address for each instruction and each value, and a check of every shape.

An address holds a scalar, a vector or a matrix, in one memory column for each of its own. An instruction takes three
columns, which hold its addresses a, b and c, so that the pointer block can add to them like to any other operand.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from icl_lightning import UsageError, blaming
from icl_lightning.families.computer import MAX_COLUMNS
from icl_lightning.families.computer.blocks import FunctionBlock, Shape
from icl_lightning.families.computer.fleq_language import FleqProgram, Instruction, Variable
from icl_lightning.families.computer.text import as_table, brief, is_number, unknown

POINTERS, NOTHING = "(pointers)", "(nothing)"
"""The function of `advance` and `rewind`, and that of a bare jump. No program can spell them."""

HALT, FAIL = -1, -2

Addresses = tuple[int, int, int]


class Code(NamedTuple):
    """An instruction as the machine holds it."""

    pointers: Addresses
    function: str = NOTHING
    flag: int = 0
    target: int = HALT


class Layout:
    """Instructions from address 0, then the variables and constants, then the operands of the pointer block."""

    def __init__(self, program: FleqProgram, blocks: Mapping[str, FunctionBlock], size: int) -> None:
        self.program, self.blocks, self.size = program, blocks, size
        self.variables: dict[str, Variable] = {}
        self.addresses: dict[str, int] = {}
        self.code: dict[int, Code] = {}
        self._spares: dict[Addresses, int] = {}
        self._free = len(program.instructions)
        for name, variable in program.variables.items():
            with blaming(program.name):
                self._place(name, variable)
        self._place(NOTHING, Variable("scalar", np.zeros((1, 1, 1))))

        # Lines that move pointers come last, as they need the addresses in the lines that they change.
        for pc, instruction in sorted(enumerate(program.instructions), key=lambda numbered: bool(numbered[1].moves)):
            with blaming(f"{program.name}, line {instruction.line}"):
                self.code[pc] = self._link(instruction)
        self.code = dict(sorted(self.code.items()))
        for name, line in program.shown.items():
            with blaming(f"{program.name}, line {line}"):
                self._operand(name)

        self.spans: dict[str, slice] = {}
        self.columns = 3 * len(self.code)
        for name, variable in self.variables.items():
            count, _, width = variable.values.shape
            self.spans[name] = slice(self.columns, self.columns + count * width)
            self.columns += count * width
        if self.columns > MAX_COLUMNS:
            raise UsageError(f"{program.name} needs {self.columns} columns, past the limit of {MAX_COLUMNS}.")

    def _place(self, name: str, variable: Variable) -> None:
        count, rows, columns = variable.values.shape
        if max(rows, columns) > self.size:
            raise UsageError(f"{name} is {rows} x {columns}, but the machine's size is {self.size}.")
        self.variables[name], self.addresses[name] = variable, self._free
        self._free += count + variable.is_list  # A pointer that leaves a list finds nothing, and raises the fault flag.

    def _operand(self, word: str) -> Shape:
        if word not in self.variables:
            if not is_number(word):
                raise unknown("variable", word, [name for name in self.variables if name.isidentifier()])
            self._place(word, Variable("scalar", as_table(word)[None]))
        _, rows, columns = self.variables[word].values.shape
        return rows, columns

    def _link(self, instruction: Instruction) -> Code:
        if instruction.moves:
            code = Code(self._move(instruction), POINTERS)
        elif instruction.function:
            code = self._call(instruction)
        else:
            code = Code((self.addresses[NOTHING],) * 3)
        if self._operand(instruction.flag) != (1, 1) or self.variables[instruction.flag].is_list:
            raise UsageError(f"a jump depends on one scalar, which {brief(instruction.flag)} is not.")
        target = FAIL if instruction.failure_message else self.program.labels.get(instruction.target, HALT)
        return code._replace(flag=self.addresses[instruction.flag], target=target)

    def _call(self, instruction: Instruction) -> Code:
        result, operands = instruction.result, instruction.operands
        function = instruction.function if instruction.function in self.blocks else instruction.function.lower()
        if function not in self.blocks:
            raise unknown("function", instruction.function, self.blocks.keys() - {POINTERS})
        block = self.blocks[function]
        if len(operands) != block.operands:
            raise UsageError(
                f"{function} takes {('one operand', 'two operands')[block.operands - 1]}, but got {len(operands)}."
            )
        shapes = [self._operand(word) for word in operands]
        given = " and ".join(
            f"{word} ({rows} x {columns})" for word, (rows, columns) in zip(operands, shapes, strict=True)
        )
        with blaming(f"{function} of {given}"):
            rows, columns = block.shape(*shapes)
        if result not in self.variables:
            kind = "matrix" if columns > 1 else "vector" if rows > 1 else "scalar"
            self._place(result, Variable(kind, np.zeros((1, rows, columns))))
        if (held := self._operand(result)) != (rows, columns):
            raise UsageError(f"{result} is {held[0]} x {held[1]}, but {function} of {given} is {rows} x {columns}.")
        return Code((self.addresses[operands[0]], self.addresses[operands[-1]], self.addresses[result]), function)

    def _move(self, instruction: Instruction) -> Addresses:
        """`advance` adds ones to an instruction. `rewind` overwrites it with a spare copy, plus zeros."""
        pc = self.program.labels[instruction.moves]
        moved = self.program.instructions[pc]
        names = dict(zip("ab", moved.operands, strict=False)) | {"c": moved.result}
        lists = [field for field, name in names.items() if name and self.variables[name].is_list]
        if not lists:
            raise UsageError(f"the instruction at {brief(instruction.moves)} names no list of scalars or vectors.")
        for field in set(instruction.advances) - set(lists):
            raise UsageError(f"{instruction.moves}.{field} is not a list. Its lists are at: {', '.join(lists)}.")
        a, b, c = (instruction.advances.count(field) for field in "abc")
        return pc if instruction.advances else self._spare(self.code[pc].pointers), self._spare((a, b, c)), pc

    def _spare(self, pointers: Addresses) -> int:
        if pointers not in self._spares:
            self._spares[pointers], self.code[self._free] = self._free, Code(pointers)
            self._free += 1
        return self._spares[pointers]
