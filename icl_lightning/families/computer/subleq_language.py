"""SUBLEQ programs: memory images, and assembly with labels.

loop: one count done    # count -= one, and jump to `done` unless that is positive.
      Z Z loop          # With `c` left out the next instruction follows, and `A` alone is `A A`.
done: Z Z -1
. one: 1  Z: 0  count: 5  text: "Hi" 0    # A dot starts a line of data.
"""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import index
from typing import Any, NamedTuple

from icl_lightning import UsageError, blaming, check_range
from icl_lightning.families.computer import DEFAULT_CELLS, MAX_BITS, MAX_CELLS, MIN_BITS
from icl_lightning.families.computer.text import NAME, as_table, brief, numbered_lines, plain_minus, unknown

_CHARACTER = r"'(?:\\.|[^'\\])'"
_TOKEN = re.compile(rf"""#.*|"(?:\\.|[^"\\])*"|{NAME}\s*:|;|\.|(?:{_CHARACTER}|[^\s,;#"'])+|["']""")
_TERM = re.compile(rf"([-+]?)(0[xX][0-9a-fA-F]+|[0-9]+|{NAME}|\?|{_CHARACTER})")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "0": "\0", "\\": "\\", '"': '"', "'": "'"}


class SubleqProgram(NamedTuple):
    """A memory image, with where each word came from, the cells to show, and those known to be instructions."""

    name: str
    words: list[int]
    origins: list[str]
    shown: dict[str, range]
    code: frozenset[int]

    def place(self, address: int) -> str:
        origin = self.origins[address] if address < len(self.origins) else ""
        return f"address {address} ({origin})" if origin else f"address {address}"

    def default_memory(self, bits: int) -> int:
        return min(max(DEFAULT_CELLS, 1 << (len(self.words) - 1).bit_length()), 2 ** (bits - 1))

    def check_fits(self, bits: int, memory: int) -> None:
        if len(self.words) > memory:
            raise UsageError(
                f"{self.name}, {self.place(memory)}: the program has {len(self.words)} words, "
                f"but memory has {memory} cells. {memory_advice(len(self.words) - 1, bits)}"
            )
        low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
        for address, word in enumerate(self.words):
            if not low <= word <= high:
                raise UsageError(
                    f"{self.name}, {self.place(address)}: {word} does not fit in {bits} bits ({low} to {high})."
                )


def check_machine(bits: int, memory: int | None) -> None:
    check_range("bits", bits, MIN_BITS, MAX_BITS)
    if memory is not None:
        check_range(f"With {bits} bits, memory", memory, 3, min(MAX_CELLS, 2 ** (bits - 1)))


def memory_advice(address: int, bits: int) -> str:
    """How to get a cell at an address that is outside memory."""
    if address < 0:
        return "No --memory holds a negative address."
    if address >= MAX_CELLS:
        return f"--memory is at most {MAX_CELLS}."
    cells, wider = 1 << address.bit_length(), address.bit_length() + 1
    return f"Try --memory {cells}{f' with --bits {wider}' if wider > bits else ''}."


def as_program(program: Any) -> SubleqProgram:
    """A program as it is, or from a sequence of integers."""
    if isinstance(program, SubleqProgram):
        return program
    try:
        return SubleqProgram("image", [index(word) for word in program], [], {}, frozenset())
    except TypeError:
        raise UsageError("A SUBLEQ machine runs SUBLEQ programs from load_program, or lists of integers.") from None


@dataclass
class _Segment:
    """Words from one label to the next, as numbers or as expressions, each with its origin."""

    labels: list[str] = field(default_factory=list)
    words: list[tuple[int | str | None, str]] = field(default_factory=list)  # None repeats the word before.
    is_data: bool = False
    is_text: bool = False


def assemble(name: str, text: str, data: Mapping[str, Any], esolang: bool = False) -> SubleqProgram:
    """An image, which is only numbers, or else assembly. `data` replaces the data at some labels.

    In the assembly of the Esolang wiki, `?` is the word's own address, not the next one, and data needs no dot.
    """
    if not esolang:
        _warn_if_esolang(name, text)
    shown: dict[str, str] = {}
    segments = _image(name, text) or _assembly(name, text, shown, esolang)
    by_label = {label: segment for segment in segments for label in segment.labels}
    for label, value in data.items():
        if label not in by_label or not by_label[label].is_data:
            with blaming(name):
                raise unknown("data", label, [label for label, segment in by_label.items() if segment.is_data])
        with blaming(f"The data for {label}"):
            _replace(by_label[label], value, f"the data for {label}")

    cells: dict[str, range] = {}
    code: set[int] = set()
    end = 0
    for segment in segments:
        span, end = range(end, end + len(segment.words)), end + len(segment.words)
        cells |= dict.fromkeys(segment.labels, span)
        code.update(() if segment.is_data else span)
    if not 0 < end <= MAX_CELLS:
        raise UsageError(f"{name} has {end} words, but a program has 1 to {MAX_CELLS}.")

    words: list[int] = []
    written = [pair for segment in segments for pair in segment.words]
    origins = [origin for _, origin in written]
    for word, origin in written:
        with blaming(f"{name}, {origin}"):
            words.append(words[-1] if word is None else _evaluate(word, cells, len(words) + (not esolang)))
    for label, origin in shown.items():
        with blaming(f"{name}, {origin}"):
            _look_up(label, cells)
    return SubleqProgram(name, words, origins, {label: cells[label] for label in shown}, frozenset(code))


def _image(name: str, text: str) -> list[_Segment]:
    segment = _Segment(is_data=True)
    for number, line in numbered_lines(text):
        for token in re.findall(r"[^\s,;\[\]{}]+", plain_minus(line.partition("#")[0])):
            if not re.fullmatch(r"[-+]?[0-9]+", token):
                # No label is defined, and so none can be meant: this is an image with a mistake in it.
                if segment.words and not re.search(r"^[^#\r\n]*([:?'\"]|(^|;)\s*\.|subleq)", text, re.M | re.I):
                    raise UsageError(f"{name}, line {number}: {brief(token)} is not a whole number, or a known label.")
                return []
            segment.words.append((token.removeprefix("+"), f"line {number}"))
            _check_length(len(segment.words), f"{name}, line {number}")
    for number, line in numbered_lines(text):
        if re.search(r"(^|,)\s*,\s*[-+0-9]", plain_minus(line.partition("#")[0])):
            message = f"{name}, line {number}: an empty cell takes no address. If it should hold zero, write 0."
            warnings.warn(message, stacklevel=4)
            break
    return [segment]


def _assembly(name: str, text: str, shown: dict[str, str], esolang: bool) -> list[_Segment]:
    segments, defined, length = [_Segment()], dict[str, str](), 0
    has_dots, falls_through = any("." in tokens for _, tokens in _statements(text)), True
    for origin, tokens in _statements(text):
        with blaming(f"{name}, {origin}"):
            if tokens[0].lower() == "show" and len(tokens) > 1:
                shown |= dict.fromkeys(tokens[1:], origin)
                continue
            first = next((place for place, token in enumerate(tokens) if not _is_label(token)), 0)
            is_data = tokens[first] == "."
            if is_data or tokens[first].lower() == "subleq":
                del tokens[first]
            elif esolang:
                is_data = _is_undotted_data(tokens, expects_code=has_dots or falls_through)
            words: Sequence[str | None] = tokens if is_data else _completed(tokens, "?+1" if esolang else "?")
            if _operands(tokens):
                falls_through = not is_data and words[-1] == "?+1"
            for token in words:
                label = token[:-1].strip() if token and _is_label(token) else None
                if segments[-1].words and (label or segments[-1].is_data != is_data):
                    segments.append(_Segment())
                segment = segments[-1]
                segment.is_data, before = is_data, len(segment.words)
                if label:
                    if label in defined:
                        raise UsageError(f"the label {brief(label)} is already on {defined[label]}.")
                    defined[label] = origin
                    segment.labels.append(label)
                elif token and len(token) > 1 and token.startswith('"'):
                    segment.is_text = True
                    segment.words += [(byte, origin) for byte in _unescape(token[1:-1])]
                else:
                    segment.words.append((token, origin))
                length += len(segment.words) - before
        _check_length(length, f"{name}, {origin}")
    return segments


def _statements(text: str) -> Iterator[tuple[str, list[str]]]:
    for number, line in numbered_lines(text):
        tokens: list[str] = []
        for token in [*_TOKEN.findall(line), ";"]:
            if token != ";" and not token.startswith("#"):
                tokens.append(token)
            elif tokens:
                yield f"line {number}", tokens
                tokens = []


def _is_label(token: str) -> bool:
    return bool(re.fullmatch(rf"{NAME}\s*:", token))


def _operands(tokens: list[str]) -> list[str]:
    return [token for token in tokens if not _is_label(token)]


def _is_undotted_data(tokens: list[str], expects_code: bool) -> bool:
    """Strings, or more words than an instruction has. A few numbers, as in `a:0 -1`, could be either."""
    operands = _operands(tokens)
    if len(operands) > 3 or any(operand.startswith('"') for operand in operands):
        return True
    return not expects_code and bool(operands) and all(re.match(r"\(?[-+]?[0-9']", operand) for operand in operands)


def _warn_if_esolang(name: str, text: str) -> None:
    """Instructions are three words apart, so here a jump to `?+1`, `?+4` or `?-2` lands inside one."""
    for origin, tokens in _statements(text) if "?" in text else ():
        operands = [operand for operand in _operands(tokens) if operand.lower() != "subleq"]
        if len(operands) == 3 and operands[0] != ".":
            offset = re.fullmatch(r"\(?\?([-+][0-9]{1,9})\)?", plain_minus(operands[2]))
            if offset and int(offset[1]) % 3 == 1:
                warnings.warn(
                    f"{name}, {origin}: {operands[2]} jumps into the middle of an instruction, as ? is the address of "
                    "the next word. If it should be the word's own, as on the Esolang wiki, use --esolang.",
                    stacklevel=4,
                )
                return


def _completed(tokens: list[str], next_instruction: str) -> list[str | None]:
    """An instruction, with the operands that may be left out."""
    operands = _operands(tokens)
    if "=" in operands:
        raise UsageError("'=' is not part of SUBLEQ. The name of a FLEQ program's file must end in .fleq.")
    if len(operands) > 3 or any(token.startswith('"') for token in operands):
        raise UsageError(
            f"an instruction has 1 to 3 addresses, but this is {brief(' '.join(operands))}. "
            "A comment starts with #, and data with a dot, which --esolang lets you leave out."
        )
    if operands and _is_label(tokens[-1]):
        raise UsageError(f"the label {brief(tokens[-1])} must come before a word, or on a line of its own.")
    return [*tokens, *([None, next_instruction][len(operands) - 1 :] if operands else [])]


def _check_length(words: int, place: str) -> None:
    if words > MAX_CELLS:
        raise UsageError(f"{place}: the program is past the limit of {MAX_CELLS} words.")


def _replace(segment: _Segment, value: Any, origin: str) -> None:
    if segment.is_text and isinstance(value, str | bytes):
        numbers = list(value.encode(errors="surrogateescape") if isinstance(value, str) else value)
    else:
        table = as_table(value)
        if (table % 1).any():
            raise UsageError(f"SUBLEQ has only whole numbers, but got {table[table % 1 != 0][0]}.")
        if min(table.shape) > 1 or (len(segment.words) == 1 and table.size > 1):
            wanted = "one number" if len(segment.words) == 1 else "one row or one column of numbers"
            raise UsageError(f"{wanted} is needed, but got {table.shape[0]} x {table.shape[1]}.")
        numbers = table.astype(int).flatten().tolist()
    segment.words = [(number, origin) for number in numbers]


def _evaluate(word: int | str, cells: Mapping[str, range], question_mark: int) -> int:
    """A sum of numbers, characters, labels and `?`."""
    if isinstance(word, int):
        return word
    text = plain_minus(word[1:-1] if word.startswith("(") and word.endswith(")") else word)
    terms = _TERM.findall(text)
    if not terms or "".join(map("".join, terms)) != text or terms[0][0] == "+" or not all(s for s, _ in terms[1:]):
        raise UsageError(f"{brief(word)} is not a number, a label, or a sum of them without spaces, such as end-1.")
    total = 0
    for sign, term in terms:
        if term == "?":
            value = question_mark
        elif term.startswith("'"):
            value, *others = _unescape(term[1:-1])
            if others:
                raise UsageError(f"{term} takes more than one byte. Put it in a string.")
        elif not term[0].isdigit():
            value = _look_up(term, cells).start
        elif len(term) > 100:
            raise UsageError(f"{brief(term)} does not fit in {MAX_BITS} bits.")
        else:
            value = int(term, 16 if "x" in term.lower() else 10)
        total += -value if sign == "-" else value
    return total


def _look_up(label: str, cells: Mapping[str, range]) -> range:
    if label not in cells:
        raise unknown("label", label, cells)
    return cells[label]


def _unescape(text: str) -> bytes:
    def replace(match: re.Match[str]) -> str:
        if match[1] not in _ESCAPES:
            raise UsageError(f"{match[0]} is not an escape. These are: \\n \\t \\r \\0 \\\\ \\\" \\'")
        return _ESCAPES[match[1]]

    return re.sub(r"\\(.)", replace, text).encode(errors="surrogateescape")
