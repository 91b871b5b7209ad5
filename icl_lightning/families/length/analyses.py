"""The analyses of length generalization. Each public function here is a command of `icl analyze`."""

from typing import cast

import torch

from icl_lightning import (
    ConfidenceHalting,
    FixedHalting,
    LoopedModel,
    Report,
    Run,
    TextTable,
    TrainableHalting,
    UsageError,
    check_range,
)
from icl_lightning.families.length.task import LengthTask

MAX_LOOPS = 10_000


@torch.no_grad()
def trace(run: Run, query: str, *, loops: int | None = None) -> Report:
    """A looped model's answer to a query of yours, after each loop.

    Args:
        query: Such as 1011, or 11+01.
        loops: The loops to run. By default, 1.5 for each position.
    """
    task, model, *_ = run.setup()
    if not isinstance(task, LengthTask):
        raise UsageError(f"A query can be typed only for a length task, but this run's is {type(task).__name__}.")
    if not isinstance(model, LoopedModel) or task.spec.autoregressive:
        raise UsageError("This analysis needs a LoopedModel or LoopedTransformer that answers all at once.")
    batch, confidence = task.encode(query), ConfidenceHalting(per="example")
    if loops is None:
        loops = int(confidence.caps(torch.tensor(batch.inputs.shape[1])))
    check_range("--loops", loops, 1, MAX_LOOPS)

    answers, doubts = [], []
    for _, state, _ in model.loop(batch.inputs).states(FixedHalting(loops)):
        answers.append(task.decode(state.outputs[state.answer].argmax(dim=-1)))
        doubts.append(float(confidence.doubt(state)))
    right, surest, lines = task.decode(batch.targets[batch.scored]), 1 + doubts.index(min(doubts)), []
    trained = cast(LoopedModel, run.model)  # The standard evaluation may have swapped the oracle in.
    learned = isinstance(trained.halting, TrainableHalting)
    own = trained.loop(batch.inputs).run(trained.halting).loops if learned else None
    for loop, (answer, doubt) in enumerate(zip(answers, doubts, strict=True), start=1):
        stops = {"oracle stop": batch.loops, "own stop": own, "surest": surest}
        notes = {"right": answer == right, **{name: stop == loop for name, stop in stops.items()}}
        lines.append([str(loop), answer, f"{doubt:.2g}", ", ".join(note for note, holds in notes.items() if holds)])
    return Report(printed=[TextTable(["loop", "answer", "doubt", ""], lines, f"The right answer is {right}")])
