"""The analyses for any family, with their figures. Each public function here is a command of `icl analyze`."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import cycle

import numpy as np
import pandas as pd
import torch
from einops import repeat
from matplotlib.figure import Figure
from torch import Tensor

import icl_lightning as icl
from icl_lightning.core.contracts import Batch
from icl_lightning.core.evaluation import directions, predict
from icl_lightning.core.means import Means
from icl_lightning.core.model import Model
from icl_lightning.core.progress import progress
from icl_lightning.core.rows import MODEL, Count, Row, Rows
from icl_lightning.core.sampling import with_queries
from icl_lightning.core.setup import Setup
from icl_lightning.errors import UsageError, check_choice, check_range
from icl_lightning.interpret.activations import capture, visit
from icl_lightning.interpret.tracing import MAX_LOOPS, states_by_loop, trace_query, usual_loops
from icl_lightning.nn.loop.halting import ConfidenceHalting
from icl_lightning.nn.loop.model import LoopedModel
from icl_lightning.report.figures import draw_rows, draw_table
from icl_lightning.report.panels import COLOURS, add_legend, draw_maps, new_panels, tidy, words
from icl_lightning.report.results_file import Report, TextTable

MAX_MAPS = 256
_SPREAD_LAYERS = 8
MAX_EXAMPLES = 2**16
_WRITERS_LOOPS = 16
_POSITIONS_TIMES_LOOPS = 2**24  # Over all examples. The shipped models take about half a minute for so many.
_MIN_RELATIVE_RISE = 0.1
_STOP_MARKS = {
    "own_rule": {"marker": "s", "c": "#009E73", "ms": 8},
    "oracle": {"marker": "o", "c": "#D55E00", "ms": 5},
    "confidence": {"marker": "x", "c": "#000000", "ms": 5},
}


def attention(run: icl.Run, *, example: int = 0, layer: list[int] | None = None, at: int | None = None) -> Report:
    """Every head's attention map on one example.

    Args:
        example: Which of the first 128 test examples.
        layer: Draw only this layer. It can be repeated. By default all or, past 256 maps, a few that are evenly spaced.
        at: The test length, if there are several. By default, the longest that was trained on.
    """
    setup = run.setup()
    at, notes = _place(setup, at)
    batches = list(setup.batches(128, at))
    check_range("--example", example, 0, _count(setup, batches).examples - 1)
    batch = _joined(batches).select(slice(example, example + 1))
    names = [f"{number}.pattern" for number in layer] if layer else _spaced_patterns(setup.model, batch, notes)
    found = capture(setup.model, batch, names)
    patterns = {name.removesuffix(".pattern"): pattern[0].float().numpy(force=True) for name, pattern in found.items()}
    check_range("The number of maps", sum(map(len, patterns.values())), 1, MAX_MAPS)
    rows = [
        Row("last token", f"head {name}.{head}", "weight", key, weight).at(layer=name, head=head)
        for name, pattern in patterns.items()
        for head, weights in enumerate(pattern[:, -1].tolist())
        for key, weight in enumerate(weights)
    ]
    figures = {"attention": _draw_patterns(patterns)}
    return Report(Rows(rows, Count(1)), axis="key token", figures=figures, printed=notes)


@torch.no_grad()
def _spaced_patterns(model: Model, batch: Batch, notes: list[str]) -> list[str]:
    """The patterns to draw: all or, if they hold too many maps, a few that are evenly spaced, which `notes` then say.

    They are counted in a pass that keeps none, since those of many loops take gigabytes.
    """
    heads = {}

    def count(name: str, activation: Tensor) -> Tensor:
        if name.endswith(".pattern"):
            heads[name] = activation.shape[1]
        return activation

    visit(model, batch, count, patterns=True)
    if sum(heads.values()) <= MAX_MAPS:
        return ["*.pattern"]
    layers = min(_SPREAD_LAYERS, MAX_MAPS // max(heads.values())) or 1
    notes.append(f"These are {layers} of {len(heads)} layers. Choose others with --layer.")
    return [list(heads)[index] for index in np.linspace(0, len(heads) - 1, layers, dtype=int)]


def _draw_patterns(patterns: Mapping[str, np.ndarray]) -> Figure:
    """A line of maps for each layer's (head, token, key token), on one scale."""
    heads = max(map(len, patterns.values()))
    figure = Figure(figsize=(1.3 + 1.7 * heads, 0.4 + 1.8 * len(patterns)), layout="constrained")
    for line, (layer, maps) in enumerate(patterns.items()):
        panels = [figure.add_subplot(len(patterns), heads, line * heads + head + 1) for head in range(len(maps))]
        draw_maps(panels, list(map(pd.DataFrame, maps)), "weight")
        for head, panel in enumerate(panels):
            panel.set_title(f"head {layer}.{head}", fontsize=9)
            panel.invert_yaxis()
    figure.supxlabel("key token", fontsize=9)
    figure.supylabel("token", fontsize=9)
    return figure


def probe(
    run: icl.Run, *, of: str = "targets", name: list[str] | None = None, examples: int = 512, at: int | None = None
) -> Report:
    """How well a linear probe reads something from each layer, on held-out examples, beside a control.

    Args:
        of: `targets`, `inputs`, or `latents`: what each example was made from.
        name: The activations, such as *.mlp. By default, *.state. It can be repeated.
        examples: Test examples. Three quarters of them fit the probe.
        at: The test length, if there are several. By default, the longest that was trained on.
    """
    check_choice("--of", of, ("targets", "inputs", "latents"))
    setup, batches, notes = _alike(run, examples, at)
    model, batch = setup.model, _joined(batches)
    if (labels := getattr(batch, of)) is None:
        raise UsageError(f"{type(run.task).__name__} has no latents.")
    if of == "latents":
        labels = repeat(labels.float(), "example ... -> example position (...)", position=batch.scored.shape[1])
    metric, rows = "r_squared" if labels.is_floating_point() else "accuracy", []
    for key, found in icl.probe(model, batch, labels, name or "*.state").items():
        layer, _, kind = key.rpartition(".")
        place = int(layer) if layer.isdigit() else None
        rows += [Row(kind, each, metric, place, value) for each, value in zip((MODEL, "control"), found, strict=True)]
    return Report(Rows(rows, _count(setup, [batch])), axis="layer", printed=[*notes, *rows])


def lens(run: icl.Run, *, examples: int = 128, at: int | None = None) -> Report:
    """The logit lens: the task's metrics if the read-out came after each layer, and after each loop.

    Args:
        examples: Test examples.
        at: The test length, if there are several. By default, the longest that was trained on.
    """
    setup, batches, notes = _alike(run, examples, at)
    means = Means()
    for batch in batches:
        for name, outputs in icl.logit_lens(setup.model, batch).items():
            unit, place = ("by_loop", name[5:]) if name.startswith("loop") else ("by_layer", name.partition(".")[0])
            for metric, score in setup.task.score(outputs.cpu(), batch).items():
                means.add(unit, MODEL, metric, score.headline, int(place), score.proportion)
    rows = means.rows()
    axis = "layer or loop" if any(row.evaluation == "by_loop" for row in rows) else "layer"
    return Report(Rows(rows, _count(setup, batches)), axis=axis, printed=[*notes, *rows])


def paths(
    run: icl.Run, *, receiver: str = "output", head: int | None = None, examples: int = 128, at: int | None = None
) -> Report:
    """Path patching: what each head gives the last scored answer, through one later activation alone.

    A head's output is taken from another example. Its effect is the fall in the right answer's probability.

    Args:
        receiver: Such as output, or 1.keys.
        head: Only this head of the receiver.
        examples: Test examples.
        at: The test length, if there are several. By default, the longest that was trained on.
    """
    setup, batches, notes = _alike(run, examples, at)
    batch, means = _joined(batches), Means()
    last = int(batch.scored.any(dim=0).nonzero()[-1])
    asked = batch.scored[:, last].nonzero()[:, 0]
    clean, corrupt = batch.select(asked), batch.select(asked.roll(1))
    for name, effects in icl.path_effects(setup.model, clean, corrupt, receiver, head=head, position=last).items():
        layer = name.removesuffix(".heads")
        for index, values in enumerate(effects.T):
            means.add(receiver, f"head {layer}.{index}", "path_effect", values, None, False, layer=layer, head=index)
    if not (rows := means.rows()):
        raise UsageError(f"No head comes before {receiver}.")
    figures = {"paths": draw_rows(rows, "", columns=1)}
    return Report(Rows(rows, _count(setup, [clean])), figures=figures, printed=[*notes, *rows])


def _alike(run: icl.Run, examples: int, at: int | None) -> tuple[Setup, list[Batch], list[str]]:
    """Test examples of one length, a model that runs the same loops on them all, and sentences that say which."""
    check_range("--examples", examples, 8, MAX_EXAMPLES)
    setup = run.setup()
    at, notes = _place(setup, at)
    model, first = setup.model, next(setup.batches(examples, at))
    if first.queries is not None:
        raise UsageError("This analysis needs plain prompts, without shifted queries.")
    predict(model, first)
    if (stops := getattr(model, "measurements", {}).get("loops")) is not None:
        setup = setup._replace(model=model.with_loops(int(stops.median())))
        if len(stops.unique()) > 1:
            notes.append(f"All run {int(stops.median())} loops, the median of the stops that the model's rule chooses.")
    return setup, list(setup.batches(examples, at)), notes


def _place(setup: Setup, at: int | None) -> tuple[int | None, list[str]]:
    """The test length that was asked for, or the longest within training, or the shortest. Then a note that says so."""
    if not (places := setup.places()):
        return at, []
    if at is None:
        at = max((place for place in places if place <= (setup.task.trained_to or math.inf)), default=places[0])
    return at, [f"At {setup.task.axis} {at}. With --at, choose among {places}."]


def _joined(batches: Sequence[Batch]) -> Batch:
    """One batch, of those that have the first one's length."""
    alike = [batch for batch in batches if batch.inputs.shape[1:] == batches[0].inputs.shape[1:]]
    fields = zip(*alike, strict=True)
    return Batch(*(torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0] for parts in fields))  # type: ignore[arg-type]


def _count(setup: Setup, batches: Sequence[Batch]) -> Count:
    return Count(sum(len(batch.inputs) for batch in batches), setup.task.left_out(setup.split))


def phases(run: icl.Run) -> Report:
    """The evaluations that the recipe tracks, over all of training, and the step at which each appears."""
    rows, better, curves = run.tracked(), directions(run.task), []
    for metric, table in rows.table().groupby("metric", sort=False):
        largest = np.abs(table.groupby("evaluation").value.transform(_running_medians)).max()
        for evaluation, curve in table.groupby("evaluation", sort=False):
            curves.append((_onset(curve, largest, better.get(metric)), evaluation, metric, curve))
    curves.sort(key=lambda found: found[0] or math.inf)

    lines, figure = [], Figure(figsize=(7.2, 3.2), layout="constrained")
    panel = tidy(figure.subplots())
    for (onset, evaluation, metric, curve), colour in zip(curves, cycle(COLOURS)):
        lines.append([evaluation, metric, str(onset or "not yet"), f"{curve.value.iloc[-1]:.3g}"])
        label = words(f"{evaluation} {metric}") + (f", step {onset:,}" if onset else "")
        panel.plot(curve.x, curve.value, c=colour, lw=1.5, label=label)
        if onset:
            panel.plot(
                [onset, onset], [0, curve.value[curve.x == onset].max()], ":o", c=colour, lw=1, ms=5, markevery=[1]
            )
    panel.set(xlabel="step", xscale="log", ylabel="tracked metric")
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    onsets = TextTable(["evaluation", "metric", "appears at step", "last value"], lines)
    return Report(rows, axis="step", figures={"phases": figure}, printed=[onsets])


def _running_medians(series: pd.Series) -> np.ndarray:
    """Tukey's medians of three, which no single spike or dip moves. The first value stands for itself."""
    values = series.tolist()
    padded = [values[0], *values, values[-3:][0]]
    return np.median([padded[:-2], padded[1:-1], padded[2:]], axis=0)


def _onset(curve: pd.DataFrame, scale: float, higher_is_better: bool | None) -> int | None:
    """The first of two steps running that are past halfway from the first level to the last, where most levels stay."""
    levels = _running_medians(curve.value)
    rise = levels[-1] - levels[0]
    if not _MIN_RELATIVE_RISE * scale < abs(rise) < math.inf or higher_is_better not in (None, rise > 0):
        return None
    past, level_past = (np.stack([curve.value, levels]) - levels[0]) / rise >= 0.5
    lead = np.where(level_past, 1, -1).cumsum()  # It is lowest at the split that misplaces the fewest levels.
    since = 1 + np.flatnonzero(lead == lead.min())[-1]
    return next(iter(curve.x.iloc[since:-1][past[since:-1] & past[since + 1 :]]), None)


def trace(run: icl.Run, query: str, *, loops: int | None = None) -> Report:
    """A looped model's answer to a query or a puzzle of yours, after each loop.

    Args:
        query: Such as 1011, 11+01, or a Sudoku's 81 characters.
        loops: The loops to run. By default, 1.5 for each position if the task knows its loop counts, and otherwise
            until the model stops.
    """
    task, model, *_ = run.setup()
    return trace_query(with_queries(task), _looped(model), query, loops)


def _looped(model: Model) -> LoopedModel:
    if not isinstance(model, LoopedModel):
        raise UsageError("This analysis needs a LoopedModel or LoopedTransformer.")
    return model


@torch.no_grad()
def loops(run: icl.Run, *, examples: int | None = None, loops: int | None = None) -> Report:
    """A looped model's score after each loop, and the loops at which halting rules stop.

    The rules are the run's own, the oracle if the task knows its loop counts, and confidence if it has classes.

    Args:
        examples: By default, those of the standard evaluation, or fewer if so many long rows would take minutes.
            A file is always scored whole.
        loops: The loops to run. By default, 1.5 for each position, or 16 for a model that writes its answer anew for
            each count.
    """
    setup = run.setup()
    task, model = setup.task, _looped(setup.model)
    confidence, has_classes = ConfidenceHalting(per="example"), task.spec.classifies
    if loops is None:
        loops = _WRITERS_LOOPS if task.spec.autoregressive else usual_loops(task.spec.max_length)
    check_range("--loops", loops, 1, MAX_LOOPS)
    if examples is None:
        examples = setup.at_most(math.ceil(_POSITIONS_TIMES_LOOPS / (task.spec.max_length * loops)))
    means, batches = Means(), list(setup.batches(examples))
    add = partial(means.add, setup.name)
    for batch in progress(batches, "Batches"):
        if batch.queries is not None:
            raise UsageError("This analysis needs plain prompts, without shifted queries.")
        doubts, x = [], task.example_x(batch)
        for state in states_by_loop(model, batch, loops):
            for metric, score in task.score(state.outputs, batch).items():
                add(MODEL, metric, score.values, score.x, score.proportion, loop=state.loop)
            if has_classes:
                doubts.append(confidence.doubt(state))
                add(MODEL, "doubt", doubts[-1], x, False, loop=state.loop)

        predict(model, batch)
        stops = {"own_rule": model.measurements["loops"]}
        if batch.loops is not None:
            stops["oracle"] = batch.loops
        if doubts:
            within_cap = torch.stack(doubts[: usual_loops(batch.inputs.shape[1])])
            stops["confidence"] = (within_cap.mean(dim=-1).argmin() + 1).expand(len(batch.inputs))
        for rule, stop in stops.items():
            add(rule, "stop", stop, x, proportion=False)

    rows = Rows(means.rows(), _count(setup, batches))
    tables = dict(list(rows.table().groupby("metric")))
    mean_stops = tables.pop("stop")
    figures = {f"loops-{metric}": _draw_loops(own, metric, mean_stops, task.axis) for metric, own in tables.items()}
    title = f"The mean stops by {task.axis}, beside that of the model's own rule ({type(model.halting).__name__}):"
    return Report(rows, figures=figures, printed=[title, *(row for row in rows if row.metric == "stop")])


def _draw_loops(scores: pd.DataFrame, metric: str, stops: pd.DataFrame, axis: str) -> Figure:
    """A heat map of a metric over the loops and the task's axis, with a mark at each rule's mean stop.

    If the axis has only one place, a curve.
    """
    if scores.x.nunique() < 2:
        return draw_table(scores.assign(x=scores.loop).drop(columns="loop"), "loops allowed")
    # With an empty loop 0, each loop's column is at its own number.
    grid = scores.pivot_table("value", "x", "loop").reindex(columns=range(scores.loop.max() + 1)).rename_axis(axis)
    figure, (panel,) = new_panels(1, 1, (5.2, 3.0))
    draw_maps([panel], [grid], metric, scores.value[scores.value > 0].min() if metric in ("error", "doubt") else None)
    legend = {}
    for rule, own in stops.groupby("predictor", sort=False):
        marks = grid.index.map(own.set_index("x").value) if own.x.count() else own.value.repeat(len(grid))
        (legend[f"{words(rule)} stop"],) = panel.plot(marks, range(len(grid)), ls="", mfc="none", **_STOP_MARKS[rule])
    panel.set(xlabel="loop", xlim=(0.5, scores.loop.max() + 0.5))
    add_legend(panel, legend)
    return figure
