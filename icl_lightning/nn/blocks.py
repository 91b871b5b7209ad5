"""The transformer block, and a stack of them."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icl_lightning.errors import UsageError, check_range
from icl_lightning.nn.context import Context, Layer
from icl_lightning.nn.masks import CausalMask, Mask, WindowMask

MAX_WIDTH = 16_384
MAX_LAYERS = 1024
MAX_PARAMETERS = 4 * 10**9


class _RootMeanSquare(nn.Module):
    def forward(self, hidden: Tensor) -> Tensor:
        return (hidden.square().mean(dim=-1, keepdim=True) + 1e-12).sqrt()


class ScaleFree(nn.Module):
    """A norm without weights, whose block multiplies what the sublayer adds by the size that was divided out."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.size = _RootMeanSquare()  # A module, so that attribution can hold it fixed with a hook.

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden / self.size(hidden)


NORMS: dict[str, Callable[[int], nn.Module]] = {
    "layer": nn.LayerNorm,
    "rms": nn.RMSNorm,
    # h / sqrt(1 + mean(h^2)) is nearly linear for small states, yet keeps linear attention from blowing up.
    "soft": partial(nn.RMSNorm, eps=1.0),
    "scale-free": ScaleFree,
    "none": nn.Identity,
}


class GELU(nn.Module):
    """GPT-2's `x (1 + tanh(u)) / 2`, with `u = sqrt(2 / pi) (x + 0.044715 x^3)`."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # The same function, since a compiled tanh is slow on the CPU.
            return x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))
        return F.gelu(x, approximate="tanh")


class MLP(nn.Module):
    """One hidden layer. If it is gated, each unit is multiplied by a second linear function of the input."""

    def __init__(self, width: int, hidden_width: int, bias: bool, gated: bool) -> None:
        super().__init__()
        self.up = nn.Linear(width, hidden_width, bias=bias)
        self.gate = nn.Linear(width, hidden_width, bias=bias) if gated else None
        self.activation = GELU()
        self.out = nn.Linear(hidden_width, width, bias=bias)

    def forward(self, hidden: Tensor) -> Tensor:
        units = self.activation(self.up(hidden))
        return self.out(units if self.gate is None else units * self.gate(hidden))


class Block(nn.Module):
    """A mixer's layer, then an MLP if there is one, each added to the state (example, token, width).

    Args:
        width: Size of the state.
        convolution: Acts on the state first, such as a short convolution or `nn.Identity()`.
        attention: What a `Mixer` has built.
        mlp: Such as an `MLP`.
        norm: Before the mixer and the MLP: `layer`, `rms`, `soft`, `scale-free` or `none`.
        post_norm: Whether each norm comes after the sum instead, and so acts on the state itself.
        dropout: The share of what the mixer and the MLP add that is dropped in training.
    """

    def __init__(
        self,
        width: int,
        convolution: nn.Module,
        attention: nn.Module,
        mlp: nn.Module | None,
        norm: str,
        post_norm: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.convolution, self.post_norm, self.dropout = convolution, post_norm, dropout
        self.attention_norm, self.attention = NORMS[norm](width), attention
        self.mlp_norm, self.mlp = NORMS["none" if mlp is None else norm](width), mlp

    def forward(self, hidden: Tensor, allowed: Tensor | Context) -> Tensor:
        """A user's layer gets `allowed` as booleans for all pairs of tokens, unless it sets `reads_mask = False`."""
        context = Context.of(allowed)
        hidden = context.apply(self.convolution, hidden)
        wants_pairs = getattr(self.attention, "reads_mask", not isinstance(self.attention, Layer))
        told = context.pairs(hidden) if wants_pairs else context
        hidden = self._add(hidden, self.attention_norm, self.attention, told)
        return hidden if self.mlp is None else self._add(hidden, self.mlp_norm, self.mlp)

    def _add(self, hidden: Tensor, norm: nn.Module, layer: nn.Module, *arguments: Tensor | Context) -> Tensor:
        added = layer(hidden if self.post_norm else norm(hidden), *arguments)
        if isinstance(norm, ScaleFree):
            added = added * norm.size(hidden)
        hidden = hidden + (F.dropout(added, self.dropout, self.training) if self.dropout else added)
        return norm(hidden) if self.post_norm else hidden


class Stack(nn.Module):
    """Positions, blocks under one mask, and a last norm."""

    def __init__(self, positions: nn.Module, blocks: Sequence[Block], norm: nn.Module, mask: Mask) -> None:
        super().__init__()
        self.positions, self.blocks, self.norm, self.mask = positions, nn.ModuleList(blocks), norm, mask

    @property
    def caches(self) -> bool:
        """Whether later tokens are known to change nothing at earlier ones."""
        return type(self.mask) in (CausalMask, WindowMask)

    def forward(self, hidden: Tensor, context: Context | Tensor | None = None) -> Tensor:
        """In place of a context, booleans (example, token) may say what is not padding."""
        context = context if isinstance(context, Context) else Context(self.mask, context)
        hidden = context.apply(self.positions, hidden)
        for block in self.blocks:
            hidden = block(hidden, context)
        return self.norm(hidden)

    def initialise(self, std: float) -> None:
        """GPT-2's normal weights and zero biases. A user's mixer, and any positions' bias, keeps its own."""
        layers = (block.get_submodule("attention") for block in self.blocks)
        kept = {part for layer in layers if not isinstance(layer, Layer) for part in layer.modules()}
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding) and module not in kept and ".score_bias" not in name:
                # What writes to the residual stream starts smaller, so that the stream does not grow with depth.
                nn.init.normal_(
                    module.weight, std=std / (2 * len(self.blocks)) ** 0.5 if name.endswith(".out") else std
                )
                if isinstance(module, nn.Linear) and module.bias is not None:
                    nn.init.zeros_(module.bias)


def check_size(layers: int, width: int, heads: int, mlp_ratio: int, init_std: float) -> None:
    """Refuse a stack that cannot be built."""
    check_range("init_std", init_std, 0)
    check_range("layers", layers, 1, MAX_LAYERS)
    check_range("width", width, 1, MAX_WIDTH)
    check_range("heads", heads, 1, width)
    check_range("mlp_ratio", mlp_ratio, 0)
    check_range("The number of parameters", layers * (4 + 2 * mlp_ratio) * width**2, 1, MAX_PARAMETERS)
    if width % heads:
        raise UsageError(f"heads must divide width, but {heads} does not divide {width}.")
