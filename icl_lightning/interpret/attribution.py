"""Which heads make a prediction: by intervention, and by what each writes towards the output.

A head's indirect effect asks whether its output alone, moved into a run on other inputs, brings the answer with it.
Its direct attribution is what it adds to the logits along the residual stream, past all later layers.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from einops import einsum
from torch import Tensor, nn

from icl_lightning.core.contracts import Batch
from icl_lightning.errors import UsageError, check_range
from icl_lightning.interpret.activations import capture, check_pair, patch, token_at, visit
from icl_lightning.nn.blocks import Block, ScaleFree, Stack

_BY_HEAD = ("queries", "keys", "values", "heads")


@torch.no_grad()
def patch_heads(
    model: nn.Module, batch: Batch, source: Mapping[str, Tensor], chosen: Mapping[str, Tensor], position: int = -1
) -> Tensor:
    """The output (example, output) at a position where the chosen heads (example, head) are taken from `source`."""

    def splice(name: str, heads: Tensor) -> Tensor:
        token = token_at(position, batch, heads)
        taken = chosen[name].to(heads.device).view(len(heads), *[1] * (heads.ndim - 4), -1, 1)
        heads[:, token] = source[name][:, token].where(taken, heads[:, token])
        return heads

    return patch(model, batch, {name: partial(splice, name) for name in chosen})[:, position]


def closeness(outputs: Tensor, targets: Tensor) -> Tensor:
    """(example,): the probability of each class, or minus the squared error from each vector."""
    targets = targets.to(outputs.device)
    if targets.ndim == 1:
        return outputs.softmax(dim=-1).gather(1, targets[:, None])[:, 0]
    return -(outputs - targets).square().mean(dim=-1)


def indirect_effects(model: nn.Module, clean: Batch, corrupt: Batch, position: int = -1) -> dict[str, Tensor]:
    """For each `L.heads`, the effects (example, head) of moving one head's output from the clean run to the corrupt.

    The effect is the rise in the probability of the clean target or, in regression, the fall in the squared error.
    """
    check_pair(clean, corrupt)
    source = capture(model, clean._replace(seed=corrupt.seed), "*.heads")  # The same noise, so only inputs differ.
    before = closeness(patch_heads(model, corrupt, {}, {}, position), clean.targets[:, position])
    effects = {}
    for name, heads in source.items():
        alone = torch.eye(heads.shape[-2], dtype=torch.bool)[:, None].expand(-1, len(heads), -1)
        outputs = [patch_heads(model, corrupt, source, {name: chosen}, position) for chosen in alone]
        effects[name] = torch.stack([closeness(each, clean.targets[:, position]) - before for each in outputs], dim=1)
    return effects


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
    own = capture(model, clean, ["*.heads", "*.attention", receiver])
    source = capture(model, corrupt._replace(seed=clean.seed), "*.heads")  # The same noise, so only inputs differ.
    if receiver not in own or (head is not None and not receiver.endswith(_BY_HEAD)):
        raise UsageError(f"The receiver must be one activation and, with a head, end in one of {', '.join(_BY_HEAD)}.")
    if head is not None:
        check_range("head", head, 0, own[receiver].shape[-2] - 1)
    earlier = list(own)[: list(own).index(receiver)]
    frozen = {name: own[name] for name in earlier if name.endswith(".attention")}

    def score(changes: Mapping[str, Any]) -> Tensor:
        return closeness(patch(model, clean, changes)[:, position], clean.targets[:, position])

    def effect(sender: str, sent: Tensor) -> Tensor:
        arrived = torch.empty_like(own[receiver])
        others = {name: each for name, each in frozen.items() if name != sender.replace("heads", "attention")}
        score({**others, sender: sent, receiver: arrived.copy_})
        return before - score({receiver: arrived if head is None else _with_head(own[receiver], arrived, head)})

    before, effects = score({}), {}
    for name in (name for name in earlier if name in source):
        sent = (_with_head(own[name], source[name], index) for index in range(own[name].shape[-2]))
        effects[name] = torch.stack([effect(name, each) for each in sent], dim=1)
    return effects


def _with_head(heads: Tensor, other: Tensor, index: int) -> Tensor:
    return heads.select_scatter(other.select(-2, index), -2, index)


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
        return activation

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
    output = output[:, token_at(position, batch, output)]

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
