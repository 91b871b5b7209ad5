"""Reading an algorithm out of a trained `CompletionTransformer`, by simplifying its weights step by step.

    sparse      entries of W_QK and W_VP under 1.5 times their mean magnitude become 0
    quantized   what is left is clustered: W_QK into two values, W_VP into three, one of them 0
    structured  W_QK = diag(a1 I, 0) and W_VP = diag(a2 I, a3 I), if that is what the quantized weights look like
    law         -a1 a2 = eta / N and -a1 a3 = gamma / N in all layers, where N is the batch's largest |A|^2

The last is EAGLE. A sketched layer is simplified in the bases where it would be diagonal: it has S S^T and T T^T in
place of I on the columns of A. The published rule has T = S.
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from typing import Any

import torch
import torch.nn.functional as F
from einops import einsum, rearrange, reduce, repeat
from torch import Tensor

from icl_lightning import Batch, Model, Row, Task, UsageError, check_range
from icl_lightning.families.completion.model import CompletionTransformer, Products, Sketches
from icl_lightning.families.completion.task import explodes

MAX_PROMPTS = 65_536
MIN_MATCH = 0.8
_THRESHOLD = 1.5
_K_MEANS_STEPS = 20


@dataclass(frozen=True, kw_only=True)
class LayerRule:
    """One layer's constants. With several machines, each is the mean over the heads that follow the rule.

    Attributes:
        heads: How many heads follow the rule. In the structured weights, the others are switched off.
        a1: The diagonal of W_QK, made positive. Only its products with the other two matter.
        a2: The diagonal of W_VP on A and B. None in the last layer, where it reaches no prediction.
        a3: The diagonal of W_VP on C and D.
        norm: N, the largest |A|^2 that the layer meets in the batch.
        eta: -a1 a2 N.
        gamma: -a1 a3 N.
        structured_distance: The mean squared difference between the model's state and that of these constants.
        law_distance: The same for the rule itself, which has one eta and one gamma for all layers.
        overlap: With a sketch of rank r, |S^T T|_F^2 / r: 1 if the layer changes the columns that it attends on.
    """

    heads: int
    a1: float
    a2: float | None
    a3: float
    norm: float
    eta: float | None
    gamma: float
    structured_distance: float
    law_distance: float
    overlap: float | None


@dataclass(frozen=True, kw_only=True)
class Extraction:
    """What was found in a model's weights.

    Attributes:
        found: Whether most heads of every layer follow EAGLE, and the structured weights still predict: better than
            zero does, or within twice the model's error. If not, there are no `layers`, `eta` or `gamma`.
        matches: For each layer, the share of the quantized weights' squares that the structure explains, in the
            block where that is least. With several heads, it is their median.
        errors: The mean squared error on D of the `trained` weights, and after each simplification.
        layers: Each layer's constants.
        eta: The fitted step of A and B. None for a model of one layer.
        gamma: The fitted step of C and D.
        exploded: The prompts on which the model explodes. Every figure leaves them out, since one would decide it.
    """

    found: bool
    matches: list[float]
    errors: dict[str, float]
    layers: list[LayerRule]
    eta: float | None = None
    gamma: float | None = None
    exploded: int = 0

    def rows(self) -> list[Row]:
        """As rows of `results.csv`, with the layer as `x`."""
        found: list[tuple[str, str, int | None, float | None]] = [("model", "found", None, int(self.found))]
        found += [("model", "exploded", None, self.exploded)]
        found += [(stage, "error", None, error) for stage, error in self.errors.items()]
        found += [("law", "fitted_eta", None, self.eta), ("law", "fitted_gamma", None, self.gamma)]
        found += [("model", "match", number, match) for number, match in enumerate(self.matches, start=1)]
        for number, layer in enumerate(self.layers, start=1):
            found += [("model", name, number, value) for name, value in asdict(layer).items()]
        return [
            Row("extraction", predictor, metric, x, value) for predictor, metric, x, value in found if value is not None
        ]


@torch.no_grad()
def extract_rule(model: Model, task: Task, *, examples: int = 1024) -> Extraction:
    """Look for EAGLE in the weights. Errors, norms and distances are for one batch of so many test prompts."""
    if not isinstance(model, CompletionTransformer):
        raise UsageError(f"A rule can be read only from a CompletionTransformer, but this is a {type(model).__name__}.")
    check_range("examples", examples, 1, MAX_PROMPTS)
    fields = zip(*((part.inputs, part.targets, part.scored) for part in task.held_out("test", examples)), strict=True)
    inputs, targets, scored = (torch.cat(field).to(model.device) for field in fields)
    batch = _without_explosions(model, Batch(inputs.to(model.reads), targets, scored))
    exploded = examples - len(batch.inputs)

    def error(weights: Iterable[Products]) -> float:
        *_, state = model.states(batch, weights)
        return float(model.loss(model.read_out(state), batch))

    trained, bases = effective_weights(model)
    sparse = _sparsified(model, trained)
    quantized = [Products(_quantized(query_key, 1), _quantized(value, 2)) for query_key, value in sparse]
    stages = {"trained": trained, "sparse": sparse, "quantized": quantized}
    errors = {name: error(map(_out_of_basis, weights, bases)) for name, weights in stages.items()}

    _, shares = _fit_structure(model, quantized)
    shares[-1, 1] = 1  # What the last layer does to A and B reaches no prediction.
    by_head = shares.amin(dim=1)
    matches = by_head.median(dim=1).values.tolist()
    # The constants come from the trained weights, since clustering may merge an a2 and an a3 that are close.
    constants, _ = _fit_structure(model, trained)
    a1, a2, a3 = constants.unbind(dim=1)  # Each (layer, head).
    # With the other sign, the same structure would be no step towards the answer.
    follows = (by_head >= MIN_MATCH) & (a1 * a3 < 0)
    follows[:-1] &= (a1 * a2 < 0)[:-1]
    heads = follows.sum(dim=1)
    if not (2 * heads > model.machines).all():
        return Extraction(found=False, matches=matches, errors=errors, layers=[], exploded=exploded)
    constants = constants * follows.unsqueeze(1)  # The other heads are switched off.

    def mean(values: Tensor) -> Tensor:
        return (values * follows).sum(dim=1) / heads

    sketches = [Sketches(*(basis[: model.columns, : model.sketch] for basis in pair if model.sketch)) for pair in bases]
    structured = [
        model.rule_factors(pair, *steps).multiplied(model.reads)
        for pair, steps in zip(sketches, constants, strict=True)
    ]
    errors["structured"] = error(structured)
    if not errors["structured"] <= max(2 * errors["trained"], float(model.loss(0 * batch.targets, batch))):
        return Extraction(found=False, matches=matches, errors=errors, layers=[], exploded=exploded)
    entering = zip([batch.inputs, *model.states(batch, structured[:-1])], sketches, strict=True)
    norms = torch.stack([model.largest_norms(state, batch, pair.keys) for state, pair in entering])
    etas, gammas = mean(-a1 * a2 * norms), mean(-a1 * a3 * norms)
    # The least-squares fit of log(-a1 a2) = log(eta) - log(N).
    eta, gamma = float(etas[:-1].log().mean().exp()) if len(etas) > 1 else None, float(gammas.log().mean().exp())
    law = [factors.multiplied(model.reads) for factors in model.rule_layers(batch, eta or 0.0, gamma, sketches)]
    errors["law"] = error(law)

    columns: dict[str, Any] = {"heads": heads, "a1": mean(a1), "a2": mean(a2), "a3": mean(a3), "norm": mean(norms)}
    columns |= {"eta": etas, "gamma": gammas, "structured_distance": _distances(model, batch, structured)}
    columns |= {"law_distance": _distances(model, batch, law)}
    layers = [
        LayerRule(**{name: column[index].item() for name, column in columns.items()}, overlap=_overlap(*pair))
        for index, pair in enumerate(sketches)
    ]
    layers[-1] = replace(layers[-1], a2=None, eta=None, overlap=None)
    return Extraction(
        found=True, matches=matches, errors=errors, layers=layers, eta=eta, gamma=gamma, exploded=exploded
    )


def _without_explosions(model: CompletionTransformer, batch: Batch) -> Batch:
    """The prompts on which the model does not explode. If there are none, all of them."""
    *_, state = model.states(batch)
    bounded = ~explodes(model.read_out(state), batch)
    return batch.select(bounded) if bounded.any() else batch


def _overlap(s: Tensor | None, t: Tensor | None) -> float | None:
    return None if s is None or t is None else float((s.mT @ t).square().sum() / s.shape[-1])


def _distances(model: CompletionTransformer, batch: Batch, weights: list[Products]) -> Tensor:
    """After the last layer only C and D are compared, since training leaves what it does to A and B open."""
    differences = [own - other for own, other in zip(model.states(batch), model.states(batch, weights), strict=True)]
    differences[-1] = model.read_out(differences[-1])
    return torch.stack([difference.square().mean() for difference in differences])


@torch.no_grad()
def effective_weights(model: CompletionTransformer) -> tuple[list[Products], list[Products]]:
    """The products without the freedom that changes no prediction, and the basis (column, column) of each.

    Each head's W_QK gets a positive trace. The last layer writes only the mean over the copies of C and D.
    In a sketched layer, the basis makes the block on A and B as diagonal as it can be.
    """
    weights, columns = model.products(), model.columns
    if not all(matrix.isfinite().all() for layer in weights for matrix in layer):
        raise UsageError("The model has diverged: its weights are not finite.")
    last = weights[-1].value_projection
    last[..., :columns] = 0
    mean = reduce(last[..., columns:], "... (copy column) -> ... column", "mean", copy=model.machines)
    last[..., columns:] = repeat(mean, "... column -> ... (copy column)", copy=model.machines)

    layers, bases = [], []
    for query_key, value_projection in weights:
        sign = torch.where(einsum(query_key, "head column column -> head") < 0, -1, 1).view(-1, 1, 1)
        matrices = sign * query_key, sign * value_projection
        bases.append(Products(*(_basis(model, matrix[0]) for matrix in matrices)))
        in_basis = (basis.mT @ matrix @ basis for matrix, basis in zip(matrices, bases[-1], strict=True))
        layers.append(Products(*in_basis))
    return layers, bases


def _basis(model: CompletionTransformer, matrix: Tensor) -> Tensor:
    basis, n = torch.eye(len(matrix)).to(matrix), model.columns
    if model.sketch:
        values, vectors = torch.linalg.eigh(matrix[:n, :n] + matrix[:n, :n].mT)
        basis[:n, :n] = vectors[:, values.abs().argsort(descending=True)]
    return basis


def _out_of_basis(layer: Products, bases: Products) -> Products:
    """The products as they act on the state."""
    return Products(*(basis @ matrix @ basis.mT for matrix, basis in zip(layer, bases, strict=True)))


def _sparsified(model: CompletionTransformer, weights: list[Products]) -> list[Products]:
    """Without the small entries. A head's mean magnitude is over the entries that can differ from 0, and matter."""

    def sparsify(matrices: Tensor, live: Tensor) -> Tensor:
        mean = matrices.abs().sum(dim=(1, 2), keepdim=True) / live.sum(dim=(1, 2), keepdim=True)
        return matrices * (matrices.abs() >= _THRESHOLD * mean)

    read = model.reads.any(dim=1).unsqueeze(-1)
    column = torch.arange(read.shape[1], device=read.device)
    first_written = [0] * (len(weights) - 1) + [model.columns]
    return [
        Products(sparsify(layer.query_key, read & read.mT), sparsify(layer.value_projection, read & (column >= first)))
        for layer, first in zip(weights, first_written, strict=True)
    ]


def _quantized(matrices: Tensor, values: int) -> Tensor:
    """With 0 and so many other values in each head. From one start alone, a stray entry could take a centre."""
    tries = torch.stack([_k_means(matrices, starts) for starts in combinations((0.0, 0.5, 1.0), values)])
    best = reduce((tries - matrices).square(), "start head row column -> start head", "sum").argmin(dim=0)
    return tries[best, torch.arange(len(matrices), device=best.device)]


def _k_means(matrices: Tensor, quantiles: tuple[float, ...]) -> Tensor:
    """Each head's entries, moved to their centres. One is held at 0; the rest start at quantiles of what is not 0."""
    entries = rearrange(matrices, "head row column -> head (row column) 1")
    starts = entries.where(entries != 0, torch.nan).nanquantile(torch.tensor(quantiles).to(entries), dim=1)
    centres = rearrange(starts.nan_to_num(), "centre head 1 -> head 1 centre")
    for _ in range(_K_MEANS_STEPS):
        nearest = (entries - F.pad(centres, (1, 0))).abs().argmin(dim=-1)
        members = F.one_hot(nearest, len(quantiles) + 1)[..., 1:]
        centres = (members * entries).sum(dim=1, keepdim=True) / members.sum(dim=1, keepdim=True).clamp(min=1)
    return (members * centres).sum(dim=-1).view_as(matrices)


def _fit_structure(model: CompletionTransformer, weights: list[Products]) -> tuple[Tensor, Tensor]:
    """The least-squares a1, a2 and a3, and the share of its block's squares that each explains: (layer, 3, head).

    The blocks are W_QK and the two sides of W_VP. They are fitted apart, so that a large a3 cannot hide a poor a2.
    """
    one = torch.ones(model.machines).to(model.reads)
    sketch = torch.eye(model.columns, model.sketch).to(one) if model.sketch else None
    rule = model.rule_factors(Sketches(sketch, sketch), one, one, one).multiplied(model.reads)
    on_left = torch.arange(model.reads.shape[-1], device=one.device) < model.columns
    layers = torch.stack([torch.stack([qk, vp * on_left, vp * ~on_left]) for qk, vp in [rule, *weights]])
    pattern, blocks = layers[0], layers[1:]
    overlap, pattern_squares, squares = (x.sum(dim=(-2, -1)) for x in (blocks * pattern, pattern**2, blocks**2))
    return overlap / pattern_squares, (overlap**2 / (squares * pattern_squares)).nan_to_num()
