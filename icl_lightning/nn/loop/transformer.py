"""The looped transformer, with unshared blocks before and after its loop."""

from typing import Any

from torch import Tensor, nn

from icl_lightning.core.contracts import Spec
from icl_lightning.errors import check_range
from icl_lightning.nn.blocks import MAX_LAYERS
from icl_lightning.nn.loop.model import LoopedModel
from icl_lightning.nn.transformer import Transformer


class LoopedTransformer(LoopedModel, Transformer):
    """A transformer whose `layers` blocks, with their positions and last norm, are shared by all loops.

    Args:
        prelude: Blocks that embed the input once, before the loop.
        coda: Blocks between the loop's state and the read-out.
    """

    def __init__(self, spec: Spec, *, prelude: int = 0, coda: int = 0, **kwargs: Any) -> None:
        check_range("prelude", prelude, 0, MAX_LAYERS)
        check_range("coda", coda, 0, MAX_LAYERS)
        super().__init__(spec, **kwargs)
        self.prelude: nn.Module | None = self._blocks.stack(prelude) if prelude else None
        self.coda: nn.Module | None = self._blocks.stack(coda) if coda else None

    def _before_loop(self, embedded: Tensor, present: Tensor | None) -> Tensor:
        return embedded if self.prelude is None else self.prelude(embedded, present)

    def _after_loop(self, hidden: Tensor, present: Tensor | None) -> Tensor:
        return hidden if self.coda is None else self.coda(hidden, present)
