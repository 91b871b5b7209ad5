"""Position encodings. Each holds settings only, so one instance can serve many models."""

import torch
from einops import rearrange
from torch import Tensor, nn

from icl_lightning.config.describe import Recorded
from icl_lightning.errors import UsageError, check_range
from icl_lightning.nn.context import Context, Layer


class Positions(Recorded):
    """Tells tokens where they are, in either of two places. A subclass overrides one of the methods."""

    def embedding(self, length: int, width: int) -> nn.Module:
        """A module that acts once on the hidden state (example, token, width), for up to `length` tokens."""
        return nn.Identity()

    def rotate(self, heads: Tensor, places: Tensor | None = None) -> Tensor:
        """Acts on the queries and on the keys (example, head, token, channel) of every layer.

        Ours get the tokens' `places` (example, token) beside a cache. A subclass's `rotate(heads)` needs none.
        """
        return heads


class NoPositions(Positions):
    """Nothing but the mask tells the order."""


class LearnedPositions(Positions):
    """A trained vector for each index, added to the token, as in GPT-2.

    Args:
        length: Tokens to make room for. By default, the most that the task has.
    """

    def __init__(self, length: int | None = None) -> None:
        if length is not None:
            check_range("length", length, 1, 2**16)
        self.length = length

    def embedding(self, length: int, width: int) -> nn.Module:
        return _PositionTable(self.length or length, width)


class RotaryPositions(Positions):
    """Turn pairs of channels by angles that grow with the index, so that scores depend on distance alone.

    Args:
        base: The slowest pair turns by about 1 / base radians for each token.
    """

    def __init__(self, base: float = 10_000.0) -> None:
        check_range("base", base, 1)
        self.base = base

    def rotate(self, heads: Tensor, places: Tensor | None = None) -> Tensor:
        tokens, channels = heads.shape[-2:]
        if channels % 2:
            raise UsageError(f"Rotary positions need an even width / heads, but it is {channels}.")
        speeds = self.base ** (-torch.arange(0, channels, 2, device=heads.device) / channels)
        angles = speeds * (torch.arange(tokens, device=heads.device) if places is None else places[:, None])[..., None]
        cos, sin = angles.cos(), angles.sin()
        first, second = rearrange(heads, "... (half pair) -> half ... pair", half=2)
        return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(heads.dtype)


class _PositionTable(Layer):
    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.table = nn.Embedding(length, width)

    def forward(self, hidden: Tensor, context: Context | None = None) -> Tensor:
        tokens, room = hidden.shape[1], self.table.num_embeddings
        places: Tensor | slice = slice(tokens)
        if context and context.places is not None:
            places = context.places[:, -tokens:].clamp(min=0)
            tokens = int(places.max()) + 1
        if tokens > room:
            raise UsageError(
                f"The input has {tokens} tokens, but the model's learned positions stop at {room}. "
                "Train with RotaryPositions or NoPositions to go further."
            )
        return hidden + self.table.weight[places]
