"""Curricula: how hard the task is at each training step."""

from abc import ABC, abstractmethod

from icl_lightning.config.describe import Recorded
from icl_lightning.errors import UsageError, check_range


class Curriculum(Recorded, ABC):
    """A function of the step, with no state, so that it is the same on every rank and after a resume."""

    @abstractmethod
    def stage(self, step: int) -> dict[str, int]:
        """Values for keys of the task's `difficulty`. The task caps each at its full value."""


class RampCurriculum(Curriculum):
    """Start easy, and grow by a fixed amount at a fixed interval.

    Args:
        start: The first values, such as `{dims: 5, points: 11}`.
        increment: What each value grows by, such as `{dims: 1, points: 2}`.
        every: Optimiser steps from one increment to the next.
    """

    def __init__(self, start: dict[str, int], increment: dict[str, int], every: int) -> None:
        if start.keys() != increment.keys():
            raise UsageError(f"start names {sorted(start)} but increment names {sorted(increment)}: use the same keys.")
        for key in start:
            check_range(f"start.{key}", start[key], 1)
            check_range(f"increment.{key}", increment[key], 0)
        self.start, self.increment = start, increment
        self.every = check_range("every", every, 1)

    def stage(self, step: int) -> dict[str, int]:
        return {key: first + step // self.every * self.increment[key] for key, first in self.start.items()}
