"""Mixers: the part of a block that passes information between tokens. Each holds settings, and builds the layers."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Literal

from torch import nn

from icl_lightning.config.describe import Recorded
from icl_lightning.errors import UsageError, check_choice, check_range
from icl_lightning.nn.attention import DeltaRuleLayer, LinearAttentionLayer, MixerShape, SoftmaxAttentionLayer
from icl_lightning.nn.masks import Mask
from icl_lightning.nn.published import DeltaNetLayer, Mamba2Layer
from icl_lightning.nn.recurrences import GatedRecurrenceLayer, LSTMLayer


class Mixer(Recorded, ABC):
    """Builds one layer for each block that uses it."""

    supports: Collection[str] = ("heads", "mask", "positions", "gated")
    """The model's settings that its layers may honour: `heads`, any `mask`, `positions` that rotate, and `gated`. A
    model refuses one that none of its mixers supports, and will not train with one that changes no layer's outputs.
    With `convolution`, the layer has its own in place of the block's. With `score_bias`, it adds the positions'."""

    @abstractmethod
    def build(self, shape: MixerShape) -> nn.Module:
        """A new module, whose `forward(hidden, allowed)` maps (example, token, width) to the same shape.

        `allowed` is true where a query may see a key: (query, key), or (example, query, key) if padding is hidden.
        """


class SoftmaxAttention(Mixer):
    """`softmax(Q K^T / sqrt(channels)) V`.

    Args:
        log_scaling: Multiply a query's scores by `log(max(keys, 2)) / log 8`, for the number of keys that it sees,
            so that attention stays sharp on longer inputs (Chiang and Cholak, 2022; Nakanishi, 2025).
        qk_norm: Divide each query and key by its root mean square, which bounds the scores.
        jitter: In training, multiply the scores of each example and head by a factor that is log-uniform from
            `1 / jitter` to `jitter`. So the model cannot rely on how thinly attention spreads, which length changes.
    """

    supports = (*Mixer.supports, "score_bias")

    def __init__(self, *, log_scaling: bool = False, qk_norm: bool = False, jitter: float = 1.0) -> None:
        self.jitter = check_range("jitter", jitter, 1, 100)
        self.log_scaling, self.qk_norm = log_scaling, qk_norm

    def build(self, shape: MixerShape) -> nn.Module:
        return SoftmaxAttentionLayer(shape, self.log_scaling, self.qk_norm, self.jitter)


class LinearAttention(Mixer):
    """`(Q K^T) V`, divided by the task's length."""

    def build(self, shape: MixerShape) -> nn.Module:
        return LinearAttentionLayer(shape)


class DeltaRule(Mixer):
    """Our own layer, not DeltaNet: each token corrects a matrix state by a step of normalised least mean squares.

    Args:
        product_mask: Drop the products of the pairs of tokens that it hides. Unlike a model's mask, it does not limit
            what a token sees, since each correction depends on those before it.
    """

    supports = ("heads", "positions", "gated")

    def __init__(self, *, product_mask: Mask | None = None) -> None:
        self.product_mask = product_mask

    def build(self, shape: MixerShape) -> nn.Module:
        return DeltaRuleLayer(shape, self.product_mask)


class GatedRecurrence(Mixer):
    """Our own layer, not Mamba2: a matrix state for each head, which decays by a gate that each token chooses."""

    supports = ("heads",)

    def build(self, shape: MixerShape) -> nn.Module:
        return GatedRecurrenceLayer(shape)


class LSTMRecurrence(Mixer):
    """One LSTM layer, which is not split into heads, and a projection."""

    supports = ()

    def build(self, shape: MixerShape) -> nn.Module:
        return LSTMLayer(shape)


class Mamba2(Mixer):
    """Mamba2, as published (Dao and Gu, 2024).

    Args:
        expand: The size of the values over the width.
        state_size: The size of queries and keys. By default, width / heads, as in the other mixers.
    """

    supports = ("heads", "convolution")

    def __init__(self, *, expand: int = 2, state_size: int | None = None) -> None:
        self.expand = check_range("expand", expand, 1, 16)
        self.state_size = check_range("state_size", state_size, 1, 4096)

    def build(self, shape: MixerShape) -> nn.Module:
        return Mamba2Layer(shape, self.expand, self.state_size or shape.width // shape.heads)


class DeltaNet(Mixer):
    """DeltaNet, as published (Yang et al., 2024).

    Args:
        negative_eigenvalues: Steps reach 2 instead of 1, so that an update can reflect the state (Grazzi et al., 2025).
    """

    supports = ("heads", "convolution")
    decays, updates = False, 1

    def __init__(self, *, negative_eigenvalues: bool = False) -> None:
        self.negative_eigenvalues = negative_eigenvalues

    def build(self, shape: MixerShape) -> nn.Module:
        return DeltaNetLayer(shape, self.decays, self.updates, self.negative_eigenvalues)


class GatedDeltaNet(DeltaNet):
    """Gated DeltaNet, as published (Yang et al., 2025): DeltaNet with Mamba2's decay, and a gate on the output."""

    decays = True


class DeltaProduct(DeltaNet):
    """DeltaProduct, as published (Siems et al., 2025): DeltaNet with several updates for each token.

    Args:
        updates: How many, each with its own key, value and step.
        negative_eigenvalues: Steps reach 2 instead of 1, so that an update can reflect the state.
    """

    def __init__(self, *, updates: int = 2, negative_eigenvalues: bool = True) -> None:
        self.updates = check_range("updates", updates, 1, 16)
        self.negative_eigenvalues = negative_eigenvalues


class GatedDeltaProduct(DeltaProduct):
    """Gated DeltaProduct, as published (Siems et al., 2025): Gated DeltaNet with several updates for each token."""

    decays = True


MixerName = Literal[
    "softmax",
    "linear",
    "delta",
    "recurrent",
    "lstm",
    "mamba2",
    "deltanet",
    "gated-deltanet",
    "deltaproduct",
    "gated-deltaproduct",
]
_SHORT_NAMES = {
    "softmax": SoftmaxAttention(),
    "linear": LinearAttention(),
    "delta": DeltaRule(),
    "recurrent": GatedRecurrence(),
    "lstm": LSTMRecurrence(),
    "mamba2": Mamba2(),
    "deltanet": DeltaNet(),
    "gated-deltanet": GatedDeltaNet(),
    "deltaproduct": DeltaProduct(),
    "gated-deltaproduct": GatedDeltaProduct(),
}


def as_mixer(mixer: str | Mixer) -> Mixer:
    """A mixer, from itself or from its short name."""
    if isinstance(mixer, Mixer):
        return mixer
    if not isinstance(mixer, str):
        raise UsageError(f"mixer must be a short name or an instance of icl.Mixer, but is {mixer!r}.")
    return _SHORT_NAMES[check_choice("mixer", mixer, _SHORT_NAMES)]
