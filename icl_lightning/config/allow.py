"""The one allow-list: which classes and functions a recipe or a checkpoint may name."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from itertools import filterfalse
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import icl_lightning
from icl_lightning.config.describe import class_path
from icl_lightning.config.hints import Kinds
from icl_lightning.config.merge import as_list
from icl_lightning.errors import UsageError, blaming, is_users_file, suggest

Allow = Sequence[str | type] | str | type | None
"""Modules that a recipe may import, by name, classes that it may use, and models that it may load, as `hf:NAME`."""

_LIGHTNING = [
    "lightning.pytorch.callbacks",
    "lightning.pytorch.loggers",
    "lightning.pytorch.profilers",
    "lightning.pytorch.strategies",
    "lightning.pytorch.accelerators",
    "lightning.pytorch.plugins.precision",
    "lightning.pytorch.plugins.environments",
    "lightning.fabric.plugins.environments",
]
_loaded_from_files: set[str] = set()


class Imports:
    """The user's modules and classes that a recipe may name. Making one imports the modules.

    An installed module wins over a file in `folders`, and no folder joins `sys.path`, so that a stranger's file
    cannot pose as another.
    """

    def __init__(self, allow: Allow = (), folders: Sequence[Path] = ()) -> None:
        entries = as_list(allow)
        self.names = [str(entry) for entry in entries if not isinstance(entry, type)]
        self.classes = {class_path(entry): entry for entry in entries if isinstance(entry, type)}
        self.files: dict[str, Path] = {}
        self.modules: dict[str, ModuleType] = {}
        self.packages = list(filterfalse(adapter_of, self.names))
        for name in self.packages:
            if not is_import_path(name):
                raise UsageError(f"--allow takes a module's name, such as my_task, but got '{name}'.")
            top = name.partition(".")[0]
            is_installed = top not in _loaded_from_files and (top in sys.modules or find_spec(top))
            files = [file for folder in (*folders, Path()) if (file := folder / f"{name}.py").is_file()]
            if not (is_installed or files):
                raise UsageError(
                    f"The module '{name}' is not installed, and there is no {name}.py here or by the recipe."
                )
            with blaming(f"Importing '{name}' failed", Exception):
                if is_installed:
                    import_module(name)
                else:
                    self._import_file(name, files[0].resolve())

    def _import_file(self, name: str, file: Path) -> None:
        spec: Any = spec_from_file_location(name, file)
        module = self.modules[name] = sys.modules[name] = module_from_spec(spec)
        self.files[name] = file
        _loaded_from_files.add(name)
        # From the source, so that no cached bytecode beside it runs in place of what the user has read.
        exec(compile(file.read_bytes(), file, "exec"), vars(module))

    def find(self, path: str, bases: Kinds, key: str) -> Any:
        """What an import path or a class's name alone stands for, under a `key` that takes one of `bases`."""
        sys.modules.update(self.modules)  # Another run may have loaded its own file of the same name since.
        if path in self.classes:
            return self.classes[path]
        allowed = [*self.packages, "torch.nn"]
        # A logger may write files or reach a service, so Lightning's classes go only where the Trainer takes them.
        if any(base.__module__.startswith("lightning.") for base in bases):
            allowed += _LIGHTNING
        module, _, name = path.rpartition(".")
        ours = getattr(icl_lightning, name, None)

        if _is_within(module, ["icl_lightning"]) and isinstance(ours, type):
            return ours
        if module in ("", "icl_lightning") or not is_import_path(path):
            return self._by_name(path.removeprefix("icl_lightning."), bases, allowed, key)
        if _is_within(module, allowed):
            try:
                found = resolve_name(path)
            except (ImportError, AttributeError) as error:
                raise UsageError(f"{key}: {self._missing(module, name)}") from error
            # An allowed module also holds whatever it has imported from others.
            module = getattr(found, "__module__", None) or name
            if _is_within(module, allowed) or found is ours:
                return found
        if module == "__main__":
            raise UsageError(
                f"{key} names {name}, a class of a script or notebook. Define it, and pass allow=[{name}]."
            )
        raise UsageError(
            f"{key} names {path}, which would run code from '{module}'. "
            f"If you trust it, add --allow {module} (in Python, allow=['{module}'])."
        )

    def pinned(self, name: str, key: str) -> str:
        """Another library's model, with its revision. Finding that is a download, so the user must have named it."""
        if (model := name.partition("@")[0]) not in [allowed.partition("@")[0] for allowed in self.names]:
            raise UsageError(
                f"{key} names {model}, which would be downloaded and run. "
                f"If you want that, add --allow {model} (in Python, allow=['{model}'])."
            )
        return adapter_of(name).pinned(name)

    def _by_name(self, name: str, bases: Kinds, allowed: list[str], key: str) -> Any:
        """Our own class comes first, then the user's, then a library's. One of ours may be of the wrong kind."""
        ours = getattr(icl_lightning, name, None)
        candidates = [ours, *self.classes.values()]
        for module in allowed:
            candidates += vars(import_module(module)).values()
        fitting = [cls for cls in candidates if isinstance(cls, type) and issubclass(cls, bases)]
        for cls in (*fitting, ours):
            if isinstance(cls, type) and cls.__name__ == name:
                return self.find(class_path(cls), bases, key)
        our_classes = [public for public in dir(icl_lightning) if public[0].isupper()]
        advice = suggest(name, our_classes + [cls.__name__ for cls in fitting])
        if not advice.startswith("Did you mean"):  # Most of the classes are of another kind.
            advice = "Name a class of icl_lightning, or your own as module.Class."
        raise UsageError(f"{key}: there is no class '{name}'. {advice}")

    def _missing(self, module: str, name: str) -> str:
        file = self.files.get(module)
        if file and (file.parent / "run.json").exists():
            return (
                f"the run's own copy of {file.name}, {file}, is used, and has no '{name}'. "
                "Put new code in a file with another name, and allow that too."
            )
        defined = getattr(sys.modules.get(module), "__dict__", {})
        classes = [key for key, value in defined.items() if isinstance(value, type)]
        return (
            f"there is no class '{name}' in {file or module}. {suggest(name, classes)} "
            f"In Python, a class that is defined elsewhere can be passed as allow=[{name}]."
        )


def adapter_of(name: object) -> Any:
    """The class for a name such as `hf:NAME`, if it is one. A URL is none."""
    prefix = isinstance(name, str) and re.match(r"(\w+):(?!//)", name)
    return prefix and icl_lightning.adapters().get(prefix[1])


def users_files(names: Iterable[str], loaded: Mapping[str, Path]) -> dict[str, Path]:
    """Every file of these modules or packages, and of those that they import, other than installed libraries.

    `loaded` has the modules that came from a file of their own, by name.
    """
    found, seen = {}, {*names, "icl_lightning"}
    roots = [root for name in seen - {"icl_lightning"} for root in _roots(name, loaded)]
    for root in roots:  # The list grows as imports are found.
        for file in sorted(root.rglob("*.py")) if root.is_dir() else [root]:
            found[file.relative_to(root.parent).as_posix()] = file
            for name in _imported_by(file) - seen:
                seen.add(name)
                roots += filter(is_users_file, _roots(name, loaded))
    return found


def _imported_by(file: Path) -> set[str]:
    """The top-level names in a file's `from a.b import c` and `import a.b, c` lines."""
    lines = re.findall(r"(?m)^\s*(?:from (\w+)|import (.+))", file.read_text(errors="replace"))
    modules = ",".join(map("".join, lines))
    return set(re.findall(r"(?:^|,)\s*(\w+)", modules))


def _roots(name: str, loaded: Mapping[str, Path]) -> list[Path]:
    """A module's file, or a package's folders."""
    if name in loaded:
        return [loaded[name]]
    spec: Any = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else find_spec(name)
    if spec is None:
        return []
    return list(map(Path, spec.submodule_search_locations or [spec.origin] * spec.has_location))


def is_import_path(text: str) -> bool:
    return all(map(str.isidentifier, text.split(".")))


def _is_within(module: str, packages: Sequence[str]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)
