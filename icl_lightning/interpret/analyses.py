"""The analyses for any family, with their figures. Each public function here is a command of `icl analyze`."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import cycle

import numpy as np
import torch
from einops import repeat
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from torch import Tensor

import icl_lightning as icl
from icl_lightning.core.contracts import Batch
from icl_lightning.core.evaluation import answer, directions, evaluating
from icl_lightning.core.means import Means
from icl_lightning.core.model import Model
from icl_lightning.core.rows import MODEL, Count, Row, Rows
from icl_lightning.core.setup import Setup
from icl_lightning.core.task import QueryTask
from icl_lightning.errors import UsageError, check_range, suggest
from icl_lightning.interpret.activations import capture
from icl_lightning.interpret.tracing import MAX_LOOPS, trace_query
from icl_lightning.nn.loop.halting import ConfidenceHalting, FixedHalting
from icl_lightning.nn.loop.model import LoopedModel
from icl_lightning.report.figures import COLOURS, curves, draw, draw_rows, literal, tidy
from icl_lightning.report.results_file import Report, TextTable

MAX_MAPS = 256
MAX_EXAMPLES = 2**16
_MIN_RELATIVE_RISE = 0.1
_STOP_MARKS = {"own_rule": ("s", "#009E73", 8), "oracle": ("o", "#D55E00", 5), "confidence": ("x", "#000000", 5)}


def attention(run: icl.Run, *, example: int = 0, layer: list[int] | None = None, at: int | None = None) -> Report:
    """Every head's attention map on one example.

    Args:
        example: Which of the first 128 test examples.
        layer: Draw only this layer. It can be repeated.
        at: The test length, if there are several. By default, the longest that was trained on.
    """
    setup = run.setup()
    at = _place(setup, at)
    batches = list(setup.batches(128, at))
    check_range("--example", example, 0, sum(len(batch.inputs) for batch in batches) - 1)
    batch = _joined(batches).select(slice(example, example + 1))
    found = capture(setup.model, batch, [f"{each}.pattern" for each in layer or []] or "*.pattern")
    patterns = {name.removesuffix(".pattern"): pattern[0].float().numpy(force=True) for name, pattern in found.items()}
    if (maps := sum(map(len, patterns.values()))) > MAX_MAPS:
        raise UsageError(f"That is {maps} maps, more than the limit of {MAX_MAPS}. Choose some with --layer.")
    rows = [
        Row("last token", f"head {name}.{head}", "weight", key, weight)
        for name, pattern in patterns.items()
        for head, weights in enumerate(pattern[:, -1].tolist())
        for key, weight in enumerate(weights)
    ]
    return Report(rows, axis="key token", figures={"attention": _draw_patterns(patterns)}, printed=_scope(setup, at))


def _draw_patterns(patterns: Mapping[str, np.ndarray]) -> Figure:
    """A line of maps for each layer's (head, token, key token), with one scale and colour bar: blue is positive."""
    heads = max(map(len, patterns.values()))
    figure = Figure(figsize=(1.3 + 1.7 * heads, 0.4 + 1.8 * len(patterns)), layout="constrained")
    for line, (layer, maps) in enumerate(patterns.items()):
        panels = [figure.add_subplot(len(patterns), heads, line * heads + head + 1) for head in range(len(maps))]
        most, signed = np.abs(maps).max(), maps.min() < 0
        scale = Normalize(-most if signed else 0, most)
        for head, (panel, weights) in enumerate(zip(panels, maps, strict=True)):
            image = panel.imshow(weights, cmap="RdBu" if signed else "Blues", norm=scale, interpolation="nearest")
            panel.set_title(f"head {layer}.{head}", fontsize=9)
            panel.tick_params(labelsize=7)
        figure.colorbar(image, ax=panels, shrink=0.85, pad=0.02, label="weight").ax.tick_params(labelsize=7)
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
    if of not in (known := ("targets", "inputs", "latents")):
        raise UsageError(f"Cannot probe for '{of}'. {suggest(of, known)}")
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
    return Report(Rows(rows, _counts(rows, batches)), axis="layer", printed=[*notes, *rows])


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
    return Report(Rows(rows, _counts(rows, batches)), axis=axis, printed=[*notes, *rows])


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
        for index, values in enumerate(effects.T):
            means.add(receiver, f"head {name.partition('.')[0]}.{index}", "path_effect", values, proportion=False)
    if not (rows := means.rows()):
        raise UsageError(f"No head comes before {receiver}.")
    figures = {"paths": draw_rows(rows, "", columns=1)}
    return Report(Rows(rows, _counts(rows, [clean])), figures=figures, printed=[*notes, *rows])


def _alike(run: icl.Run, examples: int, at: int | None) -> tuple[Setup, list[Batch], list[str]]:
    """Test examples of one length, a model that runs the same loops on them all, and sentences that say which."""
    check_range("--examples", examples, 8, MAX_EXAMPLES)
    setup = run.setup()
    at, model = _place(setup, at), setup.model
    notes, first = _scope(setup, at), next(setup.batches(examples, at))
    if first.queries is not None:
        raise UsageError("This analysis needs plain prompts, without shifted queries.")
    if isinstance(model, LoopedModel):
        icl.predict(model, first)
        stops = model.measurements["loops"]
        model.halting = FixedHalting(int(stops.median()))
        if len(stops.unique()) > 1:
            notes.append(f"All run {model.halting.cap} loops, the median of the stops that the model's rule chooses.")
    return setup, list(setup.batches(examples, at)), notes


def _place(setup: Setup, at: int | None) -> int | None:
    """The test length that was asked for, or the longest within training, or the shortest. None if there are none."""
    places = setup.places()
    trained = [place for place in places if place <= (setup.task.trained_to or math.inf)]
    return at if at is not None or not places else max(trained, default=places[0])


def _scope(setup: Setup, at: int | None) -> list[str]:
    return [] if at is None else [f"At {setup.task.axis} {at}. With --at, choose among {setup.places()}."]


def _joined(batches: Sequence[Batch]) -> Batch:
    """One batch, of those that have the first one's length."""
    alike = [batch for batch in batches if batch.inputs.shape[1:] == batches[0].inputs.shape[1:]]
    fields = zip(*alike, strict=True)
    return Batch(*(torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0] for parts in fields))  # type: ignore[arg-type]


def _counts(rows: Sequence[Row], batches: Sequence[Batch]) -> dict[str, Count]:
    return {row.evaluation: Count(sum(len(batch.inputs) for batch in batches)) for row in rows}


def phases(run: icl.Run) -> Report:
    """The evaluations that the recipe tracks, over all of training, and the step at which each appears."""
    rows = run.tracked()
    curves: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        curves[row.evaluation, row.metric].append(row)
    levels = {names: _running_medians([row.value for row in curve]) for names, curve in curves.items()}
    better, onsets = directions(run.task), {}
    for (evaluation, metric), curve in curves.items():
        largest = max(np.nanmax(np.abs(each), initial=0) for (_, other), each in levels.items() if other == metric)
        onsets[evaluation, metric] = _onset(curve, largest, better.get(metric))

    lines, figure = [], Figure(figsize=(7.2, 3.2), layout="constrained")
    panel = tidy(figure.subplots())
    in_order = sorted(onsets.items(), key=lambda item: item[1].x or 0 if item[1] else np.inf)
    for (names, onset), colour in zip(in_order, cycle(COLOURS)):
        lines.append([*names, str(onset.x) if onset else "not yet", f"{curves[names][-1].value:.3g}"])
        label = literal(" ".join(names).replace("_", " ")) + (f", step {onset.x:,}" if onset else "")
        panel.plot(*np.array([(row.x, row.value) for row in curves[names]]).T, c=colour, lw=1.5, label=label)
        if onset:
            panel.plot([onset.x or 0] * 2, [0, onset.value], ":o", c=colour, lw=1, ms=5, markevery=[1], zorder=3)
    panel.set(xlabel="step", xscale="log", ylabel="tracked metric")
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    table = TextTable(["evaluation", "metric", "appears at step", "last value"], lines)
    return Report(rows, axis="step", figures={"phases": figure}, printed=[table])


def _running_medians(values: Sequence[float]) -> np.ndarray:
    """Tukey's medians of three, which no single spike or dip moves. The first value stands for itself."""
    padded = [values[0], *values, values[max(len(values) - 3, 0)]]
    return np.median([padded[:-2], padded[1:-1], padded[2:]], axis=0)


def _onset(curve: Sequence[Row], scale: float, higher_is_better: bool | None) -> Row | None:
    """The first of two rows running that are past halfway from the first level to the last, where most levels stay."""
    values = np.array([row.value for row in curve])
    levels = _running_medians(values.tolist())
    rise = levels[-1] - levels[0]
    if not _MIN_RELATIVE_RISE * scale < abs(rise) < math.inf or higher_is_better not in (None, rise > 0):
        return None
    past, level_past = (np.stack([values, levels]) - levels[0]) / rise >= 0.5
    lead = np.where(level_past, 1, -1).cumsum()  # It is lowest at the split that misplaces the fewest levels.
    since = 1 + np.flatnonzero(lead == lead.min())[-1]
    return next((curve[index] for index in range(since, len(curve) - 1) if past[index : index + 2].all()), None)


def trace(run: icl.Run, query: str, *, loops: int | None = None) -> Report:
    """A looped model's answer to a query or a puzzle of yours, after each loop.

    Args:
        query: Such as 1011, 11+01, or a Sudoku's 81 characters.
        loops: The loops to run. By default, 1.5 for each position if the task knows its loop counts, and otherwise
            until the model stops.
    """
    task, model, *_ = run.setup()
    if not isinstance(task, QueryTask):
        raise UsageError(f"A query can be typed for a length task or a puzzle, but not for {type(task).__name__}.")
    return trace_query(task, _looped(model), task.encode(query), loops)


def _looped(model: Model) -> LoopedModel:
    if not isinstance(model, LoopedModel) or model.spec.autoregressive:
        raise UsageError("This analysis needs a LoopedModel or LoopedTransformer that answers all at once.")
    return model


@torch.no_grad()
def loops(run: icl.Run, *, examples: int | None = None, loops: int | None = None) -> Report:
    """A looped model's score after each loop, and the loops at which halting rules stop.

    The rules are the run's own, the oracle if the task knows its loop counts, and confidence if it has classes.

    Args:
        examples: By default, those of the standard evaluation.
        loops: The loops to run. By default, 1.5 for each position.
    """
    setup = run.setup()
    task, model = setup.task, _looped(setup.model)
    confidence, has_classes = ConfidenceHalting(per="example"), task.spec.classifies
    if loops is None:
        loops = int(confidence.caps(torch.tensor(task.spec.max_length)))
    check_range("--loops", loops, 1, MAX_LOOPS)
    means: dict[float, Means] = defaultdict(Means)  # By the place on the task's axis. Infinity stands for all.

    def add(place: float, name: str, metric: str, values: Tensor, x: int | None, proportion: bool | None) -> None:
        means[place].add("all" if place == math.inf else f"at {place}", name, metric, values, x, proportion)

    for batch in setup.batches(examples):
        if batch.queries is not None:
            raise UsageError("This analysis needs plain prompts, without shifted queries.")
        doubts, places = [], set[int]()
        with evaluating(model, batch):
            for _, state, _ in model.loop(batch.inputs).states(FixedHalting(loops)):
                for metric, score in task.score(state.outputs, batch).items():
                    if score.x is None:
                        add(math.inf, MODEL, metric, score.values, state.loop, score.proportion)
                    for place in [] if score.x is None else score.x.unique().tolist():
                        places.add(place)
                        add(place, MODEL, metric, score.values[score.x == place], state.loop, score.proportion)
                if has_classes:
                    doubts.append(confidence.doubt(state))

        # A rule stops whole examples, so a stop has an x only if all scores of the batch have the same one.
        shared = places.pop() if len(places) == 1 else math.inf
        answer(model, batch)
        stops = {"own_rule": model.measurements["loops"]}
        if batch.loops is not None:
            stops["oracle"] = batch.loops
        if doubts:
            cap = int(confidence.caps(torch.tensor(batch.inputs.shape[1])))
            stops["confidence"] = (torch.stack(doubts[:cap]).mean(dim=-1).argmin() + 1).expand(len(batch.inputs))
        for number, doubt in enumerate(doubts, start=1):
            add(shared, MODEL, "doubt", doubt, number, proportion=False)
        for rule, stop in stops.items():
            add(shared, rule, "stop", stop, None, proportion=False)

    rows = [row for place in sorted(means) for row in means[place].rows()]
    metrics = dict.fromkeys(row.metric for row in rows if row.predictor == MODEL)
    figures = {f"loops-{metric}": _draw_loops(rows, metric, task.axis) for metric in metrics}
    title = f"The mean stops by {task.axis}, beside that of the model's own rule ({type(model.halting).__name__}):"
    printed: list[str | Row] = [title, *(row for row in rows if row.predictor != MODEL)]
    return Report(rows, axis="loop", figures=figures, printed=printed)


def _draw_loops(rows: Sequence[Row], metric: str, axis: str) -> Figure:
    """A heat map of a metric over the loops and the task's axis, with a mark at each rule's mean stop.

    If the axis has only one place, a curve.
    """
    scores = [row for row in rows if (row.predictor, row.metric) == (MODEL, metric)]
    stops = {(row.predictor, row.evaluation): row.value for row in rows if row.predictor != MODEL}
    places = list(dict.fromkeys(row.evaluation for row in scores))
    if len(places) == 1:
        return draw(curves([({}, row) for row in scores]), "loops allowed", metric, "")
    values = np.reshape([row.value for row in scores], (len(places), -1))
    figure = Figure(figsize=(5.6, 3.5), layout="constrained")
    panel = figure.subplots()
    spans_decades = metric in ("error", "doubt") and values.max() > 0
    norm = LogNorm() if spans_decades else Normalize(min(0, values.min()), max(1, values.max()))
    extent = (0.5, values.shape[1] + 0.5, -0.5, len(places) - 0.5)
    image = panel.imshow(values, cmap="Blues", norm=norm, origin="lower", aspect="auto", extent=extent)
    figure.colorbar(image, label=literal(metric.replace("_", " ")))
    for rule in dict.fromkeys(rule for rule, _ in stops):
        marks = [stops.get((rule, place), stops.get((rule, "all"), np.nan)) for place in places]
        (marker, colour, size), label = _STOP_MARKS[rule], f"{rule.replace('_', ' ')} stop"
        panel.plot(marks, range(len(places)), marker, c=colour, ms=size, mfc="none", label=label)
    panel.locator_params("x", integer=True)
    every = 1 + len(places) // 14
    panel.set_yticks(range(0, len(places), every), [place.removeprefix("at ") for place in places[::every]])
    panel.set(xlabel="loop", ylabel=literal(axis), xlim=extent[:2])
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure
