"""The three kinds of panel, which are curves, dots and heat maps, and the figure that holds them.

Curves and dots are drawn from `lines`: a table with a `label`, `is_model`, `metric`, `value`, `low` and `high`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from icl_lightning.errors import UsageError

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
_MAX_LEGEND_ENTRIES = 40
_ROUND_STEPS = [1, 2, 5, 10]
_SHARES = ("accuracy", "exact_match", "answer", "majority", "closure")
_FAR = 3  # A solver with more than so many times the model's largest value gets a logarithmic scale.

UsersAxes: TypeAlias = Any
"""A user's matplotlib axes, one or a sequence or array of them. None asks for a new figure."""
Styles: TypeAlias = Mapping[str, dict[str, Any]]
Legend: TypeAlias = dict[str, Artist]


def literal(text: str) -> str:
    """A user's label, which matplotlib will not read as a formula."""
    return text.replace("$", r"\$")


def words(name: Any) -> str:
    """The name of a metric or an evaluation, as a label."""
    return literal(name.replace("_", " "))


def tidy(panel: Axes) -> Axes:
    """The look that all our panels share."""
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(alpha=0.25, linewidth=0.5)
    panel.tick_params(labelsize=9)
    return panel


def new_panels(count: int, most: int, size: tuple[float, float], ax: UsersAxes = None) -> tuple[Figure, list[Any]]:
    """A figure with panels of a size in inches, at `most` so many side by side. Or else the user's own axes."""
    if ax is None:
        rows = math.ceil(count / most)
        columns, (width, height) = math.ceil(count / rows), size
        figure = Figure(figsize=(0.4 + width * columns, 0.3 + height * rows), layout="constrained")
        return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    panels = np.ravel(ax).tolist()
    if len(panels) < count:
        raise UsageError(f"The figure has {count} panels, but ax has {len(panels)}. Give more axes, or draw less.")
    return panels[0].figure, panels[:count]


def add_legend(panel: Any, entries: Legend, ax: UsersAxes = None) -> None:
    """Under the panels, where the figure grows by its height. In a user's axes it goes inside, and nothing grows."""
    if not entries:
        return
    labels, figure = list(entries)[:_MAX_LEGEND_ENTRIES], panel.figure
    blank = [entries[label] for label in labels], [""] * len(labels)
    if ax is not None:
        legend = panel.legend(*blank, frameon=False, fontsize="x-small")
    else:
        columns = max(1, min(5, int(14 * figure.get_figwidth()) // (max(map(len, labels)) + 6)))
        figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(labels) / columns))
        legend = figure.legend(*blank, loc="outside lower center", ncols=columns, frameon=False, fontsize=8.5)
    for text, label in zip(legend.texts, labels, strict=True):
        text.set_text(literal(label))  # Before 3.10, matplotlib would leave out a label that starts with an underscore.


def line_styles(lines: pd.DataFrame) -> Styles:
    """By label: a colour, and then markers for a model or dashes for a solver."""
    styles, markers, dashes = {}, cycle("os^Dv"), cycle(["--", "-.", ":"])
    for (label, is_model), colour in zip(dict(lines[["label", "is_model"]].values).items(), cycle(COLOURS)):
        if is_model:
            styles[label] = {"color": colour, "lw": 1.8, "marker": next(markers), "ms": 3.5, "zorder": 3}
        else:
            styles[label] = {"color": colour, "lw": 1.4, "ls": next(dashes)}
    return styles


def draw_curves(panel: Axes, lines: pd.DataFrame, styles: Styles, logarithmic: bool) -> Legend:
    """Each line against its `x`, in its band."""
    legend: Legend = {}
    for label, unsorted in lines.dropna(subset="x").groupby("label", sort=False):
        line, style = unsorted.sort_values("x").astype({"x": float}), styles[label]
        if len(line) == 1:  # Neither dashes nor a band would show.
            style = {"marker": "x"} | style | {"ms": 7, "ls": ""}
            panel.vlines(line.x, line.low, line.high, style["color"], alpha=0.3, linewidth=5)
        (legend[label],) = panel.plot(line.x, line.value, markevery=max(1, len(line) // 10), **style)
        panel.fill_between(line.x, line.low, line.high, color=style["color"], alpha=0.18, linewidth=0)
    panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=_ROUND_STEPS))
    _scale(lines, panel.set_yscale, panel.set_ylim, logarithmic)
    least, most = model_range(lines)
    if not logarithmic and least >= 0 and panel.get_ylim()[1] > _FAR * max(most, 1):
        legend["logarithmic above"] = _compress_above(panel, max(most, 1))
    return legend


def _compress_above(panel: Axes, most: float) -> Artist:
    """A solver can be far worse than the model. The top third of the panel is logarithmic, so both stay readable."""
    edge, top = 1.2 * most, 10.0 ** math.ceil(math.log10(panel.dataLim.ymax))
    ticks = np.array(MaxNLocator(2, steps=_ROUND_STEPS).tick_values(0, most))
    panel.set_yscale("symlog", linthresh=edge, linscale=2 * math.log10(top / edge))
    panel.set(ylim=(-0.03 * most, top), yticks=[*ticks[ticks < edge], top])
    panel.yaxis.set_major_formatter("{x:g}")
    return panel.axhline(edge, color="#555555", linewidth=0.6)


def draw_dots(panel: Axes, lines: pd.DataFrame, styles: Styles, marks: pd.DataFrame | None = None) -> None:
    """A dot on a bar for each line, from the top down. The scale also makes room for the lines `marks`."""
    heights, colours = range(len(lines)), [styles[label]["color"] for label in lines.label]
    panel.hlines(heights, lines.low, lines.high, colours, alpha=0.3, linewidth=5)
    panel.scatter(lines.value, heights, s=30, c=colours, zorder=3)
    panel.set_yticks(heights, map(literal, lines.label))
    panel.set_ylim(len(lines) - 0.4, -0.6)
    panel.xaxis.set_major_locator(MaxNLocator(3, steps=_ROUND_STEPS))
    shown = pd.concat([lines, marks])
    logarithmic = 0 < 10 * model_range(lines)[0] < _finite(shown.value).max()
    if _scale(shown, panel.set_xscale, panel.set_xlim, logarithmic):
        panel.locator_params("x", numticks=4)
    panel.xaxis.set_major_formatter("{x:g}")


def model_range(lines: pd.DataFrame) -> tuple[float, float]:
    """The least and the most of the model's finite values, or of all if there is no model."""
    values = _finite(lines.value[lines.is_model | ~lines.is_model.any()])
    return values.min(), values.max()


def is_share(lines: pd.DataFrame) -> bool:
    """Whether an axis should show all of 0 to 1. A user's accuracy may be in percent."""
    return lines.metric.iloc[0] in _SHARES and _finite(lines.value).between(0, 1).all()


def _finite(values: pd.Series) -> pd.Series:
    return values[np.isfinite(values)]


def _scale(lines: pd.DataFrame, set_scale: Callable, set_limits: Callable, logarithmic: bool) -> bool:
    """Make the axis of the values show a share's whole range, or zero, or decades. Returns whether it shows decades."""
    values, least = _finite(lines.value), model_range(lines)[0]
    if is_share(lines):
        set_limits(-0.04, 1.04)
    elif logarithmic:
        floor = 10.0 ** math.floor(math.log10(least))
        if values.min() < floor / 10:  # Linear below the model, so that an exact solver's rounding takes no room.
            set_scale("symlog", linthresh=floor, linscale=0.25 * math.log10(10 * values.max() / floor))
            set_limits(min(-0.2 * floor, 1.5 * values.min()), 2 * values.max())
        else:
            set_scale("log")
            set_limits(values.min() / 2, 2 * values.max())
        return True
    elif least >= 0:
        set_limits(min(0, values.min()) - 0.04 * values.max())
    return False


def draw_maps(panels: Sequence[Any], grids: Sequence[pd.DataFrame], label: str, floor: float | None = None) -> None:
    """A heat map of each table, with its index upwards, on one scale with one colour bar. Blue is positive.

    Args:
        panels: One for each table.
        grids: Tables whose index and columns are named, as `pivot` gives them. Large cells show their numbers too.
        label: What the values are.
        floor: Makes the scale logarithmic, from this value up.
    """
    values = _finite(pd.Series(np.concatenate(grids, axis=None)))
    colours, scale = "Blues", Normalize(0, values.max() if values.any() else 1)
    if values.min() < 0:
        colours, scale = "RdBu", CenteredNorm(halfrange=values.abs().max())
    elif floor:
        scale = LogNorm(floor, values.max())
    for panel, grid in zip(panels, grids, strict=True):
        shades = grid.clip(lower=scale.vmin).to_numpy()  # A logarithmic scale would leave a zero blank.
        image = panel.imshow(shades, colours, scale, origin="lower", aspect="auto", interpolation="nearest")
        for axis, names in ((panel.xaxis, grid.columns), (panel.yaxis, grid.index)):
            axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=_ROUND_STEPS))
            axis.set_major_formatter(_naming(names))
            axis.set_label_text(words(names.name or ""), fontsize=9)
        panel.tick_params(labelsize=8)
        has_room = min(panel.bbox.size / grid.T.shape) > panel.figure.dpi / 4
        for (row, column), value in np.ndenumerate(grid) if has_room else ():
            is_dark = np.dot(image.to_rgba(shades[row, column]), [0.3, 0.6, 0.1, 0]) < 0.5
            text = "" if math.isnan(value) else f"{value:.2g}"
            panel.text(column, row, text, ha="center", va="center", size=7, c="white" if is_dark else "black")
    bar = panel.figure.colorbar(image, ax=panels, label=words(label), pad=0.02)
    bar.ax.tick_params(labelsize=8)
    bar.solids.set(rasterized=False, edgecolor="face")  # In a PDF, each raster would hold a bitmap of the whole figure.


def _naming(names: pd.Index) -> FuncFormatter:
    by_position = dict(enumerate(names))
    return FuncFormatter(lambda position, _: literal(str(by_position.get(position, ""))))
