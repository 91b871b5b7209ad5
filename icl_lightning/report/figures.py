"""Figures of a table of results, with a panel for each evaluation and metric, and their files."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from icl_lightning.core.rows import Row, Rows
from icl_lightning.files import write_atomically
from icl_lightning.report.panels import (
    COLOURS,
    Legend,
    UsersAxes,
    add_legend,
    draw_curves,
    draw_dots,
    draw_maps,
    is_share,
    line_styles,
    literal,
    model_range,
    new_panels,
    tidy,
    words,
)
from icl_lightning.report.table import headline, over_seeds

__all__ = ["COLOURS", "draw_maps", "draw_rows", "draw_table", "literal", "tidy"]


def draw_rows(rows: Sequence[Row], axis: str, columns: int = 3, *, ax: UsersAxes = None) -> Figure:
    """`draw_table`, for rows."""
    return draw_table(Rows(rows).table(), axis, columns=columns, ax=ax)


def draw_table(
    table: pd.DataFrame, axis: str, *, columns: int | None = None, trained_to: int | None = None, ax: UsersAxes = None
) -> Figure:
    """A panel for each evaluation and metric: curves against `x`, dots, or a map by `layer` and `head`.

    Args:
        table: As `table()` gives it, or some of its rows. Coordinates set lines apart, and seeds make a band.
        axis: What `x` counts.
        columns: The most panels side by side. Without it, a lone panel that spans decades gets a logarithmic twin.
        trained_to: Shade the axis up to here.
        ax: Your own axes, one for each panel.
    """
    parts = [part for _, part in table.groupby(["evaluation", "metric"], sort=False)]
    groups = [_lines(part[:0] if len(_heads(part)) else part) for part in parts]
    along_axis, styles = table.x.nunique() > 1, line_styles(pd.concat(groups))
    least, most = model_range(groups[0])
    spans_decades = along_axis and 0 < 20 * least < most and not is_share(table)
    if has_twin := spans_decades and len(parts) == 1 and ax is None and columns is None:
        parts, groups = parts * 2, groups * 2
    size = {1: (4.2, 2.8), 2: (3.4, 2.8)}.get(len(parts), (3.0, 2.2) if columns else (2.4, 2.0))
    if styles and not along_axis and not columns:  # Only dots.
        size = 3.8, 0.8 + 0.16 * min(max(map(len, groups)), 40)
    figure, panels = new_panels(len(parts), columns or (4 if along_axis else 3), size, ax)

    legend: Legend = {}
    for panel, part, lines in zip(panels, parts, groups, strict=True):
        evaluation, metric = part.evaluation.iloc[0], part.metric.iloc[0]
        if (table.evaluation != "standard").any():
            panel.set_title(words(evaluation), fontsize=9)
        if lines.empty:
            draw_maps([panel], [_heads(part).pivot_table("value", "layer", "head")], metric)
        elif part.x.nunique() > 1:
            legend |= draw_curves(tidy(panel), lines, styles, logarithmic=has_twin and panel is panels[1])
            legend |= _shade_training_range(panel, trained_to)
            panel.set(xlabel=literal(axis), ylabel=words(metric))
            panel.xaxis.label.set_visible(ax is not None or bool(columns) or panel.get_subplotspec().is_last_row())
        else:
            draw_dots(tidy(panel), dots := headline(lines.assign(predictor=lines.label)), styles)
            panel.set_xlabel(words(metric) + "".join(literal(f" ({axis}: {x})") for x in dots.x.dropna().unique()))
    add_legend(panels[0], legend | _bands(pd.concat(groups)), ax)
    return figure


def _heads(part: pd.DataFrame) -> pd.DataFrame:
    """The rows that give one number for a head."""
    return part[part.reindex(columns=["layer", "head"]).notna().all(axis=1) & part.x.isna()]


def _lines(part: pd.DataFrame) -> pd.DataFrame:
    """The means over seeds. Where seeds differ, their range is the `band`, in place of one seed's interval."""
    lines = over_seeds(part.assign(predictor=part.predictor.str.replace("_", " ")))
    varies = (lines.least < lines.most).groupby(lines.label).transform("any")
    band = varies.map({True: f"range of {lines.seeds.max()} seeds", False: "90% interval of the mean"})
    return lines.assign(low=lines.least.where(varies, lines.low), high=lines.most.where(varies, lines.high), band=band)


def _bands(lines: pd.DataFrame) -> Legend:
    """What the bands mean. Over seeds, a solver that does not depend on the seed keeps its own interval."""
    of_model = lines.dropna(subset="low").groupby("band", sort=False).is_model.any()
    labels = [f"solvers: {band}" if of_model.any() and not own else band for band, own in of_model.items()]
    return dict.fromkeys(labels, Patch(color="#555555", alpha=0.3, linewidth=0))


def _shade_training_range(panel: Axes, trained_to: int | None) -> Legend:
    if trained_to is None:
        return {}
    shade = panel.axvspan(0, trained_to, color="black", alpha=0.07, linewidth=0)
    panel.set_xlim(left=0)
    return {"training range": shade}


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
