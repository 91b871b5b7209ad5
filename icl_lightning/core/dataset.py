"""A fixed set of examples as a task. A step's batch is still a pure function of the seed and the step."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from icl_lightning.core.arrays import as_examples, gather_examples, read_examples, refuse_rows
from icl_lightning.core.contracts import Batch, Spec
from icl_lightning.core.randomness import generator
from icl_lightning.core.task import HELD_OUT_BATCH_SIZE, Split, Task
from icl_lightning.errors import UsageError, blaming, check_range

MAX_CLASSES = 2**18
_SPLIT_KEY, _EPOCH_KEY = 5, 6


class DatasetTask(Task):
    """Your own examples: a file, or tensors, or a torch `Dataset`. Whole numbers are tokens, and floats are vectors.

    `eval_seed` chooses the examples that are held out. A quarter of those validate, and the others test.

    Args:
        path: An `.npz` file with the arrays `inputs` and `targets`, and optionally `scored`.
        inputs: Tokens (example, position), or vectors (example, position, feature).
        targets: Classes or numbers (example, position), or vectors. One for each example is its last position's.
        scored: Booleans (example, position). By default, every target is scored.
        dataset: Its items are `(inputs, targets)` or `(inputs, targets, scored)`. It is read once, whole.
        held_out_share: The share that training never sees. With 1, all examples test: for evaluating on another file.
        tokens: The size of the vocabulary. By default, the largest token and one.
        classes: The number of classes. By default, the largest scored target and one.
        causal: Whether later inputs may hold earlier answers, so that a model must not look ahead.
    """

    file_arguments = ("path",)
    has_pool = True

    def __init__(
        self,
        *,
        path: str | None = None,
        inputs: Tensor | None = None,
        targets: Tensor | None = None,
        scored: Tensor | None = None,
        dataset: Dataset[Any] | None = None,
        held_out_share: float = 0.2,
        tokens: int | None = None,
        classes: int | None = None,
        causal: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        given = {"inputs": inputs, "targets": targets, "scored": scored}
        self._arrays = {name: each for name, each in given.items() if each is not None}
        if (path is not None) + bool(self._arrays) + (dataset is not None) != 1:
            raise UsageError("Give only one source: path, dataset, or inputs with targets and any scored.")
        check_range("held_out_share", held_out_share, 0, 1)
        self.path, self._dataset, self.held_out_share, self.causal = path, dataset, held_out_share, causal
        self._sizes = {"tokens": tokens, "classes": classes}
        for name, size in self._sizes.items():
            check_range(name, 1 if size is None else size, 1, MAX_CLASSES)
        self._epoch: tuple[tuple[int, int], Tensor] | None = None

    @cached_property
    def examples(self) -> Batch:
        """All of them, in the order given."""
        with blaming(str(self.path or type(self).__name__)):
            if self.path is not None:
                found = read_examples(Path(self.path).expanduser())
            else:
                found = as_examples(self._arrays) if self._dataset is None else gather_examples(self._dataset)
            for name, (setting, size) in zip(("inputs", "targets"), self._sizes.items(), strict=True):
                values, most = getattr(found, name), (size or MAX_CLASSES) - 1
                if not values.is_floating_point():
                    refuse_rows(name, values, (values < 0) | (values > most), f"is outside the {setting}, 0 to {most}")
                elif size is not None:
                    raise UsageError(f"{setting} needs whole numbers, but {name} holds floats.")
        return found

    @cached_property
    def rows(self) -> dict[str, Tensor]:
        """The indices of the examples in `train`, `validation` and `test`."""
        count = len(self.examples.inputs)
        if (held_out := round(self.held_out_share * count)) < 2:
            raise UsageError(f"held_out_share keeps {held_out} of {count} examples, but validation and test need two.")
        order, validates = torch.randperm(count, generator=generator(self.eval_seed, _SPLIT_KEY)), max(held_out // 4, 1)
        tests = order if self.held_out_share == 1 else order[validates:held_out]
        return {"train": order[held_out:], "validation": order[:validates], "test": tests}

    @cached_property
    def spec(self) -> Spec:
        inputs, targets, scored, *_ = self.examples

        def size(values: Tensor, setting: str) -> int:
            return values.shape[-1] if values.is_floating_point() else self._sizes[setting] or int(values.max()) + 1

        return Spec(
            inputs="vectors" if inputs.is_floating_point() else "tokens",
            input_size=size(inputs, "tokens"),
            output_size=size(targets, "classes"),
            loss="squared_error" if targets.is_floating_point() else "cross_entropy",
            max_length=scored.shape[1],
            causal=self.causal,
        )

    @property
    def steps_per_epoch(self) -> int:
        """The last batch of an epoch has the examples that are left."""
        if not len(self.rows["train"]):
            raise UsageError(f"held_out_share is {self.held_out_share}, which leaves no example to train on.")
        return math.ceil(len(self.rows["train"]) / self.batch_size)

    def sample(self, count: int, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        """Training examples, drawn with replacement."""
        return self.examples.select(self.rows["train"][torch.randint(len(self.rows["train"]), (count,), generator=rng)])

    def batch(self, split: Split, index: int, device: torch.device | str = "cpu") -> Batch:
        if split != "train":
            rows = self._rows_of(split)
            first = index % math.ceil(len(rows) / HELD_OUT_BATCH_SIZE) * HELD_OUT_BATCH_SIZE
            return self.examples.select(rows[first : first + HELD_OUT_BATCH_SIZE]).to(device)
        self.stage(index)  # It refuses a curriculum, which has nothing to lower.
        epoch, step = divmod(index, self.steps_per_epoch)
        if self._epoch is None or self._epoch[0] != (self.seed, epoch):
            order = torch.randperm(len(self.rows["train"]), generator=generator(self.seed, _EPOCH_KEY, epoch))
            self._epoch = (self.seed, epoch), self.rows["train"][order]
        rows = self._epoch[1][step * self.batch_size : (step + 1) * self.batch_size]
        return self.examples.select(rows)._replace(seed=self.seed).to(device)

    def available(self, split: Split) -> int:
        return len(self._rows_of(split))

    def _rows_of(self, split: Split) -> Tensor:
        if not len(rows := self.rows["train" if split == "pool" else split]):
            raise UsageError("With a held_out_share of 1, there is no pool.")
        return rows

    def check_held_out(self, trained_on: Task) -> None:
        if isinstance(trained_on, DatasetTask) and torch.equal(self.examples.inputs, trained_on.examples.inputs):
            held_out = torch.cat([self.rows["validation"], self.rows["test"]])
            if seen := int(torch.isin(held_out.unique(), trained_on.rows["train"]).sum()):
                raise UsageError(
                    f"{seen} held-out examples would be ones that the model has trained on. "
                    "Keep eval_seed and held_out_share as they were, or give another file."
                )
