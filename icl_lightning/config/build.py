"""The one instantiator: it checks plain data against constructors' signatures, and makes the objects."""

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass
from functools import cache
from types import NoneType
from typing import Any, Union, get_args

from jsonargparse import ArgumentError, ArgumentParser
from torch import nn

from icl_lightning.config.allow import Imports, adapter_of
from icl_lightning.config.describe import class_path, constructor_call, describe, has_plain_form, is_unrecorded
from icl_lightning.config.hints import (
    LEAVES,
    AnyScalar,
    Kinds,
    Options,
    holds_items,
    in_words,
    is_base,
    kind_of,
    options_of,
)
from icl_lightning.config.merge import LIVE, Config
from icl_lightning.config.signatures import parameters_of, without_defaults
from icl_lightning.errors import UsageError, blaming, suggest


@dataclass(frozen=True)
class Instantiator:
    """Walks plain data beside a type hint.

    Attributes:
        imports: What the data may name.
        objects: Live classes by their path, and live objects by the key in their description.
        builds: Make the objects. Otherwise the result is data again, with full paths and every default filled in.
        checks: Hold arguments to their annotations. Python did not, so a checkpoint's arguments may not meet them.
        reserved: Dotted keys that the caller passes by itself, so that the data may not set them.
    """

    imports: Imports
    objects: Config = field(default_factory=dict)
    builds: bool = True
    checks: bool = True
    reserved: Collection[str] = ()

    def convert(self, node: Any, hint: Any, key: str, default: Any = None, **supplied: Any) -> Any:
        """`default` is the argument's, whose class the data need not name. `supplied` go to the constructor too."""
        options = options_of(hint)
        kinds = tuple(map(kind_of, options))
        bases = tuple(filter(is_base, kinds))
        if kinds == (object,) and not self.builds:
            return node
        if is_unrecorded(node):
            raise UsageError(
                f"{key} was {node}, which has no plain form. "
                "Give it again from Python: in `overrides`, or as a keyword of `load_from_checkpoint`.",
            )
        if bases:
            node = _class_or_text(node, options, kinds)
        if isinstance(node, list | tuple):
            return self._items(node, options, key)
        if not isinstance(node, dict):
            return self._leaf(node, options, kinds, key)

        if (live := self.objects.get(str(node.get(LIVE)))) is not None:
            if bases and not isinstance(live, kinds):
                raise UsageError(f"{key} takes a kind of {bases[0].__name__}, not {node['class_path']}.")
            return live if self.builds else node
        if "class_path" in node and (object in kinds or Callable in kinds):
            bases += (object,)
        mappings = [option for option in options if issubclass(kind_of(option), Mapping) or kind_of(option) is object]
        if bases and ("class_path" in node or not mappings or isinstance(default, bases)):
            return self._object(node, bases, key, default, supplied)
        if not mappings:
            raise _mismatch(node, options, key)
        return self._mapping(node, get_args(mappings[0]), key)

    def arguments(self, cls: type, given: Config, key: str) -> Config:
        """The arguments of a class, in the order of its signature."""
        prefix = key and f"{key}."
        known = {
            name: parameter for name, parameter in parameters_of(cls).items() if prefix + name not in self.reserved
        }
        for name in given:
            if name not in known:
                raise UsageError(f"Unknown key '{prefix}{name}'. {suggest(name, known)}")
        if missing := [name for name in known if known[name].default is inspect.Parameter.empty and name not in given]:
            raise UsageError(f"{key or 'The recipe'} needs a value for: {', '.join(missing)}.")

        found = {}
        for name, parameter in known.items():
            hint, default = parameter.annotation, parameter.default
            if name in given:
                found[name] = self.convert(given[name], hint, prefix + name, default)
            elif not self.builds and has_plain_form(default):
                # Python does not hold a default to its annotation, so one that fails it is left to the constructor.
                with suppress(UsageError):
                    found[name] = self.convert(describe(default), hint, prefix + name, default)
        return found

    def _items(self, node: Any, options: Options, key: str) -> Any:
        if not (sequences := list(filter(holds_items, options))):
            raise _mismatch(node, options, key)
        kind = kind_of(sequences[0])
        hints = [hint for sequence in sequences for hint in get_args(sequence) if hint is not ...]
        has_fixed_length = kind is tuple and hints and hints == list(get_args(sequences[0]))
        if not has_fixed_length:
            hints = [Union[(*hints,)] if hints else Any] * len(node)
        if len(node) != len(hints):
            raise UsageError(f"{key} must be a list of {len(hints)} values, but is {str(node)[:80]}.")
        items = [self.convert(item, hint, key) for item, hint in zip(node, hints, strict=True)]
        container = kind if kind in (tuple, set, frozenset) else type(node)
        return container(items) if self.builds else items

    def _mapping(self, node: Config, hints: Any, key: str) -> Any:
        name_hint, value_hint = hints if len(hints) == 2 else (Any, Any)
        converted = {}
        for name, value in node.items():
            built_name = self.convert(name, name_hint, key) if self.builds else name
            converted[built_name] = self.convert(value, value_hint, f"{key}.{name}")
        return converted

    def _leaf(self, node: Any, options: Options, kinds: Kinds, key: str) -> Any:
        if adapter_of(node):
            return self.imports.pinned(node, key)
        if isinstance(node, str) and (type in kinds or Callable in kinds) and ("." in node or str not in kinds):
            found = self.find(node, (object,), key)
            return found if self.builds else node
        if type(node) in options:
            return node
        if AnyScalar in options:
            return "" if node is None else str(node)
        if leaves := tuple(option for option in options if issubclass(kind_of(option), LEAVES)):
            with suppress(ArgumentError):
                if (value := _leaf_parser(leaves).parse_object({"value": node}).value) is not None:
                    return value if self.builds or type(value) in (int, float, bool) else node
        if object in kinds:
            return node
        raise _mismatch(node, options, key)

    def _object(self, node: Config, bases: Kinds, key: str, default: Any, supplied: Config) -> Any:
        short = dict(node)  # What is left are arguments that stand beside `class_path`.
        path = short.pop("class_path", None)
        if adapter := adapter_of(path):  # `hf:NAME` is short for its class with that name.
            path, short["name"] = class_path(adapter), path
        declared, free = short.pop("init_args", None) or {}, short.pop("dict_kwargs", None) or {}
        cls, inherited = self._class(path, bases, key, default)
        if not (isinstance(declared, dict) and isinstance(free, dict)):
            raise UsageError(f"{key}: init_args and dict_kwargs must be keys and values.")

        given = describe(inherited) | short | declared | free
        unchecked = {
            name: self.convert(given.pop(name), Any, f"{key}.{name}")
            for name in list(given)
            if not self.checks or (name in free and name not in parameters_of(cls))
        }
        arguments = self.arguments(cls, given, key) if self.checks else {}
        if self.builds:
            return _construct(cls, arguments | unchecked | supplied, key)
        if is_dataclass(cls) and cls is bases[0]:
            return arguments
        # A path through the user's own module stays as it is, since that module is what they allow.
        is_users = path and path.partition(".")[0] not in (path, "icl_lightning", "torch")
        described = {"class_path": path if is_users else class_path(cls), "init_args": arguments}
        return described | {"dict_kwargs": unchecked} if unchecked else described

    def _class(self, path: Any, bases: Kinds, key: str, default: Any) -> tuple[type, Config]:
        """The class that `path` names, or else the default's. That one also keeps the default's arguments."""
        cls, inherited = (isinstance(default, bases) and constructor_call(default)) or (bases[0], {})
        if path is None:
            is_library_base = cls is bases[0] and cls.__module__.startswith(("torch.", "lightning."))
            if inspect.isabstract(cls) or is_library_base:
                raise UsageError(f"{key} needs a class_path: the name of a subclass of {cls.__name__}.")
        elif path != class_path(cls) or path in self.objects:
            named = self.find(self.convert(path, str, key), bases, key)
            if not (isinstance(named, type) and issubclass(named, bases)):
                raise UsageError(f"{key} must name a subclass of {bases[0].__name__}, and {path} is not one.")
            if named is not cls:
                return named, {}
        return cls, inherited

    def find(self, path: str, bases: Kinds, key: str) -> Any:
        """What a path names: a live class, or else something that the allow-list has."""
        return self.objects.get(path) or self.imports.find(path, bases, key)


def _class_or_text(node: Any, options: Options, kinds: Kinds) -> Any:
    """Where both text and a class may stand, as in `trainer.strategy`, a capital letter marks a class."""
    if isinstance(node, dict) and list(node) == ["class_path"] and "." not in str(node["class_path"]):
        node = node["class_path"]  # `merge` takes any text that replaces a class for a class, even `softmax` or `ddp`.
    if isinstance(node, str):
        takes_text = str in options or object in kinds or (str in kinds and "." not in node)
        if not takes_text or node.rpartition(".")[2][:1].isupper():
            return {"class_path": node}
    return node


def _construct(cls: type, arguments: Config, key: str) -> Any:
    if cls.__module__.startswith("torch."):
        arguments = without_defaults(cls, arguments)
    with blaming(key, Exception):
        made = cls(**arguments)
    if isinstance(made, nn.Module):  # So that a checkpoint can describe it, as it does a `Recorded` object.
        vars(made)["_constructor_call"] = cls, (), arguments
    return made


def _mismatch(node: Any, options: Options, key: str) -> UsageError:
    words = dict.fromkeys(in_words(option) for option in options if option is not NoneType)
    return UsageError(f"{key} must be {' or '.join(words)}, but is {str(node)[:80]}.")


@cache
def _leaf_parser(options: Any) -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=Union[(*options,)])
    return parser
