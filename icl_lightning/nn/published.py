"""The published recurrent layers. Each chooses queries, keys, values, steps and decays for the one `scan`."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn

from icl_lightning.nn.attention import MixerShape, MultiHead
from icl_lightning.nn.context import Context
from icl_lightning.nn.recurrences import ShortConvolution
from icl_lightning.nn.scan import scan

_NORM_EPS = 1e-5


class Decay(nn.Module):
    """A token's time step `dt = softplus(w.h + dt_bias)` and `log a = -exp(A_log) dt`, as (example, head, token, 1)."""

    def __init__(self, shape: MixerShape, slowest: float) -> None:
        super().__init__()
        self.project = nn.Linear(shape.width, shape.heads, bias=False)
        self.A_log = nn.Parameter(torch.empty(shape.heads).uniform_(slowest, 16).log())
        self.dt_bias = nn.Parameter(
            torch.empty(shape.heads).uniform_(math.log(1e-3), math.log(0.1)).exp().expm1().log()
        )
        self.A_log._no_weight_decay = self.dt_bias._no_weight_decay = True  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        dt = context.unpadded(F.softplus(self.project(hidden) + self.dt_bias).mT.unsqueeze(-1))
        return dt, -self.A_log.exp()[:, None, None] * dt


class PublishedLayer(MultiHead):
    """Queries, keys and values, of these sizes, pass a causal convolution and a SiLU."""

    def __init__(self, shape: MixerShape, sizes: list[int], convolution_bias: bool) -> None:
        super().__init__(shape, sum(sizes))
        self.sizes, span = sizes, 4 if shape.convolution is None else shape.convolution
        self.convolution = ShortConvolution(sum(sizes), span, convolution_bias) if span else nn.Identity()

    def project(self, hidden: Tensor, context: Context) -> list[Tensor]:
        blended = context.apply(self.convolution, self.query_key_value(hidden))
        return list(F.silu(blended).split(self.sizes, dim=-1))


class Mamba2Layer(PublishedLayer):
    """`S = a S + dt v k^T` and `o = S q + D v`, where the heads share q and k. A SiLU gate, then an RMS norm."""

    def __init__(self, shape: MixerShape, expand: int, state_size: int) -> None:
        inner = expand * shape.width
        super().__init__(shape, [state_size, state_size, inner], convolution_bias=True)
        self.decay, self.D = Decay(shape, slowest=1), nn.Parameter(torch.ones(shape.heads))
        self.D._no_weight_decay = True  # type: ignore[attr-defined]
        self.gate, self.norm = nn.Linear(shape.width, inner, bias=shape.bias), nn.RMSNorm(inner, _NORM_EPS)
        self.out = nn.Linear(inner, shape.width, bias=shape.bias)

    def forward(self, hidden: Tensor, allowed: Tensor | Context) -> Tensor:
        context = Context.of(allowed)
        query, key, value = self.project(hidden, context)
        value = rearrange(value, "example token (head channel) -> example head token channel", head=self.heads)
        query, key, value = self.hooked(query.unsqueeze(1), key.unsqueeze(1), value)
        dt, log_decay = self.decay(hidden, context)
        mixed = scan(query, key, dt * value, None, log_decay, context.memory(self)) + self.D[:, None, None] * value
        mixed = rearrange(mixed, "example head token channel -> example token (head channel)").to(hidden.dtype)
        return self.out(self.norm(mixed * F.silu(self.gate(hidden))))


class DeltaNetLayer(PublishedLayer):
    """`S = S + b (v - S k) k^T`, so many times for a token, with q and k of length 1. Then an RMS norm of each head.

    The gated form starts each token with `S = a S`, and ends with a SiLU gate.
    """

    def __init__(self, shape: MixerShape, gated: bool, updates: int, negative_eigenvalues: bool) -> None:
        super().__init__(shape, [shape.width, updates * shape.width, updates * shape.width], convolution_bias=False)
        self.updates, self.largest_step = updates, 2 if negative_eigenvalues else 1
        self.step_size = nn.Linear(shape.width, shape.heads * updates, bias=False)
        self.decay = Decay(shape, slowest=1e-3) if gated else None
        self.gate = nn.Linear(shape.width, shape.width, bias=shape.bias) if gated else None
        self.norm = nn.RMSNorm(shape.width // shape.heads, _NORM_EPS)
        self.out = nn.Linear(shape.width, shape.width, bias=shape.bias)

    def forward(self, hidden: Tensor, allowed: Tensor | Context) -> Tensor:
        context = Context.of(allowed)
        *parts, step = (
            rearrange(part, "example token (head channel) -> example head token channel", head=self.heads)
            for part in (*self.project(hidden, context), self.largest_step * self.step_size(hidden).sigmoid())
        )
        query, *parts = self.hooked(*parts)
        # Each update is a token of its own to the scan. The decay comes before the first, and the read after the last.
        key, value, step = (
            rearrange(part, "... token (update channel) -> ... (token update) channel", update=self.updates)
            for part in (*parts, context.unpadded(step))
        )
        query = repeat(_unit(query), "... token channel -> ... (token update) channel", update=self.updates)
        log_decay = None
        if self.decay is not None:
            log_decay = F.pad(self.decay(hidden, context)[1], (0, self.updates - 1)).flatten(-2).unsqueeze(-1)
        mixed = scan(query, _unit(key), step * value, step, log_decay, context.memory(self))
        mixed = mixed[:, :, self.updates - 1 :: self.updates]
        mixed = self.norm((mixed * key.shape[-1] ** -0.5).to(hidden.dtype))
        mixed = rearrange(mixed, "example head token channel -> example token (head channel)")
        return self.out(mixed if self.gate is None else mixed * F.silu(self.gate(hidden)))


def _unit(heads: Tensor) -> Tensor:
    # Not in 16 bits, where a key longer than 1 would let a step near 2 grow the state without bound.
    heads = heads.to(torch.promote_types(heads.dtype, torch.float32))
    return heads * ((heads * heads).sum(dim=-1, keepdim=True) + 1e-6).rsqrt()
