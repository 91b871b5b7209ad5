"""Following a model through its loops, on a batch or on one typed example."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from icl_lightning.core.contracts import Batch
from icl_lightning.core.evaluation import predict
from icl_lightning.core.passes import evaluating
from icl_lightning.core.progress import progress
from icl_lightning.core.task import QueryTask
from icl_lightning.errors import check_range
from icl_lightning.nn.loop.halting import ConfidenceHalting, FixedHalting, HaltingRule, LoopState, OracleHalting
from icl_lightning.nn.loop.model import LoopedModel
from icl_lightning.report.panels import new_panels
from icl_lightning.report.results_file import Report, TextTable

MAX_LOOPS = 10_000
_MAX_LINES = 100
_PICTURES = 8


def usual_loops(positions: int) -> int:
    """As far as a halting rule looks by default."""
    return math.ceil(HaltingRule.cap_per_position * positions)


def states_by_loop(model: LoopedModel, batch: Batch, loops: int) -> Iterator[LoopState]:
    """After each loop, a state whose outputs are the prediction of a model that stops there."""
    with evaluating(model, batch):
        for _, state, _ in progress(model.loop(batch.inputs).states(FixedHalting(loops)), "Loops", loops):
            if model.spec.autoregressive:  # With other loops it writes, and so reads, other tokens.
                state = state._replace(outputs=predict(model.with_loops(state.loop), batch))
            yield state


@torch.no_grad()
def trace_query(task: QueryTask, model: LoopedModel, query: str, loops: int | None) -> Report:
    """A table of the answer after each loop and, if the task has pictures, a figure of some."""
    batch, confidence, own = task.encode(query), ConfidenceHalting(per="example"), None
    if not isinstance(model.halting, OracleHalting):
        predict(model, batch)
        own = int(model.measurements["loops"])
    if loops is None:
        loops = min(own if own and batch.loops is None else usual_loops(batch.inputs.shape[1]), MAX_LOOPS)
    check_range("--loops", loops, 1, MAX_LOOPS)
    states = states_by_loop(model, batch, loops)
    outputs, doubts = zip(*((state.outputs[0], float(confidence.doubt(state))) for state in states), strict=True)

    right = [bool((each.argmax(dim=-1) == batch.targets)[batch.scored].all()) for each in outputs]
    stops = {"oracle stop": batch.loops, "own stop": own, "surest": 1 + doubts.index(min(doubts))}
    lines = []
    for loop, (output, doubt, is_right) in enumerate(zip(outputs, doubts, right, strict=True), start=1):
        notes = [name for name, stop in stops.items() if stop == loop]
        if notes or loop == loops or (loop - 1) % math.ceil(loops / _MAX_LINES) == 0:
            lines.append([str(loop), task.show(batch, output), f"{doubt:.2g}", ", ".join(["right"] * is_right + notes)])
    truth = 100.0 * F.one_hot(batch.targets[0].where(batch.scored[0], 0), task.spec.output_size)
    table = TextTable(["loop", "answer", "doubt", ""], lines, f"The right answer is {task.show(batch, truth)}")
    last = min(own or int(loops if batch.loops is None else batch.loops), loops)
    verdict = f"The answer after loop {last} is {'a' if right[last - 1] else 'not a'} solution."
    has_pictures = type(task).picture is not QueryTask.picture
    return Report(figures={"trace": _draw(task, batch, outputs)} if has_pictures else None, printed=[table, verdict])


def _draw(task: QueryTask, batch: Batch, outputs: tuple[Tensor, ...]) -> Figure:
    chosen = torch.linspace(1, len(outputs), _PICTURES).round().long().unique().tolist()
    figure, panels = new_panels(len(chosen), 4, (2.0, 2.1))
    for panel, loop in zip(panels, chosen, strict=True):
        panel.set(xticks=[], yticks=[], aspect="equal")
        panel.set_title(f"loop {loop}", fontsize=9)
        task.picture(batch, outputs[loop - 1], panel)
    return figure
