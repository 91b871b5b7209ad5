"""Laying one set of settings over another. Both are plain data, in a recipe's form."""

from collections.abc import Iterator
from typing import Any

from icl_lightning.errors import UsageError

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
    if isinstance(change, str) and isinstance(base, dict):
        change = {"class_path": change}
    if isinstance(change, list):
        return [merge(None, item, depth + 1) for item in change]
    if not isinstance(change, dict) or LIVE in change:
        return change
    if not change and isinstance(base, dict):
        return base
    if isinstance(base, list) and base and change and "class_path" not in change:
        return [*base[:-1], merge(base[-1], change, depth + 1)]
    if isinstance(base, str):
        base = {"class_path": base}
    # A live object that is changed is made again from its description.
    merged = {key: value for key, value in base.items() if key != LIVE} if isinstance(base, dict) else {}
    if "class_path" in merged and not _same_class(merged["class_path"], change.get("class_path", merged["class_path"])):
        merged = {}
    is_class = bool(_CLASS_KEYS & (merged.keys() | change.keys()))
    if is_class and not _CLASS_KEYS & merged.keys() and merged:
        merged = {"init_args": merged}
    if change.get("class_path", "") is None:
        raise UsageError("A class_path is empty. Name a class there, or set the key above it to null.")
    for key, value in change.items():
        if "." in key or not (key or depth):
            merged = merge(merged, _nested(key, value), depth)
        elif is_class and key not in _CLASS_KEYS:
            merged["init_args"] = merge(merged.get("init_args"), {key: value}, depth + 1)
        elif key.endswith("+"):
            merged[key[:-1]] = [*_items(merged.get(key[:-1])), *_items(merge(None, value, depth + 1))]
        elif not (key == "class_path" and key in merged):  # The same class, perhaps by a shorter name.
            merged[key] = merge(merged.get(key), value, depth + 1)
    return merged


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None or isinstance(value, bool) else [value]


def _same_class(first: object, second: object) -> bool:
    short, full = sorted((str(first), str(second)), key=len)
    return short == full or ("." not in short and full.endswith(f".{short}"))


def _nested(key: str, value: Any) -> dict[str, Any]:
    names = key.split(".")
    if len(names) > MAX_DEPTH or not all(names):
        raise UsageError(f"'{key[:80]}' is not a key: join at most {MAX_DEPTH} names with dots.")
    for name in reversed(names):
        value = {name: value}
    return dict(value)


def arguments_of(node: Any) -> dict[str, Any]:
    """The arguments in a merged description. Changes to an object whose class is not named have no `init_args`."""
    if isinstance(node, dict) and _CLASS_KEYS & node.keys():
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


def flatten(config: Any) -> dict[str, Any]:
    """Every setting under its short key."""
    nodes = walk(config, into_lists=False)
    return {key: node for key, node in nodes if not isinstance(node, dict) and not key.endswith(LIVE)}
