"""The figure of a comparison."""

from collections.abc import Mapping
from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from icl_lightning.report.panels import (
    Legend,
    UsersAxes,
    add_legend,
    draw_dots,
    line_styles,
    literal,
    new_panels,
    tidy,
    words,
)
from icl_lightning.report.summary_rows import CHANCE, OK

MAX_PANELS = 48


def draw_card(groups: Mapping[tuple[str, str, str], pd.DataFrame], ax: UsersAxes) -> Figure:
    """A panel for each group of a summary, by its recipe, metric and place, in which each variant has a line."""
    shown, table = list(groups.items())[:MAX_PANELS], pd.concat(groups.values())
    models = table[table.kind == "model"].assign(is_model=True)
    styles = line_styles(models)
    width = 1.65 + (0.9 + 0.07 * max(map(len, styles))) / min(len(shown), 4)
    figure, panels = new_panels(len(shown), 4, (width, 1.0 + 0.19 * len(styles)), ax)

    seeds = models.seeds.max()
    legend: Legend = {
        f"mean of {seeds} seeds" if seeds > 1 else "one seed": Line2D([], [], c="#555", marker="o", ls="")
    }
    if seeds > 1:
        legend["lowest to highest"] = Line2D([], [], c="#555", alpha=0.3, lw=5)
    for panel, ((recipe, metric, place), rows) in zip(panels, shown, strict=True):
        rows = rows.assign(value=rows["mean"], is_model=rows.kind != "solver")
        dots = rows[rows.kind == "model"].set_index("label").reindex(pd.Index(styles, name="label")).reset_index()
        marks = _marks(rows)
        draw_dots(tidy(panel), dots.assign(metric=metric, is_model=True), styles, marks)
        legend |= _annotate(panel, dots, marks)
        panel.tick_params(labelsize=8, labelleft=ax is not None or panel.get_subplotspec().is_first_col(), left=False)
        panel.set_title("\n".join(fill(literal(text), 32) for text in (recipe, place) if text), fontsize=7.5)
        arrow = {True: " ↑", False: " ↓"}.get(rows.higher_is_better.iloc[0], "")
        panel.set_xlabel(words(metric) + arrow, fontsize=8, labelpad=2)
    if len(groups) > len(shown):
        figure.suptitle(f"The first {len(shown)} of {len(groups)} measurements", fontsize=9)
    add_legend(panels[0], legend, ax)
    return figure


def _marks(rows: pd.DataFrame) -> pd.DataFrame:
    """The best solver, if the metric says which that is, and chance."""
    rows = rows[np.isfinite(rows.value)]
    solvers = rows[rows.kind == "solver"].dropna(subset="higher_is_better")
    best = solvers.sort_values("value", ascending=not solvers.higher_is_better.any()).head(1)
    return pd.concat([best, rows[rows.kind == CHANCE]])


def _annotate(panel: Axes, dots: pd.DataFrame, marks: pd.DataFrame) -> Legend:
    """Say what went wrong with a variant, and draw the marks."""
    for height, status in dots.status[dots.status != OK].dropna().items():
        above_dot = 0.5, height - 0.25
        panel.text(*above_dot, status, size=7, style="italic", ha="center", transform=panel.get_yaxis_transform())
    legend: Legend = {}
    for kind, value in marks[["kind", "value"]].values:
        if kind == CHANCE:
            legend[CHANCE] = panel.axvline(value, color="#777777", linestyle=":", linewidth=1.3)
        else:
            legend["best solver"] = panel.axvline(value, color="black", linestyle="--", linewidth=1)
    return legend
