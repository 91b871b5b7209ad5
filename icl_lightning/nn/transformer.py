"""The transformer. GPT-2 and a purely linear transformer are both settings of it."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import Any, Literal

import torch
from torch import Tensor, nn

from icl_lightning.config.merge import as_list
from icl_lightning.core.contracts import Batch, Spec
from icl_lightning.errors import UsageError, check_choice, check_range
from icl_lightning.nn.attention import Attention, MixerShape
from icl_lightning.nn.blocks import MLP, NORMS, Block, Stack, check_size
from icl_lightning.nn.masks import CausalMask, Mask, NeighbourMask
from icl_lightning.nn.mixers import Mixer, MixerName, as_mixer
from icl_lightning.nn.positions import LearnedPositions, NoPositions, Positions, RotaryPositions
from icl_lightning.nn.read_in import Layout
from icl_lightning.nn.recurrences import ShortConvolution
from icl_lightning.nn.sequence import SequenceModel
from icl_lightning.nn.support import DEFAULT_HEADS, idle_settings


@dataclass(frozen=True)
class _Blocks:
    """A transformer's settings, from which it builds any number of blocks."""

    shape: MixerShape
    mixers: list[Mixer]
    mask: Mask
    mlp_ratio: int
    gated_mlp: bool
    norm: str
    post_norm: bool
    final_norm: bool
    dropout: float
    init_std: float

    def layers(self, count: int, length: int) -> list[tuple[Mixer, MixerShape]]:
        """Each block's mixer, and what it is told."""
        mixers = enumerate(islice(cycle(self.mixers), count))
        return [(mixer, replace(self.shape, length=length, layer=layer)) for layer, mixer in mixers]

    def stack(self, layers: int, length: int) -> Stack:
        shape = self.shape
        check_size(layers, shape.width, shape.heads, self.mlp_ratio, self.init_std)
        blocks = [self._block(*layer) for layer in self.layers(layers, length)]
        last = NORMS[self.norm if self.final_norm else "none"](shape.width)
        stack = Stack(shape.positions.embedding(length, shape.width), blocks, last, self.mask)
        stack.initialise(self.init_std)
        return stack

    def _block(self, mixer: Mixer, shape: MixerShape) -> Block:
        width = shape.width
        span = 0 if "convolution" in mixer.supports else shape.convolution
        blend = ShortConvolution(width, span) if span else nn.Identity()
        if not isinstance(built := mixer.build(shape), nn.Module):
            raise UsageError(f"{type(mixer).__name__}.build must return a torch.nn.Module, not {built!r}.")
        mlp = MLP(width, self.mlp_ratio * width, shape.bias, self.gated_mlp) if self.mlp_ratio else None
        return Block(width, blend, built, mlp, self.norm, self.post_norm, self.dropout)


class WithBlocks:
    """A transformer's arguments. It makes blocks of them, as the backbone of the model that it is mixed into."""

    _blocks: _Blocks

    def __init__(
        self: Any,
        spec: Spec,
        *,
        layers: int = 4,
        width: int = 64,
        heads: int = DEFAULT_HEADS,
        mixer: MixerName | Mixer | list[MixerName | Mixer] = "softmax",
        gated: bool = False,
        convolution: int | None = None,
        mlp_ratio: int = 2,
        gated_mlp: bool = False,
        norm: Literal["layer", "rms", "soft", "scale-free", "none"] = "layer",
        post_norm: bool = False,
        final_norm: bool = True,
        bias: bool = False,
        dropout: float = 0.0,
        init_std: float = 0.08,
        mask: Mask = CausalMask(),
        positions: Positions = LearnedPositions(),
        tokens: Layout = "paired",
        **kwargs: Any,
    ) -> None:
        """
        Args:
            layers: Number of blocks.
            width: Size of the hidden state.
            heads: Attention heads in a block. They divide the width.
            mixer: What passes information between tokens: a `Mixer`, or a short name. A list repeats over the layers.
                `heads`, `gated`, `mask` and `positions` act on the mixers that support them. One of them must.
            gated: Whether each token scales the output of each attention head by a learned gate.
            convolution: Start each block by blending every channel over so many latest tokens. 0 does not. The
                published mixers have theirs inside. By default they span 4 tokens, and the other mixers have none.
            mlp_ratio: The MLP's hidden size over the width. With 0 a block has no MLP.
            gated_mlp: Whether the MLP's units are products, `gelu(u.h) (v.h)`.
            norm: The normalisation before each sublayer. `soft` divides by sqrt(1 + mean square). `scale-free` gives
                each sublayer's output its token's size back, and leaves the read-in and the read-out without biases.
                Without learned positions and a final norm, scaling the inputs then only scales the outputs.
            post_norm: Whether that comes after each sublayer's sum instead, which keeps a looped state bounded.
            final_norm: Whether to normalise before the read-out too.
            bias: Whether the blocks' linear layers have biases.
            dropout: The share of what each sublayer adds that is dropped in training.
            init_std: The scale of the blocks' first weights. GPT-2 has 0.02.
            mask: Which tokens each token may attend to.
            positions: How tokens know where they are.
            tokens: How the task's positions become tokens.
        """
        check_size(layers, width, heads, mlp_ratio, init_std)
        check_range("convolution", convolution or 0, 0, 64)
        mixers = list(map(as_mixer, as_list(mixer)))
        check_range("The number of mixers", len(mixers), 1, layers)
        if isinstance(mask, NeighbourMask) and heads % mask.kinds:
            raise UsageError(f"heads must be a multiple of {mask.kinds} under {type(mask).__name__}, but is {heads}.")
        if gated_mlp and not mlp_ratio:
            raise UsageError("gated_mlp=true needs an MLP, but mlp_ratio is 0. Set gated_mlp to false.")
        check_choice("norm", norm, NORMS)
        if post_norm and norm in ("none", "scale-free"):
            raise UsageError(f"post_norm=true needs a norm that bounds the state, not {norm}. Set post_norm to false.")
        check_range("dropout", dropout, 0, 0.99)
        shape = MixerShape(
            width=width,
            heads=heads,
            length=spec.max_length,
            positions=positions,
            bias=bias,
            gated=gated,
            convolution=convolution,
        )
        blocks = _Blocks(shape, mixers, mask, mlp_ratio, gated_mlp, norm, post_norm, final_norm, dropout, init_std)
        for message in idle_settings(blocks.layers(layers, spec.max_length), mask, mlp_ratio > 0, tries=False).values():
            raise UsageError(message)
        super().__init__(spec, backbone=partial(blocks.stack, layers), width=width, tokens=tokens, **kwargs)  # type: ignore[call-arg]
        self._blocks, self._positions = blocks, positions
        if norm == "scale-free":
            self.read_in.linear.bias = self.read_out.bias = None

    @property
    def takes_linear_memory(self: Any) -> bool:
        return "near_keys" in self._positions.overridden and type(self.backbone.mask) is CausalMask and self._caches()

    def idle_settings(self: Any) -> dict[str, str]:
        layers = self._blocks.layers(len(self.backbone.blocks), self.read_in.max_tokens)
        return idle_settings(layers, self.backbone.mask, self._blocks.mlp_ratio > 0, tries=True)


class Transformer(WithBlocks, SequenceModel):
    """A transformer."""

    backbone: Stack

    @property
    def reads_queries(self) -> bool:
        """Attention answers all shifted queries in one pass, in which each has the place of the token it stands for."""
        only_attends = all(isinstance(block.attention, Attention) for block in self.backbone.blocks)
        only_attends &= type(self._positions) in (NoPositions, LearnedPositions, RotaryPositions)
        return only_attends and not (self._blocks.shape.convolution or isinstance(self.backbone.mask, NeighbourMask))

    def _predict_queries(self, batch: Batch) -> Tensor:
        if batch.queries is None or not self.reads_queries:
            return super()._predict_queries(batch)
        streams = torch.cat([self._embed(batch.inputs), self._embed(batch.queries, earlier=batch.inputs)], dim=1)
        places = torch.arange(streams.shape[1] // 2, device=streams.device).repeat(1, 2)
        hidden = self.backbone(streams, replace(self._context(batch.inputs), places=places, with_queries=True))
        return self._read(hidden.chunk(2, dim=1)[1])
