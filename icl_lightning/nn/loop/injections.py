"""Injections: what one loop makes of the state h and the embedded input e, with the backbone f.

AddedInjection    h = f(h + e)                                        Fan et al., 2024
JoinedInjection   h = f(W [h; e])                                     Huginn, Deep Thinking
NoInjection       h = f(h), from h = e
NestedInjection   z = f(z + y + e) several times, then y = f(y + z)   TRM
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy
from typing import Literal, Self, get_args

import torch
from torch import Tensor, nn

from icl_lightning.config.describe import Recorded
from icl_lightning.errors import UsageError, check_choice, check_range

Backbone = Callable[[Tensor], Tensor]
Start = Literal["zero", "learned", "random"]


class Injection(Recorded, nn.Module, ABC):
    """One loop. A subclass defines `forward`, and `build` if it has parameters.

    Args:
        start: The first state: zeros, one learned vector for all tokens, or standard normal numbers.
        noise: The standard deviation of what is added to the state before each loop, in predictions too.
    """

    parts = 1
    """The tensors in the state. The answer is read from the first, and halting rules see all, side by side."""
    first: nn.Parameter

    def __init__(self, *, start: Start = "zero", noise: float = 0.0) -> None:
        super().__init__()
        self.start = check_choice("start", start, get_args(Start))
        self.noise = check_range("noise", noise, 0)
        self.caches = not noise and start != "random"  # Each pass draws anew, for the earlier tokens too.

    def build(self, width: int) -> None:
        """Create the parameters."""

    @abstractmethod
    def forward(self, backbone: Backbone, embedded: Tensor, *state: Tensor) -> Tensor | tuple[Tensor, ...]:
        """The next state. Each of its parts is (example, token, width), as `embedded` is."""

    def built(self, width: int) -> Self:
        """A copy with parameters of its own, for one model."""
        own = deepcopy(self)
        own.build(width)
        if own.start == "learned":
            own.first = nn.Parameter(torch.randn(own.parts * width))
        return own

    def first_state(self, embedded: Tensor) -> Tensor:
        """All parts side by side (example, token, part x width)."""
        state = embedded.new_zeros(*embedded.shape[:2], self.parts * embedded.shape[2])
        if self.start == "learned":
            return state + self.first
        return state.normal_() if self.start == "random" else state

    def next_state(self, backbone: Backbone, embedded: Tensor, state: Tensor) -> Tensor:
        """One loop, on the parts side by side."""
        if self.noise:
            state = state + self.noise * torch.randn_like(state)
        found = self.forward(backbone, embedded, *(state.chunk(self.parts, dim=-1) if self.parts > 1 else [state]))
        parts = [found] if isinstance(found, Tensor) else found
        if len(parts) != self.parts:
            raise UsageError(f"{type(self).__name__} has parts = {self.parts}, but its forward returns {len(parts)}.")
        return torch.cat(list(parts), dim=-1) if self.parts > 1 else parts[0]


class AddedInjection(Injection):
    """Add the input to the state."""

    def forward(self, backbone: Backbone, embedded: Tensor, *state: Tensor) -> Tensor:
        return backbone(state[0] + embedded)


class JoinedInjection(Injection):
    """Put the input beside the state, and map both to the backbone's width."""

    def build(self, width: int) -> None:
        self.adapter = nn.Linear(2 * width, width, bias=False)

    def forward(self, backbone: Backbone, embedded: Tensor, *state: Tensor) -> Tensor:
        return backbone(self.adapter(torch.cat([state[0], embedded], dim=-1)).to(embedded.dtype))


class NoInjection(Injection):
    """Start from the input, and never see it again.

    Args:
        noise: The standard deviation of what is added to the state before each loop, in predictions too.
    """

    def __init__(self, *, noise: float = 0.0) -> None:
        super().__init__(noise=noise)

    def first_state(self, embedded: Tensor) -> Tensor:
        return embedded

    def forward(self, backbone: Backbone, embedded: Tensor, *state: Tensor) -> Tensor:
        return backbone(state[0])


class NestedInjection(Injection):
    """A loop within the loop: a scratch state works on the input, and then the answer's state reads it.

    Args:
        inner: The scratch state's updates in one loop.
        start: The first state: zeros, one learned vector for all tokens, or standard normal numbers.
        noise: The standard deviation of what is added to the state before each loop, in predictions too.
    """

    parts = 2

    def __init__(self, *, inner: int = 6, start: Start = "zero", noise: float = 0.0) -> None:
        super().__init__(start=start, noise=noise)
        self.inner = check_range("inner", inner, 1, 1000)

    def forward(self, backbone: Backbone, embedded: Tensor, *state: Tensor) -> tuple[Tensor, Tensor]:
        answer, scratch = state
        for _ in range(self.inner):
            scratch = backbone(scratch + answer + embedded)
        return backbone(answer + scratch), scratch


def as_injection(injection: bool | Injection) -> Injection:
    """An injection, from itself or from its short form."""
    if isinstance(injection, Injection):
        return injection
    if injection not in (True, False):
        raise UsageError(f"injection must be true, false or an instance of icl.Injection, but is {injection!r}.")
    return AddedInjection() if injection else NoInjection()
