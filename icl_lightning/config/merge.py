"""Laying one set of settings over another. Both are plain data, in a recipe's form."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from icl_lightning.errors import UsageError

Config = dict[str, Any]

LIVE = "<object>"
"""In the description of an object that was given in Python: its key among the objects that go beside the data."""

MAX_DEPTH = 32
_CLASS_KEYS = {"class_path", "init_args", "dict_kwargs"}


def merge(base: Any, change: Any, depth: int = 0) -> Any:
    """Mappings merge key by key, and anything else is replaced.

    Under a class, `key` is short for `init_args.key`, and a name alone for `class_path`. Naming another class
    drops the arguments of the old one. `key+` appends to a list, and arguments given to a list go to its last item.
    """
    if depth > MAX_DEPTH:  # Dotted keys nest deeper than their YAML does.
        raise UsageError(f"The settings are nested deeper than the limit of {MAX_DEPTH} levels.")
    merge_child = partial(merge, depth=depth + 1)
    if isinstance(change, str) and isinstance(base, dict):
        change = {"class_path": change}
    if isinstance(change, list):
        return [merge_child(None, item) for item in change]
    if not isinstance(change, dict) or LIVE in change:
        return change
    if not change and isinstance(base, dict):
        return base
    if isinstance(base, list) and base and change and "class_path" not in change:
        return [*base[:-1], merge_child(base[-1], change)]

    merged = _kept(base, change)
    is_class = _is_class(merged | change)
    for key, value in change.items():
        if "." in key or not (key or depth):
            merged = merge(merged, _nested(key, value), depth)
        elif is_class and key not in _CLASS_KEYS:
            merged["init_args"] = merge_child(merged.get("init_args"), {key: value})
        elif key.endswith("+"):
            merged[key[:-1]] = _items(merged.get(key[:-1])) + _items(merge_child(None, value))
        elif key != "class_path" or key not in merged or "." in str(value):  # A name alone leaves a full path as it is.
            merged[key] = merge_child(merged.get(key), value)
    return merged


def _kept(base: Any, change: Config) -> Config:
    """What stays of `base` under a mapping of changes, as a new mapping."""
    if change.get("class_path", "") is None:
        raise UsageError("A class_path is empty. Name a class there, or set the key above it to null.")
    if isinstance(base, str):
        base = {"class_path": base}
    if not isinstance(base, dict):
        return {}
    if "class_path" in base and "class_path" in change and not _same_class(base["class_path"], change["class_path"]):
        return {}
    kept = dict(base)
    kept.pop(LIVE, None)  # A live object that is changed is made again from its description.
    return {"init_args": kept} if kept and _is_class(change) and not _is_class(kept) else kept


def _is_class(node: Config) -> bool:
    return not _CLASS_KEYS.isdisjoint(node)


def _items(value: Any) -> list[Any]:
    """What `key+` appends, or appends to. A switch, such as `logger: true`, holds nothing."""
    return [] if isinstance(value, bool) else as_list(value)


def as_list(given: Any) -> list[Any]:
    """A setting that takes one thing, several, or none."""
    if isinstance(given, Iterable) and not isinstance(given, str | dict):
        return list(given)
    return [] if given is None else [given]


def _same_class(first: object, second: object) -> bool:
    short, full = sorted((str(first), str(second)), key=len)
    return short == full or ("." not in short and full.endswith(f".{short}"))


def _nested(key: str, value: Any) -> Any:
    """`{a: {b: value}}` for the key `a.b`."""
    names = key.split(".")
    if len(names) > MAX_DEPTH or not all(names):
        raise UsageError(f"'{key[:80]}' is not a key: join at most {MAX_DEPTH} names with dots.")
    for name in reversed(names):
        value = {name: value}
    return value


def arguments_of(node: Any) -> Config:
    """The arguments in a merged description. Changes to an object whose class is not named have no `init_args`."""
    if isinstance(node, dict) and _is_class(node):
        node = node.get("init_args")
    return node if isinstance(node, dict) else {}


def short_key(parent: str, name: str) -> str:
    """The dotted key of an entry, such as `model.optimizer.lr`. A class's path and arguments go by their owner's."""
    return parent if name in ("class_path", "init_args") else f"{parent}.{name}".lstrip(".")


def walk(node: Any, key: str = "", into_lists: bool = True) -> Iterator[tuple[str, Any]]:
    """Every node at any depth, under its short key. A list's items go by the list's key."""
    yield key, node
    if isinstance(node, dict):
        for name, child in node.items():
            yield from walk(child, short_key(key, name), into_lists)
    elif into_lists and isinstance(node, list | tuple):
        for item in node:
            yield from walk(item, key)


def flatten(config: Any) -> Config:
    """Every setting under its short key."""
    nodes = walk(config, into_lists=False)
    return {key: node for key, node in nodes if not isinstance(node, dict) and not key.endswith(LIVE)}


def texts(config: Any) -> set[str]:
    """Every value that is text, at any depth."""
    return {node for _, node in walk(config) if isinstance(node, str)}
