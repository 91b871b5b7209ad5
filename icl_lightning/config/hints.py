"""What a type hint asks of plain data: a leaf, a list, keys and values, or a class with its arguments."""

import os
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from datetime import timedelta
from enum import Enum
from numbers import Number
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, is_typeddict


class AnyScalar(str):
    """As a hint, it takes a number or a boolean as its text, and null as no text."""


FreeText = str | AnyScalar
Options = list[Any]
"""The members of a union."""
Kinds = tuple[Any, ...]
"""The classes behind them."""

LEAVES = (Number, str, Enum, os.PathLike, timedelta)
_WORDS = {
    int: "a whole number",
    float: "a number",
    str: "text",
    AnyScalar: "text",
    bool: "true or false",
    list: "a list",
    tuple: "a list",
    dict: "keys and values",
}


def options_of(hint: Any) -> Options:
    """The members of a union, or the hint alone."""
    if get_origin(hint) in (Union, UnionType):
        return [option for member in get_args(hint) for option in options_of(member)]
    return [hint]


def kind_of(option: Any) -> Any:
    """The class behind a hint: `list` for `list[int]`, and `object` for one that no value can be checked against."""
    kind = get_origin(option) or option
    if kind is Literal:
        return type(get_args(option)[0])
    if is_typeddict(kind):
        return dict
    is_checkable = isinstance(kind, type) and kind is not Any and not getattr(kind, "_is_protocol", False)
    return kind if is_checkable else object


def holds_items(option: Any) -> bool:
    """Whether a list can stand for it."""
    kind = kind_of(option)
    return kind in (tuple, set, frozenset) or issubclass(list, kind)


def is_base(kind: type) -> bool:
    """Whether data gives such a value as a class and its arguments."""
    return not (holds_items(kind) or kind is Callable or issubclass(kind, (LEAVES, NoneType, Mapping, type)))


def in_words(option: Any) -> str:
    """What a value must be, for an error."""
    if get_origin(option) is Literal:
        return f"one of {', '.join(map(repr, get_args(option)))}"
    kind = dict if is_dataclass(option) else kind_of(option)
    return _WORDS.get(kind, f"a kind of {kind.__name__}")
