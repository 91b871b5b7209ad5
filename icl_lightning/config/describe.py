"""Objects as plain data, in a recipe's form: `WindowMask(4)` is `{class_path: ..., init_args: {size: 4}}`.

That is how a checkpoint holds its model, and a recipe the objects that it was given in Python, with nothing pickled.
"""

import inspect
import os
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import nn

import icl_lightning
from icl_lightning.config.merge import Config, texts
from icl_lightning.config.signatures import SCALARS, own_parameters, parameters_of, without_defaults

UNRECORDED = "<Python object "
"""Starts the text that stands for a value with no plain form, such as a lambda or a tensor."""


class Recorded:
    """The base of every plug point. An instance remembers its arguments, so that a run can store it as plain data."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if (args or kwargs) and cls.__init__ is object.__init__:
            raise TypeError(f"{cls.__name__}() takes no arguments")
        self = super().__new__(cls)
        vars(self)["_constructor_call"] = cls, args, kwargs
        return self


def class_path(cls: type) -> str:
    """Where a class is imported from. One that was defined inside a function goes by its name alone."""
    for package in (icl_lightning, nn):
        if cls.__module__.startswith(f"{package.__name__}.") and getattr(package, cls.__name__, None) is cls:
            return f"{package.__name__}.{cls.__name__}"
    return f"{cls.__module__}.{cls.__qualname__.rpartition('<locals>.')[2]}"


def describe(value: Any) -> Any:
    """The value as plain data."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value) is tuple:
        return tuple(map(describe, value))
    if type(value) in (list, range):
        return list(map(describe, value))
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: describe(item) for key, item in value.items()}
    if call := constructor_call(value):
        return {"class_path": class_path(call[0]), "init_args": describe(call[1])}
    return f"{UNRECORDED}{getattr(value, '__name__', type(value).__name__)}>"


def is_unrecorded(node: Any) -> bool:
    return isinstance(node, str) and node.startswith(UNRECORDED)


def has_plain_form(value: Any) -> bool:
    """Whether its description says all of it."""
    return not any(map(is_unrecorded, texts(describe(value))))


def constructor_call(value: Any) -> tuple[type, Config] | None:
    """The class and the keyword arguments that make the value again, if they can be known."""
    if call := getattr(value, "__dict__", {}).get("_constructor_call"):
        cls, args, kwargs = call
        names = [slot.name for slot in own_parameters(cls) if slot.kind == slot.POSITIONAL_OR_KEYWORD]
        return (cls, dict(zip(names, args, strict=False)) | kwargs) if len(args) <= len(names) else None
    cls = type(value)
    if is_dataclass(cls):
        return cls, {field.name: getattr(value, field.name) for field in fields(cls) if field.init}
    if isinstance(value, nn.Module):
        # A second instance, which holds no weights, shows whether the guess is right.
        with suppress(Exception), torch.device("meta"):
            arguments = _guessed_arguments(cls, value)
            if _outline(cls(**arguments)) == _outline(value):
                return cls, arguments
    return None


def _guessed_arguments(cls: type, module: nn.Module) -> Config:
    """torch's layers keep their arguments as attributes of the same names."""
    arguments = {}
    for name, parameter in parameters_of(cls).items():
        if hasattr(module, name):
            found = getattr(module, name)
            is_switch = isinstance(parameter.default, bool) and not isinstance(found, bool)  # As Linear's bias is.
            arguments[name] = found is not None if is_switch else found
    return without_defaults(cls, arguments)


def _outline(module: nn.Module) -> list[Any]:
    """What two modules have in common if they were made with the same arguments: attributes, and shapes of weights."""
    outline: list[Any] = [weight.shape for weight in module.state_dict().values()]
    for part in module.modules():
        attributes = {
            name: value if type(value) in SCALARS or inspect.isfunction(value) else type(value)
            for name, value in vars(part).items()
            if name != "training"
        }
        outline.append((type(part), attributes))
    return outline
