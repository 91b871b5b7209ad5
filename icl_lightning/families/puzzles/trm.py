"""What TRM's loop (Jolicoeur-Martineau, 2025) has beyond a nested one."""

from collections.abc import Callable

import torch
from torch import Tensor

from icl_lightning import NestedInjection, check_range


class TRMInjection(NestedInjection):
    """A nested loop that enlarges its input, and starts from one random vector that is never trained.

    Args:
        inner: The scratch state's updates in one loop.
        input_scale: Multiplies the embedded input. TRM's starts with a spread of 1, as large as the state's. That of
            a task with ten tokens starts with 0.18 here.
    """

    fixed_start: Tensor

    def __init__(self, *, inner: int = 6, input_scale: float = 5.5) -> None:
        super().__init__(inner=inner)
        check_range("input_scale", input_scale, 1e-3, 1e3)
        self.input_scale = input_scale

    def build(self, width: int) -> None:
        self.register_buffer("fixed_start", torch.randn(self.parts * width))

    def first_state(self, embedded: Tensor) -> Tensor:
        return super().first_state(embedded) + self.fixed_start

    def forward(self, backbone: Callable[[Tensor], Tensor], embedded: Tensor, *state: Tensor) -> tuple[Tensor, Tensor]:
        return super().forward(backbone, self.input_scale * embedded, *state)
