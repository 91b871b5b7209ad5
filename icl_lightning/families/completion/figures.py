"""Figures of a completion model's weights, and of the solver's sweeps."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, ScalarFormatter

from icl_lightning import figures
from icl_lightning.families.completion.eagle_sweeps import TARGET_ERROR, TRACED_CONDITION
from icl_lightning.families.completion.extraction import effective_weights
from icl_lightning.families.completion.model import CompletionTransformer

_MAX_LAYERS_DRAWN = 16
_AXES = {
    "condition": r"condition number $\kappa$",
    "machines": "machines",
    "diversity": "diversity",
    "sketch": "sketch rank",
}
_STYLES = {  # Colours from Okabe and Ito's palette.
    "eagle": ("EAGLE", "#0072B2", "o"),
    "eagle_given_condition": (r"EAGLE, given $\kappa$", "#56B4E9", "D"),
    "conjugate_gradients": ("conjugate gradients", "#D55E00", "s"),
    "gradient_descent": ("gradient descent", "#009E73", "^"),
    "eagle_full_rank": ("full rank", "#0072B2", "o"),
    "eagle_low_rank": ("low rank", "#CC79A7", "v"),
}


def draw_weights(model: CompletionTransformer) -> Figure:
    """W_QK over W_VP for each layer. Heads read different rows, so one picture holds them all."""
    layers = effective_weights(model)[0][:_MAX_LAYERS_DRAWN]
    figure = Figure(figsize=(1.65 * len(layers) + 1.0, 3.5), layout="constrained")
    panels = figure.subplots(2, len(layers), squeeze=False)
    sums = [
        (heads / heads.abs().amax(dim=(1, 2), keepdim=True).clamp(min=1e-30)).sum(dim=0)
        for layer in layers
        for heads in layer
    ]
    figures.draw_maps(
        list(panels.T.flat), [pd.DataFrame(total.numpy(force=True)) for total in sums], "entry / largest entry"
    )
    for panel in panels.flat:
        for divide in (panel.axhline, panel.axvline):
            divide(model.columns - 0.5, color="#999999", linewidth=0.5)
        panel.set(xticks=[], yticks=[], aspect="equal")
        panel.invert_yaxis()
    for number, panel in enumerate(panels[0], start=1):
        panel.set_title(f"layer {number}", fontsize=10)
    panels[0, 0].set_ylabel("$W_Q W_K^T$")
    panels[1, 0].set_ylabel("$W_V W_P^T$")
    return figure


def draw_sweeps(table: pd.DataFrame, max_iterations: int) -> Figure:
    """Iterations to the target in each sweep. A miss is an open marker at the limit."""
    figure = Figure(figsize=(7.2, 5.4), layout="constrained")
    for panel, (sweep, axis) in zip(figure.subplots(2, 2).flat, _AXES.items(), strict=True):
        points = table[(table.evaluation == sweep) & (table.metric == "iterations")].groupby("predictor", sort=False)
        for method, rows in points:
            (label, colour, marker), settings, iterations = _STYLES[method], rows.setting.to_numpy(float), rows.value
            missed = settings[np.isinf(iterations)]
            panel.plot(settings, iterations, c=colour, marker=marker, ms=4, label=label)
            panel.plot(missed, np.full_like(missed, max_iterations), marker, c=colour, ms=6, fillstyle="none")
        figures.tidy(panel).set(xlabel=axis, ylabel=f"iterations to an error of {TARGET_ERROR:g}")
        if sweep == "machines":
            panel.set(xticks=settings, ylim=(0, 1.5 * panel.get_ylim()[1]))
        else:
            panel.set(xscale="log", yscale="log")
        if sweep == "sketch":
            panel.set_xticks(settings)
            panel.xaxis.set(major_formatter=ScalarFormatter(), minor_locator=NullLocator())
        if len(points) > 1:
            panel.legend(frameon=False, fontsize=8, loc="center right" if sweep == "condition" else "best")
    return figure


def draw_convergence(table: pd.DataFrame) -> Figure:
    """Each method's error along the way, at one condition number."""
    figure = Figure(figsize=(5.2, 3.6), layout="constrained")
    panel = figure.subplots()
    for method, (label, colour, _) in _STYLES.items():
        if len(rows := table[(table.evaluation == "convergence") & (table.predictor == method)]):
            panel.loglog(rows.x, rows.value, c=colour, label=label)
    figures.tidy(panel).set(xlabel="iterations", ylabel="relative error")
    panel.set_title(rf"condition number $\kappa$ = {TRACED_CONDITION:,.0f}", fontsize=10)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure
