"""Our names for the parts of GPT-2, GPT-NeoX and Llama, so that `capture` and `patch` see them as our blocks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icl_lightning import HookPoint

ATTENTION = "icl_lightning"
"""What `transformers` calls `attend`."""


class Parts(NamedTuple):
    """Attribute names: of the backbone's blocks and last norm, a block's attention, and that one's projection."""

    blocks: str
    final_norm: str
    attention: str
    projection: str


PARTS = {
    "gpt2": Parts("h", "ln_f", "attn", "c_proj"),
    "gpt_neox": Parts("layers", "final_layer_norm", "attention", "dense"),
    "llama": Parts("layers", "norm", "self_attn", "o_proj"),
}
"""By a config's `model_type`."""

Blocks = dict[nn.Module, tuple[nn.Module, nn.Module]]
"""Each block with its mixer and its MLP."""


class Taps(nn.Identity):
    """Stands for their attention as a mixer of ours: it has the same parts, and the output passes through it."""

    def __init__(self, projection: nn.Module, heads: int) -> None:
        super().__init__()
        self.out, self.heads = projection, heads
        self.queries, self.keys, self.values, self.pattern = HookPoint(), HookPoint(), HookPoint(), HookPoint()


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    memory: dict[nn.Module, list[Tensor]] | None = None,
    is_causal: bool | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Softmax attention on (example, head, token, channel), for predictions only.

    `memory` has each layer's keys and values of the earlier tokens, and gets those of these.
    """
    if memory is not None:
        if module in memory:
            key, value = (torch.cat(pair, dim=2) for pair in zip(memory[module], (key, value), strict=True))
        memory[module] = [key, value]
    causal = attention_mask is None and is_causal is not False
    if taps := vars(module).get("taps"):
        # Where heads share their keys and values, each gets a copy, so that a head has one index in every activation.
        parts = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (query, key, value))
        points = taps.queries, taps.keys, taps.values
        query, key, value = (
            point(part.transpose(1, 2)).transpose(1, 2) for point, part in zip(points, parts, strict=True)
        )
    if taps and taps.pattern.visitor:
        mixed = taps.pattern(_weights(query @ key.mT * scaling, attention_mask, causal)) @ value
    else:
        mixed = F.scaled_dot_product_attention(
            query, key, value, attention_mask, is_causal=causal, scale=scaling, enable_gqa=True
        )
    return mixed.transpose(1, 2).contiguous(), None


def _weights(scores: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """From scores, under a mask of booleans or of terms to add."""
    if mask is None:
        mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(0 if causal else scores.shape[-1])
    masked = scores + mask if mask.is_floating_point() else scores.where(mask, torch.finfo(scores.dtype).min)
    return masked.softmax(dim=-1)


def register_attention() -> None:
    from transformers import AttentionInterface

    AttentionInterface.register(ATTENTION, attend)


def parts_of(module: Any) -> Parts | None:
    """The names, if the module is a backbone such as `GPT2Model`."""
    parts = PARTS.get(getattr(getattr(module, "config", None), "model_type", ""))
    return parts if parts and hasattr(module, parts.blocks) else None


@contextmanager
def tapped(module: nn.Module) -> Iterator[Blocks]:
    """The blocks of every such backbone in a module. Afterwards it is as it was."""
    blocks: Blocks = {}
    with ExitStack() as undo:
        for backbone in module.modules():
            if parts := parts_of(backbone):
                blocks |= _tap(backbone, parts, undo)
        yield blocks


def _tap(backbone: Any, parts: Parts, undo: ExitStack) -> Blocks:
    register_attention()
    config, blocks = type(backbone.config).from_dict(backbone.config.to_dict(), attn_implementation=ATTENTION), {}
    for block in getattr(backbone, parts.blocks):
        attention = getattr(block, parts.attention)
        taps = Taps(getattr(attention, parts.projection), config.num_attention_heads)
        undo.callback(vars(attention).update, config=attention.config, taps=None)
        vars(attention).update(config=config, taps=taps)
        undo.enter_context(attention.register_forward_hook(partial(_through, taps)))
        blocks[block] = taps, block.mlp
    taps.final_scale = HookPoint()  # It counts as the last layer's. Attribution holds it fixed.
    undo.enter_context(getattr(backbone, parts.final_norm).register_forward_hook(partial(_normed, taps.final_scale)))
    return blocks  # type: ignore[return-value]


def _through(taps: Taps, _: nn.Module, __: Any, outputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return taps(outputs[0]), *outputs[1:]


def _normed(scale: HookPoint, norm: Any, arguments: tuple[Tensor], _: Tensor) -> Tensor:
    """The last norm's output, with its divisor (example, token, 1) as an activation."""
    (hidden,) = arguments
    if isinstance(norm, nn.LayerNorm):
        centred = hidden - hidden.mean(dim=-1, keepdim=True)
        return (
            centred / scale((centred.square().mean(dim=-1, keepdim=True) + norm.eps).sqrt()) * norm.weight + norm.bias
        )
    return hidden / scale((hidden.square().mean(dim=-1, keepdim=True) + norm.variance_epsilon).sqrt()) * norm.weight
