"""Bursty few-shot classification (Chan et al., 2022), with Gaussian classes in place of images (Reddy, 2024).

items      a  b  a' b' a"        Items of one class are noisy copies of its mean, and a class keeps its label.
labels     3  7  3  7  ?         So the model can read the answer from the context, or hold it in its weights.

As in regression, position i holds item i and the label of the item before it.
"""

from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from icl_lightning import Batch, Score, Spec, Task, TaskSolver, UsageError, check_range, generator, suggest
from icl_lightning.families.induction.common import SURE, words

MAX_CLASSES = 2**16
MAX_DIMS = 1024
MAX_ITEMS = 1024
_CLASSES = 1024
_MEANS_KEY = 3  # For the generator, past the keys of the splits.

Distribution = Literal["standard", "in_context", "in_weights", "relabelled"]


class BurstyTask(Task):
    """Label the last item, after a context of labelled items in which classes come in bursts.

    Args:
        classes: How many classes training has. Class c has the label `c % labels`.
        labels: How many labels there are.
        dims: The size of an item.
        items: Labelled items before the query.
        burstiness: Items of each class in a context. The query is of one of those classes. With 0, all are independent.
        bursty_share: The share of the standard sequences that have bursts. The others have a burstiness of 0.
        noise: The spread within a class, beside a spread of 1 between the classes' means.
        zipf: Class c is drawn with a weight of `(c + 1) ** -zipf`.
        distribution: `in_context` has new classes, so only the context helps. `in_weights` keeps the query's class out
            of the context. `relabelled` gives known classes wrong labels, and the context's label counts as right.
        class_seed: Seeds the classes' means.
    """

    def __init__(
        self,
        *,
        classes: int = _CLASSES,
        labels: int = 16,
        dims: int = 32,
        items: int = 8,
        burstiness: int = 2,
        bursty_share: float = 1.0,
        noise: float = 0.1,
        zipf: float = 0.0,
        distribution: Distribution = "standard",
        class_seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_range("classes", classes, 2, MAX_CLASSES)
        check_range("labels", labels, 2, min(classes, MAX_DIMS))
        check_range("dims", dims, 1, MAX_DIMS)
        check_range("items", items, 1, MAX_ITEMS)
        check_range("burstiness", burstiness, 0, items)
        check_range("bursty_share", bursty_share, 0, 1)
        check_range("noise", noise, 0, 1000)
        check_range("zipf", zipf, 0, 4)
        check_range("class_seed", class_seed, 0, 2**32 - 1)
        if distribution not in get_args(Distribution):
            raise UsageError(f"Unknown distribution '{distribution}'. {suggest(distribution, get_args(Distribution))}")
        self.classes, self.labels, self.dims, self.items = classes, labels, dims, items
        self.burstiness, self.bursty_share, self.noise = burstiness, bursty_share, noise
        self.distribution, self.zipf, self.class_seed = distribution, zipf, class_seed
        self._scale = (dims * (1 + noise**2)) ** -0.5  # Makes an item about as long as a one-hot label.
        with torch.device("cpu"):
            self.means = self._scale * torch.randn(classes, dims, generator=generator(class_seed, _MEANS_KEY))
            self._frequencies = F.normalize(torch.arange(1, classes + 1).double() ** -zipf, p=1, dim=0)

    @property
    def spec(self) -> Spec:
        return Spec(
            inputs="vectors",
            input_size=self.dims + self.labels,
            label_size=self.labels,
            output_size=self.labels,
            loss="cross_entropy",
            max_length=self.items + 1,
        )

    def sample(self, count: int, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        """The latents are the items' classes. A new class is numbered from `classes` up, within its sequence."""
        # Each sequence has one slot for each position, and the items of a burst share a slot.
        slots, shape = self._slots(count, rng), (count, self.items + 1)
        classes = self._draw_classes(shape, rng)
        if self.distribution == "in_weights":
            classes[:, :-1] = self._draw_classes((count, self.items), rng, without=classes[:, -1:])
        classes = classes.gather(1, slots)
        means, labels = self.means[classes], classes % self.labels
        if self.distribution == "in_context":
            classes = self.classes + slots
            means = self._scale * torch.randn(*shape, self.dims, generator=rng).take_along_dim(slots[..., None], dim=1)
            labels = torch.randint(self.labels, shape, generator=rng).gather(1, slots)
        elif self.distribution == "relabelled":
            labels = (labels + torch.randint(1, self.labels, (count, 1), generator=rng)) % self.labels

        items = means + self.noise * self._scale * torch.randn(*shape, self.dims, generator=rng)
        label_before = F.pad(F.one_hot(labels, self.labels).float(), (0, 0, 1, -1))
        scored = (torch.arange(self.items + 1) == self.items).repeat(count, 1)
        return Batch(torch.cat([items, label_before], dim=-1), labels, scored, latents=classes)

    def sample_training(self, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        # Only training refuses these settings, since an evaluation with another distribution inherits them.
        if self.bursty_share != 1 and self.distribution != "standard":
            raise UsageError(f"bursty_share does nothing with distribution {self.distribution}. Set it to 1.")
        if (self.classes != _CLASSES or self.zipf or self.class_seed) and self.distribution == "in_context":
            raise UsageError(
                "classes, zipf and class_seed do nothing with distribution in_context, which has new ones."
            )
        return super().sample_training(rng, stage)

    def _slots(self, count: int, rng: torch.Generator) -> Tensor:
        """(example, position). The query has the slot of one of the context's items, or else the last."""
        context = torch.rand(count, self.items, generator=rng).argsort() // max(self.burstiness, 1)
        query = context.gather(1, torch.randint(self.items, (count, 1), generator=rng))
        if self.distribution == "in_weights":
            query = torch.full_like(query, self.items)
        slots = torch.cat([context, query], dim=1)
        if self.distribution != "standard":
            return slots
        bursty = torch.rand(count, 1, generator=rng) < (self.bursty_share if self.burstiness else 0)
        return slots.where(bursty, torch.arange(self.items + 1))

    def _draw_classes(self, shape: tuple[int, int], rng: torch.Generator, without: Tensor | None = None) -> Tensor:
        """Classes by their frequencies, and never the one that `without` (example, 1) names."""
        ends = self._frequencies.cumsum(dim=0)
        uniform = torch.rand(shape, generator=rng, dtype=torch.float64)
        if without is not None:  # Skip the part of the unit interval that belongs to that class.
            gap = self._frequencies[without]
            uniform = uniform * (1 - gap)
            uniform = uniform + gap * (uniform >= ends[without] - gap)
        return torch.searchsorted(ends[:-1], uniform, right=True)

    def score(self, predictions: Tensor, batch: Batch) -> dict[str, Score]:
        return {"accuracy": super().score(predictions, batch)["accuracy"]._replace(x=None)}

    def as_text(self, inputs: Tensor) -> list[str]:
        """Lines of `4 7 1 = word`, with a digit for each coordinate, in steps of half a standard deviation."""
        items = (5 + 2 * self.dims**0.5 * inputs[:, : self.dims]).clamp(0, 9).long().tolist()
        labels = [words(self.labels)[label] + "\n" for label in inputs[1:, self.dims :].argmax(dim=1).tolist()]
        return [f"{label} {' '.join(map(str, item))} =" for label, item in zip(["", *labels], items, strict=True)]

    def answer_texts(self) -> list[str]:
        return words(self.labels)


class InContextSolver(TaskSolver[BurstyTask]):
    """Gives each item the label of the nearest one before it. It knows no class."""

    solves = BurstyTask

    def __call__(self, batch: Batch) -> Tensor:
        items, label_before = batch.inputs.split([self.task.dims, self.task.labels], dim=-1)
        distances = torch.cdist(items, items)
        earlier = torch.ones_like(distances, dtype=torch.bool).tril(-1)
        nearest = distances.where(earlier, torch.inf).argmin(dim=-1, keepdim=True)
        labels = label_before.roll(-1, dims=1).take_along_dim(nearest, dim=1)
        return SURE * labels * earlier.any(dim=-1, keepdim=True)


class InWeightsSolver(TaskSolver[BurstyTask]):
    """An oracle that is given the training classes' means, and labels each item by the nearest. It reads no context."""

    solves = BurstyTask

    def __call__(self, batch: Batch) -> Tensor:
        task, means = self.task, self.task.means.to(batch.inputs)
        # A position at a time, since there can be many classes.
        nearest = [torch.cdist(items, means).argmin(dim=-1) for items in batch.inputs[..., : task.dims].unbind(dim=1)]
        return SURE * F.one_hot(torch.stack(nearest, dim=1) % task.labels, task.labels).float()
