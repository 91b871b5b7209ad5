"""Classes and objects that are given in Python. They go beside a config, which holds only their descriptions."""

import os
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from torch import nn

from icl_lightning.config.describe import class_path, constructor_call, describe, is_unrecorded
from icl_lightning.config.merge import LIVE, walk
from icl_lightning.config.read import Config, Overrides, pairs
from icl_lightning.core.model import Model
from icl_lightning.core.task import Task
from icl_lightning.errors import UsageError


def as_data(overrides: Overrides | None, objects: dict[str, Any]) -> list[tuple[str, Any]]:
    """Overrides from Python as plain data. The classes and objects that the data cannot replace go into `objects`."""
    return [(key, _value_as_data(key, value, objects)) for key, value in pairs(overrides)]


def _value_as_data(key: str, value: Any, objects: dict[str, Any]) -> Any:
    if type(value) in (list, tuple):
        return [_value_as_data(key, each, objects) for each in value]
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: _value_as_data(key, each, objects) for name, each in value.items()}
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
        if node["class_path"] not in objects and not (isinstance(value, nn.Module) and value.state_dict()):
            _require_unchanged(key, value)
            return node
    elif is_unrecorded(plain := describe(value)) and plain is not value:
        node = {"class_path": plain}
    else:
        return plain
    objects[name := f"{key}@{id(value):x}"] = value
    return {**node, LIVE: name}


def _require_unchanged(key: str, value: Any) -> None:
    cls, args, kwargs = vars(value).get("_constructor_call", (None, (), {}))
    for name, fresh in vars(cls(*args, **kwargs)).items() if cls else ():
        if isinstance(fresh, int | float | str) and name != "seed" and getattr(value, name) != fresh:
            raise UsageError(f"{key}: its {name} was changed after it was made. Pass it to {cls.__name__}().")


def stored(node: Any) -> Any:
    """A copy without the keys of live objects."""
    if isinstance(node, dict):
        kept = {key: stored(each) for key, each in node.items() if key != LIVE}
        return kept["class_path"] if is_unrecorded(kept.get("class_path")) else kept
    return [stored(each) for each in node] if isinstance(node, list | tuple) else node


def revived(written: Config, config: Config) -> Any:
    """Undo `stored`, wherever a live object of `config` fits."""
    live = _live_nodes(config)

    def revive(node: Any) -> Any:
        if same := [each for each in live if stored(each) == node]:
            return same[0]
        if isinstance(node, dict):
            return {key: revive(each) for key, each in node.items()}
        return [revive(each) for each in node] if isinstance(node, list) else node

    return revive(written)


def copies(node: Any, objects: dict[str, Any]) -> dict[str, Any]:
    """Deep copies of the objects in a node. Parameters keep marks such as `_no_weight_decay`, which torch drops."""
    used = [each[LIVE] for each in _live_nodes(node)]
    copied = deepcopy({key: each for key, each in objects.items() if key in used})
    for key, module in copied.items():
        if isinstance(module, nn.Module):
            for old, new in zip(objects[key].parameters(), module.parameters(), strict=True):
                vars(new).update(vars(old))
    return copied


def _live_nodes(node: Any) -> list[Config]:
    return [each for _, each in walk(node) if isinstance(each, dict) and LIVE in each]


def require_portable(config: Config, objects: Mapping[str, Any]) -> None:
    for key, node in walk(config):
        if (isinstance(node, dict) and LIVE in node) or (isinstance(node, str) and node in objects):
            raise UsageError(
                f"{key} is a live object, which other processes cannot see. "
                "Put its class in a module, give its import path, and name the module in `allow`."
            )
