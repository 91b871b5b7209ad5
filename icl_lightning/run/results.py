"""Results in a folder: recording them, drawing them, showing them, and holding them to a recipe's claims."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from icl_lightning.config.yaml_text import format_yaml
from icl_lightning.core.rows import Count, Row, Rows
from icl_lightning.errors import UsageError, suggest
from icl_lightning.files import write_atomically
from icl_lightning.report.results_file import LabelledRow, format_results, read_results
from icl_lightning.run.folder import RunFolder, versions
from icl_lightning.run.pretrained import pretrained_name

if TYPE_CHECKING:  # `icl --help` must not wait for matplotlib or torch.
    from matplotlib.figure import Figure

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
    values = {row[:4]: row.value for row in rows}

    def measured(expected: "Expectation") -> float | None:
        value = values.get((expected.evaluation, expected.predictor, expected.metric, expected.x))
        if expected.relative_to is None:
            return value
        unit = values.get((expected.evaluation, expected.relative_to, expected.metric, expected.x))
        return value / unit if value is not None and unit else None

    return [Verdict(each, measured(each)) for each in expectations]


def check_names(expectations: Sequence["Expectation"], rows: Sequence[Row]) -> None:
    """Refuse an expectation about something that the recipe does not measure."""
    others = [replace(each, predictor=each.relative_to) for each in expectations if each.relative_to is not None]
    for expected in (*expectations, *others):
        matching = rows
        for field in ("evaluation", "predictor", "metric"):
            name, known = getattr(expected, field), {getattr(row, field) for row in matching}
            if name not in known:
                raise UsageError(f"expect names the {field} '{name}', which is not measured. {suggest(name, known)}")
            matching = [row for row in matching if getattr(row, field) == name]


@dataclass(frozen=True, repr=False)
class Results:
    """What an evaluation or a sweep measured.

    Attributes:
        path: The folder with `results.csv` and the figures.
        rows: The rows of `results.csv`.
        labels: For each row, the values of the swept keys.
        verdicts: The recipe's claims, each beside its measured value.
    """

    path: Path
    rows: list[Row]
    labels: list[dict[str, str]]
    verdicts: Sequence[Verdict] = ()

    @property
    def axis(self) -> str:
        return str(RunFolder(self.path).read_record().get("axis"))

    def plot(
        self,
        metric: str | None = None,
        evaluation: str | None = None,
        *,
        x: str | None = None,
        y: str | None = None,
        at: int | None = None,
    ) -> "Figure":
        """A figure of a metric, by default the first, with a panel for each evaluation unless one is named.

        With `x`, `y` and `at` as in `icl.plot`, it is of one evaluation, by default the first.
        """
        from icl_lightning.report.figures import curves, draw, draw_panels
        from icl_lightning.report.sweep_figures import draw_settings

        _check_keys(x, y, at)
        table = list(zip(self.labels, self.rows, strict=True))
        for key, wanted in (("evaluation", evaluation), ("metric", metric)):
            known = [getattr(row, key) for _, row in table]
            if wanted is not None and wanted not in known:
                raise UsageError(f"The results have no {key} '{wanted}'. {suggest(wanted, known)}")
            table = [each for each, name in zip(table, known, strict=True) if wanted in (None, name)]
        if not table:
            raise UsageError(f"{self.path} has no results to draw.")
        if x is not None:
            return next(draw_settings(table, self.axis, x, y, at))[1]
        metric, trained_to = table[0][1].metric, RunFolder(self.path).trained_to()
        table = [each for each in table if each[1].metric == metric]
        names = dict.fromkeys(row.evaluation for _, row in table)
        lines = {name: curves([each for each in table if each[1].evaluation == name]) for name in names}
        if len(lines) > 1:
            return draw_panels(lines, self.axis, metric, trained_to)
        ((name, only),) = lines.items()
        return draw(only, self.axis, metric, "" if name == "standard" else name, trained_to)

    def __repr__(self) -> str:
        return f"Results('{self.path}', {len(self.rows)} rows)"

    def _repr_html_(self) -> str:
        return html_table(repr(self), list(zip(self.labels, self.rows, strict=True)))


def _check_keys(x: str | None, y: str | None, at: int | None) -> None:
    if x is None and (y is not None or at is not None):
        raise UsageError("--y and --at need --x, a swept key.")


def html_table(caption: str, table: Sequence[LabelledRow]) -> str:
    """For a notebook: the predictors side by side, at the last place on the axis."""
    last: dict[tuple[str, ...], tuple[int | None, dict[str, float]]] = {}
    for labels, row in table:
        key = (*labels.values(), row.evaluation, row.metric)
        if key not in last or (row.x or 0) > (last[key][0] or 0):
            last[key] = row.x, {}
        if row.x == last[key][0]:
            last[key][1][row.predictor] = row.value
    predictors = list(dict.fromkeys(row.predictor for _, row in table))
    header = [*(table[0][0] if table else ()), "evaluation", "metric", "x", *predictors]
    lines = [
        [*key, "" if x is None else str(x), *(f"{values[name]:.3g}" if name in values else "" for name in predictors)]
        for key, (x, values) in list(last.items())[:_MAX_ROWS_SHOWN]
    ] + [["..."]] * (len(last) > _MAX_ROWS_SHOWN)
    cells = [("th", header), *(("td", line) for line in lines)]
    body = "".join(f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in line)}</tr>" for tag, line in cells)
    return f"<table><caption>{escape(caption)}</caption>{body}</table>"


def record(
    table: Sequence[Row | LabelledRow],
    axis: str,
    *,
    out: Path | str | None,
    name: str,
    run: Path | None = None,
    figures: "Mapping[str, Figure] | None" = None,
    recipe: Mapping[str, Any] | None = None,
    counts: Mapping[str, Count] | None = None,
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
        labelled = [({}, each) if isinstance(each, Row) else each for each in table]
        rows = Rows((row for _, row in labelled), getattr(table, "counts", counts))
        folder.record_counts(rows)
        save_results(labelled, axis, folder, figures)
    return Results(folder.path, rows, [labels for labels, _ in labelled])


def save_results(
    table: Sequence[LabelledRow], axis: str, folder: RunFolder, figures: "Mapping[str, Figure] | None" = None
) -> None:
    """The figures are written first, so that a folder with `results.csv` is whole."""
    from icl_lightning.report.figures import save_figure

    if figures is None:
        _save_usual_figures(table, axis, folder.figures, folder.trained_to())
    for name, figure in (figures or {}).items():
        save_figure(figure, folder.figures, name)
    write_atomically(folder.results, format_results(table))


def _save_usual_figures(table: Sequence[LabelledRow], axis: str, folder: Path, trained_to: int | None) -> list[Path]:
    from icl_lightning.report.figures import save_figure, save_figures
    from icl_lightning.report.sweep_figures import fitting_figures

    paths = save_figures(table, axis, folder, trained_to)
    return paths + [save_figure(figure, folder, name) for name, figure in fitting_figures(table, axis)]


def plot(
    *paths: Path | str,
    out: Path | str | None = None,
    labels: Sequence[str] = (),
    x: str | None = None,
    y: str | None = None,
    at: int | None = None,
) -> list[Path]:
    """Draw runs, evaluations or sweeps, and return the PNG files.

    Without `out`, one folder's figures go back into it, and a comparison gets a new folder under runs/.
    `labels` name the folders in the legend, in order. Folders with the same label are drawn as its seeds.
    `x` draws each metric against a swept key, and `y` makes that a heat map, at the place `at` or else the last.
    """
    from icl_lightning.report.figures import save_figure
    from icl_lightning.report.sweep_figures import draw_settings

    if not paths:
        raise UsageError("Name a folder to draw.")
    folders = [RunFolder(path) for path in paths]
    names = [pretrained_name(folder.path) or folder.path.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder.path) for folder in folders]
    if labels:
        names = [labels] if isinstance(labels, str) else list(labels)
    if len(names) != len(folders):
        raise UsageError(f"Give one label for each folder, but there are {len(names)} for {len(folders)}.")
    table = [
        ({"run": name, **settings} if labels or len(folders) > 1 else settings, row)
        for name, folder in zip(names, folders, strict=True)
        for settings, row in read_results(folder.results)
    ]
    if not table:
        raise UsageError(f"{folders[0].results} has no rows.")
    axes = sorted({str(folder.read_record().get("axis")) for folder in folders})
    if len(axes) > 1:
        raise UsageError(f"These results have different axes ({' and '.join(axes)}), so they cannot share a figure.")
    _check_keys(x, y, at)
    by_settings = {} if x is None else dict(draw_settings(table, axes[0], x, y, at))
    if out is None and len(folders) == 1:
        owner = folders[0].for_outputs
        out = owner.inside(owner.figures)
    elif out is None:
        out = RunFolder.create_numbered(Path("runs"), "comparison").path
    elif existing := next((file for file in sorted(Path(out).glob("*-*.p[nd][gf]"))), None):
        raise UsageError(f"{out} already holds figures, such as {existing.name}. Choose another folder.")
    RunFolder(out).require_own()
    if by_settings:
        return [save_figure(figure, Path(out), name) for name, figure in by_settings.items()]
    ranges = {folder.trained_to() for folder in folders}
    return _save_usual_figures(table, axes[0], Path(out), ranges.pop() if len(ranges) == 1 else None)
