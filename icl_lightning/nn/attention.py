"""Layers with queries, keys and values: softmax attention, linear attention, and the delta rule."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from icl_lightning.core.hardware import avoids_waiting, full_precision
from icl_lightning.errors import check_range
from icl_lightning.nn.context import Context, Layer
from icl_lightning.nn.hooks import HookPoint
from icl_lightning.nn.masks import CausalMask, Mask
from icl_lightning.nn.positions import NoPositions, Positions
from icl_lightning.nn.scan import scan

# Up to this length, plain products of all pairs of tokens beat the CPU's fused kernel, and a scan in chunks.
_EXPLICIT_TOKENS = 256
_MAX_BIASED_TOKENS = 8192
_QUERIES_AT_ONCE = 2048
_VECTOR_LENGTH = 16


@dataclass(frozen=True, kw_only=True)
class MixerShape:
    """What a mixer is told of the model that it is built for.

    Attributes:
        width: Size of the hidden state.
        heads: The number of heads. It divides the width.
        length: The most tokens that the task has.
        layer: The block's index, from 0.
        positions: Its `rotate` acts on queries and keys.
        bias: Whether linear layers should have biases.
        gated: Whether each token should scale each head's output by a learned gate.
        convolution: The tokens that a mixer's own convolution should span. None leaves that to the mixer.
    """

    width: int
    heads: int
    length: int
    layer: int = 0
    positions: Positions = NoPositions()  # noqa: RUF009  # It holds no state.
    bias: bool = False
    gated: bool = False
    convolution: int | None = None


class MultiHead(Layer):
    """Projects the state to heads, which are (example, head, token, channel). `size` is that of the projection."""

    def __init__(self, shape: MixerShape, size: int | None = None) -> None:
        super().__init__()
        self.heads = shape.heads
        self.query_key_value = nn.Linear(shape.width, size or 3 * shape.width, bias=shape.bias)
        self.queries, self.keys, self.values = HookPoint(), HookPoint(), HookPoint()

    def split_heads(self, hidden: Tensor) -> list[Tensor]:
        """Queries, keys and values. Any axes between the token and the width join the channels."""
        pattern = "example token ... (head channel) -> example head token (... channel)"
        return [rearrange(part, pattern, head=self.heads) for part in self.query_key_value(hidden).chunk(3, dim=-1)]

    def hooked(self, *parts: Tensor) -> list[Tensor]:
        """Show queries, keys and values as (example, token, head, channel), like other activations."""
        return [
            part if hook.visitor is None else hook(part.transpose(1, 2)).transpose(1, 2)
            for hook, part in zip((self.queries, self.keys, self.values), parts, strict=True)
        ]


class Attention(MultiHead, ABC):
    """Mixes heads along the sequence under a mask, and projects them back.

    A gate lets each token scale what each head brings it, by a factor between 0 and 2.
    """

    def __init__(self, shape: MixerShape) -> None:
        super().__init__(shape)
        self.positions, self.pattern = shape.positions, HookPoint()
        self.gate = nn.Linear(shape.width, shape.heads) if shape.gated else None
        self.out = nn.Linear(shape.width, shape.width, bias=shape.bias)
        self.caches = shape.positions.caches

    @abstractmethod
    def mix(self, query: Tensor, key: Tensor, value: Tensor, context: Context, hidden: Tensor) -> Tensor:
        """The heads' outputs."""

    def forms_pattern(self, query: Tensor, context: Context) -> bool:
        """Whether to form the weights of all pairs of tokens: if that is faster, or someone looks at them."""
        return context.cache is None and (self.pattern.visitor is not None or query.shape[-2] <= _EXPLICIT_TOKENS)

    def forward(self, hidden: Tensor, allowed: Tensor | Context) -> Tensor:
        context, rotate = Context.of(allowed), self.positions.rotate
        if context.places is not None:
            rotate = partial(rotate, places=context.places[:, -hidden.shape[1] :])
        query, key, value = self.split_heads(hidden)
        query, key, value = self.hooked(rotate(query), rotate(key), value)
        mixed = self.mix(query, key, value, context, hidden)
        mixed = rearrange(
            mixed.unflatten(-1, (*hidden.shape[2:-1], -1)),
            "example head token ... channel -> example token ... head channel",
        )
        if self.gate is not None:
            mixed = mixed * (2 * self.gate(hidden).sigmoid()).unsqueeze(-1)
        return self.out(mixed.flatten(-2).to(hidden.dtype))


class SoftmaxAttentionLayer(Attention):
    """`softmax(Q K^T / sqrt(channels) + bias) V`, with any bias from the positions. A query with no key gets zeros."""

    def __init__(self, shape: MixerShape, log_scaling: bool, qk_norm: bool, jitter: float) -> None:
        super().__init__(shape)
        self.log_scaling, self.qk_norm, self.jitter = log_scaling, qk_norm, jitter
        self.score_bias = shape.positions.score_bias(shape.heads)

    def mix(self, query: Tensor, key: Tensor, value: Tensor, context: Context, hidden: Tensor) -> Tensor:
        if self.qk_norm:
            query, key = (F.rms_norm(each, each.shape[-1:], eps=1e-6).to(value.dtype) for each in (query, key))
        if self.training and self.jitter > 1:
            exponents = 2 * torch.rand(*query.shape[:2], 1, 1, device=query.device) - 1
            query = (query * self.jitter**exponents).to(query.dtype)
        key, value = context.with_earlier(self, key), context.with_earlier(self, value)
        is_watched = self.pattern.visitor is not None
        neighbours = context.few_neighbours(key) if self.score_bias is None else context.near_keys
        if neighbours is not None and not is_watched:
            return self._mix_neighbours(query, key, value, neighbours, context.places)
        if query.shape[2] > _QUERIES_AT_ONCE and context.splits and self.score_bias is None and not is_watched:
            # The backward pass forms each block's mask again, so that memory is linear in the tokens.
            mix_block = partial(checkpoint, self._mix_block, query, key, value, context, hidden, use_reentrant=False)
            return torch.cat([mix_block(first) for first in range(0, query.shape[2], _QUERIES_AT_ONCE)], dim=2)
        fused = not self.forms_pattern(query, context) or not (is_watched or query.is_cpu)
        causal = context.causal and context.present is None and query.shape == key.shape and self.score_bias is None
        keys = torch.arange(key.shape[2], device=key.device)
        # An explicit mask would rule out flash attention.
        allowed, bias = None if fused and causal else context.by_head(hidden, self.heads), None
        if self.score_bias is not None:
            check_range("With a bias for every pair, a row's length", query.shape[2], 1, _MAX_BIASED_TOKENS)
            places = keys[None] if context.places is None else context.places
            allowed, bias = self._biased(allowed, places[:, -query.shape[2] :], places[:, None])
        query = self._sharpened(query, allowed, keys if causal else keys[-1:])
        if fused:
            mask = allowed if bias is None else bias.where(allowed, -torch.inf).to(query.dtype)  # type: ignore[arg-type]
            return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal)
        weights, sees_a_key = _softmax((query * query.shape[-1] ** -0.5) @ key.mT, allowed, bias)
        if is_watched:
            return self.pattern(weights * sees_a_key).to(value.dtype) @ value
        mixed = weights.to(value.dtype) @ value
        return mixed if causal else mixed * sees_a_key

    def _mix_block(
        self, query: Tensor, key: Tensor, value: Tensor, context: Context, hidden: Tensor, first: int
    ) -> Tensor:
        rows = slice(first, first + _QUERIES_AT_ONCE)
        allowed = replace(context, rows=rows, allowed=None).by_head(hidden, self.heads)
        return F.scaled_dot_product_attention(self._sharpened(query[:, :, rows], allowed), key, value, allowed)

    def _mix_neighbours(self, query: Tensor, key: Tensor, value: Tensor, neighbours: Tensor, places: Any) -> Tensor:
        allowed, bias, neighbours = neighbours >= 0, None, neighbours.clamp(min=0)
        if self.score_bias is not None:
            key_places = _gathered(places.expand(len(key), -1)[:, None, :, None], neighbours)[:, 0, ..., 0]
            allowed, bias = self._biased(allowed, places[:, -query.shape[2] :], key_places)
        query = self._sharpened(query, allowed) * query.shape[-1] ** -0.5
        weights, sees_a_key = _softmax((query.unsqueeze(-2) * _gathered(key, neighbours)).sum(dim=-1), allowed, bias)
        return ((weights * sees_a_key).unsqueeze(-1) * _gathered(value, neighbours)).sum(dim=-2)

    def _biased(self, allowed: Tensor | None, query: Tensor, key: Tensor) -> tuple[Any, Tensor]:
        """What is still allowed, and the bias, from places (example, query) and (example, query, key)."""
        with full_precision(key):
            bias = self.score_bias(query.unsqueeze(-1), key).movedim(-1, 1)  # type: ignore[misc]
        return ~bias.isneginf() & (allowed is None or allowed), bias

    def _sharpened(self, query: Tensor, allowed: Tensor | None, last_key: Any = None) -> Tensor:
        """With `log_scaling`, scaled by the logarithm of the number of keys that each query sees."""
        if not self.log_scaling:
            return query
        keys = last_key + 1 if allowed is None else allowed.sum(dim=-1)
        return (query * (keys.clamp(min=2).log() / math.log(8)).unsqueeze(-1)).to(query.dtype)


def _gathered(heads: Tensor, neighbours: Tensor) -> Tensor:
    """Keys or values (example, head, query, neighbour, channel), from indices for each example or for each head."""
    if neighbours.shape[1] == 1:  # This copies nothing else of a cache.
        index = neighbours.flatten(2).unsqueeze(-1).expand(*heads.shape[:2], -1, heads.shape[3])
        return heads.gather(2, index).unflatten(2, neighbours.shape[2:])
    starts = heads.shape[2] * torch.arange(heads.shape[1], device=heads.device)
    index = (neighbours + starts[:, None, None]).flatten()
    return heads.flatten(1, 2).index_select(1, index).unflatten(1, neighbours.shape[1:])


def _softmax(scores: Tensor, allowed: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor | bool]:
    """Weights on the allowed keys, and whether a query has any. If it has none, its weights mean nothing."""
    sees_a_key: Tensor | bool = True
    if allowed is not None:
        sees_a_key = allowed.any(dim=-1, keepdim=True)
        hiding = torch.where(sees_a_key, -torch.inf, 0.0)
        scores = scores + torch.where(allowed, 0.0 if bias is None else bias, hiding)
    # Along a last axis that is shorter than its vectors, the CPU's kernel is up to 8 times slower.
    axis = -1 if avoids_waiting(scores) or scores.shape[-1] >= _VECTOR_LENGTH else 0
    return scores.movedim(-1, axis).softmax(dim=axis).movedim(axis, -1), sees_a_key


class LinearAttentionLayer(Attention):
    """`(Q K^T) V / length`, with `length` the longest input in training.

    A constant divisor learns far better than each token's own count of keys, which hides that count from it.
    """

    def __init__(self, shape: MixerShape) -> None:
        super().__init__(shape)
        self.scale = 1 / shape.length

    def mix(self, query: Tensor, key: Tensor, value: Tensor, context: Context, hidden: Tensor) -> Tensor:
        if context.causal and not self.forms_pattern(query, context):
            return scan(query, context.unpadded(key), value, memory=context.memory(self)) * self.scale
        key, value = context.with_earlier(self, key), context.with_earlier(self, value)
        allowed = context.by_head(hidden, self.heads)
        scale = self.scale if allowed is None else (allowed * self.scale).to(value.dtype)
        return self.pattern(query @ key.mT * scale) @ value


class DeltaRuleLayer(Attention):
    """For each head, `S_t = S_(t-1) + b_t (v_t - S_(t-1) k_t) k_t^T` and `o_t = S_t q_t` (Schlag et al., 2021).

    k_t and v_t are both divided by |k_t|, and token t chooses its step b_t in (0, 1), so no step can overshoot.
    With `u_t = b_t (v_t - S_(t-1) k_t)`, all tokens take one triangular solve (Yang et al., 2024):

        (I + strictly_lower(b K K^T)) U = b V        O = lower(Q K^T) U
    """

    def __init__(self, shape: MixerShape, product_mask: Mask | None) -> None:
        super().__init__(shape)
        self.step_size, self.product_mask = nn.Linear(shape.width, shape.heads), product_mask
        self.caches &= product_mask is None

    def mix(self, query: Tensor, key: Tensor, value: Tensor, context: Context, hidden: Tensor) -> Tensor:
        if context.mask and (self.product_mask or not context.causal):  # The model's mask is for the other mixers.
            context = replace(context, mask=self.product_mask or CausalMask(), allowed=None)
        step = reduce(self.step_size(hidden), "example token ... head -> example head token 1", "mean").sigmoid()
        with full_precision(key):  # There is no triangular solve in 16 bits.
            dtype = torch.promote_types(key.dtype, torch.float32)
            query, key, value, step = (each.to(dtype).contiguous() for each in (query, key, value, step))
            inverse_norm = (key.square().sum(dim=-1, keepdim=True) + 1e-4).rsqrt()
            key, value_step = key * inverse_norm, step * inverse_norm
            if context.causal and not self.forms_pattern(query, context):
                return scan(query, context.unpadded(key), value_step * value, step, memory=context.memory(self))
            allowed = context.pairs(hidden).unsqueeze(-3)
            overlaps, scores = (step * key) @ key.mT, query @ key.mT * allowed.tril()

            def solve(right: Tensor) -> Tensor:  # It reads only what is under the diagonal.
                lower = overlaps if context.causal and context.present is None else overlaps * allowed
                return torch.linalg.solve_triangular(lower, right, upper=False, unitriangular=True)

            if self.pattern.visitor is None:
                return scores @ solve(value_step * value)
            return self.pattern(scores @ solve(value_step.squeeze(-1).diag_embed())) @ value
