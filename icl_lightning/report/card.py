"""The figure of a comparison."""

import math
from collections.abc import Sequence
from itertools import cycle
from textwrap import fill
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from icl_lightning.report.figures import BAR, COLOURS, add_legend, literal, scale_numbers, tidy
from icl_lightning.report.summary_rows import OK, SummaryRow

MAX_PANELS = 48
_ARROWS = {True: " ↑", False: " ↓", None: ""}
_CHANCE: dict[str, Any] = {"color": "#777777", "linestyle": ":", "linewidth": 1.3}
_SOLVER: dict[str, Any] = {"color": "#000000", "linestyle": "--", "linewidth": 1.0}


def draw_card(groups: Sequence[Sequence[SummaryRow]]) -> Figure:
    """A panel for each group of rows, in which each variant has a line."""
    shown = groups[:MAX_PANELS]
    variants = list(dict.fromkeys(row.label for rows in shown for row in rows if row.kind == "model"))
    columns = math.ceil(len(shown) / math.ceil(len(shown) / 4))
    lines = math.ceil(len(shown) / columns)
    width = 0.2 + 0.07 * max(map(len, variants)) + max(3, 1.85 * columns)
    figure = Figure(figsize=(width, lines * (1.0 + 0.19 * len(variants))), layout="constrained")
    for index, rows in enumerate(shown):
        panel = tidy(figure.add_subplot(lines, columns, index + 1))
        panel.set_yticks(range(len(variants)), map(literal, variants))
        panel.tick_params(labelsize=8, labelleft=index % columns == 0, left=False)
        panel.set_ylim(len(variants) - 0.4, -0.6)
        _draw_group(panel, rows, variants)
    if len(groups) > len(shown):
        figure.suptitle(f"The first {len(shown)} of {len(groups)} measurements", fontsize=9)
    kinds = {row.kind for rows in shown for row in rows if row.kind != "solver" or row.higher_is_better is not None}
    seeds = max(row.seeds or 0 for rows in shown for row in rows)
    entries = {
        f"mean of {seeds} seeds" if seeds > 1 else "one seed": Line2D([], [], c="#555555", marker="o", ls="", ms=5)
    }
    entries |= {"lowest to highest": Line2D([], [], c="#555555", **BAR)} if seeds > 1 else {}
    entries |= {"best solver": Line2D([], [], **_SOLVER)} if "solver" in kinds else {}
    entries |= {"chance": Line2D([], [], **_CHANCE)} if "chance" in kinds else {}
    add_legend(figure, entries)
    return figure


def _draw_group(panel: Axes, rows: Sequence[SummaryRow], variants: Sequence[str]) -> None:
    first = rows[0]
    panel.set_title("\n".join(fill(literal(text), 32) for text in (first.recipe, first.place) if text), fontsize=7.5)
    panel.set_xlabel(literal(first.metric.replace("_", " ")) + _ARROWS[first.higher_is_better], fontsize=8, labelpad=2)
    values: dict[str, list[float]] = {"model": [], "solver": [], "chance": []}
    colours = dict(zip(variants, cycle(COLOURS)))
    for row in rows:
        finite = [each for each in (row.mean, row.low, row.high) if each is not None and math.isfinite(each)]
        values[row.kind] += finite[: 3 if row.kind == "model" else 1] if len(finite) == 3 else []
        if row.kind != "model":
            continue
        height, colour = variants.index(row.label), colours[row.label]
        if len(finite) == 3:
            panel.plot(finite[1:], [height, height], c=colour, **BAR)
            panel.plot(finite[0], height, "o", c=colour, ms=5, zorder=3)
        if row.status != OK:
            text = panel.text(0.5, height, row.status, c=colour, size=7, style="italic", ha="center")
            text.set(va="bottom" if len(finite) == 3 else "center", transform=panel.get_yaxis_transform())
    best = [] if first.higher_is_better is None else sorted(values["solver"], reverse=first.higher_is_better)[:1]
    for marks, style in ((best, _SOLVER), (values["chance"], _CHANCE)):
        for value in marks:
            panel.axvline(value, **style)
    shown = values["model"] + values["chance"]
    scale_numbers(panel, first.metric, shown + best, min(shown, default=0))
