"""Figures of results: one for each evaluation and metric."""

import io
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from icl_lightning.analysis.results import MODEL, LabelledRow, Row
from icl_lightning.files import write_atomically

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
_MARKERS = ["o", "s", "^", "D", "v"]
_SOLVER_DASHES = ["--", "-.", ":"]
_MAX_LEGEND_ENTRIES = 40


class Curve(NamedTuple):
    """One predictor's line. `points` is (point, 4), with columns x, value, low and high; x is NaN for a lone number."""

    label: str
    is_model: bool
    points: np.ndarray


def curves(table: Sequence[LabelledRow]) -> list[Curve]:
    """A curve for each predictor and setting. Over several seeds it is the mean, in a band from least to most."""
    groups: dict[str, dict[str, dict[int | None, list[Row]]]] = defaultdict(dict)
    for labels, row in table:
        setting = ", ".join(
            value if key == "run" else f"{key}={value}" for key, value in labels.items() if key != "seed"
        )
        groups[row.predictor].setdefault(setting, defaultdict(list))[row.x].append(row)

    found = []
    for predictor, settings in groups.items():
        lines = {setting: np.array([_point(rows) for rows in by_x.values()]) for setting, by_x in settings.items()}
        first = next(iter(lines.values()))
        if predictor != MODEL and all(
            p.shape == first.shape and np.allclose(p, first, equal_nan=True) for p in lines.values()
        ):
            lines = {"": first}  # The settings did not change the task, so one line serves.
        for setting, points in lines.items():
            name = predictor.replace("_", " ")
            label = f"{name} ({setting})" if setting and predictor != MODEL else setting or name
            found.append(Curve(label, predictor == MODEL, points[points[:, 0].argsort()]))
    return found


def _point(seeds: list[Row]) -> tuple[float, float, float, float]:
    first, values = seeds[0], [row.value for row in seeds]
    x = math.nan if first.x is None else first.x
    if min(values) == max(values):
        return x, first.value, first.low, first.high
    return x, sum(values) / len(values), min(values), max(values)


def draw(lines: Sequence[Curve], axis: str, metric: str, title: str) -> Figure:
    """The curves on a linear scale and, if the model's values span a wide range, on a logarithmic one beside it."""
    focus = np.concatenate([line.points[:, 1] for line in [each for each in lines if each.is_model] or lines])
    focus = focus[np.isfinite(focus)]
    least, most = (focus.min(), focus.max()) if len(focus) else (0, 0)
    along_axis = any(np.isfinite(line.points[:, 0]).any() for line in lines)
    with_log = along_axis and 0 < 20 * least < most

    figure = Figure(figsize=(7.2 if with_log else 4.6, 3.1), layout="constrained")
    figure.suptitle(_literal(title), fontsize=10)
    panels = figure.subplots(1, 2 if with_log else 1, squeeze=False)[0]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25, linewidth=0.5)
        panel.tick_params(labelsize=9)
    if not along_axis:
        _draw_numbers(panels[0], lines, metric)
        return figure

    for panel in panels:
        handles = _draw_curves(panel, lines)[:_MAX_LEGEND_ENTRIES]
        panel.set(xlabel=_literal(axis), ylabel=_literal(metric.replace("_", " ")))
    if least >= 0 and most > 0:  # A solver can be far worse than predicting zero: keep the model readable.
        panels[0].set_ylim(-0.03 * most, min(panels[0].get_ylim()[1], 1.3 * max(most, 1)))
    if with_log:
        panels[1].set(yscale="log", ylim=(least / 5, most * 8))
    labels = [_literal(line.label) for line in lines[: len(handles)]]
    columns = max(1, min(4, int(12.5 * figure.get_figwidth()) // (max(map(len, labels)) + 4)))
    figure.set_figheight(3.0 + 0.2 * math.ceil(len(labels) / columns))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=9)
    return figure


def _draw_curves(panel: Axes, lines: Sequence[Curve]) -> list[Line2D]:
    handles, markers, dashes = [], cycle(_MARKERS), cycle(_SOLVER_DASHES)
    for line, colour in zip(lines, cycle(_COLOURS)):
        x, value, low, high = line.points.T
        if line.is_model:
            every = max(1, len(x) // 10)
            handles += panel.plot(x, value, c=colour, lw=1.8, marker=next(markers), ms=3.5, markevery=every, zorder=3)
        else:
            handles += panel.plot(x, value, c=colour, lw=1.4, ls=next(dashes), marker="x" if len(x) == 1 else "")
        panel.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
    panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    return handles


def _draw_numbers(panel: Axes, lines: Sequence[Curve], metric: str) -> None:
    for height, (line, colour) in enumerate(zip(lines, cycle(_COLOURS))):
        _, value, low, high = line.points[0]
        panel.plot([low, high], [height, height], value, height, "o", color=colour)
    panel.set_yticks(range(len(lines)), [_literal(line.label) for line in lines])
    panel.set(xlabel=_literal(metric.replace("_", " ")), ylim=(len(lines) - 0.5, -0.5))


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # Or matplotlib would read a user's label as a formula.


def save_figures(table: Sequence[LabelledRow], axis: str, folder: Path) -> list[Path]:
    """Write each figure as PNG and PDF, and return the PNG files."""
    groups = defaultdict(list)
    for labels, row in table:
        groups[row.evaluation, row.metric].append((labels, row))
    paths = []
    for (evaluation, metric), rows in groups.items():
        figure = draw(curves(rows), axis, metric, "" if evaluation == "standard" else evaluation)
        stem = re.sub(r"[^\w-]", "_", f"{evaluation}-{metric}")
        for extension in ("png", "pdf"):
            content = io.BytesIO()
            with rc_context({"pdf.fonttype": 42}):  # Publishers refuse matplotlib's default, Type 3 fonts.
                figure.savefig(content, format=extension, dpi=200)
            write_atomically(folder / f"{stem}.{extension}", [content.getbuffer()])
        paths.append(folder / f"{stem}.png")
    return paths
