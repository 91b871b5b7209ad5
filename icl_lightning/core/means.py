"""Running means with their intervals, which add up over batches and ranks."""

from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from icl_lightning.core.contracts import Batch, check_predictions
from icl_lightning.core.hardware import from_all_ranks
from icl_lightning.core.rows import Row, Rows
from icl_lightning.core.task import Score, Task
from icl_lightning.errors import UsageError

Key = tuple[Any, ...]
"""An evaluation, a predictor and a metric, and then each coordinate as its name and value."""

MAX_X = 10**6
_Z_90 = NormalDist().inv_cdf(0.95)
_ROUNDING = 1e-5  # How far a share that was summed in float32 may pass 1.


def _moments(values: Tensor, proportion: bool | None) -> Tensor:
    """(value, 4). Their sums are the count, the total, the sum of squares, and how many values are no proportions."""
    is_share = (values - 0.5).abs() < 0.5 + _ROUNDING if proportion else (values == 0) | (values == 1)
    return torch.stack([torch.ones_like(values), values, values.square(), ~is_share | (proportion is False)], dim=-1)


def _intervals(sums: Tensor) -> Tensor:
    """From the sums of moments (bin, 4), each bin's mean and the two ends of its 90% interval."""
    count, total, squares, misfits = sums.T
    mean = total / count
    if misfits.any():
        margin = _Z_90 * ((squares - count * mean.square()).clamp(min=0) / (count - 1) / count).sqrt()
        return torch.stack([mean, mean - margin, mean + margin], dim=-1)
    low = _wilson_low(count, total, squares)
    high = 1 - _wilson_low(count, count - total, count - 2 * total + squares)  # The same, for `1 - values`.
    return torch.stack([mean, low.minimum(mean), high.maximum(mean)], dim=-1)


def _wilson_low(count: Tensor, total: Tensor, squares: Tensor) -> Tensor:
    """The lower end of Wilson's score interval: the mean m at which `count (mean - m)^2 = z^2 variance(m)`.

    For zeros and ones, `variance(m) = m (1 - m)`. For shares, such as each sequence's accuracy, it is that of the
    sample with enough zeros mixed in: `m (size - m)`, where `size = squares / total`.
    """
    size = (squares / total.clamp(min=_ROUNDING)).clamp(0, 1)
    margin = _Z_90 * ((squares - total.square() / count).clamp(min=0) + (_Z_90 * size / 2).square()).sqrt()
    return ((total + _Z_90**2 * size / 2 - margin) / (count + _Z_90**2)).clamp(min=0)


class Means:
    """Means with their 90% intervals, by evaluation, predictor, metric, `x` and coordinates, filled batch by batch."""

    def __init__(self) -> None:
        self._sums: dict[Key, Tensor] = {}  # On the CPU: a bin for the values without an `x`, then one for each `x`.

    def add(
        self,
        evaluation: str,
        predictor: str,
        metric: str,
        values: Tensor,
        x: Tensor | int | None = None,
        proportion: bool | None = None,
        **coordinates: float | str,
    ) -> None:
        """Add values, with a whole `x` from 0 up for each, one for all, or none.

        `proportion` is as in `Score`. Coordinates, such as `layer=0, head=3`, get a mean and a row of their own.
        """
        bins = torch.as_tensor(-1 if x is None else x).cpu().expand(values.shape).flatten() + 1
        if x is not None and (bins.is_floating_point() or ((bins < 1) | (bins > MAX_X + 1)).any()):
            raise UsageError(f"The x of '{metric}' must be whole numbers from 0 to {MAX_X:,}.")
        if any(isinstance(value, Tensor) for value in coordinates.values()):  # Equal tensors would be different keys.
            raise UsageError(f"A coordinate of '{metric}' is a tensor. Give a number or a name.")
        moments = _moments(values.detach().cpu().double().flatten(), proportion)
        sums = moments.new_zeros(len(bins.bincount()), 4).index_add_(0, bins, moments)
        self._accumulate((evaluation, predictor, metric, *coordinates.items()), sums)

    def add_scores(
        self,
        evaluation: str,
        predictor: str,
        task: Task,
        predictions: Tensor,
        batch: Batch,
        measurements: Mapping[str, Tensor] | None = None,
        **coordinates: float | str,
    ) -> None:
        """Add each of the task's metrics, then a model's `measurements` (example,) at the task's `example_x`."""
        check_predictions(task.spec, predictions, batch)
        scores = dict(task.score(predictions, batch))
        for metric, values in (measurements or {}).items():
            if metric in scores:
                raise UsageError(f"The model's measurement '{metric}' has the name of one of the task's metrics.")
            scores[metric] = _measurement_score(metric, values, task, batch)
        for metric, score in scores.items():
            for x in [score.x, None] if score.overall and score.x is not None else [score.x]:
                self.add(evaluation, predictor, metric, score.values, x, score.proportion, **coordinates)

    def _accumulate(self, key: Key, sums: Tensor) -> None:
        self._sums[key] = pad_sequence([self._sums.get(key, sums[:0]), sums]).sum(dim=1)

    def of_all_ranks(self, trainer: Trainer) -> "Means":
        """What all the trainer's processes have added. Every one must ask."""
        whole = Means()
        for sums in from_all_ranks(self._sums, trainer):
            for key in sums:
                whole._accumulate(key, sums[key])
        return whole

    def rows(self) -> Rows:
        """A row for each mean that holds a value. That without an `x` comes after those with one."""
        rows = Rows()
        for (evaluation, predictor, metric, *coordinates), sums in self._sums.items():
            filled = sorted(sums[:, 0].nonzero()[:, 0].tolist(), key=lambda index: index == 0)
            for index, numbers in zip(filled, _intervals(sums[filled]).tolist(), strict=True):
                row = Row(evaluation, predictor, metric, index - 1 if index else None, *numbers)
                rows.append(row.at(**dict(coordinates)))
        return rows


def _measurement_score(name: str, values: Tensor, task: Task, batch: Batch) -> Score:
    counted = batch.scored.any(dim=1)  # A rank with no example of its own runs an unscored one.
    if not isinstance(values, Tensor) or values.shape != counted.shape:
        given = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"type {type(values).__name__}"
        raise UsageError(f"The model's measurement '{name}' must be a tensor (example,), but has {given}.")
    x, is_share = task.example_x(batch), values.dtype == torch.bool
    return Score(values.to(counted.device)[counted], None if x is None else x[counted], proportion=is_share)
