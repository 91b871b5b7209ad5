"""How many algebra queries the five mechanisms solve, beside the model, as the facts grow in number."""

from copy import copy
from typing import Any

from icl_lightning.analysis.evaluation import predict
from icl_lightning.analysis.metrics import Tally
from icl_lightning.analysis.results import MODEL, Row
from icl_lightning.contracts import Predictor
from icl_lightning.errors import UsageError, check_range
from icl_lightning.solvers.mechanisms import MECHANISMS, UNKNOWN, credit
from icl_lightning.tasks.algebra import MAX_FACTS, AlgebraTask
from icl_lightning.tasks.base import Task
from icl_lightning.tasks.randomness import generator

MAX_EXAMPLES_FOR_EACH = 4096
_COVERAGE_KEY = 3  # Past those of the splits.
_SOLVERS_SEE_MORE = 8  # They cost far less than the model.


def variant(task: Task, **changes: Any) -> AlgebraTask:
    """The algebra task with other `facts`, `mix` or `distribution`."""
    if not isinstance(task, AlgebraTask):
        raise UsageError(f"This analysis needs an AlgebraTask, but the run's task is {type(task).__name__}.")
    changed = copy(task)
    vars(changed).update(changes)
    return changed


def coverage(model: Predictor | None, task: Task, facts: int, mix: float, examples: int) -> list[Row]:
    """The share of k-th facts for which each mechanism takes the credit, and its mean over k, the `auc`.

    For each k the mechanisms see `examples` new sequences, and the model sees the first eighth of them.
    """
    check_range("facts", facts, 1, MAX_FACTS)
    check_range("mix", mix, 0, 1)
    check_range("examples", examples, 1, MAX_EXAMPLES_FOR_EACH)
    tally = Tally(facts)
    for index, distribution in enumerate(("standard", "holdout")):
        varied = variant(task, distribution=distribution, mix=mix)
        for k in range(facts, 0, -1):  # A model that cannot take the longest fails at once.
            rng = generator(task.eval_seed, _COVERAGE_KEY, index, k)
            drawn, worlds = varied.draw(examples, rng, {**varied.difficulty, "facts": k})
            credited = credit(drawn, varied.symbols)
            solved = {name: credited == place for place, name in enumerate(MECHANISMS)} | {"all": credited != UNKNOWN}
            for name, values in solved.items():
                tally.add(distribution, name, "coverage", values, k)
                tally.add(distribution, name, "auc", values)
            shown, at_once = -(-examples // _SOLVERS_SEE_MORE), max(1, 2**24 // varied.layout.length(k) ** 2)
            for part in zip(drawn[:shown].split(at_once), worlds[:shown].split(at_once), strict=True) if model else ():
                batch = varied.rows(*part)
                right = predict(model, batch)[:, -1].argmax(dim=-1) == batch.targets[:, -1]
                tally.add(distribution, MODEL, "coverage", right, k)
                tally.add(distribution, MODEL, "auc", right)
    return tally.rows()
