"""Masked-block completion of low-rank matrices (Lutz et al., 2025).

A position is a row of X = [[A, C], [B, D]]. The rows that cross D are scored:

    inputs   A C    targets  C    scored  no
             B 0             D            yes
"""

from typing import Any

import torch
from einops import repeat
from torch import Tensor

from icl_lightning import Batch, Score, Spec, Task, check_range

MAX_SIDE = 1024


class CompletionTask(Task):
    """Predict the hidden corner D of a random matrix of low rank.

    Args:
        rows: The rows d of A.
        columns: The columns n of A.
        hidden_rows: The rows d' of D.
        hidden_columns: The columns n' of D.
        rank: The rank s of X = R_1 R_2^T / sqrt(s).
        decay: Column i of both factors has the variance `decay ** i`, for i = 1 .. s.
        noise_variance: The variance of normal noise on every entry, those of D included.
        training_scale: Multiplies the training matrices, and no held-out ones. Linear attention blows up on a matrix
            larger than those it trained on, so a value over 1 buys a margin.
        max_training_norm: Then shrinks each training matrix whose |A A^T|_F, a little over |A|_2^2, is larger.
    """

    axis = "prompts"

    def __init__(
        self,
        *,
        rows: int = 18,
        columns: int = 18,
        hidden_rows: int = 2,
        hidden_columns: int = 2,
        rank: int = 10,
        decay: float = 0.7,
        noise_variance: float = 0.0,
        training_scale: float = 1.0,
        max_training_norm: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.rows, self.columns, self.hidden_rows, self.hidden_columns = rows, columns, hidden_rows, hidden_columns
        self.rank, self.decay, self.noise_variance = rank, decay, noise_variance
        self.training_scale, self.max_training_norm = training_scale, max_training_norm
        for name in ("rows", "columns", "hidden_rows", "hidden_columns", "rank"):
            check_range(name, getattr(self, name), 1, MAX_SIDE)
        check_range("decay", decay, 1e-6, 1)
        check_range("noise_variance", noise_variance, 0)
        check_range("training_scale", training_scale, 1e-3, 1e3)
        if max_training_norm is not None:
            check_range("max_training_norm", max_training_norm, 1e-6)

    @property
    def spec(self) -> Spec:
        return Spec(
            inputs="vectors",
            input_size=self.columns + self.hidden_columns,
            output_size=self.hidden_columns,
            loss="squared_error",
            max_length=self.rows + self.hidden_rows,
            causal=False,
        )

    def sample(self, count: int, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        height, width = self.spec.max_length, self.spec.input_size
        left = torch.randn(count, height, self.rank, generator=rng, device=rng.device)
        right = torch.randn(count, self.rank, width, generator=rng, device=rng.device)
        # Each factor brings the square root of a variance.
        variances = self.decay ** torch.arange(1, self.rank + 1, device=rng.device)
        matrices = (left * variances / self.rank**0.5) @ right
        if self.noise_variance:
            matrices += self.noise_variance**0.5 * torch.randn(matrices.shape, generator=rng, device=rng.device)
        targets = matrices[..., self.columns :].clone()
        matrices[:, self.rows :, self.columns :] = 0
        scored = torch.arange(height, device=rng.device) >= self.rows
        return Batch(matrices, targets, repeat(scored, "row -> prompt row", prompt=count))

    def sample_training(self, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        batch = super().sample_training(rng, stage)
        scale: Tensor | float = self.training_scale
        if self.max_training_norm is not None:
            a = batch.inputs[:, : self.rows, : self.columns]
            room = self.max_training_norm / torch.linalg.matrix_norm(a @ a.mT, keepdim=True)
            scale = room.sqrt().clamp(max=self.training_scale)
        return batch._replace(inputs=scale * batch.inputs, targets=scale * batch.targets)

    def score(self, predictions: Tensor, batch: Batch) -> dict[str, Score]:
        """One prompt that explodes can decide the mean error, so the median and their share stand beside it.

        A result is a mean over batches, so `median_error` is the mean of the medians of each 128 prompts.
        """
        counted = batch.scored.any(dim=1)
        # One value for each prompt: its rows share a matrix, so an interval over rows would be too narrow.
        errors = (predictions - batch.targets)[counted, self.rows :].square().mean(dim=(1, 2))
        in_order = errors.sort().values  # NaN comes last, where torch's median would return it.
        middle = len(errors) // 2
        return {
            "error": Score(errors, higher_is_better=False, proportion=False),
            "median_error": Score(in_order[middle : middle + 1], higher_is_better=False, proportion=False),
            "exploded": Score(explodes(predictions, batch)[counted].float(), higher_is_better=False),
        }


def explodes(predictions: Tensor, batch: Batch) -> Tensor:
    """Booleans (prompt,): whether a predicted entry is over twice the prompt's largest, or is no number."""
    predicted = predictions.where(batch.scored.unsqueeze(-1), 0)
    return ~(predicted.abs().amax(dim=(1, 2)) <= 2 * batch.inputs.abs().amax(dim=(1, 2)))
