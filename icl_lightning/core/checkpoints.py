"""Reading a checkpoint, loading its weights, and making its model again, with no code of the file's."""

import os
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import nn

from icl_lightning.config.allow import Allow, Imports
from icl_lightning.config.build import Instantiator
from icl_lightning.config.describe import Recorded, class_path, describe, has_plain_form, is_unrecorded
from icl_lightning.config.merge import Config, as_list, flatten, walk
from icl_lightning.config.migrate import FORMAT, migrate_checkpoint
from icl_lightning.config.signatures import SCALARS
from icl_lightning.errors import UsageError

Checkpoint = Config


def read_checkpoint(path: Path) -> Checkpoint:
    """Load onto the CPU, running no code."""
    if not path.is_file():
        problem = "is a folder. A run's weights are in checkpoints/last.ckpt" if path.is_dir() else "does not exist"
        raise UsageError(f"{path} {problem}.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch does not verify its own checksums.
            if sum(entry.file_size for entry in archive.infolist()) > path.stat().st_size:
                raise zipfile.BadZipFile("it unpacks to more than its size")
            if archive.testzip():
                raise zipfile.BadZipFile("a checksum does not match")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UsageError(f"{path} holds more than tensors and plain data. Opening it could run code.") from error
    except Exception as error:
        raise UsageError(
            f"{path} is damaged ({error}). Restore a copy, or move it away to use an earlier one."
        ) from error
    if not isinstance(checkpoint, dict) or not {"state_dict", "global_step"} <= checkpoint.keys():
        raise UsageError(f"{path} is not a Lightning checkpoint.")
    migrate_checkpoint(checkpoint, path)
    return checkpoint


def as_checkpoint(model: Any) -> Checkpoint:
    """What `load_weights` reads of a checkpoint."""
    return {"state_dict": model.state_dict(), "icl_model": describe(model), "trained_on": model.trained_on}


def load_weights(model: Any, checkpoint: Checkpoint, trains: bool = False) -> None:
    """Load every weight, or name the first that does not fit. A model that `trains` may have a new halting rule."""
    stored, needed = weights_for(model, checkpoint, trains), model.state_dict()
    for name in needed | stored:
        has, needs = (tuple(side[name].shape) if name in side else "absent" for side in (stored, needed))
        if has != needs:
            raise UsageError(
                f"The weights do not fit the model: {name} is {has} in the checkpoint, {needs} in the model."
            )
    model.load_state_dict(stored)
    recall_training(model, checkpoint)


def recall_training(model: Any, checkpoint: Checkpoint) -> None:
    """Tell a model what the checkpoint's weights have trained on. Before format 3, only their run folder knows."""
    if "trained_on" in checkpoint:
        model.remember(checkpoint["trained_on"])


def weights_for(model: nn.Module, checkpoint: Checkpoint, trains: bool) -> Checkpoint:
    """The checkpoint's weights. Those of a halting rule serve only that rule, or a subclass of it."""
    stored, rule = checkpoint["state_dict"], getattr(model, "halting", None)
    shared = {name: weight for name, weight in stored.items() if not name.startswith("halting.")}
    if rule is None or (len(shared) < len(stored) and _is_stored_rule(rule, checkpoint)):
        return stored
    if not isinstance(rule, nn.Module):
        return shared
    if not trains and any(weight.requires_grad for weight in rule.parameters()):
        raise UsageError(
            f"The halting rule {type(rule).__name__} has parameters, and was not trained with these weights. "
            "Choose one without parameters, or train it: icl fit --init_from=RUN."
        )
    return shared | rule.state_dict(prefix="halting.")


def _is_stored_rule(rule: object, checkpoint: Checkpoint) -> bool:
    """Judged by the class's name alone, since it may have moved from a notebook to a module. If unknown, it is."""
    path = flatten(checkpoint.get("icl_model")).get("halting")
    return not path or is_unrecorded(path) or path.rpartition(".")[2] in [base.__name__ for base in type(rule).__mro__]


def add_description(checkpoint: Checkpoint, model: Any) -> None:
    """Store the model's class and arguments as plain data."""
    checkpoint["icl"] = {"format": FORMAT}
    checkpoint["trained_on"] = model.trained_on
    checkpoint["icl_model"] = describe(model)
    # `save_hyperparameters` would pickle the objects among the arguments. If the description has them all, they go.
    if "hyper_parameters" in checkpoint and has_plain_form(model):
        given = checkpoint["hyper_parameters"].items()
        checkpoint["hyper_parameters"] = {key: value for key, value in given if _is_plain(value)}
    if "datamodule_hyper_parameters" in checkpoint:
        checkpoint["datamodule_hyper_parameters"] = describe(dict(checkpoint["datamodule_hyper_parameters"]))


def _is_plain(value: Any) -> bool:
    return all(type(node) in (dict, list, tuple, *SCALARS) for _, node in walk(value))


def read_anywhere(path: Any, weights_only: bool) -> Checkpoint:
    """A checkpoint from wherever Lightning takes one: a file, a URL or an open stream."""
    if weights_only and isinstance(path, str | os.PathLike) and "://" not in str(path):
        return read_checkpoint(Path(path).expanduser())
    if hasattr(path, "read"):
        checkpoint = torch.load(path, map_location="cpu", weights_only=weights_only)
    else:
        checkpoint = TorchCheckpointIO().load_checkpoint(path, weights_only=weights_only)
    migrate_checkpoint(checkpoint)
    return checkpoint


def untrained_model(checkpoint: Checkpoint, cls: type, allow: Allow, changes: Config) -> Any:
    """The model that the checkpoint describes, or else one made from Lightning's hyperparameters and the `changes`."""
    try:
        return _described_model(checkpoint, cls, allow, changes)
    except UsageError:
        arguments = {**checkpoint.get("hyper_parameters", {}), **changes}
        arguments.pop("_instantiator", None)  # Lightning would import and call what this names.
        if "spec" not in arguments:
            raise
        return cls(**arguments)


def _described_model(checkpoint: Checkpoint, cls: type, allow: Allow, changes: Config) -> Any:
    """The checkpoint's model, untrained, as an instance of `cls`, with `changes` to its arguments."""
    description = checkpoint.get("icl_model")
    if not isinstance(description, dict):
        raise UsageError("It does not record its model's arguments. Pass them, as in spec=task.spec, layers=2.")
    if description["class_path"] != class_path(cls) and "spec" in changes:
        raise UsageError(f"It holds a {description['class_path']}.")
    # The plug-ins that this program has defined need no permission: their modules have run already.
    imports = Imports([*_subclasses(Recorded), cls, *as_list(allow)])
    make = Instantiator(imports, checks=False).convert
    stored = imports.find(description["class_path"], (cls,), "It")
    written = description.get("init_args", {}) | description.get("dict_kwargs", {})
    with torch.random.fork_rng(devices=[]):
        arguments = {key: make(value, Any, key) for key, value in written.items() if key not in changes} | changes
        if "spec" not in arguments and "recipe" in checkpoint["icl"]:
            arguments["spec"] = make(checkpoint["icl"]["recipe"]["data"], Any, "data").spec
        return (stored if isinstance(stored, type) and issubclass(stored, cls) else cls)(**arguments)


def _subclasses(base: Any) -> Iterator[type]:
    for child in base.__subclasses__():
        yield child
        yield from _subclasses(child)
