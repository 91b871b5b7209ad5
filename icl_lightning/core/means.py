"""Running means with their intervals, which add up over batches and ranks."""

from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from icl_lightning.core.contracts import Batch, check_predictions
from icl_lightning.core.rows import Row, Rows
from icl_lightning.core.task import Score, Task
from icl_lightning.errors import UsageError

Key = tuple[Any, ...]
"""An evaluation, a predictor and a metric, and then each coordinate as its name and value."""

MAX_X = 10**6
_Z_90 = NormalDist().inv_cdf(0.95)
_ROUNDING = 1e-5  # How far a share that was summed in float32 may pass 1.


class _MeanByX(Metric):
    """A bin for values that have no `x`, then one for each `x` from 0 up."""

    full_state_update = False
    moments: Tensor

    def __init__(self, across_ranks: bool) -> None:
        super().__init__(sync_on_compute=across_ranks)
        # For each bin: the count, the sum, the sum of squares, and how many values are no proportions.
        self.add_state("moments", torch.zeros(1, 4, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, values: Tensor, bins: Tensor, size: int, proportion: bool | None) -> None:
        if size > len(self.moments):
            self.moments = F.pad(self.moments, (0, 0, 0, size - len(self.moments)))
        values = values.detach().to(self.moments.device).double()
        is_share = (values - 0.5).abs() < 0.5 + _ROUNDING if proportion else (values == 0) | (values == 1)
        columns = [torch.ones_like(values), values, values.square(), ~is_share | (proportion is False)]
        self.moments.index_add_(0, bins.to(self.moments.device), torch.stack(columns, dim=-1))

    def compute(self) -> Tensor:
        """For each bin: the count, the mean, and the two ends of its 90% interval."""
        count, total, squares, misfits = self.moments.unbind(dim=-1)
        mean = total / count
        if misfits.any():
            margin = _Z_90 * ((squares - count * mean.square()).clamp(min=0) / (count - 1) / count).sqrt()
            return torch.stack([count, mean, mean - margin, mean + margin], dim=-1)
        low = _wilson_low(count, total, squares)
        high = 1 - _wilson_low(count, count - total, count - 2 * total + squares)  # The same, for `1 - values`.
        return torch.stack([count, mean, low.minimum(mean), high.maximum(mean)], dim=-1)


def _wilson_low(count: Tensor, total: Tensor, squares: Tensor) -> Tensor:
    """The lower end of Wilson's score interval: the mean m at which `count (mean - m)^2 = z^2 variance(m)`.

    For zeros and ones, `variance(m) = m (1 - m)`. For shares, such as each sequence's accuracy, it is that of the
    sample with enough zeros mixed in: `m (size - m)`, where `size = squares / total`.
    """
    size = (squares / total.clamp(min=_ROUNDING)).clamp(0, 1)
    margin = _Z_90 * ((squares - total.square() / count).clamp(min=0) + (_Z_90 * size / 2).square()).sqrt()
    return ((total + _Z_90**2 * size / 2 - margin) / (count + _Z_90**2)).clamp(min=0)


class Means:
    """Means with their 90% intervals, by evaluation, predictor, metric, `x` and coordinates, filled batch by batch.

    Args:
        device: Where the sums are kept.
        across_ranks: Whether `rows` adds up what all ranks gave to `add_scores`.
    """

    def __init__(self, device: torch.device | str = "cpu", across_ranks: bool = False) -> None:
        self._device, self._across_ranks = device, across_ranks
        self._means: dict[Key, _MeanByX] = {}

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
        self._add((evaluation, predictor, metric, *coordinates.items()), values, x, proportion)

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
            key = evaluation, predictor, metric, *coordinates.items()
            for x in [score.x, None] if score.overall and score.x is not None else [score.x]:
                # Every rank needs the same bins, whatever its examples.
                self._add(key, score.values, x, score.proportion, task.spec.max_length)

    def _add(self, key: Key, values: Tensor, x: Any, proportion: bool | None, max_x: int | None = None) -> None:
        bins = torch.as_tensor(-1 if x is None else x).expand(values.shape).flatten() + 1
        if x is not None and (bins.is_floating_point() or ((bins < 1) | (bins > (max_x or MAX_X) + 1)).any()):
            raise UsageError(
                f"The x of '{key[2]}' must be whole numbers from 0 to {MAX_X:,} and, in a task's score, to the spec's "
                "max_length."
            )
        if key not in self._means:
            if any(isinstance(value, Tensor) for _, value in key[3:]):  # Equal tensors would be different keys.
                raise UsageError(f"A coordinate of '{key[2]}' is a tensor. Give a number or a name.")
            self._means[key] = _MeanByX(self._across_ranks).to(self._device)
        size = max_x + 2 if max_x else len(bins.bincount())
        self._means[key].update(values.flatten(), bins, size, proportion)

    def rows(self) -> Rows:
        """A row for each mean that holds a value. That without an `x` comes after those with one."""
        rows = Rows()
        for (evaluation, predictor, metric, *coordinates), means in self._means.items():
            bins = means.compute().view(-1, 4).roll(-1, dims=0)  # The bin without an `x` goes last.
            filled = bins[:, 0].nonzero()[:, 0]
            for x, numbers in zip(filled.tolist(), bins[filled, 1:].tolist(), strict=True):
                row = Row(evaluation, predictor, metric, x if x < len(bins) - 1 else None, *numbers)
                rows.append(row.at(**dict(coordinates)))
        return rows


def _measurement_score(name: str, values: Tensor, task: Task, batch: Batch) -> Score:
    counted = batch.scored.any(dim=1)  # A rank with no example of its own runs an unscored one.
    if not isinstance(values, Tensor) or values.shape != counted.shape:
        given = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"type {type(values).__name__}"
        raise UsageError(f"The model's measurement '{name}' must be a tensor (example,), but has {given}.")
    x, is_share = task.example_x(batch), values.dtype == torch.bool
    return Score(values.to(counted.device)[counted], None if x is None else x[counted], proportion=is_share)
