"""What the residual stream holds: as a linear probe reads it, and as the model's own read-out does."""

from collections.abc import Iterable
from copy import deepcopy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icl_lightning.core.contracts import Batch
from icl_lightning.core.evaluation import evaluating
from icl_lightning.core.randomness import generator
from icl_lightning.errors import UsageError, check_range
from icl_lightning.interpret.activations import capture, patch, token_at
from icl_lightning.nn.loop.halting import FixedHalting
from icl_lightning.nn.loop.model import LoopedModel

MAX_PROBE_NUMBERS = 2**29
_PENALTY = 1e-4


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
    x, y = features[scored].double(), labels[scored]
    x = x - x[fitted].mean(dim=0)
    x = x / x[fitted].square().mean().sqrt().clamp(min=1e-12)  # One scale for all, so that no basis is favoured.
    if y.is_floating_point():
        y = y.double().reshape(len(y), -1)
        mean, own = y[fitted].mean(dim=0), x[fitted]
        gram = own.T @ own + _PENALTY * len(own) * torch.eye(x.shape[1], device=x.device)
        misses = x[~fitted] @ torch.linalg.solve(gram, own.T @ (y[fitted] - mean)) + mean - y[~fitted]
        return float(1 - misses.square().sum() / (y[~fitted] - y[~fitted].mean(dim=0)).square().sum())
    classes, y = y.unique(return_inverse=True)
    check_range("The labels times their classes", len(y) * len(classes), 1, MAX_PROBE_NUMBERS)
    x = F.pad(x, (0, 1), value=1).float()
    return float(((x[~fitted] @ _logistic(x[fitted], y[fitted], len(classes))).argmax(1) == y[~fitted]).double().mean())


@torch.enable_grad()
def _logistic(x: Tensor, y: Tensor, classes: int) -> Tensor:
    weights = x.new_zeros(x.shape[1], classes, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=200, history_size=10, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(x @ weights, y) + _PENALTY / 2 * weights[:-1].square().sum()
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    return weights.detach()


def probe(model: nn.Module, batch: Batch, labels: Tensor, names: str | Iterable[str] = "*.state") -> dict[str, Probe]:
    """A `linear_probe` of each activation for labels (example, position, ...), at the batch's scored positions."""
    found = {}
    for name, activation in capture(model, batch, names).items():
        if name.endswith(".pattern"):
            raise UsageError(f"A probe reads an activation with a vector for each token, such as 0.state, not {name}.")
        tokens = [token_at(position, batch, activation) for position in range(batch.inputs.shape[1])]
        found[name] = linear_probe(activation[:, tokens], labels, batch.scored)
    return found


@torch.no_grad()
def logit_lens(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """The outputs if each `L.state` went straight to the last norm and the read-out.

    A looped model also has its outputs after each loop, as `loop 1` and so on.
    """
    states = capture(model, batch, "*.state")
    by_loop, last = {}, [*states][-1]
    if isinstance(model, LoopedModel):
        model = deepcopy(model)
        with evaluating(model, batch) as moved:
            loops = model.loop(moved.inputs).states(model.halting, moved.loops)
            by_loop = {f"loop {state.loop}": state.outputs for _, state, _ in loops}
        model.halting = FixedHalting(1)  # The read-out is the same after any loop, and this is the cheapest.
        *_, last = capture(model, batch, "*.state")
    return {name: patch(model, batch, {last: state}) for name, state in states.items()} | by_loop
