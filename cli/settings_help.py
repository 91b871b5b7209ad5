"""`--model.help` and its like: a part's arguments, each with its type, its default and what it means."""

import re
from typing import Any

from jsonargparse import ArgumentParser
from lightning import Trainer

import icl_lightning as icl
from icl_lightning.config.allow import Imports
from icl_lightning.config.merge import flatten
from icl_lightning.nn.mixers import as_mixer
from icl_lightning.run.recipe import CheckpointSchedule, Evaluation, Expectation

_PLAIN_PARTS = {"trainer": Trainer, "checkpoints": CheckpointSchedule, "evaluate": Evaluation, "expect": Expectation}


def settings_help(key: str, class_name: str, recipe: dict[str, Any], allow: list[str] | None) -> str:
    """For the class that is named, or else for the one that the resolved recipe has under a dotted key."""
    chosen = class_name or flatten(recipe).get(key)
    if isinstance(chosen, str) and key.endswith("mixer") and chosen.islower():
        part: type = type(as_mixer(chosen))
    elif isinstance(chosen, str) and not chosen.islower():
        part = Imports(allow).find(chosen, (object,), key)
    elif key.removesuffix(".standard") in _PLAIN_PARTS:
        part = _PLAIN_PARTS[key.removesuffix(".standard")]
    else:
        raise icl.UsageError(f"No class is chosen for {key}. Give a --recipe that has one, or --{key}.help=CLASS.")

    for name in dir(icl):  # jsonargparse lists the subclasses that have been imported.
        getattr(icl, name)
    parser = ArgumentParser(
        usage=f"--{key}={part.__name__}", description=(part.__doc__ or "").partition("\n")[0], add_help=False
    )
    prefix = "evaluate.NAME" if part is Evaluation else key
    parser.add_class_arguments(
        part, prefix, skip={"spec", "seed"} if key in ("model", "data") else None, as_group=False, fail_untyped=False
    )
    # For a tensor, a data set or a module, torch's own subclasses would fill pages.
    return re.sub(r",\s+known\s+subclasses:\s+torch[^)]*", "", parser.format_help()).replace("icl_lightning.", "")
