"""Random tokens that repeat once, on which induction heads are usually measured (Olsson et al., 2022).

inputs     c a f c a
targets    . . . a f
"""

from typing import Any

import torch
from torch import Tensor

from icl_lightning import Batch, Score, Spec, Task, check_range
from icl_lightning.families.induction.common import example_means, words

MAX_SYMBOLS = 8192


class RepeatedTokensTask(Task):
    """Predict the next token in the second of two copies of a sequence.

    Args:
        length: Tokens in one copy. They all differ.
        symbols: How many tokens there are to draw from.
    """

    def __init__(self, *, length: int = 32, symbols: int = 240, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_range("symbols", symbols, 2, MAX_SYMBOLS)
        check_range(f"With {symbols} symbols, length", length, 2, symbols)
        self.length, self.symbols = length, symbols

    @property
    def spec(self) -> Spec:
        size, length = self.symbols, 2 * self.length - 1
        return Spec(inputs="tokens", input_size=size, output_size=size, loss="cross_entropy", max_length=length)

    def sample(self, count: int, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        tokens = torch.rand(count, self.symbols, generator=rng).topk(self.length).indices.repeat(1, 2)
        scored = torch.arange(2 * self.length - 1) >= self.length
        return Batch(tokens[:, :-1], tokens[:, 1:], scored.repeat(count, 1))

    def score(self, predictions: Tensor, batch: Batch) -> dict[str, Score]:
        right = (predictions.argmax(dim=-1) == batch.targets).float()
        return {"accuracy": Score(example_means(right, batch.scored), higher_is_better=True, proportion=True)}

    def as_text(self, inputs: Tensor) -> list[str]:
        """A word for each token."""
        return [words(self.symbols)[token] for token in inputs.tolist()]

    def answer_texts(self) -> list[str]:
        return words(self.symbols)
