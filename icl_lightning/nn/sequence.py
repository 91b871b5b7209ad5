"""Any module from sequence to sequence, between a read-in and a read-out."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from icl_lightning.core.contracts import Batch, Spec, query_by_query
from icl_lightning.core.hardware import avoids_waiting, full_precision
from icl_lightning.core.model import Model
from icl_lightning.errors import check_range
from icl_lightning.nn.blocks import MAX_WIDTH, Stack
from icl_lightning.nn.read_in import Layout, ReadIn


class SequenceModel(Model):
    """A model around a backbone of your own.

    Args:
        backbone: Maps (example, token, width) to the same shape, or to a tuple that starts with it, as `nn.LSTM` does.
            A Hugging Face model, such as `GPT2Model`, gets the state as `inputs_embeds`.
        width: The backbone's width.
        tokens: How the task's positions become tokens.
        soft_signs: Whether the read-in also sees `tanh(s x)` for each feature x, with a slope s that it learns.
    """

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
        self.read_in = ReadIn(spec, width, tokens, soft_signs)
        self.backbone = backbone
        self.read_out = nn.Linear(width, spec.output_size)
        self._takes_embeddings = "inputs_embeds" in inspect.signature(backbone.forward).parameters
        if self._takes_embeddings and hasattr(backbone, "get_input_embeddings"):
            backbone.get_input_embeddings().requires_grad_(False)  # type: ignore[operator]  # DDP refuses unused weights.

    def forward(self, batch: Batch) -> Tensor:
        return self._outputs(batch) if batch.queries is None else self._query_outputs(batch)

    def _outputs(self, batch: Batch) -> Tensor:
        return self._predict(self._run_backbone(self._embed(batch.inputs), self._unpadded(batch.inputs)))

    def _query_outputs(self, batch: Batch) -> Tensor:
        return query_by_query(self._outputs, batch)

    def _run_backbone(self, hidden: Tensor, present: Tensor | None) -> Tensor:
        if isinstance(self.backbone, Stack):
            return self.backbone(hidden, present)
        if self._takes_embeddings:
            return self.backbone(inputs_embeds=hidden, attention_mask=present)[0]
        output = self.backbone(hidden)
        return output[0] if isinstance(output, tuple) else output

    def _unpadded(self, inputs: Tensor) -> Tensor | None:
        """Booleans (example, token), false on padding. None if it is known that no token could see padding."""
        if self.spec.padding_token is None:
            return None
        present, _ = self.spec.regions(inputs)
        causal = isinstance(self.backbone, Stack) and self.backbone.causal
        # A prediction may wait for a GPU once, since without a mask it can use the fastest kernels.
        may_look = not avoids_waiting(inputs) or not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        if may_look and (present[:, 1:] <= present[:, :-1] if causal else present).all():
            return None
        stride = self.read_in.stride
        return present.repeat_interleave(stride, dim=1)[:, stride - 1 :]

    def _embed(self, inputs: Tensor, context: Tensor | None = None) -> Tensor:
        # bfloat16 keeps 8 bits, too few for errors near 1e-4, so both ends and the residual stream stay in float32.
        with full_precision(inputs):
            return self.read_in(inputs, context)

    def _predict(self, hidden: Tensor) -> Tensor:
        with full_precision(hidden):
            return self.read_out(hidden[:, :: self.read_in.stride].to(self.read_out.weight.dtype))
