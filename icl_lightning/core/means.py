"""Running means with their intervals, which add up over batches and ranks."""

from collections.abc import Mapping
from statistics import NormalDist

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from icl_lightning.core.contracts import Batch, check_predictions
from icl_lightning.core.rows import Row
from icl_lightning.core.task import Score, Task
from icl_lightning.errors import UsageError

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
        values = values.detach().to(self.moments)
        fits = (values - 0.5).abs() < 0.5 + _ROUNDING if proportion else (values == 0) | (values == 1)
        columns = [torch.ones_like(values), values, values.square(), ~fits | (proportion is False)]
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
    """Means with their 90% intervals, by evaluation, predictor, metric and `x`, filled batch by batch.

    Args:
        device: Where the sums are kept.
        across_ranks: Whether `rows` adds up what all ranks gave to `add_scores`.
    """

    def __init__(self, device: torch.device | str = "cpu", across_ranks: bool = False) -> None:
        self._device, self._across_ranks = device, across_ranks
        self._means: dict[tuple[str, str, str], _MeanByX] = {}

    def add(
        self,
        evaluation: str,
        predictor: str,
        metric: str,
        values: Tensor,
        x: Tensor | int | None = None,
        proportion: bool | None = None,
    ) -> None:
        """Add values, with a whole `x` from 0 up for each, one for all, or none. `proportion` is as in `Score`."""
        places = torch.as_tensor(0 if x is None else x)
        largest = int(places.max()) if places.numel() else 0
        score = Score(values, None if x is None else places, proportion=proportion)
        self._add((evaluation, predictor, metric), score, min(max(largest, 0), MAX_X))

    def add_scores(
        self,
        evaluation: str,
        predictor: str,
        task: Task,
        predictions: Tensor,
        batch: Batch,
        measurements: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Add each of the task's metrics, then a model's `measurements` (example,) at the task's `example_x`."""
        spec = task.spec
        check_predictions(spec, predictions, batch)
        scores = dict(task.score(predictions, batch))
        for metric, values in (measurements or {}).items():
            if metric in scores:
                raise UsageError(f"The model's measurement '{metric}' has the name of one of the task's metrics.")
            scores[metric] = _measurement_score(metric, values, task, batch)
        for metric, score in scores.items():  # Every rank needs the same bins, whatever its examples.
            self._add((evaluation, predictor, metric), score, spec.max_length)

    def _add(self, names: tuple[str, str, str], score: Score, max_x: int) -> None:
        places = torch.as_tensor(-1 if score.x is None else score.x)
        if score.x is not None and (places.is_floating_point() or ((places < 0) | (places > max_x)).any()):
            limit = f"{MAX_X:,} and, in a task's score, to the spec's max_length"
            raise UsageError(f"The x of '{names[2]}' must be whole numbers from 0 to {limit}.")
        if names not in self._means:
            self._means[names] = _MeanByX(self._across_ranks).to(self._device)
        bins = places.expand(score.values.shape).flatten() + 1
        self._means[names].update(score.values.flatten(), bins, max_x + 2, score.proportion)

    def rows(self) -> list[Row]:
        """A row for each mean that holds a value."""
        rows = []
        for names, means in self._means.items():
            without_x, *bins = means.compute().view(-1, 4).tolist()
            places = (*enumerate(bins), (None, without_x))
            rows += [Row(*names, x, *numbers) for x, (count, *numbers) in places if count]
        return rows


def _measurement_score(name: str, values: Tensor, task: Task, batch: Batch) -> Score:
    counted = batch.scored.any(dim=1)  # A rank with no example of its own runs an unscored one.
    if not isinstance(values, Tensor) or values.shape != counted.shape:
        given = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"type {type(values).__name__}"
        raise UsageError(f"The model's measurement '{name}' must be a tensor (example,), but has {given}.")
    x, is_share = task.example_x(batch), values.dtype == torch.bool
    return Score(values.to(counted.device)[counted], None if x is None else x[counted], proportion=is_share)
