"""Multi-query associative recall (Arora et al., 2023): pairs of a key and a value, and then every key once more.

format     tokens                  pairs
inputs     c 4 a 1 f 4 a f c       c4 a1 f4 a f c
targets    . . . . . . 1 4 4       .  .  .  1 4 4
"""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from icl_lightning import Batch, Score, Spec, Task, TaskSolver, UsageError, check_range
from icl_lightning.families.induction.common import SURE, example_means, follows_match, words

MAX_PAIRS = 1024
MAX_SYMBOLS = 8192


class MultiQueryRecallTask(Task):
    """Give the value of each key, from pairs that are new in every sequence.

    The symbols are the keys and then the values. The classes are the values.

    Args:
        pairs: Pairs in a sequence. Of a list, each training step takes one at random, and tests take each in turn.
        keys: How many keys there are. Those of one sequence are distinct.
        values: How many values there are. They may repeat, so no answer follows from the others.
        format: A token for each symbol, as in the paper, or one vector for each pair. The first needs an induction
            head. One layer can solve the second, which tests only how much a mixer can hold.
    """

    axis = "pairs"

    def __init__(
        self,
        *,
        pairs: int | list[int] = 8,
        keys: int = 64,
        values: int = 64,
        format: Literal["tokens", "pairs"] = "tokens",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_range("keys", keys, 1, MAX_SYMBOLS)
        check_range("values", values, 2, MAX_SYMBOLS)
        self.pairs = [pairs] if isinstance(pairs, int) else list(pairs)
        check_range("The length of the list of pairs", len(self.pairs), 1, MAX_PAIRS)
        for each in self.pairs:
            check_range(f"With {keys} keys, pairs", each, 1, min(keys, MAX_PAIRS))
        if format not in ("tokens", "pairs"):
            raise UsageError(f"format must be tokens or pairs, but is '{format}'.")
        self.keys, self.values, self.format = keys, values, format

    @property
    def spec(self) -> Spec:
        symbols, as_tokens = self.keys + self.values, self.format == "tokens"
        return Spec(
            inputs="tokens" if as_tokens else "vectors",
            input_size=symbols + 1 if as_tokens else symbols,
            output_size=self.values,
            loss="cross_entropy",
            max_length=(3 if as_tokens else 2) * max(self.pairs),
            padding_token=symbols if as_tokens else None,
        )

    @property
    def difficulty(self) -> dict[str, int]:
        """With fewer keys, a sequence also has no more pairs than that."""
        return {"pairs": max(self.pairs), "keys": self.keys}

    def sample(self, count: int, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        """The numbers of pairs take turns, and shorter sequences are padded on the right."""
        turns = len(self.pairs)
        parts = [self._draw(len(range(turn, count, turns)), each, rng, stage) for turn, each in enumerate(self.pairs)]
        longest = max(part.inputs.shape[1] for part in parts)
        inputs = parts[0].inputs.new_full((count, longest, *parts[0].inputs.shape[2:]), self.spec.padding_token or 0)
        targets, scored = (torch.zeros(count, longest, dtype=dtype) for dtype in (torch.long, torch.bool))
        for turn, part in enumerate(parts):
            place = slice(turn, None, turns), slice(part.inputs.shape[1])
            inputs[place], targets[place], scored[place] = part.inputs, part.targets, part.scored
        return Batch(inputs, targets, scored)

    def sample_held_out(self, count: int, rng: torch.Generator, index: int) -> Batch:
        """The turns go on from one batch to the next."""
        skipped = index * count % len(self.pairs)
        return self.sample(skipped + count, rng, self.difficulty).select(slice(skipped, None))

    def held_out_counts(self, examples: int) -> list[int]:
        return super().held_out_counts(max(examples, len(self.pairs)))

    def sample_training(self, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        """One number of pairs for the whole step, so that nothing is spent on padding."""
        pairs = self.pairs[int(torch.randint(len(self.pairs), (), generator=rng))]
        return self._draw(self.batch_size, pairs, rng, stage)

    def _draw(self, count: int, pairs: int, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        pairs = min(pairs, stage["pairs"], stage["keys"])
        keys = torch.rand(count, stage["keys"], generator=rng).topk(pairs).indices
        values = torch.randint(self.values, (count, pairs), generator=rng)
        order = torch.rand(count, pairs, generator=rng).argsort()
        if self.format == "tokens":
            context = rearrange([keys, self.keys + values], "kind example pair -> example (pair kind)")
            inputs = torch.cat([context, keys.gather(1, order)], dim=1)
        else:
            all_keys = torch.cat([keys, keys.gather(1, order)], dim=1)
            inputs = torch.zeros(count, 2 * pairs, self.keys + self.values).scatter(-1, all_keys.unsqueeze(-1), 1)
            inputs[:, :pairs].scatter_(-1, self.keys + values.unsqueeze(-1), 1)
        before = (inputs.shape[1] - pairs, 0)
        return Batch(inputs, F.pad(values.gather(1, order), before), F.pad(torch.ones_like(keys).bool(), before))

    def as_text(self, inputs: Tensor) -> list[str]:
        """A word for each key and each value."""
        names = words(self.keys + self.values + 1)
        if self.format == "tokens":
            return [names[token] for token in inputs.tolist()]
        return ["".join(names[symbol] for symbol in pair.nonzero()[:, 0].tolist()) for pair in inputs]

    def answer_texts(self) -> list[str]:
        return words(self.keys + self.values + 1)[self.keys : -1]

    def example_x(self, batch: Batch) -> Tensor:
        return batch.scored.sum(dim=-1)

    def score(self, predictions: Tensor, batch: Batch) -> dict[str, Score]:
        right, pairs = (predictions.argmax(dim=-1) == batch.targets).float(), self.example_x(batch)
        shares = example_means(right, batch.scored)
        return {"accuracy": Score(shares, pairs[pairs > 0], higher_is_better=True, proportion=True)}


class RecallSolver(TaskSolver[MultiQueryRecallTask]):
    """Looks each key up among the pairs. It is always right."""

    solves = MultiQueryRecallTask

    def __call__(self, batch: Batch) -> Tensor:
        task = self.task
        if task.format == "pairs":
            keys, values = batch.inputs.split([task.keys, task.values], dim=-1)
            return SURE * ((keys @ keys.mT).tril() @ values)
        values = F.one_hot(batch.inputs, task.spec.input_size)[..., task.keys : -1].float()
        return SURE * (follows_match(batch.inputs).float() @ values)
