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

A model with a state for each coordinate has that axis after the token. A `HookPoint` in a mixer adds a name. One
that is elsewhere counts its own layers: the third pass through a point called `state` is `2.state`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

import icl_lightning as icl
from icl_lightning.config.merge import as_list
from icl_lightning.core.contracts import Batch, call
from icl_lightning.core.passes import evaluating
from icl_lightning.core.progress import progress
from icl_lightning.errors import UsageError, check_range, suggest
from icl_lightning.nn.blocks import Block
from icl_lightning.nn.hooks import HookPoint

_NUMBERS_AT_ONCE = 2**27  # In all the activations of one pass.

Visitor = Callable[[str, Tensor], Tensor]
"""Sees each activation with its name, and returns the one to go on with."""


def visit(model: nn.Module, batch: Batch, visitor: Visitor, patterns: bool = False) -> Tensor:
    """Run the model as evaluation does. Attention weights are shown only if asked for, since they cost memory."""
    with evaluating(model, batch) as moved, ExitStack() as undo:
        if own := getattr(model, "visit_activations", None):  # A model can name its activations itself.
            return visitor("output", own(moved, visitor))
        if isinstance(model, nn.Module):
            _add_hooks(model, moved, visitor, patterns, undo)
        return visitor("output", call(model, moved))


def _add_hooks(model: nn.Module, batch: Batch, visitor: Visitor, patterns: bool, undo: ExitStack) -> None:
    layer = before_coda = -1
    passes: Any = defaultdict(count)
    coda = list(getattr(getattr(model, "coda", None), "blocks", ()))

    def show(kind: str, activation: Tensor, in_block: bool = True) -> Tensor:
        if batch.queries is not None:
            raise UsageError("Activations have one name each, but shifted queries take many passes. Use plain prompts.")
        if len(activation) != len(batch.inputs):
            raise UsageError("These examples stop at different loops. Set model.halting to a FixedHalting.")
        return visitor(f"{layer if in_block else next(passes[kind])}.{kind}", activation)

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

    blocks: Any = {block: (block.attention, block.mlp) for block in model.modules() if isinstance(block, Block)}
    for adapter in icl.adapters().values():
        blocks |= undo.enter_context(adapter.blocks_in(model))
    points = {point: (path.rpartition(".")[2], False) for path, point in model.named_modules()}
    for block, (mixer, mlp) in blocks.items():
        undo.enter_context(block.register_forward_pre_hook(enter))
        heads, out = getattr(mixer, "heads", 1), getattr(mixer, "out", None)  # An LSTM counts as one head.
        if isinstance(out, nn.Module) and isinstance(heads, int):
            undo.enter_context(out.register_forward_pre_hook(partial(before_projection, heads)))
        for kind, part in (("attention", mixer), ("mlp", mlp), ("state", block)):
            if part is not None:
                undo.enter_context(part.register_forward_hook(partial(after, kind)))
        points |= {point: (path, True) for path, point in mixer.named_modules()}
    for point, (kind, in_block) in points.items():
        if isinstance(point, HookPoint) and (patterns or kind != "pattern"):
            point.visitor = partial(show, kind, in_block=in_block)
            undo.callback(setattr, point, "visitor", None)
    undo.enter_context(torch.compiler.set_stance("force_eager"))  # Compiled code would skip the hooks.


@torch.no_grad()
def capture(
    model: nn.Module, batch: Batch, names: str | Iterable[str] = "*", positions: list[int] | None = None
) -> dict[str, Tensor]:
    """Activations by name, in the order in which they are computed. A name may hold wildcards, as in `*.heads`.

    With `positions`, each is (example, position, ...): only the tokens that make those predictions are kept.
    """
    wanted = as_list(names)
    found, seen = {}, []

    def keep(name: str, activation: Tensor) -> Tensor:
        seen.append(name)
        if any(fnmatchcase(name, each) for each in wanted):
            found[name] = activation[tokens_at(model, batch, name, activation, positions) if positions else ...]
        return activation

    visit(model, batch, keep, patterns=any(fnmatchcase("pattern", each.rpartition(".")[2]) for each in wanted))
    if seen == ["output"]:
        raise UsageError(f"{type(model).__name__} has no named activations. Pass them through a HookPoint.")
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
    """A looped model has thousands of names, so this does not list them."""
    for name in missing:
        kinds = ", ".join(dict.fromkeys(known.rpartition(".")[2] for known in seen))
        advice = f"Its kinds of activation are: {kinds}." if "*" in name else suggest(name, seen)
        raise UsageError(f"The model has no activation '{name}'. {advice}")


def tokens_at(model: nn.Module, batch: Batch, name: str, activation: Tensor, positions: list[int]) -> Any:
    """An index into an activation, for the tokens (example, position) that make these positions' predictions.

    They are evenly spaced, as in interleaved prompts, unless the model's `forward` has set `answer_tokens`.
    """
    if name.endswith(".pattern"):
        raise UsageError(f"This needs an activation with a vector for each token, such as 0.state, not {name}.")
    examples, length = batch.scored.shape
    check_range("position", positions[0], -length, length - 1)
    tokens = (torch.arange(length) * (activation.shape[1] - 1) // max(length - 1, 1)).expand(examples, -1)
    if name != "output":
        tokens = getattr(model, "answer_tokens", tokens)
    return torch.arange(examples)[:, None], tokens[:, positions]


def examples_at_once(model: nn.Module, batch: Batch) -> int:
    """How many examples like these a pass can take, if it keeps all activations but one layer's attention weights."""
    kept = capture(model, batch.select(slice(1)), "*[!n]").values()  # No name that ends as `pattern` does.
    return 1 + _NUMBERS_AT_ONCE // sum(map(torch.numel, kept), 8 * batch.scored.shape[1] ** 2)


def in_parts(work: Callable[..., dict[str, Tensor]], model: nn.Module, *batches: Batch) -> dict[str, Tensor]:
    """`work(model, *batches)` on a few examples at a time, so that memory does not grow with their number."""
    examples, whole = len(batches[0].inputs), {}
    for part in progress(torch.arange(examples).split(examples_at_once(model, batches[0]))):
        for name, found in work(model, *(batch.select(part) for batch in batches)).items():
            if name not in whole:  # Many small parts, joined at the end, would fragment the heap by gigabytes.
                whole[name] = found.new_zeros(examples, *found.shape[1:])
            whole[name][part] = found
    return whole


def check_pair(first: Batch, second: Batch) -> None:
    """Refuse batches between which activations cannot be moved."""
    if first.inputs.shape != second.inputs.shape:
        shapes = " and ".join(str(tuple(each.inputs.shape)) for each in (first, second))
        raise UsageError(f"The two batches must have inputs of one shape, but have {shapes}.")
