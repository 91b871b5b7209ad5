"""The control for any claim about some heads: as many others, chosen at random."""

from collections.abc import Mapping

import torch
from torch import Tensor


def beside_random_heads(
    best: Tensor, spared: Tensor, layers: Mapping[str, int], examples: int, rng: torch.Generator
) -> dict[str, dict[str, Tensor]]:
    """The `best heads` and as many `random heads`, each as booleans (example, head) for every layer's name.

    Args:
        best: Booleans over all heads, layer after layer.
        spared: Those that the control may not take, likewise. If that is all, there is no control.
        layers: The number of heads in each `L.heads`.
        examples: Each draws a control of its own.
        rng: For those draws.
    """
    ranks = (torch.rand(examples, len(best), generator=rng) + spared).argsort().argsort()
    chosen = {"best heads": best.expand(examples, -1)}
    if not spared.all():
        chosen["random heads"] = (ranks < best.sum()) & ~spared
    sizes = list(layers.values())
    return {name: dict(zip(layers, heads.split(sizes, dim=1), strict=True)) for name, heads in chosen.items()}
