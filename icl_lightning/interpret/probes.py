"""What the residual stream holds: as a linear probe reads it, and as the model's own read-out does."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icl_lightning.core.contracts import Batch
from icl_lightning.core.model import Model
from icl_lightning.core.passes import evaluating
from icl_lightning.core.progress import progress
from icl_lightning.core.randomness import generator
from icl_lightning.errors import UsageError, check_range
from icl_lightning.interpret.activations import capture, in_parts, patch

MAX_PROBE_NUMBERS = 2**29
_KEPT_NUMBERS = 2**26  # Of all the activations that `probe` reads.


class Probe(NamedTuple):
    """A held-out accuracy or, for floats, R squared. The control has had each example's labels given to another."""

    score: float
    control: float


def linear_probe(features: Tensor, labels: Tensor, scored: Tensor | None = None) -> Probe:
    """Fit logistic or ridge regression on a random three quarters of the examples, and score it on the others.

    Args:
        features: (example, position, ...). One probe serves all positions.
        labels: Classes (example, position), or floats (example, position, ...).
        scored: Booleans (example, position): where to look. By default, everywhere.
    """
    if features.ndim < 3 or labels.shape[: 2 if labels.is_floating_point() else None] != features.shape[:2]:
        shapes = f"{tuple(features.shape)} and {tuple(labels.shape)}"
        raise UsageError(f"Features and labels must both start with (example, position), but are {shapes}.")
    check_range("The number of examples", len(features), 8)
    features, labels = features.detach().flatten(2), labels.to(features.device)
    scored = features.new_ones(features.shape[:2], dtype=torch.bool) if scored is None else scored.to(features.device)
    order, others = (torch.randperm(len(labels), generator=generator(key)).to(features.device) for key in range(2))
    fitted = order < 0.75 * len(order)  # Examples may come sorted by their labels.
    # Whole examples change places, so the control keeps whatever the position alone gives away.
    control = _fit(features, labels[others], scored & scored[others], fitted)
    return Probe(_fit(features, labels, scored, fitted), control)


def _fit(features: Tensor, labels: Tensor, scored: Tensor, fitted: Tensor) -> float:
    fitted = fitted[:, None].expand_as(scored)[scored]
    if fitted.all() or not fitted.any():
        return float("nan")
    x, y = features[scored], labels[scored]
    guesses, y = fit_probe(x[fitted], y[fitted])(x[~fitted]), y[~fitted]
    if not y.is_floating_point():
        return float((guesses == y).double().mean())
    return float(1 - (guesses - y).square().sum() / (y - y.mean(dim=0)).square().sum())


def fit_probe(features: Tensor, labels: Tensor, penalty: float = 1e-4) -> Callable[[Tensor], Tensor]:
    """A function from features (row, feature) to labels: ridge regression for floats, and logistic for classes."""
    mean = features.double().mean(dim=0)
    scale = (features - mean).square().mean().sqrt().clamp(min=1e-12)  # One for all, so that no basis is favoured.

    def standard(features: Tensor) -> Tensor:
        return F.pad((features - mean) / scale, (0, 1), value=1)

    x = standard(features)
    penalties = F.pad(torch.full_like(mean, penalty), (0, 1))  # The constant is free.
    if labels.is_floating_point():
        gram, moments = x.T @ x + len(x) * penalties.diag(), torch.tensordot(x.T, labels.double(), dims=1)
        weights = torch.tensordot(torch.linalg.inv(gram), moments, dims=1)
        return lambda features: torch.tensordot(standard(features), weights, dims=1)
    classes, indices = labels.unique(return_inverse=True)
    check_range("The labels times their classes", len(x) * len(classes), 1, MAX_PROBE_NUMBERS)
    weights = _logistic(x.float(), indices, len(classes), penalties.float())
    return lambda features: classes[(standard(features).float() @ weights).argmax(dim=-1)]


@torch.enable_grad()
def _logistic(x: Tensor, y: Tensor, classes: int, penalties: Tensor) -> Tensor:
    weights = x.new_zeros(x.shape[1], classes, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=200, history_size=10, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        logits = (weights.T @ x.T)[None]  # A softmax over a few classes is slow along the last axis.
        loss = F.cross_entropy(logits, y[None]) + (penalties @ weights.square()).sum() / 2
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    return weights.detach()


def probe(model: nn.Module, batch: Batch, labels: Tensor, names: str | Iterable[str] = "*.state") -> dict[str, Probe]:
    """A `linear_probe` of each activation for labels (example, position, ...), at the batch's scored positions.

    If those would hold over 67 million numbers in all, it reads a random few of the positions.
    """
    size = sum(map(torch.numel, capture(model, batch.select(slice(1)), names, [0]).values())) * len(batch.inputs)
    scored = batch.scored.any(dim=0).nonzero()[:, 0]
    positions = scored[torch.randperm(len(scored), generator=generator(0))[: 1 + _KEPT_NUMBERS // size].sort().values]
    found = in_parts(partial(capture, names=names, positions=positions.tolist()), model, batch)
    labels, scored = labels[:, positions], batch.scored[:, positions]
    return {name: linear_probe(features, labels, scored) for name, features in progress(found.items())}


@torch.no_grad()
def logit_lens(model: Model, batch: Batch) -> dict[str, Tensor]:
    """The outputs if each `L.state` went straight to the last norm and the read-out.

    A looped model also has its outputs after each loop, as `loop 1` and so on.
    """
    return in_parts(_lens, model, batch)


def _lens(model: Model, batch: Batch) -> dict[str, Tensor]:
    states = capture(model, batch, "*.state")
    if read := getattr(model, "outputs_from", None):  # A deep model can spare a pass for each layer.
        return {name: read(state, batch) for name, state in states.items()}
    with evaluating(model, batch) as moved:
        by_loop = {f"loop {loop}": outputs for loop, outputs in enumerate(model.outputs_by_loop(moved), start=1)}
    model = model.with_loops(1)  # The read-out is the same after any loop, and this is the cheapest.
    *_, last = capture(model, batch, "*.state")
    return {name: patch(model, batch, {last: state}) for name, state in states.items()} | by_loop
