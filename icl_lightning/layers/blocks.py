"""The pre-norm transformer block, and a stack of them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from icl_lightning.layers.masks import Mask

NORMS: dict[str, type[nn.Module]] = {"layer": nn.LayerNorm, "rms": nn.RMSNorm, "none": nn.Identity}


class MLP(nn.Module):
    """One hidden layer, with GPT-2's GELU."""

    def __init__(self, width: int, hidden_width: int, bias: bool) -> None:
        super().__init__()
        self.up = nn.Linear(width, hidden_width, bias=bias)
        self.activation = nn.GELU(approximate="tanh")
        self.out = nn.Linear(hidden_width, width, bias=bias)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.out(self.activation(self.up(hidden)))


class Block(nn.Module):
    """Attention, then an MLP if there is one, each added to the hidden state (example, token, width)."""

    def __init__(self, width: int, attention: nn.Module, mlp: nn.Module | None, norm: str) -> None:
        super().__init__()
        self.attention_norm, self.attention = NORMS[norm](width), attention
        self.mlp_norm, self.mlp = NORMS["none" if mlp is None else norm](width), mlp

    def forward(self, hidden: Tensor, allowed: Tensor) -> Tensor:
        hidden = hidden + self.attention(self.attention_norm(hidden), allowed)
        return hidden if self.mlp is None else hidden + self.mlp(self.mlp_norm(hidden))


class Stack(nn.Module):
    """Positions, blocks under one mask, and a last norm."""

    def __init__(self, positions: nn.Module, blocks: Sequence[Block], norm: nn.Module, mask: Mask) -> None:
        super().__init__()
        self.positions, self.blocks, self.norm, self.mask = positions, nn.ModuleList(blocks), norm, mask

    def forward(self, hidden: Tensor) -> Tensor:
        indices = torch.arange(hidden.shape[1], device=hidden.device)
        allowed = self.mask.allows(*torch.meshgrid(indices, indices, indexing="ij"))
        hidden = self.positions(hidden)
        for block in self.blocks:
            hidden = block(hidden, allowed)
        return self.norm(hidden)
