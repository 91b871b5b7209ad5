"""Position encodings. Each holds settings only, so one instance can serve many models."""

from inspect import signature

import torch
from einops import rearrange
from torch import Tensor, nn

from icl_lightning.config.describe import Recorded
from icl_lightning.core.contracts import Spec
from icl_lightning.core.hardware import avoids_waiting
from icl_lightning.core.randomness import generator
from icl_lightning.errors import UsageError, check_range
from icl_lightning.nn.context import Context, Layer

_METHODS = ("place_tokens", "embedding", "rotate", "score_bias", "near_keys")


class Positions(Recorded):
    """Tells tokens where they are. A subclass overrides any of the methods.

    `place_tokens` gives each token a whole number, its place. The others are ways in which places act.
    """

    @property
    def overridden(self) -> set[str]:
        """The names of the methods that do something."""
        return {name for name in _METHODS if getattr(type(self), name) is not getattr(Positions, name)}

    @property
    def caches(self) -> bool:
        """Whether the methods are known to give new tokens, beside a cache, what they give them in a whole row."""
        methods = (self.place_tokens, self.rotate, self.near_keys)
        return all(method.__module__.startswith("icl_lightning.") for method in methods)

    def place_tokens(self, context: Context, spec: Spec, training: bool) -> Tensor:
        """The places (example, token) for one pass, which all its layers and loops share. The first axis may be 1.

        Until then `context.places` count up from 0. The task's own places are `spec.places(context.tokens)`.
        """
        return context.places

    def embedding(self, length: int, width: int) -> nn.Module:
        """A module that acts once on the hidden state (example, token, width), for up to `length` tokens.

        An `icl.nn.Layer` also gets the context, with the tokens and their places.
        """
        return nn.Identity()

    def rotate(self, heads: Tensor, places: Tensor | None = None) -> Tensor:
        """Acts on the queries and on the keys (example, head, token, channel) of every layer.

        It is given the tokens' `places` only if they may not count up from 0, so `rotate(heads)` needs none.
        """
        return heads

    def score_bias(self, heads: int) -> nn.Module | None:
        """A new module for a layer of softmax attention, whose `forward(query, key)` is added to the scores.

        It maps two tensors of places, which broadcast, to numbers (..., head), pair by pair. -inf hides a key.
        """
        return None

    def near_keys(self, context: Context, spec: Spec, queries: int) -> Tensor | None:
        """Where the bias hides most keys: those that the last `queries` tokens may see, so that no other costs time.

        These are indices (example, 1, query, neighbour), filled up with -1, which obey the causal mask and skip
        padding. Under any other mask this is not asked.
        """
        return None


class NoPositions(Positions):
    """Nothing but the mask tells the order."""


class LearnedPositions(Positions):
    """A trained vector for each index, added to the token, as in GPT-2.

    Args:
        length: Tokens to make room for. By default, the most that the task has.
    """

    gain = 1.0
    """What the vectors are multiplied by."""

    def __init__(self, length: int | None = None) -> None:
        self.length = check_range("length", length, 1, 2**16)

    def embedding(self, length: int, width: int) -> nn.Module:
        return _PositionTable(self.length or length, width, self.gain)


class RotaryPositions(Positions):
    """Turn pairs of channels by angles that grow with the index, so that scores depend on distance alone.

    Args:
        base: The slowest pair turns by about 1 / base radians for each token.
    """

    def __init__(self, base: float = 10_000.0) -> None:
        self.base = check_range("base", base, 1)

    def rotate(self, heads: Tensor, places: Tensor | None = None) -> Tensor:
        tokens, channels = heads.shape[-2:]
        if channels % 2:
            raise UsageError(f"Rotary positions need an even width / heads, but it is {channels}.")
        speeds = self.base ** (-torch.arange(0, channels, 2, device=heads.device) / channels)
        angles = speeds * (torch.arange(tokens, device=heads.device) if places is None else places[:, None])[..., None]
        cos, sin = angles.cos(), angles.sin()
        first, second = rearrange(heads, "... (half pair) -> half ... pair", half=2)
        return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(heads.dtype)


class RandomizedPositions(Positions):
    """Other positions, on a sorted sample from a long range in place of 0, 1, 2, ... (Ruoss et al., 2023).

    A row that is being written has no known length. So a prediction draws a sample for `tokens`, and uses its start.
    Training does the same with any size from the batch's width up to that, and so reaches the end of the range.

    Args:
        positions: Any that count tokens.
        length: The range's end.
        tokens: The most tokens in a row.
    """

    def __init__(self, positions: Positions = RotaryPositions(), length: int = 2048, tokens: int = 256) -> None:
        self.length = check_range("length", length, 2, 2**16)
        self.tokens = check_range("tokens", tokens, 1, length - 1)
        takes_places = "places" in signature(positions.rotate).parameters
        if not (takes_places and positions.overridden) or "place_tokens" in positions.overridden:
            raise UsageError(f"positions={type(positions).__name__} cannot be randomized: it reads no token's index.")
        self.positions = positions
        self.rotate, self.score_bias = positions.rotate, positions.score_bias  # type: ignore[method-assign]

    @property
    def overridden(self) -> set[str]:
        return self.positions.overridden | {"place_tokens"}

    def embedding(self, length: int, width: int) -> nn.Module:
        return self.positions.embedding(self.length, width)

    def place_tokens(self, context: Context, spec: Spec, training: bool) -> Tensor:
        indices = context.places
        if training and context.cache is not None:
            raise UsageError("positions=RandomizedPositions draws anew in each pass. It cannot train with a cache.")
        check_range("Under RandomizedPositions.tokens, a row's length", indices.shape[1], 1, self.tokens)
        size = torch.randint(indices.shape[1], self.tokens + 1, ()) if training else self.tokens
        rng = None if training else generator(torch.initial_seed())  # The same sample for each token that is written.
        left_out = torch.randperm(self.length, generator=rng) >= size
        return left_out.argsort(stable=True).to(indices.device, non_blocking=True)[indices]


class _PositionTable(Layer):
    def __init__(self, length: int, width: int, gain: float) -> None:
        super().__init__()
        self.table, self.gain = nn.Embedding(length, width), gain

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        tokens, room = hidden.shape[1], self.table.num_embeddings
        places: Tensor | slice = slice(tokens)
        if context.places is not None:
            places = context.places[:, -tokens:].clamp(min=0)
            tokens = 0 if self.training and avoids_waiting(hidden) else int(places.max()) + 1
        if tokens > room:
            raise UsageError(
                f"The input has {tokens} tokens, or places, but the model's learned positions stop at {room}. "
                "To go further, train with a larger positions.length, or with positions that need no table."
            )
        return hidden + self.gain * self.table.weight[places]
