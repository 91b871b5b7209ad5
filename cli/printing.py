"""Tables and messages. A user's text is never read as markup."""

import shlex
import shutil
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from icl_lightning.analysis.results import Row
from icl_lightning.runs.expectations import Verdict

if TYPE_CHECKING:
    from icl_lightning.runs.scoring import Outcome

_ROWS_SHOWN = 4


def say(message: str) -> None:
    print(message, flush=True)


def quoted(path: Path) -> str:
    """A path as it must be typed in a shell."""
    return shlex.quote(str(path))


def installed_command(name: str) -> str:
    """How to type a program of this environment: by its path, if the environment is not active."""
    found, own = shutil.which(name), shutil.which(name, path=sysconfig.get_path("scripts"))
    return name if own in (None, found) else shlex.quote(str(own))


def print_table(header: Sequence[str], lines: Iterable[Sequence[str | Text]], title: str = "") -> None:
    columns = (Column(Text(name), overflow="fold") for name in header)
    table = Table(*columns, title=Text(title), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for line in lines:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in line))
    console = Console()
    if not console.is_terminal:
        console.width = 200  # A log file has no edge to wrap at.
    console.print(table)


def print_outcome(outcome: "Outcome") -> None:
    _print_results(outcome.rows, outcome.folder.read_record()["axis"])
    print_verdicts(outcome.verdicts)
    say(f"Results and figures are in {quoted(outcome.folder.path)}")


def _print_results(rows: Sequence[Row], axis: str) -> None:
    """For each evaluation and metric, the predictors side by side at a few places on the axis."""
    groups: dict[tuple[str, str], dict[int | None, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        groups[row.evaluation, row.metric][row.x][row.predictor] = row.value
    for (evaluation, metric), by_x in groups.items():
        places = list(by_x)
        shown = dict.fromkeys(places[(len(places) - 1) * part // _ROWS_SHOWN] for part in range(1, _ROWS_SHOWN + 1))
        predictors = list(by_x[places[0]])
        lines = ([_place(x), *(_number(by_x[x].get(name)) for name in predictors)] for x in shown)
        print_table([axis, *predictors], lines, f"{metric}, {evaluation} evaluation")


def print_verdicts(verdicts: Sequence[Verdict], title: str = "") -> None:
    """Expected beside measured."""
    if verdicts:
        print_table(["claim", "expected", "measured", "", "source"], map(_verdict_line, verdicts), title)


def _verdict_line(verdict: Verdict) -> list[str | Text]:
    expected = verdict.expected
    claim = f"{expected.evaluation}: {expected.predictor} {expected.metric}"
    bounds = (("at least", expected.at_least), ("at most", expected.at_most))
    return [
        claim if expected.x is None else f"{claim} at {expected.x}",
        ", ".join(f"{words} {bound:g}" for words, bound in bounds if bound is not None),
        _number(verdict.measured),
        Text("ok", "green") if verdict.holds else Text("MISS", "bold red"),
        expected.source,
    ]


def _place(x: int | None) -> str:
    return "all" if x is None else str(x)


def _number(value: float | None) -> str:
    return "not measured" if value is None else f"{value:.3g}"
