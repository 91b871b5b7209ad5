"""`icl compute`: run a program on the hand-wired transformer."""

import io
import json
import sys
import time
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import icl_lightning as icl
from icl_lightning import RunFailed, UsageError, check_range
from icl_lightning.config.merge import Config
from icl_lightning.families.computer import DEFAULT_STEPS, MAX_STEPS

from .options import DecimalComma, Header, Labels
from .printing import print_table, printable, quoted, say

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from icl_lightning.families.computer.running import Snapshot
    from icl_lightning.tables import Layout

_SECONDS_BETWEEN_REPORTS = 0.5
_FIGURE_FORMATS = (".png", ".pdf", ".svg")


def compute(
    name: Annotated[
        str | None, typer.Argument(metavar="[PROGRAM]", help="A name or a file. Without it, list the names.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUES", help="Your own data, such as a=5 or 'A=1 2; 3 4'."),
    ] = None,
    tables: Annotated[
        list[str] | None,
        typer.Option(
            "--data", metavar="NAME=FILE", help="Your own data, from CSV. In xs,ys=FILE, ys is the last column."
        ),
    ] = None,
    header: Header = None,
    labels: Labels = None,
    decimal_comma: DecimalComma = None,
    esolang: Annotated[bool, typer.Option("--esolang")] = False,
    bits: int | None = None,
    memory: int | None = None,
    size: int | None = None,
    largest: float | None = None,
    max_steps: int = DEFAULT_STEPS,
    as_json: Annotated[bool, typer.Option("--json")] = False,
    trace: Annotated[bool, typer.Option("--trace")] = False,
    figure: Path | None = None,
    figure_step: int = 1,
    source: Annotated[bool, typer.Option("--source")] = False,
) -> None:
    """Run a SUBLEQ or FLEQ program on a transformer whose weights are constructed, one forward pass a step.

    Args:
        esolang: For SUBLEQ, read the Esolang wiki's assembly, where ? is the word's own address.
        bits: For SUBLEQ, the width of a word. By default, 16.
        memory: For SUBLEQ, the cells. By default 256, or enough for the program.
        size: For FLEQ, the side of an operand. By default, enough.
        largest: For FLEQ, the largest product. Errors grow with it. By default, 100,000.
        max_steps: Stop a program that has not halted by then.
        as_json: Print steps, halted, memory and output as JSON.
        trace: Print each step, on standard error.
        figure: Draw a step, as a new PNG, PDF or SVG file.
        figure_step: The step to draw.
        source: Print the program, and stop.
    """
    if name is None:
        return print_table(["program", "language", "description"], (program[:3] for program in icl.list_programs()))
    if source:
        from icl_lightning.families.computer.compute import program_source

        return _write(program_source(name).encode(errors="surrogateescape"))
    check_range("--max-steps", max_steps, 1, MAX_STEPS)
    if figure is not None:
        _check_figure(figure, figure_step, max_steps)
    layout = icl.tables.Layout(header=header, labels=labels, decimal_comma=decimal_comma)
    data = _read_data(settings or [], tables or [], layout)
    terminal: Any = _Terminal(shows_progress=sys.stderr.isatty() and not trace)
    visited, drawn = set(), []

    def on_step(before: "Snapshot", after: "Snapshot") -> None:
        visited.add(before.pc)
        if trace:
            print(f"step {after.steps}  pc {before.pc} -> {after.pc}  {after.describe(before)}", file=sys.stderr)
        if after.steps == figure_step:
            drawn.append((before, after))

    # On a terminal, the program's output would break into the lines of a trace.
    held_back = io.BytesIO() if as_json or (trace and sys.stdout.isatty()) else None
    try:
        with warnings.catch_warnings(action="default", category=UserWarning):
            warnings.showwarning = lambda message, *_, **__: print(f"icl: {printable(str(message))}", file=sys.stderr)
            end = icl.compute(
                name,
                data,
                esolang=esolang,
                bits=bits,
                memory=memory,
                size=size,
                largest=largest,
                max_steps=max_steps,
                input=terminal,
                output=held_back or terminal,
                progress=terminal.progress,
                on_step=on_step if trace or figure else None,
            )
    except KeyboardInterrupt:
        raise RunFailed(f"{name} was interrupted after step {terminal.steps:,}.", status=130) from None
    finally:
        terminal.erase()
        if held_back and not as_json:
            _write(held_back.getvalue())

    _report(end, as_json)
    if figure and drawn:
        before, after = drawn[0]
        _save(after.plot(before, visited), figure)
    if end.error:
        advice = " A higher --largest widens the standard ranges." if " is out of range: " in end.error else ""
        raise UsageError(end.error + advice)
    if not end.halted:
        raise RunFailed(f"{name} has not halted after the limit of {max_steps} steps. To go on, raise --max-steps.")
    if figure and not drawn:
        raise UsageError(f"There is no step {figure_step} to draw: {name} halted after {end.steps}.")


class _Terminal:
    """A program's input and output, and a count of its steps, which stands at the cursor and makes way for both."""

    steps = 0
    _is_shown = False

    def __init__(self, shows_progress: bool) -> None:
        self.shows_progress = shows_progress
        self._last_time, self._last_steps = time.monotonic(), 0

    def progress(self, steps: int) -> None:
        self.steps, seconds = steps, time.monotonic() - self._last_time
        if not steps or seconds >= _SECONDS_BETWEEN_REPORTS:
            if steps and self.shows_progress:
                text = f" [step {steps:,}, {(steps - self._last_steps) / seconds:,.0f} a second]"
                # Save the cursor, write without wrapping, erase the rest of the line, and go back.
                print(f"\x1b7\x1b[?7l{text}\x1b[K\x1b[?7h\x1b8", end="", file=sys.stderr, flush=True)
                self._is_shown = True
            self._last_time, self._last_steps = time.monotonic(), steps

    def erase(self) -> None:
        if self._is_shown:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
            self._is_shown = False

    def read(self, size: int) -> bytes:
        self.erase()
        start = time.monotonic()
        content: bytes = sys.stdin.buffer.read(size) if sys.stdin else b""
        self._last_time += time.monotonic() - start  # Waiting for the keyboard is no part of the rate.
        return content

    def write(self, content: bytes) -> None:
        self.erase()
        _write(content)

    def flush(self) -> None:
        """`write` has done so."""


def _save(figure: "Figure", path: Path) -> None:
    from matplotlib import rc_context

    content = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):
        figure.savefig(content, format=path.suffix[1:].lower(), dpi=160)
    icl.files.write_atomically(path, [content.getvalue()])
    print(f"Drew {quoted(path)}", file=sys.stderr)


def _check_figure(figure: Path, step: int, max_steps: int) -> None:
    check_range("--figure-step", step, 1, max_steps)
    if figure.suffix.lower() not in _FIGURE_FORMATS:
        raise UsageError(f"The figure's name must end in one of {', '.join(_FIGURE_FORMATS)}, unlike {figure}.")
    icl.files.require_new(figure)


def _read_data(settings: list[str], tables: list[str], layout: "Layout") -> Config:
    data: Config = {}

    def add(name: str, value: object) -> None:
        if name in data:
            raise UsageError(f"The data for {name} is given twice.")
        data[name] = value

    for setting in settings:
        add(*_split(setting, "--set takes NAME=VALUES"))
    for setting in tables:
        names, file = _split(setting, "--data takes NAME=FILE")
        first, *others = map(str.strip, names.split(","))
        table = icl.tables.read_numbers(Path(file).expanduser(), layout)
        # Each of the other names takes one column from the right, and the first takes the rest.
        rest = table.shape[1] - len(others)
        if rest < 1:
            raise UsageError(f"{file} has {table.shape[1]} columns, too few for {names}.")
        add(first, table[:, :rest])
        for column, name in enumerate(others, rest):
            add(name, table[:, [column]])
    return data


def _split(setting: str, usage: str) -> tuple[str, str]:
    name, equals, value = setting.partition("=")
    if not equals:
        raise UsageError(f"{usage}, but got '{setting}'.")
    return name.strip(), value


def _report(end: "Snapshot", as_json: bool) -> None:
    import numpy as np

    from icl_lightning.families.computer.text import number_text

    if as_json:
        output = end.output.decode(errors="backslashreplace")
        report = {"steps": end.steps, "halted": end.halted, "memory": end.memory, "output": output}
        say(json.dumps(report | ({"results": end.results} if end.results else {})))
    elif end.halted:
        if end.results and end.output and not end.output.endswith(b"\n"):
            say("")
        for name, value in end.results.items():
            lines = (" ".join(map(number_text, row)) for row in np.array(value, dtype=object, ndmin=2))
            say(f"{name} = " + f"\n{' ' * len(name)}   ".join(lines))
        if not end.results and not end.output:
            print(f"Halted after {end.steps} steps, and printed nothing. --json shows the memory.", file=sys.stderr)


def _write(content: bytes) -> None:
    sys.stdout.buffer.write(content)
    sys.stdout.buffer.flush()
