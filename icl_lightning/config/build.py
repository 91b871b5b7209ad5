"""The one instantiator: it checks plain data against constructors' signatures, and makes the objects."""

import inspect
import os
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from datetime import timedelta
from enum import Enum
from functools import cache
from inspect import Parameter
from numbers import Number
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from jsonargparse import ArgumentError, ArgumentParser
from torch import nn

from icl_lightning.config.allow import Imports
from icl_lightning.config.describe import class_path, constructor_call, describe, is_unrecorded
from icl_lightning.config.merge import LIVE, walk
from icl_lightning.errors import UsageError, root_cause, suggest

_LEAVES = (Number, str, Enum, os.PathLike, timedelta)
_TYPE_WORDS = {int: "a whole number", float: "a number", str: "text", bool: "true or false", NoneType: ""}
_TYPE_WORDS |= {list: "a list", tuple: "a list", dict: "keys and values"}


class SettingError(UsageError):
    """A mistake in a recipe or a checkpoint. `keys` are the dotted keys that it may be in."""

    def __init__(self, message: str, *keys: str) -> None:
        super().__init__(message)
        self.keys = keys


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
    objects: Mapping[str, Any] = field(default_factory=dict)
    builds: bool = True
    checks: bool = True
    reserved: Collection[str] = ()

    def convert(self, node: Any, hint: Any, key: str, default: Any = None, **supplied: Any) -> Any:
        """`default` is the argument's, whose class the data need not name. `supplied` go to the constructor too."""
        options = _options(hint)
        kinds = [_kind(each) for each in options]
        bases = tuple(filter(_is_base, kinds))
        if kinds == [object] and not self.builds:
            return node
        if is_unrecorded(node):
            advice = "Give it again from Python: in `overrides`, or as a keyword of `load_from_checkpoint`."
            raise SettingError(f"{key} was {node}, which has no plain form. {advice}", key)
        if isinstance(node, dict) and list(node) == ["class_path"] and bases and "." not in str(node["class_path"]):
            node = node["class_path"]  # The merge takes any text over a class for a class, even `softmax` or `ddp`.
        if isinstance(node, str) and bases and _names_class(node, options):
            node = {"class_path": node}
        if isinstance(node, list | tuple):
            return self._items(node, options, key)
        if not isinstance(node, dict):
            return self._scalar(node, options, key)
        if (live := self.objects.get(str(node.get(LIVE)))) is not None:
            if bases and not isinstance(live, tuple(kinds)):
                raise SettingError(f"{key} takes a kind of {bases[0].__name__}, not {node['class_path']}.", key)
            return live if self.builds else node
        if "class_path" in node and (object in kinds or Callable in kinds):
            return self._object(node, (*bases, object), key, default, supplied)
        mappings = [each for each in options if _kind(each) is object or issubclass(_kind(each), Mapping)]
        if bases and ("class_path" in node or not mappings or isinstance(default, bases)):
            return self._object(node, bases, key, default, supplied)
        if not mappings:
            raise _mismatch(node, options, key)
        names, values = get_args(mappings[0]) if len(get_args(mappings[0])) == 2 else (Any, Any)
        converted = {name: self.convert(each, values, f"{key}.{name}") for name, each in node.items()}
        return {self.convert(name, names, key): each for name, each in converted.items()} if self.builds else converted

    def arguments(self, cls: type, given: Mapping[str, Any], key: str) -> dict[str, Any]:
        """The arguments of a class, in the order of its signature."""
        prefix = f"{key}." if key else ""
        known = {name: each for name, each in parameters_of(cls).items() if prefix + name not in self.reserved}
        for name in given:
            if name not in known:
                raise SettingError(f"Unknown key '{prefix}{name}'. {suggest(name, known)}", prefix + name)
        if missing := [name for name, each in known.items() if each.default is each.empty and name not in given]:
            raise SettingError(f"{key or 'The recipe'} needs a value for: {', '.join(missing)}.", key)
        found = {}
        for name, each in known.items():
            if name in given:
                found[name] = self.convert(given[name], each.annotation, prefix + name, each.default)
            elif not self.builds and not any(is_unrecorded(node) for _, node in walk(describe(each.default))):
                # Python does not hold a default to its annotation, so one that fails it is left to the constructor.
                with suppress(UsageError):
                    found[name] = self.convert(describe(each.default), each.annotation, prefix + name, each.default)
        return found

    def _items(self, node: Any, options: list[Any], key: str) -> Any:
        if not (sequences := [each for each in options if _holds_items(each)]):
            raise _mismatch(node, options, key)
        kind, hints = _kind(sequences[0]), [each for one in sequences for each in get_args(one) if each is not ...]
        if kind is tuple and len(sequences) == 1 and hints and ... not in get_args(sequences[0]):
            if len(node) != len(hints):
                raise SettingError(f"{key} must be a list of {len(hints)} values, but is {str(node)[:80]}.", key)
        else:
            hints = [Union[(*hints,)] if hints else Any] * len(node)
        items = [self.convert(each, hint, key) for each, hint in zip(node, hints, strict=True)]
        return (kind if kind in (tuple, set, frozenset) else type(node))(items) if self.builds else items

    def _scalar(self, node: Any, options: list[Any], key: str) -> Any:
        kinds = [_kind(each) for each in options]
        if isinstance(node, str) and (type in kinds or Callable in kinds) and ("." in node or str not in kinds):
            found = self._find(node, (object,), key)
            return found if self.builds else node
        if type(node) in options:
            return node
        if leaves := tuple(each for each in options if issubclass(_kind(each), _LEAVES)):
            with suppress(ArgumentError):
                if (value := _leaf_parser(leaves).parse_object({"value": node}).value) is not None:
                    return value if self.builds or type(value) in (int, float, bool) else node
        if object in kinds:
            return node
        raise _mismatch(node, options, key)

    def _object(self, node: Any, bases: tuple[type, ...], key: str, default: Any, supplied: dict[str, Any]) -> Any:
        cls, inherited = (constructor_call(default) if isinstance(default, bases) else None) or (bases[0], {})
        path = node.get("class_path")
        is_library_base = cls is bases[0] and cls.__module__.startswith(("torch.", "lightning."))
        if path is None and (inspect.isabstract(cls) or is_library_base):
            raise SettingError(f"{key} needs a class_path: the name of a subclass of {cls.__name__}.", key)
        if path is not None and (path != class_path(cls) or path in self.objects):
            named = self._find(self.convert(path, str, key), bases, key)
            if not (isinstance(named, type) and issubclass(named, bases)):
                raise SettingError(f"{key} must name a subclass of {bases[0].__name__}, and {path} is not one.", key)
            cls, inherited = named, inherited if named is cls else {}
        parts = [node.get(name) or {} for name in ("init_args", "dict_kwargs")]
        if not all(isinstance(part, dict) for part in parts):
            raise SettingError(f"{key}: init_args and dict_kwargs must be keys and values.", key)
        short = {name: each for name, each in node.items() if name not in ("class_path", "init_args", "dict_kwargs")}
        given = {**describe(inherited), **short, **parts[0], **parts[1]}
        free = [name for name in given if not self.checks or (name in parts[1] and name not in parameters_of(cls))]
        unchecked = {name: self.convert(given.pop(name), Any, f"{key}.{name}") for name in free}
        arguments = self.arguments(cls, given, key) if self.checks else {}
        if self.builds:
            return _construct(cls, {**arguments, **unchecked, **supplied}, key)
        if is_dataclass(cls) and cls is bases[0]:
            return arguments
        # A path through the user's own module stays as it is, since that module is what they allow.
        is_users = path is not None and path.partition(".")[0] not in (path, "icl_lightning", "torch")
        described = {"class_path": path if is_users else class_path(cls), "init_args": arguments}
        return {**described, "dict_kwargs": unchecked} if unchecked else described

    def _find(self, path: str, bases: tuple[type, ...], key: str) -> Any:
        try:
            return self.objects.get(path) or self.imports.find(path, bases, key)
        except UsageError as error:
            raise SettingError(str(error), key) from error


def _construct(cls: type, arguments: dict[str, Any], key: str) -> Any:
    if cls.__module__.startswith("torch."):  # GRU refuses proj_size even at its default.
        defaults = {name: each.default for name, each in parameters_of(cls).items()}
        arguments = {name: each for name, each in arguments.items() if each != defaults.get(name, MISSING)}
    try:
        made = cls(**arguments)
    except Exception as error:
        cause = root_cause(error)
        mentioned = [f"{key}.{name}" for word in cause.split() if (name := word.strip(",.:'")) in arguments]
        raise SettingError(f"{key}: {cause}", *(mentioned or [key])) from error
    if isinstance(made, nn.Module):  # So that a checkpoint can describe it, as it does a `Recorded` object.
        vars(made)["_constructor_call"] = cls, (), arguments
    return made


def _mismatch(node: Any, options: list[Any], key: str) -> SettingError:
    words = []
    for option in options:
        kind = dict if is_dataclass(option) else _kind(option)
        choices = f"one of {', '.join(map(repr, get_args(option)))}" if get_origin(option) is Literal else ""
        words.append(choices or _TYPE_WORDS.get(kind, f"a kind of {kind.__name__}"))
    expected = " or ".join(filter(None, dict.fromkeys(words)))
    return SettingError(f"{key} must be {expected}, but is {str(node)[:80]}.", key)


def _options(hint: Any) -> list[Any]:
    if get_origin(hint) in (Union, UnionType):
        return [each for part in get_args(hint) for each in _options(part)]
    return [hint]


def _kind(option: Any) -> Any:
    """The class behind a hint: `list` for `list[int]`, and `object` for one that no value can be checked against."""
    kind = type(get_args(option)[0]) if get_origin(option) is Literal else get_origin(option) or option
    kind = dict if is_typeddict(kind) else kind
    return kind if isinstance(kind, type) and kind is not Any and not getattr(kind, "_is_protocol", False) else object


def _holds_items(option: Any) -> bool:
    return _kind(option) in (tuple, set, frozenset) or issubclass(list, _kind(option))


def _is_base(kind: type) -> bool:
    """Whether data gives such a value as a class and its arguments."""
    return not (_holds_items(kind) or kind is Callable or issubclass(kind, (*_LEAVES, NoneType, Mapping, type)))


def _names_class(text: str, options: list[Any]) -> bool:
    """Where both text and a class may stand, as in `trainer.strategy`, a capital letter marks a class."""
    kinds = [_kind(each) for each in options]
    takes_text = str in options or object in kinds or (str in kinds and "." not in text)
    return not takes_text or text.rpartition(".")[2][:1].isupper()


@cache
def _leaf_parser(options: tuple[Any, ...]) -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=Union[(*options,)])
    return parser


@cache
def parameters_of(cls: type) -> dict[str, Parameter]:
    """A constructor's parameters, with those that it passes on as `**kwargs`, which jsonargparse finds in its code."""
    declared: dict[str, tuple[Parameter, type]] = {}
    for base in reversed(cls.__mro__):
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            _, *own = inspect.signature(constructor).parameters.values()
            declared |= {each.name: (each, base) for each in own}
    _, *own = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
    names = [each.name for each in own if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if len(names) < len(own):
        names += [key.partition(".")[0] for key in ArgumentParser().add_class_arguments(cls, fail_untyped=False)]
    # Such as one that is popped from `kwargs`. Its default has no plain form, so it is passed only if it is given.
    undeclared = Parameter("unknown", Parameter.KEYWORD_ONLY, default=object(), annotation=Any)
    return {name: _completed(*declared[name]) if name in declared else undeclared for name in names}


def _completed(parameter: Parameter, cls: type) -> Parameter:
    """With a dataclass's default made, and with an annotation that is evaluated or else taken from the default."""
    factories = {each.name: each.default_factory for each in fields(cls)} if is_dataclass(cls) else {}
    factory: Any = factories.get(parameter.name, MISSING)
    default = parameter.default if factory is MISSING else factory()
    tells_nothing = default is parameter.empty or default is None or inspect.isroutine(default)
    hint: Any = Any if tells_nothing else type(default) | Any
    if parameter.annotation is not parameter.empty:
        with suppress(NameError, AttributeError, TypeError):  # It may name what is imported only for type checkers.
            names = getattr(sys.modules.get(cls.__module__), "__dict__", {})
            hint = get_type_hints(SimpleNamespace(__annotations__={"hint": parameter.annotation}), names)["hint"]
    is_optional = default is None and hint is not Any
    return parameter.replace(default=default, annotation=hint | None if is_optional else hint)
