"""The looped transformer, with unshared blocks before and after its loop."""

from typing import Any

from torch import Tensor

from icl_lightning.core.contracts import Spec
from icl_lightning.errors import check_range
from icl_lightning.nn.blocks import MAX_LAYERS
from icl_lightning.nn.context import Context
from icl_lightning.nn.loop.model import LoopedModel
from icl_lightning.nn.transformer import Transformer, WithBlocks


class LoopedTransformer(WithBlocks, LoopedModel):
    """A transformer whose `layers` blocks, with their positions and last norm, are shared by all loops.

    Args:
        prelude: Blocks that embed the input once, before the loop.
        coda: Blocks between the loop's state and the read-out.
    """

    def __init__(self, spec: Spec, *, prelude: int = 0, coda: int = 0, **kwargs: Any) -> None:
        check_range("prelude", prelude, 0, MAX_LAYERS)
        check_range("coda", coda, 0, MAX_LAYERS)
        super().__init__(spec, **kwargs)
        self.prelude = self._blocks.stack(prelude, self.read_in.max_tokens) if prelude else None
        self.coda = self._blocks.stack(coda, self.read_in.max_tokens) if coda else None

    def _before_loop(self, embedded: Tensor, context: Context) -> Tensor:
        return embedded if self.prelude is None else self.prelude(embedded, context)

    def _after_loop(self, state: Tensor, context: Context) -> Tensor:
        hidden = super()._after_loop(state, context)
        return hidden if self.coda is None else self.coda(hidden, context)


Transformer.register(LoopedTransformer)  # It counts as one for `isinstance`.
