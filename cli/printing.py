"""Tables and messages. A user's text is never read as markup, nor as a command to the terminal."""

import re
import shlex
import shutil
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from icl_lightning.core.rows import Count, Row, Rows
from icl_lightning.report.results_file import TextTable
from icl_lightning.run.results import Verdict

_ROWS_SHOWN = 4
_MAX_SUMMARY_ROWS = 500


def printable(text: str) -> str:
    """With control characters, such as those of an escape sequence, spelled out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def say(message: str) -> None:
    print(printable(message), flush=True)


def quoted(path: Path | None) -> str:
    """A path as it must be typed in a shell."""
    return shlex.quote(str(path))


def installed_command(name: str) -> str:
    """How to type a program of this environment: by its path, if the environment is not active."""
    found, own = shutil.which(name), shutil.which(name, path=sysconfig.get_path("scripts"))
    return name if own in (None, found) else shlex.quote(str(own))


def print_table(header: Sequence[str], lines: Iterable[Sequence[str | Text]], title: str = "") -> None:
    columns = (Column(Text(printable(name)), overflow="fold") for name in header)
    table = Table(*columns, title=Text(printable(title)), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for line in lines:
        table.add_row(*(Text(printable(cell)) if isinstance(cell, str) else cell for cell in line))
    console = Console()
    if not console.is_terminal:
        console.width = 200  # A log file has no edge to wrap at.
    console.print(table)


def print_outcome(rows: Sequence[Row], axis: str, verdicts: Sequence[Verdict], path: Path | None) -> None:
    print_results(rows, axis)
    print_counts(Rows(rows).counts)
    print_verdicts({0: verdicts})
    say(f"Results and figures are in {quoted(path)}")


def print_results(rows: Sequence[Row], axis: str) -> None:
    """A table for each metric: the predictors side by side, at a few places on the axis."""
    groups: dict[str, dict[str, dict[int | None, dict[str, float]]]] = defaultdict(dict)
    for row in rows:
        groups[row.metric].setdefault(row.evaluation, defaultdict(dict))[row.x][row.predictor] = row.value
    for metric, evaluations in groups.items():
        values = [each for by_x in evaluations.values() for each in by_x.values()]
        predictors = list(dict.fromkeys(name for each in values for name in each))
        if all(list(by_x) == [None] for by_x in evaluations.values()):
            lines = [[name, *(_number(each.get(name)) for each in values)] for name in predictors]
            print_table(["predictor", *evaluations], lines, metric)
            continue
        parts = _ROWS_SHOWN if len(evaluations) <= 3 else 2
        lines = []
        for evaluation, by_x in evaluations.items():
            places = list(by_x)
            for x in dict.fromkeys(places[(len(places) - 1) * part // parts] for part in range(1, parts + 1)):
                cells = (_number(by_x[x].get(name)) for name in predictors)
                lines.append([evaluation, "all" if x is None else str(x), *cells])
        print_table(["evaluation", axis, *predictors], lines, metric)


def print_counts(counts: Mapping[str, Count]) -> None:
    """A sentence on how many examples the numbers are over. Evaluations with the same count share one."""
    for count in dict.fromkeys(counts.values()):
        names = ", ".join(name for name in counts if counts[name] == count)
        reason = f" Another {count.left_out:,} were left out, because the model has trained on them."
        say(f"The results of {names} are over {count.examples:,} examples.{reason * (count.left_out > 0)}")


def print_summary(tables: Sequence[TextTable]) -> None:
    """The tables over seeds, unless they are too long to read."""
    if sum(len(table.lines) for table in tables) <= _MAX_SUMMARY_ROWS:
        for table in tables:
            print_table(*table)


def print_verdicts(by_seed: Mapping[int, Sequence[Verdict]], title: str = "") -> None:
    """Each claim beside every seed's value and, if there are several seeds, how many meet the bound."""
    has_seeds = len(by_seed) > 1
    lines: list[list[Any]] = []
    for verdicts in zip(*by_seed.values(), strict=True):
        expected, met = verdicts[0].expected, sum(each.holds for each in verdicts)
        claim = f"{expected.evaluation}: {expected.predictor} {expected.metric}"
        claim += "" if expected.relative_to is None else f" / that of {expected.relative_to}"
        claim += "" if expected.x is None else f" at {expected.x}"
        limits = (("at least", expected.at_least), ("at most", expected.at_most))
        bounds = ", ".join(f"{words} {bound:g}" for words, bound in limits if bound is not None)
        values = ", ".join(_number(each.measured, "not measured") for each in verdicts)
        mark = Text("ok", "green") if met == len(verdicts) else Text("MISS", "bold red")
        lines.append([claim, bounds, values, *[f"{met} of {len(verdicts)}"] * has_seeds, mark, expected.source])
    measured = [f"seeds {min(by_seed)} to {max(by_seed)}", "met"] if has_seeds else ["measured"]
    if lines:
        print_table(["claim", "expected", *measured, "", "source"], lines, title)


def _number(value: float | None, missing: str = "") -> str:
    return missing if value is None else f"{value:.3g}"
