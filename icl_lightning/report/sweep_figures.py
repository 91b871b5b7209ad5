"""A metric against one swept setting, as curves, or against two, as heat maps. A run's steps count as a setting."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from icl_lightning.core.rows import MODEL
from icl_lightning.errors import UsageError, check_range, suggest
from icl_lightning.report.figures import curves, draw, literal
from icl_lightning.report.labels import readable_labels, varying_keys
from icl_lightning.report.results_file import LabelledRow

_MAX_PANELS = 36
_MAX_TICKS = 12


def draw_settings(
    table: Sequence[LabelledRow], axis: str, x: str, y: str | None = None, at: int | None = None
) -> Iterator[tuple[str, Figure]]:
    """A figure for each evaluation and metric, with its file name. It shows the place `at`, or else each run's last."""
    keys = [_full_key(table, each) for each in (x, y) if each is not None]
    if len(set(keys)) < len(keys):
        raise UsageError(f"--x and --y both name {keys[0]}.")
    groups: dict[tuple[str, str], dict[object, LabelledRow]] = defaultdict(dict)
    for labels, row in table:  # x rises, and a single number comes last.
        if at in (None, row.x):
            groups[row.evaluation, row.metric][*labels.items(), row.predictor] = labels, row
    if not groups:
        raise UsageError(f"No result is at {axis} = {at}.")
    for (evaluation, metric), kept in groups.items():
        rows, places = [*kept.values()], {row.x for _, row in kept.values()} - {None}
        place = [f"{axis}: {min(places) if len(places) == 1 else 'the most of each run'}"] if places else []  # type: ignore[type-var]
        title = ", ".join([evaluation.replace("_", " ")] * (evaluation != "standard") + place)
        figure = _curves(rows, keys[0], metric, title) if y is None else _heat_maps(rows, keys, metric, title)
        yield "-".join([evaluation, metric, "by", *(key.rpartition(".")[2] for key in keys)]), figure


def fitting_figures(table: Sequence[LabelledRow], axis: str) -> Iterator[tuple[str, Figure]]:
    """Curves for a sweep over one key, and heat maps for one over two. Of many evaluations, only the first four."""
    keys = [key for key in varying_keys([labels for labels, _ in table]) if key not in ("run", "variant")]
    if len(keys) in (1, 2):
        x, y, *_ = [*sorted(keys, key=lambda key: -len(_values(table, key))), None]
        shown = list(dict.fromkeys(row.evaluation for _, row in table))[:4]
        with suppress(UsageError):  # Too many panels.
            yield from draw_settings([each for each in table if each[1].evaluation in shown], axis, str(x), y)


def _full_key(table: Sequence[LabelledRow], key: str) -> str:
    """A swept key, from itself or its last parts."""
    key, known = key.strip().replace(".init_args.", "."), set.intersection(*({*labels} for labels, _ in table))
    found = [key] if key in known else [each for each in known if each.endswith(f".{key}")]
    if len(found) != 1:
        raise UsageError(f"These results are not of a sweep over '{key}'. {suggest(key, known)}")
    return found[0]


def _number(text: str) -> float:
    with suppress(ValueError):
        return number if math.isfinite(number := float(text)) else math.inf
    return math.inf


def _values(table: Sequence[LabelledRow], key: str) -> list[str]:
    """Numbers in rising order, and then all else as it was given."""
    return sorted(dict.fromkeys(labels[key] for labels, _ in table), key=_number)


def _names(values: Sequence[str]) -> list[str]:
    labels = readable_labels([{"value": each} for each in values])
    return [literal(each.removeprefix("value = ")) for each in labels]


def _without(labels: dict[str, str], *keys: str) -> dict[str, str]:
    return {key: text for key, text in labels.items() if key not in keys}


def _curves(table: Sequence[LabelledRow], key: str, metric: str, title: str) -> Figure:
    values = _values(table, key)
    places, index = np.array([*map(_number, values)]), {value: number for number, value in enumerate(values)}
    if not (is_numeric := np.isfinite(places).all() and len(set(places)) == len(places)):
        places = np.arange(len(values), dtype=float)
    lines = curves([(_without(labels, key), row._replace(x=index[labels[key]])) for labels, row in table])
    for line in lines:
        line.points[:, 0] = places[line.points[:, 0].astype(int)]
    figure = draw(lines, key, metric, title)
    for panel in figure.axes if len(values) > 1 else ():
        if is_numeric:
            _scale(panel, places)
        if len(values) <= _MAX_TICKS or not is_numeric:
            panel.set_xticks(places, names := _names(values))
            panel.set_xticks([], minor=True)
            panel.tick_params("x", labelrotation=45 * (len(names) * max(map(len, names)) > 36))
    return figure


def _scale(panel: Axes, places: np.ndarray) -> None:
    """Logarithmic, if that spaces the places more evenly."""

    def evenness(places: np.ndarray) -> float:
        return float(np.diff(places).min() / np.ptp(places))

    positive = places[places > 0]
    if places[0] < 0 or len(positive) < 3 or evenness(np.log(positive)) <= evenness(positive):
        panel.set_xscale("linear")
    elif places[0] > 0:
        panel.set_xscale("log")
    else:
        panel.set_xscale("symlog", linthresh=positive[0], linscale=0.3)
        panel.set_xlim(-0.3 * positive[0], 1.3 * positive[-1])


def _heat_maps(table: Sequence[LabelledRow], keys: Sequence[str], metric: str, title: str) -> Figure:
    """The mean over seeds, for the model and for each solver, on one scale."""
    xs, ys = (_values(table, key) for key in keys)
    cells: dict[str, dict[tuple[int, int], list[float]]] = defaultdict(lambda: defaultdict(list))
    others = readable_labels([_without(labels, *keys) for labels, _ in table])
    for other, (labels, row) in zip(others, table, strict=True):
        name = row.predictor.replace("_", " ") + f" ({other})" * bool(other)
        cells[name][ys.index(labels[keys[1]]), xs.index(labels[keys[0]])].append(row.value)
    check_range("The number of heat maps", len(cells), 1, _MAX_PANELS)
    grids = np.full((len(cells), len(ys), len(xs)), np.nan)
    for grid, values in zip(grids, cells.values(), strict=True):
        grid[*np.array([*values]).T] = [np.mean(each) for each in values.values()]
    norm = _colour_scale(grids, np.array([row.value for _, row in table if row.predictor == MODEL]))

    columns, rows = min(len(cells), 3), math.ceil(len(cells) / 3)
    size = 1.2 + columns * (0.6 + 0.45 * min(len(xs), _MAX_TICKS)), 0.4 + rows * (1.1 + 0.4 * min(len(ys), _MAX_TICKS))
    figure = Figure(figsize=size, layout="constrained")
    for index, (name, grid) in enumerate(zip(cells, grids, strict=True)):
        panel = figure.add_subplot(rows, columns, index + 1)
        shades = grid.clip(norm.vmin or 0)  # A logarithmic scale would leave a zero blank.
        image = panel.imshow(shades, "viridis", norm, origin="lower", aspect="auto")
        for ticks, key, places in zip((panel.xaxis, panel.yaxis), keys, (xs, ys), strict=True):
            every = math.ceil(len(places) / _MAX_TICKS)
            ticks.set_ticks(range(0, len(places), every), _names(places)[::every], fontsize=8)
            ticks.set_label_text(literal(key), fontsize=9)
        panel.tick_params("x", labelrotation=45 * (max(map(len, _names(xs))) > 6))
        for (row, column), value in np.ndenumerate(grid) if max(grid.shape) <= _MAX_TICKS else ():
            is_dark = np.isfinite(value) and norm(shades[row, column]) < 0.6
            colour = "white" if is_dark else "black"
            panel.text(column, row, f"{value:.2g}".replace("nan", ""), ha="center", va="center", size=7, c=colour)
        panel.set_title(literal(name), fontsize=9)
    figure.colorbar(image, ax=figure.axes, label=literal(metric.replace("_", " ")), pad=0.02)
    seeds = max(len(each) for values in cells.values() for each in values.values())
    figure.suptitle(literal(", ".join(filter(None, [title, f"mean of {seeds} seeds" * (seeds > 1)]))), fontsize=10)
    return figure


def _colour_scale(grids: np.ndarray, of_model: np.ndarray) -> Normalize:
    """Logarithmic over a wide range. It then ends a little under the model's values, and not at an exact solver's."""
    finite, of_model = grids[np.isfinite(grids)], of_model[np.isfinite(of_model)]
    least, most = (finite.min(), finite.max()) if finite.size else (0.0, 1.0)
    if of_model.size and least >= 0 and 0 < 10 * of_model.min() < of_model.max():
        return LogNorm(max(least, of_model.min() / 10), most)
    return Normalize(least, most if most > least else least + 1)
