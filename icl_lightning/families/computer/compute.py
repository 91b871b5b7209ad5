"""Running a program by name or path, on a machine that fits it. Torch is imported only once both are found sound."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import icl_lightning as icl
from icl_lightning import UsageError, files, suggest
from icl_lightning.families.computer import DEFAULT_BITS, DEFAULT_LARGEST, DEFAULT_STEPS, MAX_FILE_BYTES
from icl_lightning.families.computer.fleq_language import FleqProgram, parse
from icl_lightning.families.computer.subleq_language import SubleqProgram, assemble, check_machine

if TYPE_CHECKING:
    from icl_lightning.families.computer.machine import Machine
    from icl_lightning.families.computer.running import Snapshot


def compute(
    program: str | Path,
    data: Mapping[str, Any] | None = None,
    *,
    esolang: bool = False,
    bits: int | None = None,
    memory: int | None = None,
    size: int | None = None,
    largest: float | None = None,
    max_steps: int = DEFAULT_STEPS,
    input: bytes | BinaryIO = b"",
    output: BinaryIO | None = None,
    progress: Callable[[int], object] | None = None,
    on_step: "Callable[[Snapshot, Snapshot], object] | None" = None,
) -> "Snapshot":
    """Run one program on a machine that just holds it, and return its last snapshot: see `halted` and `error`.

    The first three arguments are `load_program`'s. `bits` and `memory` are `SubleqMachine`'s, `size` and `largest`
    are `FleqMachine`'s, and the others are those of their `run`, for one program.

    Args:
        on_step: Called with the snapshots before and after each step. It costs a copy of the state for each.
    """
    loaded = load_program(program, data, esolang=esolang)
    machine = _machine_for(loaded, bits, memory, size, largest)
    options: dict[str, Any] = {"inputs": [input], "outputs": [output], "max_steps": max_steps}
    if on_step is None:
        return machine.run([loaded], **options, progress=progress)[0]
    for before, after in pairwise(snapshots[0] for snapshots in machine.trace([loaded], **options)):
        if after.steps > before.steps:
            on_step(before, after)
        if progress is not None:
            progress(after.steps)
    return after


class ProgramInfo(NamedTuple):
    """A shipped program, and its file."""

    name: str
    language: str
    description: str
    path: Path


def list_programs() -> list[ProgramInfo]:
    """The package's own programs, SUBLEQ first."""
    return [
        ProgramInfo(name, path.suffix[1:].upper(), program_source(name).splitlines()[0].removeprefix("# "), path)
        for name, path in _shipped().items()
    ]


def _shipped() -> dict[str, Path]:
    folder = Path(__file__).with_name("programs")
    return {path.stem: path for suffix in ("subleq", "fleq") for path in sorted(folder.glob(f"*.{suffix}"))}


def _find(name: str | Path) -> Path:
    if name in (shipped := _shipped()):
        return shipped[str(name)]
    if not (path := Path(name).expanduser()).exists():
        raise UsageError(f"There is no program or file '{name}'. {suggest(str(name), shipped)}")
    return path


def program_source(name: str | Path) -> str:
    """The text of a shipped program or a file."""
    return files.read_text(_find(name), MAX_FILE_BYTES).removeprefix(files.BOM)


def load_program(
    name: str | Path, data: Mapping[str, Any] | None = None, *, esolang: bool = False
) -> SubleqProgram | FleqProgram:
    """A shipped program or a file, ready for a machine. A file that ends in `.fleq` is FLEQ, and any other SUBLEQ.

    Args:
        name: Such as `gcd`, or a path.
        data: Numbers, arrays or text, by the name of the program's data that they replace.
        esolang: Read SUBLEQ assembly as the Esolang wiki writes it: `?` is the word's own address.
    """
    if _find(name).suffix.lower() != ".fleq":
        return assemble(str(name), program_source(name), data or {}, esolang)
    _refuse(str(name), "FLEQ", esolang=esolang or None)
    return parse(str(name), program_source(name), data or {})


def _machine_for(
    program: SubleqProgram | FleqProgram, bits: int | None, memory: int | None, size: int | None, largest: float | None
) -> "Machine":
    if isinstance(program, FleqProgram):
        _refuse(program.name, "FLEQ", bits=bits, memory=memory)
        size = program.default_size() if size is None else size
        return icl.FleqMachine(size=size, largest=DEFAULT_LARGEST if largest is None else largest)
    bits = DEFAULT_BITS if bits is None else bits
    _refuse(program.name, "SUBLEQ", size=size, largest=largest)
    check_machine(bits, memory)
    memory = memory or program.default_memory(bits)
    program.check_fits(bits, memory)
    return icl.SubleqMachine(bits=bits, memory=memory)


def _refuse(name: str, language: str, **options: object) -> None:
    for option, value in options.items():
        if value is not None:
            raise UsageError(f"--{option} does not apply to {name}, which is {language}.")
