"""The paper's sweeps of the solver: iterations against condition number, machines, diversity and sketch rank.

Every problem has B = W A and C = A X for random W and X, so its answer W A X is known without any solver.
"""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from icl_lightning import Row, check_range, generator, progress
from icl_lightning.families.completion.eagle import Completion, eagle_steps
from icl_lightning.families.completion.eagle_rule import split_columns
from icl_lightning.families.completion.solvers import METHODS

TARGET_ERROR = 1e-10
TRACED_CONDITION = 1e4
_HIDDEN = 2  # The rows and the columns of D.
_LOW_RANK, _MAX_MACHINES = 12, 10
_CONDITION = 1e2  # In the sweeps of anything else.
MIN_SIZE, MAX_SIZE = _LOW_RANK * _MAX_MACHINES, 4096  # Each machine needs as many columns as the rank.


class Problem(NamedTuple):
    """The known blocks, and the answer."""

    blocks: tuple[Tensor, Tensor, Tensor]
    answer: Tensor

    def error(self, block: Tensor) -> float:
        """Relative, in the Frobenius norm."""
        return float((block - self.answer).norm() / self.answer.norm())


class _Trial(NamedTuple):
    setting: float
    method: str
    problem: Problem
    steps: Iterator[Completion]


def conditioned_matrix(rows: int, columns: int, rank: int, condition: float, rng: torch.Generator) -> Tensor:
    """A random matrix whose positive singular values are spaced in the logarithm, from 1 to 1 / `condition`."""
    values = torch.logspace(0, -math.log10(condition), rank, dtype=torch.float64)
    return _orthonormal(rows, rank, rng) * values @ _orthonormal(columns, rank, rng).mT


def problem_around(a: Tensor, rng: torch.Generator) -> Problem:
    """A matrix that has the rank of its block A."""
    w, x = _normal(_HIDDEN, len(a), rng), _normal(len(a.mT), _HIDDEN, rng)
    return Problem((a, w @ a, a @ x), w @ a @ x)


def diversity(a: Tensor, machines: int) -> float:
    """The least positive eigenvalue of the mean of the projectors on the machines' column spaces."""
    parts = split_columns(a, machines)
    values = torch.linalg.eigvalsh((parts @ torch.linalg.pinv(parts, rtol=1e-10)).mean(dim=0))
    return float(values[values > 1e-10].min())


def _normal(rows: int, columns: int, rng: torch.Generator) -> Tensor:
    return torch.randn(rows, columns, generator=rng, dtype=torch.float64)


def _orthonormal(rows: int, columns: int, rng: torch.Generator) -> Tensor:
    return torch.linalg.qr(_normal(rows, columns, rng)).Q


def _conditions(size: int, rng: torch.Generator) -> Iterator[_Trial]:
    for condition in (1e1, 1e2, TRACED_CONDITION, 1e6, 1e8):
        problem = problem_around(conditioned_matrix(size, size, size, condition, rng), rng)
        yield _Trial(condition, "eagle_given_condition", problem, eagle_steps(*problem.blocks, condition=condition))
        for method in ("eagle", "conjugate_gradients", "gradient_descent"):
            yield _Trial(condition, method, problem, METHODS[method](*problem.blocks))


def _machines(size: int, rng: torch.Generator) -> Iterator[_Trial]:
    """One matrix, shared ever more widely. Each share spans all of its columns, so the diversity is 1."""
    problem = problem_around(conditioned_matrix(size, size, _LOW_RANK, _CONDITION, rng), rng)
    for machines in (1, 2, 3, 5, 8, _MAX_MACHINES):
        yield _Trial(machines, "eagle", problem, eagle_steps(*problem.blocks, machines=machines))


def _diversities(size: int, rng: torch.Generator) -> Iterator[_Trial]:
    """Each machine's columns lack one direction. The more alike these directions, the lower the diversity."""
    machines, basis = _MAX_MACHINES, _orthonormal(size, _LOW_RANK, rng)
    for wanted in (1, 0.9, 0.36, 0.04, 0.004):
        shares = [conditioned_matrix(_LOW_RANK, size // machines, _LOW_RANK, _CONDITION, rng) for _ in range(machines)]
        parts = torch.stack(shares)
        if wanted < 1:
            # Unit vectors with this cosine between any two give a diversity of (1 - 1 / machines) (1 - cosine).
            cosine = 1 - wanted / (1 - 1 / machines)
            gram = (1 - cosine) * torch.eye(machines, dtype=torch.float64) + cosine
            lacking = torch.linalg.cholesky(gram) @ _orthonormal(_LOW_RANK, machines, rng).mT
            parts -= lacking.unsqueeze(-1) * (lacking.unsqueeze(-2) @ parts)
        a = basis @ rearrange(parts, "machine row column -> row (machine column)")
        problem = problem_around(a, rng)
        yield _Trial(diversity(a, machines), "eagle", problem, eagle_steps(*problem.blocks, machines=machines))


def _sketches(size: int, rng: torch.Generator) -> Iterator[_Trial]:
    for method, rank in (("eagle_full_rank", size), ("eagle_low_rank", _LOW_RANK)):
        problem = problem_around(conditioned_matrix(size, size, rank, _CONDITION, rng), rng)
        for sketch in (size // share for share in (1, 2, 4, 8, 16)):
            yield _Trial(sketch, method, problem, eagle_steps(*problem.blocks, sketch=sketch, rng=rng))


SWEEPS: dict[str, Callable[[int, torch.Generator], Iterator[_Trial]]] = {
    "condition": _conditions,
    "machines": _machines,
    "diversity": _diversities,
    "sketch": _sketches,
}


def run_sweeps(size: int, seed: int, max_iterations: int) -> list[Row]:
    """For each setting and method, the iterations to the target (infinity if it was missed) and the last error.

    The evaluation `convergence` holds the errors along the way, at one condition number.
    """
    check_range("--size", size, MIN_SIZE, MAX_SIZE)
    check_range("--seed", seed, 0, 2**32 - 1)
    check_range("--max-iterations", max_iterations, 1)
    table = []
    for number, (sweep, trials) in enumerate(SWEEPS.items()):
        for trial in progress(trials(size, generator(seed, number)), f"Sweeping the {sweep}"):
            errors = _errors_to_target(trial, max_iterations)
            iterations = len(errors) if errors[-1] <= TARGET_ERROR else math.inf
            found: list[tuple[str, str, int | None, float]]
            found = [(sweep, "iterations", None, iterations), (sweep, "error", None, errors[-1])]
            if (sweep, trial.setting) == ("condition", TRACED_CONDITION):
                steps = sorted({round(len(errors) ** (part / 100)) for part in range(101)})
                found += [("convergence", "error", step, errors[step - 1]) for step in steps]
            table += [
                Row(evaluation, trial.method, metric, x, value).at(setting=f"{trial.setting:g}")
                for evaluation, metric, x, value in found
            ]
    return table


def _errors_to_target(trial: _Trial, max_iterations: int) -> list[float]:
    errors = []
    for step in islice(trial.steps, max_iterations):
        errors.append(trial.problem.error(step.block))
        if errors[-1] <= TARGET_ERROR:
            break
    return errors
