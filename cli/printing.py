"""Tables and messages. A user's text is never read as markup, nor as a command to the terminal."""

import re
import shlex
import shutil
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from icl_lightning.core.rows import Row, Rows
from icl_lightning.report.results_file import Report, TextTable

if TYPE_CHECKING:  # `icl --help` must not wait for pandas.
    import pandas as pd

    from icl_lightning.report.summary import Summary
    from icl_lightning.run.results import Verdict

_MAX_SUMMARY_ROWS = 500


def printable(text: str) -> str:
    """With control characters, such as those of an escape sequence, spelled out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def say(message: str) -> None:
    print(printable(message), flush=True)


def quoted(path: Path | str | None) -> str:
    """A path as it must be typed in a shell."""
    return shlex.quote(str(path))


def installed_command(name: str) -> str:
    """How to type a program of this environment: by its path, if the environment is not active."""
    found, own = shutil.which(name), shutil.which(name, path=sysconfig.get_path("scripts"))
    return name if own in (None, found) else quoted(own)


def print_table(header: Sequence[str], lines: Iterable[Sequence[str | Text]], title: str = "") -> None:
    columns = (Column(Text(printable(name)), overflow="fold") for name in header)
    table = Table(*columns, title=Text(printable(title)), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for line in lines:
        table.add_row(*(Text(printable(cell)) if isinstance(cell, str) else cell for cell in line))
    console = Console()
    if not console.is_terminal:
        console.width = 200  # A log file has no edge to wrap at.
    console.print(table)


def print_report(report: Report, verdicts: "Sequence[Verdict]" = ()) -> None:
    """What a run, an evaluation or an analysis has found, and where it is saved."""
    printed = report.rows if report.printed is None else report.printed
    for item in printed:
        if isinstance(item, TextTable):
            print_table(*item)
        elif not isinstance(item, Row):
            say(item)
    print_results([item for item in printed if isinstance(item, Row)], report.axis or "x")
    print_counts(report.table())
    print_verdicts({0: verdicts})
    if report.path is not None:
        say(f"Results and figures are in {quoted(report.path)}")
    elif not printed:
        say("The analysis returned no rows, so nothing was written.")


def print_results(rows: Sequence[Row], axis: str) -> None:
    """A table for each metric: the predictors side by side at a few places on the axis or, without one, in lines."""
    from icl_lightning.report.table import coordinates, side_by_side

    for metric, part in Rows(rows).table().groupby("metric", sort=False):
        keys = [key for key in coordinates(part) if part[key].count()]
        if part.x.count():
            shown = part.assign(**{f"{axis} ": part.x.astype("string").fillna("all")})[_at_a_few_places(part)]
            wide = side_by_side(shown, "predictor", ["evaluation", *keys, f"{axis} "])
        else:
            wide = side_by_side(part, "evaluation", ["predictor", *keys])
        print_table(list(wide), wide.values, metric)


def _at_a_few_places(table: "pd.DataFrame") -> "pd.Series":
    """Which rows are at a quarter of their evaluation's places, or a half if there are many, or are over all."""

    def spread(x: "pd.Series") -> "pd.Series":
        return x.isna() | x.isin(x.drop_duplicates().quantile(shares, interpolation="lower"))

    shares = [0.25, 0.5, 0.75, 1] if table.evaluation.nunique() <= 3 else [0.5, 1]
    return table.groupby("evaluation").x.transform(spread)


def print_counts(table: "pd.DataFrame") -> None:
    """A sentence on how many examples the numbers are over. Evaluations with the same count share one."""
    for (examples, left_out), own in table.groupby(["examples", "left_out"], sort=False):
        names, noun = ", ".join(own.evaluation.unique()), "example" if examples == 1 else "examples"
        sentence = f"The results of {names} are over {examples:,} {noun}."
        if left_out:
            sentence += f" Another {left_out:,} were left out, because the model has trained on them."
        say(sentence)


def print_summary(summary: "Summary") -> None:
    """The tables over seeds, unless they are too long to read."""
    if len(table := summary.table()) <= _MAX_SUMMARY_ROWS:
        for text in summary.tables():
            print_table(*text)
        print_counts(table.assign(evaluation=table.recipe + " (" + table.evaluation + ")"))


def print_verdicts(by_seed: "Mapping[int, Sequence[Verdict]]", title: str = "") -> None:
    """Each claim beside every seed's value and, if there are several seeds, how many meet the bound."""
    has_seeds = len(by_seed) > 1
    lines: list[list[Any]] = []
    for verdicts in zip(*by_seed.values(), strict=True):
        expected = verdicts[0].expected
        claim = f"{expected.evaluation}: {expected.predictor} {expected.metric}"
        if expected.relative_to:
            claim += f" / that of {expected.relative_to}"
        if expected.x is not None:
            claim += f" at {expected.x}"
        limits = (("at least", expected.at_least), ("at most", expected.at_most))
        bounds = ", ".join(f"{words} {bound:g}" for words, bound in limits if bound is not None)
        values = ", ".join("not measured" if value is None else f"{value:.3g}" for _, value in verdicts)
        met = sum(verdict.holds for verdict in verdicts)
        mark = Text("ok", "green") if met == len(verdicts) else Text("MISS", "bold red")
        lines.append([claim, bounds, values, *[f"{met} of {len(verdicts)}"] * has_seeds, mark, expected.source])
    measured = [f"seeds {min(by_seed)} to {max(by_seed)}", "met"] if has_seeds else ["measured"]
    if lines:
        print_table(["claim", "expected", *measured, "", "source"], lines, title)
