"""An evaluation that is ready to run, from which tests, exports and analyses all take their examples."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from icl_lightning.core.contracts import Batch, Predictor, Solver
from icl_lightning.core.evaluation import evaluate
from icl_lightning.core.generation import as_written
from icl_lightning.core.model import Model
from icl_lightning.core.rows import MODEL, Rows
from icl_lightning.core.task import HELD_OUT_BATCH_SIZE, MAX_EXAMPLES, TEST_EXAMPLES, Split, Task
from icl_lightning.errors import UsageError


class Setup(NamedTuple):
    """One of a recipe's evaluations, or one of its shifts, ready to run. Its task holds nothing that was trained on."""

    task: Task
    model: Model
    solvers: dict[str, Solver]
    examples: int | None
    name: str = "standard"
    split: Split = "test"
    samples: int = 1
    temperature: float = 1.0

    @property
    def predictors(self) -> dict[str, Predictor]:
        return {MODEL: self.model, **self.solvers}

    def evaluate(self, predictors: Mapping[str, Predictor], examples: int | None = None) -> Rows:
        """The rows of any predictors on the evaluation's examples, or on so many."""
        return evaluate(
            self.task,
            predictors,
            examples=examples or self.examples,
            name=self.name,
            split=self.split,
            samples=self.samples,
            temperature=self.temperature,
        )

    def batches(self, examples: int | None = None, at: int | None = None) -> Iterator[Batch]:
        """The evaluation's examples, or so many, with the model's own words in place of any true answer.

        With `at`, all are at that place on the task's axis, such as one of its test lengths.
        """
        left = self.examples if examples is None else examples
        batches = self.task.held_out(self.split, left)
        if at is not None:
            batches = self._batches_at(at, left or HELD_OUT_BATCH_SIZE)
        return (as_written(self.model, batch, self.task.spec) for batch in batches)

    def at_most(self, examples: int) -> int:
        """The evaluation's number of examples, or so many if that is fewer. A file that is tested whole stays whole."""
        if self.examples is None and self.task.listed(self.split):  # Its start may be its easy end.
            return self.task.available(self.split)
        return min(examples, self.examples or TEST_EXAMPLES)

    def places(self) -> list[int]:
        """Where on the axis whole examples are tested, as at several lengths. Empty if they have no such place."""
        found = (self.task.example_x(batch) for batch in self.task.held_out(self.split, 1))
        return sorted({int(x[0]) for x in found if x is not None})

    def _batches_at(self, at: int, left: int) -> Iterator[Batch]:
        if at not in self.places():
            raise UsageError(f"--at must be one of the {self.task.axis}s that are tested, {self.places()}, not {at}.")
        for batch in self.task.held_out(self.split, MAX_EXAMPLES):
            kept = batch.select(self.task.example_x(batch) == at).select(slice(left))  # type: ignore[arg-type]
            left -= len(kept.inputs)
            if len(kept.inputs):
                yield kept
            if not left:
                return
