"""Figures of results: one for each evaluation and metric, and those that hold several as panels."""

import io
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from icl_lightning.core.rows import MODEL, Row
from icl_lightning.files import write_atomically
from icl_lightning.report.labels import readable_labels, varying_keys
from icl_lightning.report.results_file import LabelledRow

__all__ = ["COLOURS", "draw_rows", "literal", "tidy"]

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
_MARKERS = ["o", "s", "^", "D", "v"]
_SOLVER_DASHES = ["--", "-.", ":"]
_TRAINING_RANGE: dict[str, Any] = {"color": "#000000", "alpha": 0.07, "linewidth": 0}
BAR: dict[str, Any] = {"alpha": 0.3, "linewidth": 5, "solid_capstyle": "butt"}
_SCALE_EDGE: dict[str, Any] = {"color": "#555555", "linewidth": 0.6, "label": "logarithmic above"}
_FAR = 3  # A solver with more than so many times the model's largest value gets a logarithmic scale.
_MAX_LEGEND_ENTRIES = 40
_MAX_OWN_FIGURES = 4
_MAX_PANELS = 36

_Styles = dict[str, dict[str, Any]]


class Curve(NamedTuple):
    """One predictor's line. `points` is (point, 4), with columns x, value, low and high; x is NaN for a lone number."""

    label: str
    is_model: bool
    points: np.ndarray
    seeds: int = 1

    @property
    def band(self) -> str:
        """What `low` and `high` mean, if the curve has them."""
        if not np.isfinite(self.points[:, 2:]).any():
            return ""
        return f"range of {self.seeds} seeds" if self.seeds > 1 else "90% interval of the mean"


def curves(table: Sequence[LabelledRow]) -> list[Curve]:
    """A curve for each predictor and setting. Over several seeds it is the mean, in a band from least to most."""
    groups: dict[str, dict[str, dict[int | None, list[Row]]]] = defaultdict(dict)
    for setting, (_, row) in zip(readable_labels([labels for labels, _ in table]), table, strict=True):
        groups[row.predictor].setdefault(setting, defaultdict(list))[row.x].append(row)

    found = []
    for predictor, settings in groups.items():
        lines = {setting: _curve(by_x) for setting, by_x in settings.items()}
        first = next(iter(lines.values()))
        if predictor != MODEL and all(
            p.shape == first.points.shape and np.allclose(p, first.points, equal_nan=True)
            for p in (line.points for line in lines.values())
        ):
            lines = {"": first}  # The settings did not change the task, so one line serves.
        for setting, line in lines.items():
            name = predictor.replace("_", " ")
            label = f"{name} ({setting})" if setting and predictor != MODEL else setting or name
            found.append(line._replace(label=label, is_model=predictor == MODEL))
    return found


def _curve(by_x: Mapping[int | None, list[Row]]) -> Curve:
    seeds = max(len(rows) if len({row.value for row in rows}) > 1 else 1 for rows in by_x.values())
    points = []
    for x, rows in by_x.items():
        values = np.array([row.value for row in rows])
        band = (values.min(), values.max()) if seeds > 1 else (rows[0].low, rows[0].high)
        points.append((math.nan if x is None else x, values.mean() if seeds > 1 else values[0], *band))
    return Curve("", False, np.array(sorted(points)), seeds)


def draw(lines: Sequence[Curve], axis: str, metric: str, title: str, trained_to: int | None = None) -> Figure:
    """The curves on a linear scale and, if the model's values span a wide range, on a logarithmic one beside it."""
    least, most = _focus(lines)
    with_log = _has_axis(lines) and 0 < 20 * least < most and not _is_share(metric, _values(lines))
    height = 3.1 if _has_axis(lines) else 0.9 + 0.25 * min(len(lines), _MAX_LEGEND_ENTRIES)
    figure = Figure(figsize=(7.2 if with_log else 4.6, height), layout="constrained")
    figure.suptitle(literal(title), fontsize=10)
    for panel in figure.subplots(1, 2 if with_log else 1, squeeze=False)[0]:
        _draw_panel(panel, lines, _styles(lines), axis, metric, trained_to)
    if with_log:
        _log_scale(panel, lines, least)
    _add_legend(figure, lines, _has_axis(lines), trained_to)
    return figure


def draw_panels(evaluations: Mapping[str, Sequence[Curve]], axis: str, metric: str, trained_to: int | None) -> Figure:
    """A panel for each evaluation, with the same style for a predictor in all."""
    columns = {1: 1, 2: 2, 4: 2, 3: 3, 5: 3, 6: 3, 9: 3}.get(len(evaluations), 5 if len(evaluations) > 12 else 4)
    rows = math.ceil(len(evaluations) / columns)
    along_axis = any(_has_axis(lines) for lines in evaluations.values())
    width, height = (2.4, 1.9) if along_axis else (3.8, 0.9 + 0.15 * max(map(len, evaluations.values())))
    figure = Figure(figsize=(0.4 + width * columns, 0.3 + height * rows), layout="constrained")
    every_line = [line for lines in evaluations.values() for line in lines]
    for index, (title, lines) in enumerate(evaluations.items()):
        panel = figure.add_subplot(rows, columns, index + 1)
        _draw_panel(panel, lines, _styles(every_line), axis, metric, trained_to)
        panel.set_title(literal(title.replace("_", " ")), fontsize=9)
        if _has_axis(lines):
            panel.xaxis.label.set_visible(index + columns >= len(evaluations))
            panel.yaxis.label.set_visible(index % columns == 0)
    _add_legend(figure, every_line, along_axis, trained_to)
    return figure


def draw_rows(rows: Sequence[Row], axis: str, columns: int = 3) -> Figure:
    """A panel for each evaluation and metric. Predictors named `head L.H` are drawn as a map, by layer and head."""
    groups: dict[tuple[str, str], list[LabelledRow]] = defaultdict(list)
    for row in rows:
        groups[row.evaluation, row.metric].append(({}, row))
    height = math.ceil(len(groups) / columns)
    figure = Figure(figsize=(3.2 * columns, 2.5 * height), layout="constrained")
    drawn: list[Curve] = []
    for index, ((evaluation, metric), table) in enumerate(groups.items()):
        panel = figure.add_subplot(height, columns, index + 1)
        panel.set_title(literal(evaluation.replace("_", " ")), fontsize=9)
        if heads := [row for _, row in table if re.fullmatch(r"head \d+\.\d+", row.predictor)]:
            _draw_heads(panel, heads, metric)
        else:
            drawn += (lines := curves(table))
            _draw_panel(panel, lines, _styles(drawn), axis, metric, None)
    _add_legend(figure, drawn, _has_axis(drawn), None)
    return figure


def _draw_heads(panel: Axes, rows: Sequence[Row], metric: str) -> None:
    places = np.array([row.predictor.removeprefix("head ").split(".") for row in rows], dtype=int)
    grid = np.full(places.max(axis=0) + 1, np.nan)
    grid[*places.T] = [row.value for row in rows]
    cmap, norm = ("RdBu", CenteredNorm()) if (grid < 0).any() else ("Blues", Normalize(vmin=0))
    image = panel.imshow(grid, cmap, norm, origin="lower", aspect="auto")
    panel.figure.colorbar(image, label=literal(metric.replace("_", " ")))
    panel.set(xlabel="head", ylabel="layer")
    panel.locator_params(integer=True, min_n_ticks=1)


def tidy(panel: Axes) -> Axes:
    """The look that all our panels share."""
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(alpha=0.25, linewidth=0.5)
    panel.tick_params(labelsize=9)
    return panel


def _is_share(metric: str, values: Iterable[float]) -> bool:
    """Whether the axis should show all of 0 to 1. A user's accuracy may be in percent."""
    return metric in ("accuracy", "exact_match", "closure") and all(0 <= value <= 1 for value in values)


def _has_axis(lines: Sequence[Curve]) -> bool:
    """Whether there are two places on the axis. One alone is drawn as a single number."""
    return len({x for line in lines for x in line.points[:, 0] if np.isfinite(x)}) > 1


def _focus(lines: Sequence[Curve]) -> tuple[float, float]:
    """The range of the model's values, or of all if there is no model."""
    values = _values([line for line in lines if line.is_model] or lines)
    return (values.min(), values.max()) if len(values) else (0, 0)


def _styles(lines: Sequence[Curve]) -> _Styles:
    styles, markers, dashes = {}, cycle(_MARKERS), cycle(_SOLVER_DASHES)
    for (label, is_model), colour in zip({line.label: line.is_model for line in lines}.items(), cycle(COLOURS)):
        if is_model:
            styles[label] = {"color": colour, "lw": 1.8, "marker": next(markers), "ms": 3.5, "zorder": 3}
        else:
            styles[label] = {"color": colour, "lw": 1.4, "ls": next(dashes)}
    return styles


def _draw_panel(
    panel: Axes, lines: Sequence[Curve], styles: _Styles, axis: str, metric: str, trained_to: int | None
) -> None:
    tidy(panel)
    if not _has_axis(lines):
        _draw_numbers(panel, lines, styles, axis, metric)
        return
    for line in lines:
        x, value, low, high = line.points.T
        style = {"marker": "x" if len(x) == 1 else "", **styles[line.label]}
        panel.plot(x, value, markevery=max(1, len(x) // 10), **style)
        panel.fill_between(x, low, high, color=style["color"], alpha=0.18, linewidth=0)
    panel.set(xlabel=literal(axis), ylabel=literal(metric.replace("_", " ")))
    panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    if trained_to is not None:
        panel.axvspan(0, trained_to, **_TRAINING_RANGE)
        panel.set_xlim(left=0)
    least, most = _focus(lines)
    if _is_share(metric, _values(lines)):
        panel.set_ylim(-0.03, 1.03)
    elif least >= 0 and most > 0 and panel.dataLim.ymax > _FAR * max(most, 1):
        _compress_above(panel, max(most, 1))
    elif least >= 0 and most > 0:
        panel.set_ylim(bottom=min(0, _values(lines).min()) - 0.03 * panel.dataLim.ymax)


def _values(lines: Sequence[Curve]) -> np.ndarray:
    values = np.concatenate([line.points[:, 1] for line in lines])
    return values[np.isfinite(values)]


def _compress_above(panel: Axes, most: float) -> None:
    """A solver can be far worse than the model. The top third of the panel is logarithmic, so both stay readable."""
    ticks = [tick for tick in MaxNLocator(2, steps=[1, 2, 5, 10]).tick_values(0, most) if tick < 1.2 * most]
    edge, top = 1.2 * most, 10.0 ** math.ceil(math.log10(panel.dataLim.ymax))
    panel.set_yscale("symlog", linthresh=edge, linscale=2 * math.log10(top / edge))
    panel.set(ylim=(-0.03 * most, top), yticks=[*ticks, top])
    panel.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    panel.axhline(edge, **_SCALE_EDGE)


def _log_scale(panel: Axes, lines: Sequence[Curve], least: float) -> None:
    """Logarithmic, but linear below the model's values if an exact solver lies there, so that zero has a place."""
    values, floor = _values(lines), 10.0 ** math.floor(math.log10(least))
    for edge in panel.findobj(lambda artist: artist.get_label() == _SCALE_EDGE["label"]):
        edge.remove()
    if values.min() < floor / 10:
        panel.set_yscale("symlog", linthresh=floor, linscale=0.5)
        panel.set_ylim(-0.2 * floor, 2 * values.max())
    else:
        panel.set(yscale="log", ylim=(values.min() / 2, 2 * values.max()))


def _draw_numbers(panel: Axes, lines: Sequence[Curve], styles: _Styles, axis: str, metric: str) -> None:
    for height, line in enumerate(lines):
        _, value, low, high = line.points[0]
        colour = styles[line.label]["color"]
        panel.plot([low, high], [height, height], color=colour, **BAR)
        panel.plot(value, height, "o", color=colour)
    panel.set_yticks(range(len(lines)), [literal(line.label) for line in lines])
    place = next((f" ({axis}: {x:.0f})" for line in lines for x in line.points[:, 0] if np.isfinite(x)), "")
    panel.set(xlabel=literal(metric.replace("_", " ") + place), ylim=(len(lines) - 0.5, -0.5))
    scale_numbers(panel, metric, _values(lines).tolist(), _focus(lines)[0])


def scale_numbers(panel: Axes, metric: str, values: Sequence[float], least: float) -> None:
    """A horizontal axis for finite values: a share's whole range, or else one that shows zero.

    Over a wide range it is logarithmic down to `least`, the lowest of the models, and linear below. So an exact solver
    has a place, and its rounding error takes no room.
    """
    panel.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
    if _is_share(metric, values):
        panel.set_xlim(-0.05, 1.05)
    elif values and 0 < 10 * least < max(values):
        floor, top = math.floor(math.log10(least)), math.ceil(math.log10(max(values)))
        step = math.ceil((top - floor + 1) / 4)
        panel.set_xscale("symlog", linthresh=10.0**floor, linscale=0.25 * (top - floor))
        panel.set_xticks([0, *(10.0**power for power in range(floor + -floor % step, top + 1, step))])
        panel.set_xlim(min(-0.2 * 10.0**floor, 1.5 * min(values)), 1.5**step * max(values))
    else:
        panel.update_datalim([(0, 0)], updatey=False)
        panel.autoscale_view(scaley=False)
    panel.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))


def _add_legend(figure: Figure, lines: Sequence[Curve], along_axis: bool, trained_to: int | None) -> None:
    styles = list(_styles(lines).items())[:_MAX_LEGEND_ENTRIES] if along_axis else []
    entries: dict[str, Artist] = {literal(label): Line2D([], [], **style) for label, style in styles}
    # Over seeds, a solver that does not depend on the seed keeps its own interval.
    bands = {line.band: line.is_model for line in sorted(lines, key=lambda line: line.is_model) if line.band}
    for band, is_model in bands.items():
        label = f"solvers: {band}" if any(bands.values()) and not is_model else band
        entries[label] = Patch(color="#555555", alpha=BAR["alpha"], linewidth=0)
    if along_axis and trained_to is not None:
        entries["training range"] = Patch(**_TRAINING_RANGE)
    for edge in figure.findobj(lambda artist: artist.get_label() == _SCALE_EDGE["label"]):
        entries[str(edge.get_label())] = edge
    add_legend(figure, entries)


def add_legend(figure: Figure, entries: Mapping[str, Artist]) -> None:
    """Under the panels, in as many columns as fit. The figure grows by its height."""
    if not entries:
        return
    columns = max(1, min(5, int(14 * figure.get_figwidth()) // (max(map(len, entries)) + 6)))
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(entries) / columns))
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False, fontsize=8.5)


def literal(text: str) -> str:
    """A user's label, which matplotlib will not read as a formula."""
    return text.replace("$", r"\$")


def save_figures(table: Sequence[LabelledRow], axis: str, folder: Path, trained_to: int | None = None) -> list[Path]:
    """Write the figures, and return their PNG files. Among many evaluations, only `standard` has one of its own."""
    groups: dict[str, dict[str, list[LabelledRow]]] = defaultdict(lambda: defaultdict(list))
    for labels, row in table:
        groups[row.metric][row.evaluation].append((labels, row))
    paths = []
    for metric, by_evaluation in groups.items():
        evaluations = {evaluation: curves(rows) for evaluation, rows in by_evaluation.items()}
        for evaluation, lines in evaluations.items():
            if evaluation == "standard" or len(evaluations) <= _MAX_OWN_FIGURES:
                if _has_axis(lines) and 1 < len(panels := _by_later_keys(by_evaluation[evaluation])) <= _MAX_PANELS:
                    figure = draw_panels({key: curves(rows) for key, rows in panels.items()}, axis, metric, trained_to)
                else:
                    figure = draw(lines, axis, metric, "" if evaluation == "standard" else evaluation, trained_to)
                paths.append(save_figure(figure, folder, f"{evaluation}-{metric}"))
        names = list(evaluations) if len(evaluations) > 1 else []
        for page, start in enumerate(range(0, len(names), _MAX_PANELS), start=1):
            shown = {name: evaluations[name] for name in names[start : start + _MAX_PANELS]}
            figure = draw_panels(shown, axis, metric, trained_to)
            paths.append(save_figure(figure, folder, f"{metric}-panels" + (f"-{page}" if start else "")))
    return paths


def _by_later_keys(table: Sequence[LabelledRow]) -> dict[str, list[LabelledRow]]:
    """A sweep over several keys would be a tangle in one panel. Only the first key's values share one."""
    later, panels = varying_keys([labels for labels, _ in table])[1:], defaultdict(list)
    titles = readable_labels([{key: labels.get(key, "") for key in later} for labels, _ in table])
    for title, (labels, row) in zip(titles, table, strict=True):
        panels[title].append(({key: text for key, text in labels.items() if key not in later}, row))
    return panels


@contextmanager
def missing_glyphs_ignored() -> Iterator[None]:
    """matplotlib draws a box for a character that its font lacks, and would warn of each one in each figure."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from|Matplotlib currently does not support")
        yield


def rendered(figure: Figure) -> Iterator[tuple[str, memoryview]]:
    """A figure as a PNG and as a PDF, each beside its extension."""
    layout = figure.get_layout_engine()
    for extension in ("png", "pdf"):
        content = io.BytesIO()
        # Publishers refuse matplotlib's default, Type 3 fonts.
        with rc_context({"pdf.fonttype": 42}), missing_glyphs_ignored():
            figure.savefig(content, format=extension, dpi=200)
        figure.set_layout_engine(layout if extension == "pdf" else "none")  # The PDF reuses the PNG's layout.
        yield extension, content.getbuffer()


def save_figure(figure: Figure, folder: Path, name: str) -> Path:
    """Write a PNG and a PDF, and return the PNG file."""
    stem = re.sub(r"[^\w-]", "_", name)
    for extension, content in rendered(figure):
        write_atomically(folder / f"{stem}.{extension}", [content])
    return folder / f"{stem}.png"
