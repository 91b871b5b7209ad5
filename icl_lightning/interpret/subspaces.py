"""Distributed alignment search (DAS): is some fact about the input held in a few directions of an activation?

Take the activation h of one run and h' of another, and go on with `h + W W^T (h' - h)`. If an orthonormal W can be
trained so that the output follows the other run in that one respect, on new pairs too, then W holds the fact.
"""

from collections.abc import Callable, Iterable
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icl_lightning.core.contracts import Batch
from icl_lightning.core.progress import progress
from icl_lightning.errors import UsageError, check_range
from icl_lightning.interpret.activations import capture, check_pair, patch, tokens_at
from icl_lightning.interpret.attribution import point_predictions


def swap_subspace(model: nn.Module, name: str, base: Batch, source: Batch, basis: Tensor, position: int = -1) -> Tensor:
    """The output (example, output) on `base` at a position, with the span of `basis` taken from the run on `source`.

    The basis is (size, rank), with orthonormal columns. Its size is that of one token's activation, flattened.
    """
    check_pair(base, source)
    other = _activation_at(model, name, source, position)
    if basis.ndim != 2 or len(basis) != other.shape[1]:
        raise UsageError(
            f"The basis for {name} must have shape ({other.shape[1]}, rank), but has {tuple(basis.shape)}."
        )

    def swap(activation: Tensor) -> Tensor:
        tokens, directions = tokens_at(model, base, name, activation, [position]), basis.to(activation)
        own = activation[tokens]
        activation[tokens] += ((other - own.flatten(1)) @ directions @ directions.T).view_as(own)
        return activation

    return patch(model, base, {name: swap})[:, position]


@torch.enable_grad()
def learn_subspace(
    model: nn.Module,
    name: str,
    pairs: Iterable[tuple[Batch, Batch]],
    rank: int,
    *,
    loss: Callable[[Tensor, Batch], Tensor] | None = None,
    position: int = -1,
    lr: float = 0.05,
    seed: int = 0,
) -> Tensor:
    """A basis for `swap_subspace`, after one step of Adam for each pair of batches. The model is not changed.

    Args:
        model: The model.
        name: The activation, such as `2.state`.
        pairs: Batches (base, source).
        rank: The number of directions.
        loss: From the swapped output and the source batch to a number. By default, the loss on the source's targets.
        position: Where to swap, and to read the output.
        lr: The learning rate. At 0, the result is a random basis, for a control.
        seed: Seeds the first basis.
    """
    check_range("lr", lr, 0)
    pairs = iter(pairs)
    if (first := next(pairs, None)) is None:
        raise UsageError("learn_subspace needs at least one pair of batches.")
    size = _activation_at(model, name, first[0], position).shape[1]
    check_range("rank", rank, 1, size)
    # W is the Q of a free matrix. With `parametrizations.orthogonal`, Adam at this rate stalls short of the subspace,
    # and a step takes 3 times as long at size 128, and 30 times at 1,024.
    free = (torch.randn(size, rank, generator=torch.Generator().manual_seed(seed)) / size**0.5).requires_grad_()
    optimizer = torch.optim.Adam([free], lr=lr)
    for base, source in progress(chain([first], pairs), "Learning the subspace"):
        outputs = swap_subspace(model, name, base, source, torch.linalg.qr(free).Q, position)
        targets = source.targets[:, position].to(outputs.device)
        own_loss = F.cross_entropy if targets.ndim == 1 else F.mse_loss
        value = loss(outputs, source) if loss else own_loss(point_predictions(model, outputs), targets)
        (free.grad,) = torch.autograd.grad(value, free)
        optimizer.step()
    return torch.linalg.qr(free.detach()).Q


def _activation_at(model: nn.Module, name: str, batch: Batch, position: int) -> Tensor:
    found = capture(model, batch, name, [position])
    if name not in found:
        raise UsageError(f"A subspace lies in one activation, such as 0.state, not {name}.")
    return found[name].flatten(1)
