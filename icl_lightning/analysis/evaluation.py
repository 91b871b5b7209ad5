"""Score models and solvers on the same unseen examples."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from icl_lightning.analysis.metrics import Scoreboard
from icl_lightning.analysis.results import Row
from icl_lightning.contracts import Batch, Predictor
from icl_lightning.tasks.base import Task


def evaluate(
    task: Task, predictors: Mapping[str, Predictor], *, examples: int = 1280, name: str = "standard"
) -> list[Row]:
    """Each predictor's metrics on the task's test split, as rows of `results.csv` for the evaluation `name`."""
    scoreboard = Scoreboard(task)
    for batch in task.held_out("test", examples):
        for predictor_name, predictor in predictors.items():
            scoreboard.add(predictor_name, predict(predictor, batch), batch)
    return scoreboard.rows(name)


@torch.no_grad()
def predict(predictor: Predictor, batch: Batch) -> Tensor:
    """Predictions on the batch's device. A module runs on its own device, in evaluation mode."""
    if not isinstance(predictor, nn.Module):
        return predictor(batch)
    device = next(predictor.parameters(), batch.inputs).device
    modes = {module: module.training for module in predictor.modules()}
    try:
        return predictor.eval()(batch.to(device)).to(batch.inputs.device)
    finally:
        for module, training in modes.items():
            module.training = training
