"""The read-in: how a task's positions become a model's tokens.

For a regression prompt, where position i holds `x_i, y_(i-1)`:

    plain        (x_1, 0)      (x_2, y_1)        (x_3, y_2)
    paired       (x_1, 0, 0)   (x_2, y_1, x_1)   (x_3, y_2, x_2)
    interleaved  x_1    y_1    x_2    y_2        x_3
"""

from typing import Literal, get_args

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from icl_lightning.core.contracts import Spec
from icl_lightning.errors import UsageError, check_choice

Layout = Literal["plain", "paired", "interleaved"]


class ReadIn(nn.Module):
    """From inputs to the hidden state (example, token, width). Every `stride`-th token makes a prediction."""

    def __init__(self, spec: Spec, width: int, layout: Layout, soft_signs: bool = False) -> None:
        super().__init__()
        check_choice("tokens", layout, get_args(Layout))
        if layout == "interleaved" and not 0 < 2 * spec.label_size <= spec.input_size:
            raise UsageError("Interleaved tokens need a task of points and labels. Set tokens to plain or paired.")
        self.spec, self.layout = spec, layout
        self.point_size = spec.input_size - spec.label_size
        self.stride = 2 if layout == "interleaved" else 1
        features = {
            "plain": spec.input_size,
            "paired": spec.input_size + self.point_size,
            "interleaved": self.point_size,
        }
        self.linear = nn.Linear(features[layout] * (2 if soft_signs else 1), width)
        self.sharpness = nn.Parameter(torch.zeros(features[layout])) if soft_signs else None

    @property
    def max_tokens(self) -> int:
        return self.stride * (self.spec.max_length - 1) + 1

    def forward(self, inputs: Tensor, context: Tensor | None = None) -> Tensor:
        """If the inputs are queries, `context` holds what comes before each."""
        inputs = self._vectors(inputs)
        points, labels = inputs[..., : self.point_size], inputs[..., self.point_size :]
        if self.layout == "paired":
            earlier = points if context is None else self._vectors(context)[..., : self.point_size]
            inputs = torch.cat([inputs, F.pad(earlier, (0, 0, 1, -1))], dim=-1)
        elif self.layout == "interleaved":
            labels = F.pad(labels, (0, self.point_size - self.spec.label_size))
            inputs = rearrange([labels, points], "kind example position feature -> example (position kind) feature")
            inputs = inputs[:, 1:]  # No label comes before the first point.
        if self.sharpness is not None:
            # In the exponent and times ten, so that Adam's small steps can reach a steep slope in a short run.
            inputs = torch.cat([inputs, torch.tanh(inputs * (10 * self.sharpness).exp())], dim=-1)
        return self.linear(inputs)

    def _vectors(self, inputs: Tensor) -> Tensor:
        if self.spec.inputs == "vectors":
            return inputs
        return F.one_hot(inputs, self.spec.input_size).to(self.linear.weight.dtype)
