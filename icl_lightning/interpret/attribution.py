"""Which heads make a prediction: by intervention, and by what each writes towards the output.

A head's indirect effect asks whether its output alone, moved into a run on other inputs, brings the answer with it.
Its direct attribution is what it adds to the logits along the residual stream, past all later layers.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from einops import einsum
from torch import Tensor, nn

from icl_lightning.core.contracts import Batch
from icl_lightning.core.passes import teacher_forced
from icl_lightning.core.progress import progress
from icl_lightning.errors import UsageError, check_range
from icl_lightning.interpret.activations import (
    capture,
    check_pair,
    examples_at_once,
    in_parts,
    patch,
    tokens_at,
    visit,
)
from icl_lightning.nn.blocks import Block, ScaleFree, Stack

Heads = Mapping[str, Tensor]
"""A tensor for each `L.heads`."""

_BY_HEAD = ("queries", "keys", "values", "heads")


@torch.no_grad()
def patch_heads(model: nn.Module, batch: Batch, source: Heads, chosen: Heads, position: int = -1) -> Tensor:
    """The output (example, output) at a position where the chosen heads (example, head) are taken from `source`.

    That was captured at all tokens, or at this position alone.
    """

    def splice(name: str, heads: Tensor) -> Tensor:
        tokens = tokens_at(model, batch, name, heads, [position])
        heads[tokens] = _where(chosen[name], source[name].expand_as(heads)[tokens], heads[tokens])
        return heads

    return patch(model, batch, {name: partial(splice, name) for name in chosen})[:, position]


def _where(chosen: Tensor, source: Tensor, heads: Tensor) -> Tensor:
    """Heads (example, ..., head, channel), with the chosen ones (example, head) from the source."""
    return source.where(chosen.to(heads.device).view(len(heads), *[1] * (heads.ndim - 3), -1, 1), heads)


def _closeness(model: nn.Module, outputs: Tensor, targets: Tensor) -> Tensor:
    """(example,): the probability of each class, or minus the squared error from each vector."""
    targets = targets.to(outputs.device)
    if targets.ndim == 1:
        return outputs.softmax(dim=-1).gather(1, targets[:, None])[:, 0]
    return -(point_predictions(model, outputs) - targets).square().mean(dim=-1)


def point_predictions(model: Any, outputs: Tensor) -> Tensor:
    """Without any further outputs that the task's loss needs. A plain module has no spec, and so none of those."""
    return model.spec.point(outputs) if hasattr(model, "spec") else outputs


def _head_by_head(
    model: nn.Module, batch: Batch, heads: Heads, run: Callable[[Tensor, Heads], Tensor], targets: Tensor
) -> dict[str, Tensor]:
    """The rise in closeness to the targets (example, head) when each head alone is chosen.

    One pass holds several copies of the examples, each with another head. `run` gets the example in each row and the
    chosen heads (row, head), and returns the outputs (row, output).
    """
    sizes = [layer.shape[-2] for layer in heads.values()]
    examples, total = len(targets), sum(sizes)
    # Each copy would get other noise than the source had.
    is_quiet = teacher_forced(model, batch).equal(teacher_forced(model, batch._replace(seed=batch.seed + 1)))
    # The pass that chooses no head is as large as the others, so there are to be several of those.
    copies = min(examples_at_once(model, batch) // examples, total // 8) * is_quiet or 1
    copy, rows = torch.cartesian_prod(torch.arange(copies), torch.arange(examples)).T

    def closeness(first: int) -> Tensor:
        chosen = (first + copy[:, None] == torch.arange(total)).split(sizes, dim=1)
        return _closeness(model, run(rows, dict(zip(heads, chosen, strict=True))), targets[rows]).view(copies, -1)

    before = closeness(total)
    effects = torch.cat([closeness(first) - before for first in progress(range(0, total, copies))])
    return dict(zip(heads, effects[:total].T.split(sizes, dim=1), strict=True))


def indirect_effects(model: nn.Module, clean: Batch, corrupt: Batch, position: int = -1) -> dict[str, Tensor]:
    """For each `L.heads`, the effects (example, head) of moving one head's output from the clean run to the corrupt.

    The effect is the rise in the probability of the clean target or, in regression, the fall in the squared error.
    """

    def effects(model: nn.Module, clean: Batch, corrupt: Batch) -> dict[str, Tensor]:
        source = capture(model, clean, "*.heads", [position])

        def run(rows: Tensor, chosen: Heads) -> Tensor:
            return patch_heads(
                model, corrupt.select(rows), {key: source[key][rows] for key in chosen}, chosen, position
            )

        return _head_by_head(model, corrupt, source, run, clean.targets[:, position])

    check_pair(clean, corrupt)
    return in_parts(effects, model, clean._replace(seed=corrupt.seed), corrupt)  # The same noise: only inputs differ.


@torch.no_grad()
def path_effects(
    model: nn.Module, clean: Batch, corrupt: Batch, receiver: str, *, head: int | None = None, position: int = -1
) -> dict[str, Tensor]:
    """Path patching (Wang et al., 2023): for each `L.heads` before the receiver, the effects (example, head).

    One head's output is taken from the corrupt run, while all other heads keep their clean outputs. MLPs follow.
    Only what that does to the receiver, such as `1.keys` or `output`, then goes into the clean run: all of it, or one
    `head`. The effect is the fall in the probability of the clean target or, in regression, the rise in the error.
    """
    check_pair(clean, corrupt)
    if "*" in receiver or (head is not None and not receiver.endswith(_BY_HEAD)):
        raise UsageError(f"The receiver must be one activation and, with a head, end in one of {', '.join(_BY_HEAD)}.")
    effects = partial(_path_effects, receiver=receiver, head=head, position=position)
    return in_parts(effects, model, clean, corrupt._replace(seed=clean.seed))  # The same noise: only inputs differ.


def _path_effects(
    model: nn.Module, clean: Batch, corrupt: Batch, receiver: str, head: int | None, position: int
) -> dict[str, Tensor]:
    targets, names = clean.targets[:, position], ["0.input", "*.heads", "*.attention", receiver]
    alone = _position_alone(model, clean, names, position) if receiver == "output" else None
    kept, batch, position = (None, clean, position) if alone is None else ([position], alone, 0)
    own, source = capture(model, clean, names, kept), capture(model, corrupt, "*.heads", kept)
    earlier = list(own)[: list(own).index(receiver)]
    senders = {name: source[name] for name in earlier if name in source}
    frozen = [name for name in earlier if name.replace("attention", "heads") not in senders]
    if head is not None:
        check_range("head", head, 0, own[receiver].shape[-2] - 1)

    def run(rows: Tensor, chosen: Heads) -> Tensor:
        copies, arrived = batch.select(rows), own[receiver][rows]
        sent = {name: own[name][rows] for name in frozen}
        sent |= {name: _where(chosen[name], source[name][rows], own[name][rows]) for name in senders}
        outputs = patch(model, copies, {**_broadcast(sent), receiver: arrived.copy_})
        if head is not None:
            arrived = own[receiver][rows].select_scatter(arrived.select(-2, head), -2, head)
        return (outputs if receiver == "output" else patch(model, copies, {receiver: arrived}))[:, position]

    return {name: -rise for name, rise in _head_by_head(model, batch, senders, run, targets).items()} if senders else {}


def _position_alone(model: nn.Module, batch: Batch, names: list[str], position: int) -> Batch | None:
    """The batch cut down to one position, if the model gives the same output on that once attention is frozen.

    Most do, since nothing else passes between their tokens. Each head then costs one token, and not a sequence.
    """
    with suppress(Exception):  # A model need not be able to read so short an input.
        own = capture(model, batch, names, [position])
        alone = Batch(*(field[:, [position]] for field in batch[:3]), batch.loops)  # type: ignore[arg-type, call-arg]
        expected = own.pop("output")
        if torch.allclose(patch(model, alone, _broadcast(own)), expected, rtol=1e-4, atol=1e-5):
            return alone
    return None


def _broadcast(activations: Mapping[str, Tensor]) -> dict[str, Any]:
    """As patches. One token's activation stands for all the tokens that a position has."""
    return {name: activation.expand_as for name, activation in activations.items()}


@torch.enable_grad()
def logit_attribution(model: nn.Module, batch: Batch, position: int = -1) -> dict[str, Tensor]:
    """Parts that sum to a position's output: `L.heads` (example, head, output), `L.mlp` and `rest` (example, output).

    The rest comes from the embedding and the biases. The norms on the residual stream keep the scale that they have in
    this run. The output is then linear in each part, so a part's share is its value times the gradient.
    """
    parts = {}

    def cut(name: str, activation: Tensor) -> Tensor:
        if name.endswith((".heads", ".mlp")):
            parts[name] = activation = activation.detach().requires_grad_()
        return activation.detach() if name.endswith(".final_scale") else activation

    with ExitStack() as undo:
        norms = [each.norm for each in model.modules() if isinstance(each, Stack)]
        for block in (each for each in model.modules() if isinstance(each, Block) and each.post_norm):
            norms += [block.attention_norm, block.mlp_norm]
        for norm in norms:
            if isinstance(norm, nn.LayerNorm | nn.RMSNorm):
                undo.enter_context(norm.register_forward_hook(_with_fixed_scale))
        for size in (each.size for each in model.modules() if isinstance(each, ScaleFree)):
            undo.enter_context(size.register_forward_hook(lambda _, __, output: output.detach()))
        output = visit(model, batch, cut)
    output = output[tokens_at(model, batch, "output", output, [position])][:, 0]

    columns: dict[str, list[Tensor]] = {name: [] for name in parts}
    for column in output.sum(dim=0):
        gradients = torch.autograd.grad(column, list(parts.values()), retain_graph=True, materialize_grads=True)
        for (name, part), gradient in zip(parts.items(), gradients, strict=True):
            pattern = "example ... head channel -> example head" if name.endswith("heads") else "example ... -> example"
            columns[name].append(einsum(part.detach() * gradient, pattern))
    shares = {name: torch.stack(each, dim=-1) for name, each in columns.items()}
    explained = sum(einsum(share, "example ... output -> example output") for share in shares.values())
    return {**shares, "rest": output.detach() - explained}


def _with_fixed_scale(norm: Any, arguments: tuple[Tensor], output: Tensor) -> Tensor:
    """The norm's own output, with the gradient that it would have if its divisor were a constant."""
    (hidden,) = arguments
    if isinstance(norm, nn.LayerNorm):
        hidden = hidden - hidden.mean(dim=-1, keepdim=True)
    mean_square = hidden.detach().square().mean(dim=-1, keepdim=True)
    linear = hidden * norm.weight * (mean_square + (norm.eps or torch.finfo(hidden.dtype).eps)).rsqrt()
    return output.detach() + (linear - linear.detach())
