"""The base of every task: a stream in which a batch is a pure function of seed, split and index."""

import itertools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import nullcontext
from copy import copy
from functools import cached_property, partial
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar

import torch
from lightning import LightningDataModule
from torch import Tensor

from icl_lightning.config.describe import Recorded
from icl_lightning.core.contracts import Batch, Solver, Spec
from icl_lightning.core.curricula import Curriculum
from icl_lightning.core.losses import Loss, position_losses
from icl_lightning.core.progress import progress
from icl_lightning.core.randomness import generator
from icl_lightning.core.stream import HeldOutSet, TrainingStream, check_batch_splits, check_trainer
from icl_lightning.errors import UsageError, check_choice, check_range

Split = Literal["train", "validation", "test", "pool"]
"""The pool holds examples from what training draws on, for a task that `has_pool`."""

MAX_SEED = 2**32 - 1  # One word of the generator's key. A wider seed could collide with another split's key.
MAX_BATCH_SIZE = 2**20
MAX_EXAMPLES = 10**7
_SPLIT_KEYS = {"train": 0, "validation": 1, "test": 2, "pool": 7}
HELD_OUT_BATCH_SIZE = 128  # Fixed, so that held-out examples do not depend on a recipe's batch size.
TEST_EXAMPLES = 1280


class Score(NamedTuple):
    """A metric's measurements on one batch.

    Attributes:
        values: The measurements (count,).
        x: Each one's place on the axis, a whole number from 0 up. Without it, they average to a single number.
        higher_is_better: As in torchmetrics: True, False, or None if neither way is better.
        proportion: Whether the values are shares, from 0 to 1, whose interval is then Wilson's. By default, whether
            every value is 0 or 1.
        overall: Whether to report their mean over all places too. That is then the metric's headline.
    """

    values: Tensor
    x: Tensor | None = None
    higher_is_better: bool | None = None
    proportion: bool | None = None
    overall: bool = False

    @property
    def headline(self) -> Tensor:
        """The values that stand for the batch: those at its largest x, unless the mean over all is reported."""
        if self.x is None or self.overall or not len(self.x):
            return self.values
        return self.values[self.x == self.x.max()]


class Task(Recorded, LightningDataModule, ABC):
    """A problem, as an endless seeded stream. A subclass defines `spec` and `sample`.

    Args:
        batch_size: Examples in one optimiser step, over all devices and accumulated parts.
        curriculum: How the difficulty grows in training. Validation and test are always at full difficulty.
        seed: Seeds the training stream. By default it is that of `seed_everything`, or else 0. A recipe gives its own.
        eval_seed: Seeds validation and test, so that runs with different seeds are scored on the same examples.
        validation_examples: Size of the fixed validation set.
    """

    axis = "position"
    """What `Score.x` counts: the label of a figure's horizontal axis."""

    trained_to: int | None = None
    """The largest `x` in training, if tests go further. Figures shade the range up to it."""

    file_arguments: tuple[str, ...] = ()
    """Attributes that hold a file's path, or None. A run copies those files, and then points the attributes at its
    copies. So read them on first use, not in the constructor."""

    test_arguments: ClassVar[dict[str, dict[str, Any]]] = {}
    """Arguments that give examples to test on, which are then scored whole. Each has the further arguments that this
    takes, if it is given to an evaluation."""

    format_arguments: tuple[str, ...] = ("format",)
    """Arguments that change how a problem is written down, and not which are drawn. Compared variants may set them."""

    has_pool = False
    """Whether training draws from a finite pool. Validation then logs the metrics on it too."""

    def __init__(
        self,
        *,
        batch_size: int = 64,
        curriculum: Curriculum | None = None,
        seed: int | None = None,
        eval_seed: int = 0,
        validation_examples: int = 256,
    ) -> None:
        super().__init__()
        self.batch_size = check_range("batch_size", batch_size, 1, MAX_BATCH_SIZE)
        self.curriculum = curriculum
        self._seed = _global_seed() if seed is None else check_range("seed", seed, 0, MAX_SEED)
        self.eval_seed = check_range("eval_seed", eval_seed, 0, MAX_SEED)
        self.validation_examples = check_range("validation_examples", validation_examples, 1, MAX_BATCH_SIZE)
        self.trained_on = no_fingerprints()
        """The fingerprints of examples that validation and test must leave out. See `for_model`."""
        self._unseen_rows: dict[Split, Tensor] = {}
        self._few_keys = False

    @property
    def seed(self) -> int:
        """The training stream's. A task that was made before any call of `seed_everything` follows the latest."""
        return (_global_seed() or 0) if self._seed is None else self._seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._seed = seed

    @property
    @abstractmethod
    def spec(self) -> Spec:
        """The sizes and the loss, from which a model is built."""

    @abstractmethod
    def sample(self, count: int, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        """Draw `count` examples, with randomness from `rng` alone. `stage` has the keys of `difficulty`."""

    @property
    def difficulty(self) -> dict[str, int]:
        """The settings that a curriculum may lower, at their full values."""
        return {}

    @property
    def steps_per_epoch(self) -> int | None:
        """None for an endless stream."""
        return None

    @property
    def shifts(self) -> dict[str, dict[str, Any]]:
        """Named changes to the task's arguments, as a recipe would write them, for an evaluation's `shifts`."""
        return {}

    def score(self, predictions: Tensor, batch: Batch) -> dict[str, Score]:
        """The task's metrics by name. By default, squared error or accuracy by position, and the task's own loss."""
        scored, positions = batch.scored, batch.scored.nonzero()[:, 1]
        by_position = partial(Score, x=positions, overall=self.reports_overall)
        if self.spec.classifies:
            right = (predictions.argmax(dim=-1) == batch.targets).float()
            scores = {"accuracy": by_position(right[scored], higher_is_better=True)}
        else:
            errors = (self.spec.point(predictions) - batch.targets).square().mean(dim=-1)
            scores = {"error": by_position(errors[scored], higher_is_better=False, proportion=False)}
        if isinstance(loss := self.spec.loss, Loss) and predictions.shape[-1] == self.spec.output_size:
            losses = position_losses(loss, predictions, batch.targets, scored)
            scores[loss.metric] = by_position(losses[scored], higher_is_better=False, proportion=False)
            scores |= loss.scores(predictions, batch)
        return scores

    @cached_property
    def reports_overall(self) -> bool:
        """Whether answers end at different positions, so that the last position speaks only for the longest."""
        ends = self.batch("validation", 0).scored.cumsum(dim=1).argmax(dim=1)
        return len(ends.unique()) > 1

    def exact_match(self, predictions: Tensor, batch: Batch) -> Score:
        """Whether each example's scored classes are all right, at its `example_x`."""
        exact = ((predictions.argmax(dim=-1) == batch.targets) | ~batch.scored).all(dim=-1)
        counted, x = batch.scored.any(dim=-1), self.example_x(batch)
        return Score(exact[counted].float(), None if x is None else x[counted], higher_is_better=True)

    def final_answers(self, tokens: Tensor, batch: Batch) -> Tensor:
        """The answers (example, slot) in chosen tokens (example, position), in a form in which equal ones are equal."""
        return tokens.where(batch.scored, -1)

    def example_x(self, batch: Batch) -> Tensor | None:
        """Each example's place on the axis (example,), if a whole example has one, as its length is."""
        return None

    def stage(self, step: int) -> dict[str, int]:
        """The difficulty at a training step."""
        full = self.difficulty
        asked = self.curriculum.stage(step) if self.curriculum else {}
        for key in asked:
            check_choice("key of the curriculum", key, full)
        return {key: min(asked.get(key, value), value) for key, value in full.items()}

    def batch(self, split: Split, index: int, device: torch.device | str = "cpu") -> Batch:
        """A training step's whole batch, or 128 examples of another split."""
        if split != "train" and (rows := self.unseen_rows(split)) is not None:
            first = index % math.ceil(len(rows) / HELD_OUT_BATCH_SIZE) * HELD_OUT_BATCH_SIZE
            return self.examples_at(rows[first : first + HELD_OUT_BATCH_SIZE]).to(device)
        is_held_out = split in ("validation", "test")
        rng = generator(self.eval_seed if is_held_out else self.seed, _SPLIT_KEYS[split], index)
        # A GPU's generator gives other numbers. Changing the default device slows small operations, so only if need be.
        with nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
            if is_held_out:
                return self.sample_held_out(HELD_OUT_BATCH_SIZE, rng, index).to(device)
            if split == "pool":
                return self.sample_pool(HELD_OUT_BATCH_SIZE, rng, self.difficulty).to(device)
            return self.sample_training(rng, self.stage(index))._replace(seed=self.seed).to(device)

    def sample_pool(self, count: int, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        """Examples from the pool. Override it, and set `has_pool`, if `sample` draws fresh ones."""
        if not self.has_pool:
            raise UsageError(f"This {type(self).__name__} has no pool: every example in training is new.")
        return self.sample(count, rng, stage)

    def sample_training(self, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        """A step's `batch_size` examples. Override it if training draws differently from validation and test."""
        return (self.sample_pool if self.has_pool else self.sample)(self.batch_size, rng, stage)

    def sample_held_out(self, count: int, rng: torch.Generator, index: int) -> Batch:
        """Batch number `index` of validation or test."""
        return self.sample(count, rng, self.difficulty)

    def held_out_counts(self, examples: int) -> list[int]:
        """How many to take from each held-out batch, for so many examples. Every `x` that is tested must get one."""
        return [min(examples - start, HELD_OUT_BATCH_SIZE) for start in range(0, examples, HELD_OUT_BATCH_SIZE)]

    def held_out(self, split: Split, examples: int | None = None) -> Iterator[Batch]:
        """The first examples of a split, a few at a time. By default, all of a finite split, or else 1,280.

        Each batch has a `seed` of its own, for a model's noise.
        """
        check_range("examples", examples, 1, MAX_EXAMPLES)
        if examples is None:
            examples = TEST_EXAMPLES if self.unseen_rows(split) is None else self.available(split)
        seeds = (hash((self.eval_seed, part)) for part in itertools.count())
        counts = self.held_out_counts(min(examples, self.available(split)))
        for index, count in enumerate(progress(counts, f"Going through {split} batches")):
            batch = self.batch(split, index).select(slice(count))
            length = batch.scored.shape[1]
            at_once = max(1, 2**24 // length // (64 if self._few_keys else length))  # Attention holds length x keys.
            for first in range(0, len(batch.inputs), at_once):
                yield batch.select(slice(first, first + at_once))._replace(seed=next(seeds))

    # A task with a file of examples defines the next three. A fingerprint is a number that stands for an example's
    # content, and that all its repeats and symmetric forms share.

    def listed(self, split: Split) -> tuple[Tensor, Tensor] | None:
        """The rows of the file that are in a split, and their fingerprints. None if the split is endless."""
        return None

    def examples_at(self, rows: Tensor) -> Batch:
        """The examples in those rows."""
        raise NotImplementedError

    def training_fingerprints(self) -> Tensor:
        """Those of all that training draws from. A model keeps them with its weights."""
        return no_fingerprints()

    def for_model(self, *models: Any) -> Self:
        """A copy whose validation and test leave out what these models have trained on, and nothing else."""
        task = copy(self)
        task.trained_on = torch.cat([no_fingerprints(), *(model.trained_on for model in models)])
        task._unseen_rows = {}
        task._few_keys = {getattr(model, "takes_linear_memory", False) for model in models} == {True}
        return task

    def unseen_rows(self, split: Split) -> Tensor | None:
        """The rows that a finite split has, once those in `trained_on` have left validation and test."""
        if split not in self._unseen_rows and (listed := self.listed(split)):
            rows, fingerprints = listed
            unseen = rows if split in ("train", "pool") else rows[~torch.isin(fingerprints, self.trained_on)]
            if not len(unseen):
                raise UsageError(
                    f"The model has trained on all {len(rows):,} {split} examples. Give others, or score those of "
                    "training with --evaluate.standard.split=pool."
                )
            self._unseen_rows[split] = unseen
        return self._unseen_rows.get(split)

    def available(self, split: Split) -> int:
        """The examples that a split has. None is scored twice, however many are asked for."""
        rows = self.unseen_rows(split)
        return MAX_EXAMPLES if rows is None else len(rows)

    def left_out(self, split: Split) -> int:
        """How many rows of a split are left out, because the model has trained on them."""
        listed = self.listed(split)
        return len(listed[0]) - self.available(split) if listed else 0

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.trainer:  # Before the callbacks' own setup, whose errors would mislead.
            check_trainer(self.trainer, self.steps_per_epoch is not None)

    def train_dataloader(self) -> TrainingStream:
        if self.trainer is None:
            raise UsageError("train_dataloader needs a Trainer. In a loop of your own, use task.batch('train', step).")
        check_trainer(self.trainer, self.steps_per_epoch is not None)
        check_batch_splits(self.batch_size, self.trainer.world_size * self.trainer.accumulate_grad_batches)
        return TrainingStream(partial(self.batch, "train"), self.trainer, self.steps_per_epoch)

    def val_dataloader(self) -> HeldOutSet:
        return self._loader("validation", self.validation_examples)

    def test_dataloader(self) -> HeldOutSet:
        return self._loader("test", None)

    def predict_dataloader(self) -> HeldOutSet:
        return self.test_dataloader()

    def _loader(self, split: Split, examples: int | None) -> HeldOutSet:
        model = self.trainer and self.trainer.lightning_module
        task = self.for_model(model) if hasattr(model, "trained_on") else self
        return HeldOutSet(partial(task.held_out, split, examples), self.trainer)


class QueryTask(Task):
    """A task whose examples a user can type, as `icl analyze trace` needs."""

    @abstractmethod
    def encode(self, text: str) -> Batch:
        """A batch of one typed example. Text that is none raises a `UsageError`."""

    @abstractmethod
    def show(self, batch: Batch, outputs: Tensor) -> str:
        """One example's outputs (position, output) as a line of text."""

    def show_answer(self, batch: Batch, outputs: Tensor) -> str:
        """The final answer in them alone, as people write it."""
        return self.show(batch, outputs)

    def picture(self, batch: Batch, outputs: Tensor, panel: Any) -> None:
        """Draw them on matplotlib's axes too, if the task can."""


TaskT = TypeVar("TaskT", bound=Task)


class TaskSolver(Solver, Generic[TaskT]):
    """A solver for one kind of task, `solves`. After `fit`, it has that task as `task`."""

    solves: type[TaskT]
    _task: TaskT | None = None

    def fit(self, task: Any) -> Self:
        if not isinstance(task, self.solves):
            raise UsageError(f"{type(self).__name__} needs a {self.solves.__name__}, not {type(task).__name__}.")
        self._task = task
        return self

    @property
    def spec(self) -> Spec:
        return self.task.spec

    @property
    def task(self) -> TaskT:
        if self._task is None:
            raise UsageError(f"The solver does not know its task yet. Write {type(self).__name__}().fit(task).")
        return self._task


def no_fingerprints() -> Tensor:
    return torch.empty(0, dtype=torch.long, device="cpu")


def _global_seed() -> int | None:
    """What `seed_everything` was last given."""
    return int(os.environ["PL_GLOBAL_SEED"]) if "PL_GLOBAL_SEED" in os.environ else None
