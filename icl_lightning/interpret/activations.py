"""Reading and replacing what a model computes, by name.

Layers count from 0 in the order in which they run, so the second loop of a two-block model holds layers 2 and 3.

    L.input      (example, token, width)            the residual stream before the layer
    L.queries    (example, token, head, channel)    after any rotation; likewise L.keys and L.values
    L.pattern    (example, head, token, key token)  the attention weights
    L.heads      (example, token, head, channel)    what each head brings, after its gate and before the projection
    L.attention  (example, token, width)            what the heads add to the stream
    L.mlp        (example, token, width)            what the MLP adds
    L.state      (example, token, width)            the residual stream after the layer
    output       (example, position, output)        the model's predictions or logits

A model with a state for each coordinate has that axis after the token. A `HookPoint` in a mixer adds a name.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from icl_lightning.core.contracts import Batch, call
from icl_lightning.core.passes import evaluating
from icl_lightning.errors import UsageError, check_range, suggest
from icl_lightning.nn.blocks import Block
from icl_lightning.nn.hooks import HookPoint

Visitor = Callable[[str, Tensor], Tensor]
"""Sees each activation with its name, and returns the one to go on with."""


def visit(model: nn.Module, batch: Batch, visitor: Visitor, patterns: bool = False) -> Tensor:
    """Run the model as evaluation does. Attention weights are shown only if asked for, since they cost memory."""
    with evaluating(model, batch) as moved:
        if own := getattr(model, "visit_activations", None):  # A model without blocks can name its activations itself.
            return visitor("output", own(moved, visitor))
        return _visit_blocks(model, moved, visitor, patterns)


def _visit_blocks(model: nn.Module, batch: Batch, visitor: Visitor, patterns: bool) -> Tensor:
    blocks = [module for module in model.modules() if isinstance(module, Block)] if isinstance(model, nn.Module) else []
    if not blocks:
        return visitor("output", call(model, batch))
    if batch.queries is not None:
        raise UsageError("Activations have one name each, but shifted queries take several passes. Use plain prompts.")
    layer = before_coda = -1
    coda = list(getattr(getattr(model, "coda", None), "blocks", ()))

    def show(kind: str, activation: Tensor) -> Tensor:
        if len(activation) != len(batch.inputs):
            raise UsageError("These examples stop at different loops. Set model.halting to a FixedHalting.")
        return visitor(f"{layer}.{kind}", activation)

    def enter(block: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        nonlocal layer, before_coda
        # A coda runs after every loop, for the halting rule. The next loop takes its numbers again.
        before_coda += block not in coda
        layer = layer + 1 if block in coda else before_coda
        return show("input", arguments[0]), *arguments[1:]

    def before_projection(heads: int, _: nn.Module, arguments: tuple[Any, ...]) -> Tensor:
        return show("heads", arguments[0].unflatten(-1, (heads, -1))).flatten(-2)

    def after(kind: str, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        return show(kind, output)

    with ExitStack() as undo:
        for block in blocks:
            mixer: Any = block.attention
            undo.enter_context(block.register_forward_pre_hook(enter))
            heads = getattr(mixer, "heads", 1)  # An LSTM counts as one head.
            if isinstance(getattr(mixer, "out", None), nn.Module) and isinstance(heads, int):
                undo.enter_context(mixer.out.register_forward_pre_hook(partial(before_projection, heads)))
            for kind, part in (("attention", mixer), ("mlp", block.mlp), ("state", block)):
                if part is not None:
                    undo.enter_context(part.register_forward_hook(partial(after, kind)))
            for name, point in mixer.named_modules():
                if isinstance(point, HookPoint) and (patterns or name != "pattern"):
                    point.visitor = partial(show, name)
                    undo.callback(setattr, point, "visitor", None)
        undo.enter_context(torch.compiler.set_stance("force_eager"))  # Compiled code would skip the hooks.
        return visitor("output", model(batch))


@torch.no_grad()
def capture(model: nn.Module, batch: Batch, names: str | Iterable[str] = "*") -> dict[str, Tensor]:
    """Activations by name, in the order in which they are computed. A name may hold wildcards, as in `*.heads`."""
    wanted = [names] if isinstance(names, str) else list(names)
    found, seen = {}, []

    def keep(name: str, activation: Tensor) -> Tensor:
        seen.append(name)
        if any(fnmatchcase(name, each) for each in wanted):
            found[name] = activation
        return activation

    visit(model, batch, keep, patterns=any(fnmatchcase("pattern", each.rpartition(".")[2]) for each in wanted))
    if seen == ["output"]:
        raise UsageError(f"{type(model).__name__} has none of this package's blocks, so it has no named activations.")
    _check_names([each for each in wanted if not any(fnmatchcase(name, each) for name in found)], seen)
    return found


def patch(model: nn.Module, batch: Batch, changes: Mapping[str, Tensor | Callable[[Tensor], Tensor]]) -> Tensor:
    """The model's output with some activations replaced, each by a tensor or by a function of it. Gradients flow."""
    seen = []

    def replace(name: str, activation: Tensor) -> Tensor:
        seen.append(name)
        change = changes.get(name, activation)
        new = change if isinstance(change, Tensor) else change(activation.clone())
        if not isinstance(new, Tensor) or new.shape != activation.shape:
            given = tuple(new.shape) if isinstance(new, Tensor) else new
            raise UsageError(f"The patch for {name} must have shape {tuple(activation.shape)}, but is {given}.")
        return new.to(activation)

    output = visit(model, batch, replace, patterns=any(name.endswith(".pattern") for name in changes))
    _check_names([name for name in changes if name not in seen], seen)
    return output


def _check_names(missing: list[str], seen: list[str]) -> None:
    if missing:
        raise UsageError(f"The model has no activation '{missing[0]}'. {suggest(missing[0], seen)}")


def token_at(position: int, batch: Batch, activation: Tensor) -> int:
    """The token that makes a position's prediction. Interleaved prompts have more tokens than positions."""
    positions = batch.inputs.shape[1]
    check_range("position", position, -positions, positions - 1)
    return position % positions * (activation.shape[1] - 1) // max(positions - 1, 1)


def check_pair(first: Batch, second: Batch) -> None:
    """Refuse batches between which activations cannot be moved."""
    if first.inputs.shape != second.inputs.shape:
        shapes = " and ".join(str(tuple(each.inputs.shape)) for each in (first, second))
        raise UsageError(f"The two batches must have inputs of one shape, but have {shapes}.")
