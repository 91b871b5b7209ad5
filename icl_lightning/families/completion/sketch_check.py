"""The paper's own test of a sketched model (Lutz et al., 2025, appendix B.5), which simplifies no weight.

The rule has W_QK = diag(a1 S S^T, 0) and W_VP = diag(a2 S S^T, a3 I), for an orthonormal S of r columns. So both
products must be block-diagonal, and their large blocks, those on A and B, must be multiples of one projector of rank r.
"""

import math
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from icl_lightning import Row
from icl_lightning.families.completion.model import CompletionTransformer, Products

PUBLISHED_DIFFERENCE = 0.28


@dataclass(frozen=True, kw_only=True)
class SketchCheck:
    """One layer's figures. Each is that of the worse of W_QK and W_VP, and the rule's is 1, or 0 for `difference`.

    Attributes:
        block_diagonal: The share of the squared entries that lie in the two diagonal blocks.
        in_rank: The share of the large block's squares that its r largest singular values hold.
        spectrum: The smallest of those r over the largest.
        difference: The Frobenius distance between the two large blocks, once each has norm 1 and the rule's sign.
            Unrelated blocks are about 1.4 apart. None in the last layer, where that of W_VP reaches no prediction.
    """

    block_diagonal: float
    in_rank: float
    spectrum: float
    difference: float | None


@torch.no_grad()
def check_sketches(model: CompletionTransformer) -> list[SketchCheck]:
    """The figures of each layer, or none if the model has no sketch."""
    if model.sketch is None:
        return []
    *earlier, last = model.products()
    checks = [_check_layer(layer, model.columns, model.sketch) for layer in earlier]
    return [*checks, _check_layer(last[:1], model.columns, model.sketch)]


def _check_layer(products: Products | tuple[Tensor], columns: int, rank: int) -> SketchCheck:
    matrices = torch.cat(products)  # (product, column, column), since there is one head.
    large, small = matrices[:, :columns, :columns], matrices[:, columns:, columns:]
    singular_values = torch.linalg.svdvals(large)
    difference = None
    if len(large) == 2:
        query_key, value_projection = large / _squares(large).sqrt().view(2, 1, 1)
        difference = math.sqrt(_squares(query_key + value_projection))  # The rule's a1 and a2 have opposite signs.
    return SketchCheck(
        block_diagonal=float(((_squares(large) + _squares(small)) / _squares(matrices)).min()),
        in_rank=float((singular_values[:, :rank].square().sum(dim=1) / _squares(large)).min()),
        spectrum=float((singular_values[:, rank - 1] / singular_values[:, 0]).min()),
        difference=difference,
    )


def _squares(matrices: Tensor) -> Tensor:
    return matrices.square().sum(dim=(-2, -1))


def sketch_rows(checks: list[SketchCheck]) -> list[Row]:
    """As rows of `results.csv`, with the layer as `x`."""
    return [
        Row("extraction", "model", name, number, value)
        for number, check in enumerate(checks, start=1)
        for name, value in asdict(check).items()
        if value is not None
    ]
