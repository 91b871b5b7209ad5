"""What a constructor takes: its parameters, with their annotations evaluated and their defaults made."""

import inspect
import sys
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, get_type_hints

from jsonargparse import ArgumentParser

SCALARS = (bool, int, float, str, type(None))
_STARRED = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
# Stands for an argument that no signature has, such as one that is popped from `kwargs`.
# Its default has no plain form, so it is passed only if it is given.
_UNDECLARED = Parameter("unknown", Parameter.KEYWORD_ONLY, default=object(), annotation=Any)


def own_parameters(cls: Any) -> list[Parameter]:
    """The parameters in the signature of `__init__`, after `self`."""
    return list(inspect.signature(cls.__init__).parameters.values())[1:]


@cache
def parameters_of(cls: type) -> dict[str, Parameter]:
    """A constructor's parameters, with those that it passes on as `**kwargs`, which jsonargparse finds in its code."""
    own = own_parameters(cls)
    names = [parameter.name for parameter in own if parameter.kind not in _STARRED]
    if len(names) < len(own):
        names += [key.partition(".")[0] for key in ArgumentParser().add_class_arguments(cls, fail_untyped=False)]
    return {name: _declared(cls, name) for name in names}


def _declared(cls: type, name: str) -> Parameter:
    """The parameter as the nearest class that has it declares it."""
    for base in cls.__mro__:
        if inspect.isfunction(vars(base).get("__init__")):
            for parameter in own_parameters(base):
                if parameter.name == name:
                    return _completed(parameter, base)
    return _UNDECLARED


def _completed(parameter: Parameter, cls: type) -> Parameter:
    """With a dataclass's default made, and with an annotation that is evaluated or else taken from the default."""
    default = parameter.default
    for field in fields(cls) if is_dataclass(cls) else ():
        if field.name == parameter.name and field.default_factory is not MISSING:
            default = field.default_factory()

    tells_nothing = default is parameter.empty or default is None or inspect.isroutine(default)
    hint: Any = Any if tells_nothing else type(default) | Any
    if parameter.annotation is not parameter.empty:
        with suppress(NameError, AttributeError, TypeError):  # It may name what is imported only for type checkers.
            names = getattr(sys.modules.get(cls.__module__), "__dict__", {})
            hint = get_type_hints(SimpleNamespace(__annotations__={"hint": parameter.annotation}), names)["hint"]
    if default is None and hint is not Any:
        hint |= None
    return parameter.replace(default=default, annotation=hint)


def without_defaults(cls: type, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments that say more than the defaults do. torch's GRU refuses `proj_size` even at its default."""
    parameters = parameters_of(cls)
    return {
        name: value
        for name, value in arguments.items()
        if not (isinstance(value, SCALARS) and value == parameters.get(name, _UNDECLARED).default)
    }
