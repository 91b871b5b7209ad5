"""Feeding a model a few positions at a time, as writing token by token does."""

import torch
from torch import Tensor

from icl_lightning.core.contracts import Batch, Predictor, Spec


class Decoder:
    """Rows that grow, and a predictor's outputs at their new positions. This one recomputes the rows each time.

    Prompts of different lengths are padded on the left. Each row then gets what the predictor gives it alone, and the
    outputs at padding mean nothing. The caller sets the device, the evaluation mode and whether gradients are kept.

    Args:
        predictor: A model or a solver. It is shown no target.
        spec: That of its task.
        loops: The task's loop count for each example, which only an oracle reads.
    """

    def __init__(self, predictor: Predictor, spec: Spec, loops: Tensor | None = None) -> None:
        self.predictor, self.spec, self.loops = predictor, spec, loops
        self.rows: list[Tensor] = []

    def feed(self, inputs: Tensor) -> Tensor:
        """Add positions (example, new, ...) to the rows, and return their outputs (example, new, output)."""
        self.rows.append(inputs)
        rows, new = torch.cat(self.rows, dim=1), inputs.shape[1]
        padding = leading_padding(rows, self.spec)
        scored = torch.zeros(rows.shape[:2], dtype=torch.bool, device=rows.device)
        scored[:, -new:] = True
        targets = torch.zeros_like(scored).long()
        if not self.spec.classifies:
            targets = torch.zeros(*scored.shape, self.spec.output_size, device=rows.device)
        outputs = self.predictor(Batch(rolled(rows, -padding), targets, rolled(scored, -padding), self.loops))
        return rolled(outputs, padding)[:, -new:]

    def select(self, examples: Tensor) -> None:
        """Go on with these rows alone. An index may repeat, for several continuations of one prompt."""
        self.rows = [part[examples] for part in self.rows]
        if self.loops is not None:
            self.loops = self.loops[examples]


def leading_padding(inputs: Tensor, spec: Spec) -> Tensor:
    """How many positions of padding each row starts with (example, 1)."""
    present, _ = spec.regions(inputs)
    return present.int().argmax(dim=1, keepdim=True)


def rolled(rows: Tensor, shifts: Tensor) -> Tensor:
    """Each row (example, position, ...) turned to the right by its own shift (example, 1)."""
    examples, positions = (torch.arange(size, device=rows.device) for size in rows.shape[:2])
    return rows[examples[:, None], (positions - shifts) % len(positions)]
