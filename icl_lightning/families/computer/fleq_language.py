"""FLEQ programs as text: data, then instructions `c = f a b`, each of which may end in a jump.

vectors xs = 1 2; 3 4; 5 6
vector total[xs.rows] = zeros
scalar left = xs.count
next: total = add total xs    # A list stands for its first element...
      advance next.b          # ...until its address in that instruction is moved on.
      left = subtract left 1  if left <= 0 goto halt
      goto next
"""

import random
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from icl_lightning import UsageError, blaming
from icl_lightning.families.computer import MAX_COLUMNS, MAX_SIZE, MIN_SIZE
from icl_lightning.families.computer.text import NAME, as_table, brief, is_number, numbered_lines, unknown

# A variable's values are (count, rows, columns). These are the axes that each kind lets be longer than 1.
_AXES = {"scalar": (), "vector": (1,), "matrix": (1, 2), "scalars": (0,), "vectors": (0, 1)}
_AXIS_NAMES = ["count", "rows", "columns"]
_FILLERS = ("zeros", "ones", "identity", "random")
_ALWAYS, _NEVER = "-1", "1"  # Constants, as the flags of instructions that always or never jump.


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text.replace("NAME", NAME), re.IGNORECASE)


_DECLARATION = _pattern(rf"({'|'.join(_AXES)}) (NAME) ?(?:\[([^]]*)\])? ?=(.*)")
_LABEL = _pattern(r"(NAME) ?: ?(.*)")
_JUMP = _pattern(r"(?:^| )(?:if (\S+?) ?<= ?0 )?goto (NAME)$")
_CALL = _pattern(r"(NAME) ?= ?(NAME)(?: ?\((.*)\)| (.*))")
_ADDRESS = _pattern(r"(NAME)\.([abc])")


class Variable(NamedTuple):
    """Values (count, rows, columns) of one of the kinds in `_AXES`."""

    kind: str
    values: np.ndarray

    @property
    def is_list(self) -> bool:
        return 0 in _AXES[self.kind]

    def plain(self, values: np.ndarray) -> Any:
        """Values of this variable's shape, as a number or as nested lists."""
        return values.reshape([values.shape[axis] for axis in _AXES[self.kind]]).tolist()


class Instruction(NamedTuple):
    """One line. It has a `function` with its result, or else may `move` some addresses of a labelled instruction."""

    line: int
    text: str
    result: str = ""
    function: str = ""
    operands: tuple[str, ...] = ()
    moves: str = ""  # The label.
    advances: str = ""  # Some of "abc". With none, the addresses are rewound.
    flag: str = _NEVER
    target: str = "halt"
    failure_message: str = ""


class FleqProgram(NamedTuple):
    """A parsed program. Its functions and shapes are checked by the machine that loads it, which has the blocks."""

    name: str
    variables: dict[str, Variable]
    instructions: list[Instruction]
    labels: dict[str, int]
    shown: dict[str, int]

    def default_size(self) -> int:
        return max([MIN_SIZE, *(max(variable.values.shape[1:]) for variable in self.variables.values())])


def parse(name: str, text: str, data: Mapping[str, Any]) -> FleqProgram:
    """`data` replaces the values of some variables."""
    program, columns = FleqProgram(name, {}, [], {}, {}), 0
    for number, line in numbered_lines(text):
        code = " ".join(re.sub(r'("[^"]*")|#.*', r"\1", line).split())
        with blaming(f"{name}, line {number}"):
            if declaration := _DECLARATION.fullmatch(code):
                count, _, width = _declare(program.variables, data, *declaration.groups()).values.shape
                columns += count * width
            elif code:
                _statement(program, number, code)
            if columns + 3 * len(program.instructions) > MAX_COLUMNS:
                raise UsageError(f"the program and its data are past the limit of {MAX_COLUMNS} columns.")
    if not program.instructions:
        raise UsageError(f"{name} has no instructions.")
    with blaming(name):
        for variable in data.keys() - program.variables.keys():
            raise unknown("data", variable, program.variables)
    for instruction in program.instructions:
        with blaming(f"{name}, line {instruction.line}"):
            if instruction.target not in program.labels and instruction.target != "halt":
                raise unknown("label", instruction.target, program.labels)
            if instruction.moves and instruction.moves not in program.labels:
                raise unknown("label", instruction.moves, program.labels)
    last = program.instructions[-1]
    if last.flag != _ALWAYS or len(program.instructions) in program.labels.values():
        program.instructions.append(Instruction(last.line, "halt", flag=_ALWAYS))
    return program


def _statement(program: FleqProgram, line: int, code: str) -> None:
    if labelled := _LABEL.fullmatch(code):
        label, code = labelled.groups()
        if label in program.labels or label.lower() == "halt":
            raise UsageError(f"the label {brief(label)} is taken.")
        program.labels[label] = len(program.instructions)
    keyword, _, rest = code.partition(" ")
    if keyword.lower() == "show" and "=" not in rest:
        program.shown.update(dict.fromkeys(_words(rest), line))
    elif code:
        program.instructions.append(_instruction(line, code))


def _instruction(line: int, code: str) -> Instruction:
    instruction = Instruction(line, code)
    if code.lower() == "halt":
        return instruction._replace(flag=_ALWAYS)
    if failure := re.fullmatch(r'fail "([^"]+)"', code, re.IGNORECASE):
        return instruction._replace(flag=_ALWAYS, failure_message=failure[1])
    if jump := _JUMP.search(code):
        target = "halt" if jump[2].lower() == "halt" else jump[2]
        instruction, code = instruction._replace(flag=jump[1] or _ALWAYS, target=target), code[: jump.start()]
    if not code:
        return instruction
    if call := _CALL.fullmatch(code):
        return instruction._replace(result=call[1], function=call[2], operands=tuple(_words(call[3] or call[4] or "")))
    keyword, *words = _words(code) or [""]
    if keyword.lower() == "rewind" and len(words) == 1:
        return instruction._replace(moves=words[0])
    if keyword.lower() == "advance":
        addresses = [address for word in words if (address := _ADDRESS.fullmatch(word))]
        if len(addresses) < len(words) or len({address[1] for address in addresses}) != 1:
            raise UsageError("advance takes addresses of one instruction, such as: advance next.a next.c")
        operands = "".join(address[2].lower() for address in addresses)
        return instruction._replace(moves=addresses[0][1], advances=operands)
    raise UsageError(
        f"{brief(code)} is not a statement. Write one such as 'vector v = 1 2', 'c = add a b' or 'if c <= 0 goto end'."
    )


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _declare(
    variables: dict[str, Variable], data: Mapping[str, Any], kind: str, name: str, sizes: str | None, text: str
) -> Variable:
    kind, text = kind.lower(), text.strip()
    if name in variables:
        raise UsageError(f"{brief(name)} is already declared.")
    axes, stated = _AXES[kind], _words(sizes or "")
    filled = name not in data and text.lower() in _FILLERS
    if (stated or filled) and len(stated) != len(axes):
        wanted = ", ".join(_AXIS_NAMES[axis] for axis in axes)
        raise UsageError(f"the sizes of {name} must be given as [{wanted}]." if axes else "a scalar has no sizes.")
    with blaming(f"the data for {name}" if name in data else name):
        if filled:
            table = _fill(text.lower(), name, [_size(word, variables) for word in stated])
        elif name not in data and re.fullmatch(rf"{NAME}\.\w+", text):
            table = as_table(_size(text, variables))
        else:
            table = as_table(data.get(name, text))
        if len(axes) < 2 and table.size != (max(table.shape) if axes else 1):
            wanted = "one row or one column of numbers" if axes else "one number"
            raise UsageError(f"{wanted} is needed, but got {table.shape[0]} x {table.shape[1]}.")
        lengths = dict(zip(axes, table.shape if len(axes) == 2 else [table.size], strict=False))
        values = table.reshape([lengths.get(axis, 1) for axis in range(3)])
        if max(values.shape[1:]) > MAX_SIZE:
            raise UsageError(f"{values.shape[1]} x {values.shape[2]} is past the limit of {MAX_SIZE} x {MAX_SIZE}.")
        variables[name] = Variable(kind, values)
        for axis, word in zip(axes, stated, strict=False):
            if (size := _size(word, variables)) != values.shape[axis]:
                raise UsageError(f"{name}.{_AXIS_NAMES[axis]} is {values.shape[axis]}, but must be {size} ({word}).")
    return variables[name]


def _size(word: str, variables: Mapping[str, Variable]) -> int:
    """A number, a scalar's value, or a variable's `.count`, `.rows` or `.columns`."""
    name, _, axis = word.partition(".")
    if is_number(word):
        size = as_table(word).item()
    elif name not in variables:
        raise unknown("variable", name, variables)
    elif axis.lower() in _AXIS_NAMES:
        size = variables[name].values.shape[_AXIS_NAMES.index(axis.lower())]
    elif not axis and variables[name].kind == "scalar":
        size = variables[name].values.item()
    else:
        raise UsageError(f"{brief(word)} is not a size. Write {name}.count, {name}.rows or {name}.columns.")
    if size % 1 or not 1 <= size <= MAX_COLUMNS:
        raise UsageError(f"a size is a whole number from 1 to {MAX_COLUMNS}, but {word} is {size:g}.")
    return int(size)


def _fill(filler: str, name: str, sizes: list[int]) -> np.ndarray:
    rows, columns = [*sizes, 1, 1][:2]
    if columns > MAX_SIZE:
        raise UsageError(f"{rows} x {columns} is past the limit of {MAX_SIZE} x {MAX_SIZE}.")
    if filler == "random":
        rng = random.Random(name)  # Python promises that this stream never changes.
        return np.array([[2 * rng.random() - 1 for _ in range(columns)] for _ in range(rows)])
    return np.eye(rows, columns) if filler == "identity" else np.full((rows, columns), float(filler == "ones"))
