"""Objects as plain data, in a recipe's form: `WindowMask(4)` is `{class_path: ..., init_args: {size: 4}}`.

That is how a checkpoint holds its model, and a recipe the objects that it was given in Python, with nothing pickled.
"""

import inspect
import os
from dataclasses import fields, is_dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import nn

import icl_lightning

UNRECORDED = "<Python object "
"""Starts the text that stands for a value with no plain form, such as a lambda or a tensor."""

_SCALARS = (bool, int, float, str, type(None))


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
    if type(value) in _SCALARS:
        return value
    if isinstance(value, np.generic | os.PathLike):
        return value.item() if isinstance(value, np.generic) else os.fspath(value)
    if type(value) in (list, tuple, range):
        return (tuple if type(value) is tuple else list)(map(describe, value))
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: describe(each) for key, each in value.items()}
    if call := constructor_call(value):
        return {"class_path": class_path(call[0]), "init_args": describe(call[1])}
    return f"{UNRECORDED}{getattr(value, '__name__', type(value).__name__)}>"


def is_unrecorded(node: Any) -> bool:
    return isinstance(node, str) and node.startswith(UNRECORDED)


def constructor_call(value: Any) -> tuple[type, dict[str, Any]] | None:
    """The class and the keyword arguments that make the value again, if they can be known."""
    if "_constructor_call" in getattr(value, "__dict__", ()):
        cls, args, kwargs = vars(value)["_constructor_call"]
        parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
        names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
        return (cls, {**dict(zip(names, args, strict=False)), **kwargs}) if len(args) <= len(names) else None
    if is_dataclass(value) and not isinstance(value, type):
        return type(value), {field.name: getattr(value, field.name) for field in fields(value) if field.init}
    if not isinstance(value, nn.Module):
        return None
    # torch's layers keep their arguments as attributes of the same name. A second, empty instance checks the guess.
    try:
        arguments = _arguments_from_attributes(value)
        with torch.device("meta"):
            return (type(value), arguments) if _settings(type(value)(**arguments)) == _settings(value) else None
    except Exception:
        return None


def _arguments_from_attributes(value: Any) -> dict[str, Any]:
    arguments = {}
    for base in (base for base in type(value).__mro__ if "__init__" in vars(base)):
        parameters = inspect.signature(vars(base)["__init__"]).parameters
        for name, parameter in parameters.items():
            if hasattr(value, name) and not (name == "mode" and isinstance(value, nn.RNNBase)):  # GRU passes its own.
                found = getattr(value, name)
                is_switch = isinstance(parameter.default, bool) and not isinstance(found, bool)  # As Linear's bias.
                found = found is not None if is_switch else found
                if type(found) not in _SCALARS or found != parameter.default:  # GRU refuses even proj_size=0.
                    arguments[name] = found
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
            break
    return arguments


def _settings(module: nn.Module) -> list[Any]:
    """What two modules have in common if they were made with the same arguments."""
    parts = [(type(m), {k: _summary(v) for k, v in vars(m).items() if k != "training"}) for m in module.modules()]
    return [*parts, *(each.shape for each in module.state_dict().values())]


def _summary(value: Any) -> Any:
    return value if type(value) in _SCALARS or inspect.isfunction(value) else type(value)
