"""A fixed set of examples as a task. A step's batch is still a pure function of the seed and the step."""

import math
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar, Self, get_args

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from icl_lightning.core.array_values import (
    MAX_CLASSES,
    Reading,
    count_classes,
    count_features,
    read_as,
    refuse_doubtful_classes,
)
from icl_lightning.core.arrays import Examples, as_examples, gather_examples, is_float, read_examples
from icl_lightning.core.contracts import Batch, Spec
from icl_lightning.core.randomness import generator
from icl_lightning.core.task import Score, Split, Task
from icl_lightning.errors import UsageError, blaming, check_choice, check_range

_SPLIT_KEY, _EPOCH_KEY = 5, 6


class DatasetTask(Task):
    """Your own examples: a file, or tensors, or a torch `Dataset`. Whole numbers are tokens, and floats are vectors.

    `eval_seed` chooses the inputs that are held out, with all their repeats. A quarter validate, and the others test.

    Args:
        path: An `.npz` file with the arrays `inputs` and `targets`, and optionally `scored`.
        inputs: Tokens (example, position), or vectors (example, position, feature).
        targets: Classes or numbers (example, position), or vectors. One for each example is its last position's.
            A class of -100 is not scored.
        scored: Booleans (example, position). By default, every target is scored.
        dataset: Its items are `(inputs, targets)` or `(inputs, targets, scored)`. It is read once, whole.
        targets_as: `numbers` reads whole targets as quantities. `next_token` moves each target one position earlier,
            as a language model's labels are meant. `given` takes them as they are, however doubtful they look.
        held_out_share: The share that training never sees. With 1, all examples test.
        tokens: The size of the vocabulary. By default, the largest token and one.
        classes: The number of classes. By default, the largest scored target and one.
        causal: Whether later inputs may hold earlier answers, so that a model must not look ahead.
    """

    file_arguments = ("path",)
    test_arguments: ClassVar = {name: {"held_out_share": 1} for name in ("path", "inputs", "dataset")}
    has_pool = True

    def __init__(
        self,
        *,
        path: str | None = None,
        inputs: Tensor | None = None,
        targets: Tensor | None = None,
        scored: Tensor | None = None,
        dataset: Dataset[Any] | None = None,
        targets_as: Reading | None = None,
        held_out_share: float = 0.2,
        tokens: int | None = None,
        classes: int | None = None,
        causal: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        given = {"inputs": inputs, "targets": targets, "scored": scored}
        self._arrays = {name: values for name, values in given.items() if values is not None}
        if (path is not None) + bool(self._arrays) + (dataset is not None) != 1:
            raise UsageError("Give only one source: path, dataset, or inputs with targets and any scored.")
        self.path, self._dataset, self.causal = path, dataset, causal
        self.targets_as = check_choice("targets_as", targets_as, (*get_args(Reading), None))
        self.held_out_share = check_range("held_out_share", held_out_share, 0, 1)
        self.tokens = check_range("tokens", tokens, 1, MAX_CLASSES)
        self.classes = check_range("classes", classes, 1, MAX_CLASSES)

    @cached_property
    def examples(self) -> Examples:
        """All of them, in the order given."""
        with blaming(self._name):
            if self.path is not None:
                found = read_examples(Path(self.path).expanduser())
            elif self._dataset is not None:
                found = gather_examples(self._dataset)
            else:
                found = as_examples(self._arrays)
            return read_as(found, self.targets_as)

    @property
    def _name(self) -> str:
        return str(self.path or type(self).__name__)

    @cached_property
    def spec(self) -> Spec:
        inputs, targets, scored = self.examples
        with blaming(self._name):
            input_size = self._size("inputs", inputs, np.array(True), "tokens")
            output_size = self._size("targets", targets, scored, "classes")
            if self.targets_as is None and not is_float(targets):
                tokens = 0 if is_float(inputs) else input_size
                refuse_doubtful_classes(self.examples, tokens, 0 if self.classes else output_size)
        return Spec(
            inputs="vectors" if is_float(inputs) else "tokens",
            input_size=input_size,
            output_size=output_size,
            loss="squared_error" if is_float(targets) else "cross_entropy",
            max_length=scored.shape[1],
            causal=self.causal,
        )

    def _size(self, name: str, values: np.ndarray, used: np.ndarray, setting: str) -> int:
        size = getattr(self, setting)
        if not is_float(values):
            return count_classes(name, values, used, setting, size)
        if size is not None:
            raise UsageError(f"{setting} needs whole numbers, but {name} holds floats.")
        return count_features(name, values, used, strict=self.targets_as != "given")

    @cached_property
    def fingerprints(self) -> Tensor:
        return self.examples.fingerprints()

    @cached_property
    def rows(self) -> dict[str, Tensor]:
        """The rows in `train`, `validation` and `test`. Equal inputs are in one of them."""
        _, first, distinct = np.unique(self.fingerprints.numpy(), return_index=True, return_inverse=True)
        by_appearance = first.argsort().argsort()  # So that the split does not depend on the fingerprints' values.
        return self.split(torch.from_numpy(by_appearance[distinct]))

    def split(self, groups: Tensor) -> dict[str, Tensor]:
        """The rows of each split, in a random order, given each row's group. Groups count from 0, and stay whole."""
        count = int(groups.max()) + 1
        if (kept := round(self.held_out_share * len(groups))) < 2 or count < 2:
            raise UsageError(
                f"held_out_share keeps {kept} of {len(groups)} examples, with {count} different inputs among them all, "
                "but validation and test need two."
            )
        held_out = max(round(self.held_out_share * count), 2)
        validates = max(held_out // 4, 1)
        # The groups stand in a shuffled line: first those that validate, then those that test, then the others.
        places, rows = _shuffled(count, self.eval_seed, _SPLIT_KEY).argsort()[groups].sort(stable=True)
        tests = rows if self.held_out_share == 1 else rows[(places >= validates) & (places < held_out)]
        return {"train": rows[places >= held_out], "validation": rows[places < validates], "test": tests}

    def listed(self, split: Split) -> tuple[Tensor, Tensor]:
        rows = self.rows["train" if split == "pool" else split]
        if not len(rows):
            raise UsageError(f"held_out_share is {self.held_out_share}, which leaves no example to train on.")
        return rows, self.fingerprints[rows]

    def examples_at(self, rows: Tensor) -> Batch:
        self.spec  # noqa: B018  # It checks the values.
        return self.examples.batch(rows)

    def training_fingerprints(self) -> Tensor:
        return self.fingerprints[self.rows["train"]]

    def for_model(self, *models: Any) -> Self:
        """Another file need not hold the model's largest token and class."""
        task = super().for_model(*models)
        for spec in (model.spec for model in models):
            if not is_float(self.examples.inputs) and spec.inputs == "tokens":
                task.tokens = self.tokens or spec.input_size
            if not is_float(self.examples.targets) and spec.classifies:
                task.classes = self.classes or spec.output_size
            if vars(self).get("spec") != spec:
                vars(task).pop("spec", None)
        return task

    @cached_property
    def reports_overall(self) -> bool:
        scored = self.examples.scored
        positions = np.flatnonzero(scored.any(axis=0))
        return len(positions) > 1 if self.spec.classifies else not scored[:, positions[-1]].all()

    def score(self, predictions: Tensor, batch: Batch) -> dict[str, Score]:
        """For classes, also whether the whole answer is right."""
        scores = super().score(predictions, batch)
        return scores | {"exact_match": self.exact_match(predictions, batch)} if self.spec.classifies else scores

    @property
    def steps_per_epoch(self) -> int:
        """The last batch of an epoch has the examples that are left."""
        return math.ceil(self.available("train") / self.batch_size)

    def sample(self, count: int, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        """Training examples, drawn with replacement."""
        return self.examples_at(self.rows["train"][torch.randint(self.available("train"), (count,), generator=rng)])

    def batch(self, split: Split, index: int, device: torch.device | str = "cpu") -> Batch:
        if split != "train":
            return super().batch(split, index, device)
        self.stage(index)  # It refuses a curriculum, which has nothing to lower.
        epoch, step = divmod(index, self.steps_per_epoch)
        order = _shuffled(self.available("train"), self.seed, _EPOCH_KEY, epoch)
        rows = self.rows["train"][order[step * self.batch_size : (step + 1) * self.batch_size]]
        return self.examples_at(rows)._replace(seed=self.seed).to(device)


@lru_cache(maxsize=2)  # Every step of an epoch asks for the same order.
def _shuffled(count: int, *key: int) -> Tensor:
    return torch.randperm(count, generator=generator(*key))
