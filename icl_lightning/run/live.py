"""Classes and objects that are given in Python. They go beside a config, which holds only their descriptions."""

import os
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from torch import nn

from icl_lightning.config.describe import class_path, constructor_call, describe, is_unrecorded
from icl_lightning.config.merge import LIVE, Config, texts, walk
from icl_lightning.config.read import Overrides, Pairs, pairs
from icl_lightning.core.model import Model
from icl_lightning.core.task import Task
from icl_lightning.errors import UsageError


def as_data(overrides: Overrides | None, objects: Config) -> Pairs:
    """Overrides from Python as plain data. The classes and objects that the data cannot replace go into `objects`."""
    return [(key, _value_as_data(key, value, objects)) for key, value in pairs(overrides)]


def _value_as_data(key: str, value: Any, objects: Config) -> Any:
    if type(value) in (list, tuple):
        return [_value_as_data(key, item, objects) for item in value]
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: _value_as_data(key, item, objects) for name, item in value.items()}
    if isinstance(value, type):
        if not (path := class_path(value)).startswith("icl_lightning."):
            objects[path] = value
        return path

    if not isinstance(value, os.PathLike) and (call := constructor_call(value)):
        cls, arguments = call
        if isinstance(value, Model):
            arguments.pop("spec", None)  # It comes from the task.
        if isinstance(value, Task) and arguments.pop("seed", None) is not None:
            raise UsageError(f"{key}: a recipe's `seed` seeds its task. Set that, and give the task none.")
        node = _value_as_data(key, {"class_path": cls, "init_args": arguments}, objects)
        # Our own classes without weights need not stay live, so the stored recipe gets their defaults too.
        has_weights = isinstance(value, nn.Module) and value.state_dict()
        if node["class_path"] not in objects and not has_weights:
            _require_unchanged(key, value)
            return node
    elif is_unrecorded(plain := describe(value)) and plain is not value:
        node = {"class_path": plain}
    else:
        return plain
    name = f"{key}@{id(value):x}"
    objects[name] = value
    return node | {LIVE: name}


def _require_unchanged(key: str, value: Any) -> None:
    """Refuse an object that its recorded arguments would not make again."""
    if call := vars(value).get("_constructor_call"):
        cls, args, kwargs = call
        for name, fresh in vars(cls(*args, **kwargs)).items():
            if isinstance(fresh, int | float | str) and name != "seed" and getattr(value, name) != fresh:
                raise UsageError(f"{key}: its {name} was changed after it was made. Pass it to {cls.__name__}().")


def stored(node: Any) -> Any:
    """A copy without the keys of live objects. One that has no plain form becomes the text that says so."""
    if isinstance(node, list | tuple):
        return list(map(stored, node))
    if not isinstance(node, dict):
        return node
    if is_unrecorded(path := node.get("class_path")):
        return path
    return {key: stored(child) for key, child in node.items() if key != LIVE}


def revived(written: Any, config: Config) -> Any:
    """Undo `stored`, wherever a live object of `config` fits."""
    live = [node for _, node in walk(config) if isinstance(node, dict) and LIVE in node]

    def revive(part: Any) -> Any:
        for node in live:
            if stored(node) == part:
                return node
        if isinstance(part, dict):
            return {key: revive(child) for key, child in part.items()}
        return list(map(revive, part)) if isinstance(part, list) else part

    return revive(written)


def copies(node: Any, objects: Config) -> Config:
    """Deep copies of the objects in a node. Parameters keep marks such as `_no_weight_decay`, which torch drops."""
    copied = deepcopy({name: objects[name] for name in texts(node) & objects.keys()})
    for key, module in copied.items():
        if isinstance(module, nn.Module):
            for old, new in zip(objects[key].parameters(), module.parameters(), strict=True):
                vars(new).update(vars(old))
    return copied


def require_portable(config: Config, objects: Config) -> None:
    """Refuse a config that names one of these objects or classes."""
    for key, node in walk(config):
        if isinstance(node, str) and node in objects:
            raise UsageError(
                f"{key.removesuffix(f'.{LIVE}')} is a live object, which other processes cannot see. "
                "Put its class in a module, give its import path, and name the module in `allow`."
            )
