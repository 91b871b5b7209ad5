"""Any module from sequence to sequence, between a read-in and a read-out."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from icl_lightning.core.contracts import Batch, Spec, query_by_query
from icl_lightning.core.decoder import Decoder, leading_padding, rolled
from icl_lightning.core.hardware import avoids_waiting, full_precision
from icl_lightning.core.model import Model
from icl_lightning.errors import check_range
from icl_lightning.nn.blocks import MAX_WIDTH, Stack
from icl_lightning.nn.cache import Cache
from icl_lightning.nn.context import Context
from icl_lightning.nn.positions import NoPositions, Positions
from icl_lightning.nn.read_in import Layout, ReadIn

# What our models hold of torch's. None of these passes anything between tokens by itself.
_TORCH_PARTS = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Identity, nn.ModuleList, nn.RNNBase)


class SequenceModel(Model):
    """A model around a backbone of your own.

    Args:
        backbone: Maps (example, token, width) to the same shape, or to a tuple that starts with it, as `nn.LSTM` does.
            A Hugging Face model, such as `GPT2Model`, gets the state as `inputs_embeds`.
        width: The backbone's width.
        tokens: How the task's positions become tokens.
        soft_signs: Whether the read-in also sees `tanh(s x)` for each feature x, with a slope s that it learns.
    """

    _positions: Positions = NoPositions()

    def __init__(
        self,
        spec: Spec,
        *,
        backbone: nn.Module,
        width: int,
        tokens: Layout = "paired",
        soft_signs: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        check_range("width", width, 1, MAX_WIDTH)
        read_in, read_out = ReadIn(spec, width, tokens, soft_signs), nn.Linear(width, spec.output_size)
        if not isinstance(backbone, nn.Module):  # A transformer builds its blocks for the read-in's number of tokens.
            backbone = backbone(read_in.max_tokens)
        self.read_in, self.backbone, self.read_out = read_in, backbone, read_out
        self._takes_embeddings = "inputs_embeds" in inspect.signature(backbone.forward).parameters
        if self._takes_embeddings and hasattr(backbone, "get_input_embeddings"):
            backbone.get_input_embeddings().requires_grad_(False)  # type: ignore[operator]  # DDP refuses unused weights.

    def forward(self, batch: Batch) -> Tensor:
        return self._predict(batch) if batch.queries is None else self._predict_queries(batch)

    def outputs(self, hidden: Tensor) -> Tensor:
        """Predictions or logits, each from the last hidden state at its own position (example, position, width)."""
        with full_precision(hidden):
            return self.read_out(hidden.to(self.read_out.weight.dtype))

    def decoder(self, loops: Tensor | None = None) -> Decoder:
        return CachedDecoder(self, loops) if self._caches() else super().decoder(loops)

    def _caches(self) -> bool:
        """Whether a cache gives what `forward` gives. It would miss whatever a user's part passes between tokens."""
        _, *parts = (part for name, part in self.named_modules() if ".score_bias" not in name)  # That sees one pair.
        known = all(type(part) in _TORCH_PARTS or type(part).__module__.startswith(__package__) for part in parts)
        is_plain = isinstance(self.backbone, Stack) and type(self).forward is SequenceModel.forward
        return known and is_plain and all(getattr(part, "caches", True) for part in (*parts, self._positions))

    def _predict(self, batch: Batch) -> Tensor:
        return self._read(self._run_backbone(self._embed(batch.inputs), self._context(batch.inputs)))

    def _predict_queries(self, batch: Batch) -> Tensor:
        return query_by_query(self._predict, batch)

    def _decode(self, embedded: Tensor, context: Context, loops: Tensor | None) -> Tensor:
        """The last hidden state of new tokens, under a context with a cache."""
        return self._run_backbone(embedded, context)

    def _run_backbone(self, hidden: Tensor, context: Context) -> Tensor:
        if isinstance(self.backbone, Stack):
            return self.backbone(hidden, context)
        if self._takes_embeddings:
            return self.backbone(inputs_embeds=hidden, attention_mask=context.present)[0]
        output = self.backbone(hidden)
        return output[0] if isinstance(output, tuple) else output

    def _context(self, inputs: Tensor) -> Context:
        """It tells of padding unless it is known that no token could see any."""
        context = Context(self.backbone.mask if isinstance(self.backbone, Stack) else None, tokens=inputs)
        if self.spec.padding_token is not None:
            present, _ = self.spec.regions(inputs)
            # A prediction may wait for a GPU once, since without a mask it can use the fastest kernels.
            may_look = not avoids_waiting(inputs) or not (torch.is_grad_enabled() or torch.compiler.is_compiling())
            if not (may_look and (present[:, 1:] <= present[:, :-1] if context.causal else present).all()):
                context.present = present
        if self._positions.overridden & {"place_tokens", "near_keys"}:
            tokens = self.read_in.stride * (inputs.shape[1] - 1) + 1
            context.places = torch.arange(tokens, device=inputs.device)[None]
            self._place(context, tokens)
        return context

    def _place(self, context: Context, new_tokens: int) -> None:
        """Put the positions' places in those of the context, which count its tokens."""
        context.places = self._positions.place_tokens(context, self.spec, self.training)
        if context.causal:
            context.near_keys = self._positions.near_keys(context, self.spec, new_tokens)

    def _embed(self, inputs: Tensor, earlier: Tensor | None = None) -> Tensor:
        # bfloat16 keeps 8 bits, too few for errors near 1e-4, so both ends and the residual stream stay in float32.
        with full_precision(inputs):
            return self.read_in(inputs, earlier)

    def _read(self, hidden: Tensor) -> Tensor:
        """The outputs, from the tokens that make a prediction. The last token always does."""
        stride = self.read_in.stride
        return self.outputs(hidden[:, (hidden.shape[1] - 1) % stride :: stride])


class CachedDecoder(Decoder):
    """A decoder whose layers keep what they need of the earlier tokens, and see only the new ones."""

    hidden: Tensor
    """The state (example, new token, width) that the latest outputs were read from."""

    def __init__(self, model: SequenceModel, loops: Tensor | None) -> None:
        super().__init__(model, model.spec, loops)
        self.model, self.cache, self.has_padding = model, Cache(), False

    def feed(self, inputs: Tensor, embedded: Tensor | None = None) -> Tensor:
        """`embedded` (example, new token, width) takes the read-in's place, as when `hidden` is fed back."""
        model, cache = self.model, self.cache
        cache.start_pass()
        rows, last_index = cache.memory("inputs").extend(inputs, axis=1), cache.memory("last index")
        if rows.shape == inputs.shape:  # The prompts. Each is embedded and counted from its own first token.
            padding = leading_padding(inputs, self.spec)
            read, last_index.held = rolled(model._embed(rolled(inputs, -padding)), padding), -1 - padding
        else:  # A token may hold something of the position before its own.
            read = model._embed(rows[:, -1 - inputs.shape[1] :])[:, 1:]
        indices = last_index.held + torch.arange(1, 1 + read.shape[1], device=read.device)
        last_index.held, indices = indices[:, -1:], cache.memory("indices").extend(indices, axis=1)

        context = Context(model.backbone.mask, None, rows, indices, None, indices, cache)  # type: ignore[arg-type]
        model._place(context, read.shape[1])
        if self.spec.padding_token is not None:
            is_real = inputs != self.spec.padding_token
            present = cache.memory("present").extend(is_real, axis=1)
            self.has_padding = self.has_padding or not is_real.all()
            context.present = present if self.has_padding else None
        self.hidden = model._decode(read if embedded is None else embedded, context, self.loops)
        return model._read(self.hidden)

    def select(self, examples: Tensor) -> None:
        super().select(examples)
        self.cache.select(examples)
