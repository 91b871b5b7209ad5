"""A run's curves and predictions as CSV."""

from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

import torch
from einops import rearrange

from icl_lightning.config.allow import Allow
from icl_lightning.core.evaluation import predict
from icl_lightning.core.setup import Setup
from icl_lightning.errors import UsageError
from icl_lightning.files import require_new, write_atomically
from icl_lightning.report.results_file import csv_line
from icl_lightning.run.evaluations import default_device
from icl_lightning.run.event_logs import Scalar
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.stored_run import Run, opened


def export_curves(run: Run | Path | str, out: Path | str | None = None) -> Iterator[str]:
    """Every scalar in TensorBoard as lines of CSV. With `out`, they go to that new file instead."""
    folder = RunFolder(Path(run))
    folder.require_run()
    if not (scalars := folder.scalars()):
        raise UsageError(f"{folder.path} has no TensorBoard logs.")
    return _deliver(map(csv_line, [Scalar._fields, *scalars]), out)


def export_predictions(
    run: Run | Path | str,
    out: Path | str | None = None,
    *,
    evaluation: str = "standard",
    step: int | None = None,
    allow: Allow = (),
) -> Iterator[str]:
    """Each predictor's answer at each scored position as lines of CSV. With `out`, they go to that new file instead."""
    run = opened(run, step, allow)
    setup = run.setup(evaluation)
    setup.model.to(default_device(run._recipe))
    return _deliver(_prediction_lines(setup), out)


def _deliver(lines: Iterator[str], out: Path | str | None) -> Iterator[str]:
    if out is None:
        return lines
    RunFolder(out).require_own()
    require_new(Path(out))
    write_atomically(Path(out), (line.encode() for line in lines))
    return iter(())


def _prediction_lines(setup: Setup) -> Iterator[str]:
    yield csv_line(["example", "position", "output", "target", *setup.predictors])
    rows = setup.task.unseen_rows(setup.split)
    numbers = count() if rows is None else iter(rows.tolist())
    for batch in setup.task.held_out(setup.split, setup.examples):
        examples = list(islice(numbers, len(batch.inputs)))
        answers = [predict(predictor, batch, setup.task.spec) for predictor in setup.predictors.values()]
        if setup.task.spec.classifies:
            columns = torch.stack([batch.targets, *(logits.argmax(dim=-1) for logits in answers)]).unsqueeze(-1)
        else:
            columns = torch.stack([batch.targets, *map(setup.task.spec.point, answers)])
        cells = rearrange(columns, "column example position output -> example position output column")[batch.scored]
        for (example, position), outputs in zip(batch.scored.nonzero().tolist(), cells.tolist(), strict=True):
            for output, values in enumerate(outputs):
                yield csv_line([examples[example], position, output, *values])
