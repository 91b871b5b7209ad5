"""Loop schedules: how many loops a looped model runs in training."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from icl_lightning.config.describe import Recorded
from icl_lightning.core.contracts import Batch
from icl_lightning.errors import UsageError, check_range

MAX_TRAINING_LOOPS = 100_000


class LoopSchedule(Recorded, ABC):
    """A function of the batch and the step, with no state, so that it is the same on every rank and after a resume."""

    def __init_subclass__(cls) -> None:
        if "counts" in vars(cls) and "bound" not in vars(cls):  # A parent's bound need not hold for other counts.
            cls.bound = LoopSchedule.bound  # type: ignore[method-assign]

    @abstractmethod
    def counts(self, batch: Batch, step: int) -> Tensor | int:
        """The loops for each example (example,), or one number for all. At least 1."""

    def bound(self, batch: Batch) -> int | None:
        """A number that no count exceeds, found without reading a tensor. With one, a step can have fixed shapes."""
        return None

    def window(self, batch: Batch, step: int) -> Tensor | int | None:
        """The last loops that this step backpropagates through, if the schedule chooses them. One number for all."""
        return None


class FixedLoops(LoopSchedule):
    """Always the same number.

    Args:
        loops: That number.
    """

    def __init__(self, loops: int) -> None:
        self.loops = check_range("loops", loops, 1, MAX_TRAINING_LOOPS)

    def counts(self, batch: Batch, step: int) -> int:
        return self.loops


class TaskLoops(LoopSchedule):
    """What the task says that each example needs.

    Args:
        extra: Add up to so many, at random in each step, which teaches the model to hold its answer.
        astray: The share of steps that instead scale the count by a random factor between 0 and 3, which teaches
            the model to doubt what it has at the wrong loop.
    """

    def __init__(self, extra: int = 0, astray: float = 0.0) -> None:
        self.extra = check_range("extra", extra, 0, MAX_TRAINING_LOOPS)
        self.astray = check_range("astray", astray, 0, 1)

    def counts(self, batch: Batch, step: int) -> Tensor:
        if batch.loops is None:
            raise UsageError("TaskLoops needs a task that knows its loop counts. Choose another, such as FixedLoops.")
        if not self.extra and not self.astray:
            return batch.loops
        extra, chance, factor = _draw(0, self.extra, batch.seed, step)
        scaled = (batch.loops * 3 * factor.float()).long() + 1
        return scaled.where((chance < self.astray).to(scaled.device, non_blocking=True), batch.loops + extra.long())

    def bound(self, batch: Batch) -> int | None:
        if batch.most_loops is None:
            return None
        return max(batch.most_loops + self.extra, 3 * batch.most_loops + 1 if self.astray else 0)


class ProportionalLoops(LoopSchedule):
    """A multiple of each example's positions, up to its last scored one. It does not read the task's loop count.

    Args:
        per_position: That multiple.
    """

    def __init__(self, per_position: float = 1.0) -> None:
        self.per_position = check_range("per_position", per_position, 1e-3, 1000)

    def counts(self, batch: Batch, step: int) -> Tensor:
        positions = batch.scored.cumsum(dim=-1).argmax(dim=-1) + 1
        return (positions * self.per_position).ceil().long().clamp(max=self.bound(batch))  # float32 may round up.

    def bound(self, batch: Batch) -> int:
        return math.ceil(batch.scored.shape[1] * self.per_position)


class RampedLoops(LoopSchedule):
    """Start with few, and add more at a fixed interval.

    Args:
        start: The first count.
        end: The last count.
        increment: What it grows by.
        every: Optimiser steps from one increment to the next.
    """

    def __init__(self, start: int, end: int, increment: int = 2, every: int = 500) -> None:
        self.start = check_range("start", start, 1, MAX_TRAINING_LOOPS)
        self.end = check_range("end", end, start, MAX_TRAINING_LOOPS)
        self.increment = check_range("increment", increment, 1)
        self.every = check_range("every", every, 1)

    def counts(self, batch: Batch, step: int) -> int:
        return min(self.start + step // self.every * self.increment, self.end)


class RandomLoops(LoopSchedule):
    """A uniform count for each step and seed.

    Args:
        least: The smallest count.
        most: The largest.
    """

    def __init__(self, least: int, most: int) -> None:
        self.least = check_range("least", least, 1, MAX_TRAINING_LOOPS)
        self.most = check_range("most", most, least, MAX_TRAINING_LOOPS)

    def counts(self, batch: Batch, step: int) -> Tensor | int:
        return _whole(_draw(self.least, self.most, batch.seed, step)[0])

    def bound(self, batch: Batch) -> int:
        return self.most


class PoissonLoops(LoopSchedule):
    """A count with a long tail, as Huginn's: one more than a Poisson number whose rate is log-normal.

    Args:
        mean: The mean count.
        spread: The standard deviation of the rate's logarithm.
        most: Larger counts are cut to this. By default, 4 times the mean.
    """

    def __init__(self, mean: int = 32, spread: float = 0.5, most: int | None = None) -> None:
        self.mean = check_range("mean", mean, 2, MAX_TRAINING_LOOPS // 4)
        self.spread = check_range("spread", spread, 0, 3)
        self.most = check_range("most", most, mean, MAX_TRAINING_LOOPS) or 4 * mean

    def counts(self, batch: Batch, step: int) -> Tensor | int:
        return _whole((1 + _draw_poisson(self.mean - 1, self.spread, batch.seed, step)).clamp(max=self.most))

    def bound(self, batch: Batch) -> int:
        return self.most


class ProgressiveLoops(LoopSchedule):
    """As in Deep Thinking: a random number of loops without gradient, then a random number with.

    Args:
        most: The most that both come to. The first is uniform from 0 to `most - 1`, the second from 1 to the rest.
    """

    def __init__(self, most: int) -> None:
        self.most = check_range("most", most, 1, MAX_TRAINING_LOOPS)

    def counts(self, batch: Batch, step: int) -> Tensor | int:
        return _whole(_draw(0, self.most - 1, batch.seed, step)[0] + self.window(batch, step))

    def bound(self, batch: Batch) -> int:
        return self.most

    def window(self, batch: Batch, step: int) -> Tensor | int:
        without, share, _ = _draw(0, self.most - 1, batch.seed, step)
        return _whole(1 + share * (self.most - without))


def _whole(number: Tensor) -> Tensor | int:
    """Rounded down. A compiled step must not read the number."""
    return number.long() if torch.compiler.is_compiling() else int(number)


# As operators, these are opaque to the compiler, so that one graph serves every step.
@torch.library.custom_op("icl_lightning::draw", mutates_args=())
def _draw(least: int, most: int, seed: int, step: int) -> Tensor:
    """On the CPU: a whole number from `least` to `most`, and two numbers from 0 to 1."""
    whole = np.random.default_rng([step, 0, seed]).integers(least, most, endpoint=True)
    return torch.from_numpy(np.append(whole, np.random.default_rng([step, 1, seed]).random(2)))


@torch.library.custom_op("icl_lightning::draw_poisson", mutates_args=())
def _draw_poisson(mean: int, spread: float, seed: int, step: int) -> Tensor:
    rng = np.random.default_rng([step, 2, seed])
    return torch.tensor(rng.poisson(mean * rng.lognormal(-(spread**2) / 2, spread)), device="cpu")


_draw.register_fake(lambda *_: torch.empty(3, dtype=torch.float64, device="cpu"))
_draw_poisson.register_fake(lambda *_: torch.empty((), dtype=torch.long, device="cpu"))
