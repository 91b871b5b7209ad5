"""Results in a folder: recording them, drawing them, showing them, and holding them to a recipe's claims."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from icl_lightning.config.merge import as_list
from icl_lightning.config.yaml_text import format_yaml
from icl_lightning.core.rows import Row, Rows
from icl_lightning.errors import UsageError, blaming, check_choice
from icl_lightning.files import write_atomically
from icl_lightning.report.figures import draw_table, save_figure
from icl_lightning.report.panels import UsersAxes
from icl_lightning.report.results_file import format_results
from icl_lightning.report.summary_rows import COSTS
from icl_lightning.report.table import coordinates, headline, side_by_side
from icl_lightning.report.views import against_settings, usual_figures
from icl_lightning.run.folder import RunFolder, versions
from icl_lightning.run.pretrained import pretrained_name

if TYPE_CHECKING:  # `icl plot` need not wait for torch.
    from icl_lightning.run.recipe import Expectation

_MAX_ROWS_SHOWN = 200


class Verdict(NamedTuple):
    """An expectation, and its value if that was measured."""

    expected: "Expectation"
    measured: float | None

    @property
    def holds(self) -> bool:
        low, high, value = self.expected.at_least, self.expected.at_most, self.measured
        return value is not None and (low is None or value >= low) and (high is None or value <= high)


def judge(expectations: Sequence["Expectation"], rows: Sequence[Row]) -> list[Verdict]:
    """Each expectation beside its row."""
    verdicts = []
    for claim in expectations:
        place = claim.evaluation, claim.metric, claim.x
        values = {row.predictor: row.value for row in rows if (row.evaluation, row.metric, row.x) == place}
        value, unit = values.get(claim.predictor), values.get(claim.relative_to) if claim.relative_to else 1
        verdicts.append(Verdict(claim, value / unit if value is not None and unit else None))
    return verdicts


@blaming("expect")
def check_names(expectations: Sequence["Expectation"], rows: Sequence[Row]) -> None:
    """Refuse an expectation about something that the recipe does not measure."""
    for claim in expectations:
        for predictor in (claim.predictor, claim.relative_to):
            _select(rows, evaluation=claim.evaluation, predictor=predictor, metric=claim.metric)


def _select(rows: Sequence[Row], **wanted: str | None) -> Rows:
    """The rows that have these fields. A name that none of them has is refused."""
    for field, name in wanted.items():
        check_choice(field, name, {None, *(getattr(row, field) for row in rows)})
        rows = [row for row in rows if name in (None, getattr(row, field))]
    return Rows(rows)


@dataclass(frozen=True, repr=False)
class Results:
    """What an evaluation or a sweep measured.

    Attributes:
        path: The folder with `results.csv` and the figures.
        rows: The rows of `results.csv`.
        verdicts: The recipe's claims, each beside its measured value.
    """

    path: Path
    rows: Rows
    verdicts: Sequence[Verdict] = ()

    @property
    def labels(self) -> list[Mapping[str, str]]:
        """For each row, the values of the swept keys."""
        return [row.coordinates for row in self.rows]

    @property
    def axis(self) -> str:
        return RunFolder(self.path).axis()

    def table(self) -> pd.DataFrame:
        """The rows as a pandas table, with a column for each swept key."""
        return self.rows.table()

    def plot(
        self,
        metric: str | None = None,
        evaluation: str | None = None,
        *,
        x: str | None = None,
        y: str | None = None,
        at: int | None = None,
        ax: UsersAxes = None,
    ) -> Figure:
        """A figure of a metric, by default the first, with a panel for each evaluation unless one is named.

        With `x`, `y` and `at` as in `icl.plot`, it is of one evaluation, by default the first.
        `ax` is your own axes to draw in, one for each panel.
        """
        rows = _with_cost(self.rows, RunFolder(self.path), x)
        table = _select(rows, evaluation=evaluation, metric=metric).table()
        if table.empty:
            raise UsageError(f"{self.path} has no results to draw.")
        if (x, y, at) != (None, None, None):
            return next(against_settings(table, self.axis, x, y, at=at, ax=ax))[1]
        first = table[table.metric == table.metric[0]]
        return draw_table(first, self.axis, trained_to=RunFolder(self.path).trained_to(), ax=ax)

    def __repr__(self) -> str:
        return f"Results('{self.path}', {len(self.rows)} rows)"

    def _repr_html_(self) -> str:
        return html_table(repr(self), self.table())


def html_table(caption: str, table: pd.DataFrame) -> str:
    """For a notebook: the predictors' headlines, side by side."""
    wide = side_by_side(headline(table), "predictor", [*coordinates(table), "evaluation", "metric", "x"])
    return f"<p>{escape(caption)}</p>{wide.to_html(index=False, max_rows=_MAX_ROWS_SHOWN, border=0)}"


def record(
    rows: Sequence[Row],
    axis: str,
    *,
    out: Path | str | None,
    name: str,
    run: Path | None = None,
    figures: Mapping[str, Figure] | None = None,
    recipe: Mapping[str, Any] | None = None,
    **entries: Any,
) -> Results:
    """Write rows into `out`, or else into a new folder called `name`, inside `run` or under runs/.

    `figures` replace the usual ones. `recipe` is stored beside the rows, and `entries` go into `run.json`.
    """
    owner = None if run is None or out else RunFolder(run).for_outputs
    parent = owner.inside(owner.evaluations) if owner else Path("runs")
    folder = RunFolder(out) if out else RunFolder.create_numbered(parent, name)
    folder.require_unused()
    with folder.lock():
        folder.require_unused()
        folder.write_record(axis, **entries, versions=versions())
        if recipe is not None:
            write_atomically(folder.recipe, format_yaml(dict(recipe)))
        save_results(rows, axis, folder, figures)
    return Results(folder.path, Rows(rows))


def save_results(
    rows: Sequence[Row], axis: str, folder: RunFolder, figures: Mapping[str, Figure] | None = None
) -> None:
    """The figures are written first, so that a folder with `results.csv` is whole."""
    drawn = usual_figures(Rows(rows).table(), axis, folder.trained_to()) if figures is None else figures.items()
    for name, figure in drawn:
        save_figure(figure, folder.figures, name)
    folder.update_record(counts={name: count._asdict() for name, count in Rows(rows).counts.items()})
    write_atomically(folder.results, format_results(rows))


def plot(
    *paths: Path | str,
    out: Path | str | None = None,
    labels: Sequence[str] | None = None,
    x: str | None = None,
    y: str | None = None,
    at: int | None = None,
) -> list[Path]:
    """Draw runs, evaluations or sweeps, and return the PNG files.

    Without `out`, one folder's figures go back into it, and a comparison gets a new folder under runs/.
    `labels` name the folders in the legend, in order. Folders with the same label are drawn as its seeds.
    `x` draws each metric against a swept key or a cost in `run.json`, and `y` makes that a heat map, at the
    place `at` or else the last. The folder of `compare` stands for each of its recipes in turn.
    """
    if not (folders := [RunFolder(path) for path in paths]):
        raise UsageError("Name a folder to draw.")
    if len(folders) == 1 and folders[0].record.exists() and folders[0].read_record().get("swept_keys") == ["recipe"]:
        sweeps = [results.parent for results in sorted(folders[0].path.glob("*/results.csv"))]
        draw = partial(plot, labels=labels, x=x, y=y, at=at)
        return [png for sweep in sweeps for png in draw(sweep, out=out and Path(out, sweep.name))]
    table = _joined(folders, as_list(labels), x)
    axis, *others = sorted({folder.axis() for folder in folders})
    if others:
        raise UsageError(f"These results have different axes ({axis} and {others[0]}), so they cannot share a figure.")
    if (x, y, at) == (None, None, None):
        trained_to, *differing = {folder.trained_to() for folder in folders}
        figures = list(usual_figures(table, axis, None if differing else trained_to))
    else:
        figures = list(against_settings(table, axis, x, y, at=at))
    out = _folder_for_figures(folders, out)
    return [save_figure(figure, out, name) for name, figure in figures]


def _joined(folders: Sequence[RunFolder], labels: Sequence[str], x: str | None) -> pd.DataFrame:
    """The rows of all the folders. With several or with labels, the coordinate `run` says whose each is."""
    names = [pretrained_name(folder.path) or folder.path.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder.path) for folder in folders]
    if labels and len(labels) != len(folders):
        raise UsageError(f"Give one label for each folder, but there are {len(labels)} for {len(folders)}.")
    named = zip(labels or names, folders, strict=True)
    rows = Rows(row.at(run=name) for name, folder in named for row in _with_cost(folder.rows(), folder, x))
    if not rows:
        raise UsageError(f"{folders[0].results} has no rows.")
    return rows.table() if labels or len(folders) > 1 else rows.table().drop(columns="run")


def _with_cost(rows: Sequence[Row], folder: RunFolder, x: str | None) -> Sequence[Row]:
    """If `x` is a cost, each row has its run's as a coordinate. A sweep's record holds those of its members."""
    if x not in COSTS:
        return rows
    record = folder.read_record()
    costs = [record.get("costs", {}).get(str(row.coordinates), record).get(x) for row in rows]
    if None in costs:
        raise UsageError(f"{folder.record} does not give the {x} of every run.")
    return [row.at(**{x: cost}) for row, cost in zip(rows, costs, strict=True)]


def _folder_for_figures(folders: Sequence[RunFolder], out: Path | str | None) -> Path:
    if out is None and len(folders) == 1:
        owner = folders[0].for_outputs
        return owner.inside(owner.figures)
    if out is None:
        return RunFolder.create_numbered(Path("runs"), "comparison").path
    if existing := min(Path(out).glob("*-*.p[nd][gf]"), default=None):
        raise UsageError(f"{out} already holds figures, such as {existing.name}. Choose another folder.")
    RunFolder(out).require_own()
    return Path(out)
