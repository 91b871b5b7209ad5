"""Which of a transformer's settings would act on no layer. A mixer declares that, and a user's is also tried."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from icl_lightning.core.randomness import seeded
from icl_lightning.nn.attention import MixerShape
from icl_lightning.nn.context import Context
from icl_lightning.nn.masks import CausalMask, Mask
from icl_lightning.nn.mixers import Mixer
from icl_lightning.nn.positions import NoPositions

DEFAULT_HEADS = 4
_MAX_TRIED_TOKENS = 1024
_WITHOUT: dict[str, Any] = {"heads": 1, "mask": CausalMask(), "positions": NoPositions(), "gated": False, "bias": False}


def idle_settings(layers: Sequence[tuple[Mixer, MixerShape]], mask: Mask, has_mlp: bool, tries: bool) -> dict[str, str]:
    """Each idle setting's name, and the message that refuses it. With `tries`, users' layers are built and run."""
    _, shape = layers[0]
    methods = shape.positions.overridden
    in_layers = "score_bias" in methods or (bool(methods) and "embedding" not in methods)
    names, found = " or ".join(dict.fromkeys(type(mixer).__name__ for mixer, _ in layers)), {}
    for setting, needs_a_mixer, value, instead in (
        ("heads", shape.heads not in (1, DEFAULT_HEADS), shape.heads, "1"),
        ("mask", type(mask) is not CausalMask, type(mask).__name__, "CausalMask"),
        ("positions", in_layers, type(shape.positions).__name__, "NoPositions or LearnedPositions"),
        ("gated", shape.gated, "true", "false"),
        ("bias", shape.bias and not has_mlp, "true", "false"),
    ):
        needed = "score_bias" if setting == "positions" and "score_bias" in methods else setting
        supporting = [(mixer, shape) for mixer, shape in layers if needed in (*mixer.supports, "bias")]
        if needs_a_mixer and not any(not tries or _may_act(setting, *layer, mask) for layer in supporting):
            found[setting] = f"{setting}={value} is not supported by the mixer {names}. Set {setting} to {instead}."
    return found


def _may_act(setting: str, mixer: Mixer, shape: MixerShape, mask: Mask) -> bool:
    """False if a user's layer gives the same outputs without the setting."""
    if type(mixer).build.__module__ == Mixer.__module__:
        return True
    if setting == "positions" and "place_tokens" in shape.positions.overridden:  # Its layer is told no places.
        return False

    def outputs(mask: Mask = mask, **changes: Any) -> Tensor:
        with seeded(0):
            hidden = torch.randn(2, min(shape.length, _MAX_TRIED_TOKENS), shape.width)
            layer = open_zero_weights(mixer.build(replace(shape, **changes)))
            return layer(hidden, Context(mask).pairs(hidden))

    try:
        found = outputs()
        if setting == "mask" and torch.equal(Context(mask).pairs(found), Context(CausalMask()).pairs(found)):
            return True  # The mask may act on longer rows.
        return not torch.equal(found, outputs(**{setting: _WITHOUT[setting]}))
    except Exception:  # Such as a layer that runs only on a GPU. Then its own word counts.
        return True


def open_zero_weights(module: nn.Module) -> nn.Module:
    """Change a module in place, so that no zero at initialisation hides a path that training would open."""
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter == 0)
    return module
