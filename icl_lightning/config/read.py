"""Recipes as written: finding them, following `extends`, and laying overrides over them.

Nothing here imports torch or a user's code.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from icl_lightning.config.merge import LIVE, flatten, merge, short_key
from icl_lightning.config.migrate import FORMER, lay_recipe, written_format
from icl_lightning.config.yaml_text import parse_yaml, read_mapping
from icl_lightning.errors import UsageError, suggest

Config = dict[str, Any]
Overrides = Mapping[str, Any] | Iterable[tuple[str, Any]]
"""Dotted keys and their values, applied in order."""

MAX_EXTENDS = 16
FREE_TEXT = ("description", "cost")


class RecipeSource(NamedTuple):
    """A recipe as written: its merged settings, its layers by origin, and the folders that its files are in."""

    name: str
    config: Config
    layers: list[tuple[str, Config]]
    folders: list[Path]

    def override(self, overrides: Overrides, evaluating: bool = False) -> "RecipeSource":
        """With overrides laid over it in order. They are plain data."""
        changes = [{key: value} for key, value in pairs(overrides)]
        typed: Config = reduce(merge, changes, {})
        config = reduce(merge, changes, _yielding_to(self.config, typed, evaluating))
        return self._replace(config=config, layers=[*self.layers, ("", typed)] if changes else self.layers)

    def layers_setting(self, *keys: str) -> list[int]:
        """The indices of the layers that give one of these short dotted keys a value."""
        settings = [flatten(merge({}, layer)) for _, layer in self.layers]
        return [index for index, given in enumerate(settings) if any(given.get(key) is not None for key in keys)]

    @contextmanager
    def naming_origins(self) -> Iterator[None]:
        """Add the file that a key was inherited from to an error that carries that key, or starts with it."""
        try:
            yield
        except UsageError as error:
            origins = {key: origin for origin, layer in self.layers for key in flatten(merge({}, layer))}
            for key in getattr(error, "keys", [str(error).partition(": ")[0], str(error).partition(" ")[0]]):
                found = {origin for each, origin in origins.items() if f"{each}.".startswith(f"{key}.")}
                if len(found) == 1 and found.isdisjoint({"", self.layers[-1][0]}):
                    error.args = (f"{error} ({key} is inherited from {found.pop()}.)",)
                    break
            raise


def _yielding_to(config: Config, typed: Config, evaluating: bool) -> Config:
    """The config without those of its evaluations' own changes that would hide what the user typed.

    In training, `data` sets the training task, so only a `test_` key is meant for the evaluations. Other evaluations
    than `standard` are defined by their changes to the model, and keep them.
    """
    if not isinstance(config.get("evaluate"), dict):
        return config
    evaluations = dict(config["evaluate"])
    for name, evaluation in evaluations.items():
        follows_model = name == "standard" or (evaluating and not evaluations.get("standard"))
        meant = ("data." if evaluating else "data.test_", *["model."] * follows_model)
        evaluations[name] = _without(evaluation, [key for key in flatten(typed) if key.startswith(meant)])
    return {**config, "evaluate": evaluations}


def _without(node: Any, dropped: list[str], key: str = "") -> Any:
    if not isinstance(node, dict) or LIVE in node:
        return node
    keys = {name: short_key(key, name) for name in node}
    return {name: _without(node[name], dropped, keys[name]) for name in node if keys[name] not in dropped}


class RecipeInfo(NamedTuple):
    """A shipped recipe, and its file."""

    name: str
    cost: str
    description: str
    path: Path

    @property
    def pretrained(self) -> bool:
        """Whether `pretrained:NAME` holds its trained weights."""
        return (files("icl_lightning") / "pretrained" / self.name / "run.json").is_file()


def list_recipes() -> list[RecipeInfo]:
    """The package's own recipes."""
    found = {name: (read_recipe(name).config, path) for name, path in shipped_recipes().items()}
    return [RecipeInfo(name, config["cost"], config["description"], path) for name, (config, path) in found.items()]


def shipped_recipes(pattern: str = "*/*.yaml") -> dict[str, Path]:
    """The package's own recipes, by name."""
    root = Path(str(files("icl_lightning.recipes")))
    return dict(sorted((path.relative_to(root).with_suffix("").as_posix(), path) for path in root.glob(pattern)))


def find_recipe(name: str, relative_to: Path = Path()) -> Path:
    """A shipped recipe or variant by its name, or else a file."""
    shipped, path = shipped_recipes("**/*.yaml"), relative_to / Path(name).expanduser()
    if name in shipped:
        return shipped[name]
    if path.is_file():
        return path
    if (path / "recipe.yaml").is_file():
        raise UsageError(f"{name} is a folder. To repeat that run, give {Path(name, 'recipe.yaml')}.")
    beside = [str(Path(name).with_name(file.name)) for file in path.parent.glob("*.y*ml")] if path.name else []
    current = [each for each in shipped if not each.startswith(FORMER)]
    raise UsageError(f"There is no recipe or file '{name}'. {suggest(name, [*current, *beside])}")


def read_recipe(recipe: str | Path | Config) -> RecipeSource:
    """Read a recipe, or take its keys and values, and lay it over those that it extends. Each comes only once."""
    shipped = shipped_recipes("**/*.yaml")
    source = RecipeSource("", {}, [], [])
    seen: set[Path] = set()

    def read(name: str, children: list[Path]) -> None:
        path = find_recipe(name, children[-1].parent if children else Path())
        if path.resolve() in map(Path.resolve, children):
            circle = " -> ".join(each.name for each in [*children, path])
            raise UsageError(f"Recipes extend each other in a circle: {circle}.")
        if path.resolve() not in seen:
            if len(seen) > MAX_EXTENDS:
                raise UsageError(f"A recipe extends more than the limit of {MAX_EXTENDS} recipes.")
            seen.add(path.resolve())
            source.folders.append(path.resolve().parent)
            lay(name, read_mapping(path), [*children, path])

    def lay(name: str, layer: Config, children: list[Path]) -> None:
        nonlocal source
        parents = [] if (extends := layer.pop("extends", None)) is None else extends
        parents = parents if isinstance(parents, list) else [parents]
        if not all(isinstance(parent, str) for parent in parents):
            raise UsageError(f"{name or 'The recipe'}: extends must be a recipe's name or path, or a list of them.")
        found = written_format(layer, parents, shipped, is_shipped=name in shipped)
        for parent in parents:
            read(FORMER + parent if found == 1 and FORMER + parent in shipped else parent, children)
        source.config.pop("cost", None)  # A parent's cost says nothing of its child's.
        config = lay_recipe(source.config, layer, found, name or "The recipe")
        source = source._replace(config=config, layers=[*source.layers, (name, layer)])

    if isinstance(recipe, dict):
        extends = recipe.get("extends") or "run"
        lay("", dict(recipe), [])
        name = extends[0] if isinstance(extends, list) else extends
    else:
        read(name := os.fspath(recipe), [])
    return source._replace(name=name.replace("/", "-") if name in shipped_recipes() else Path(name).stem)


def pairs(overrides: Overrides | None) -> list[tuple[str, Any]]:
    found = list(overrides.items() if isinstance(overrides, Mapping) else overrides or ())
    if not all(isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], str) for pair in found):
        raise UsageError("Overrides are dotted keys and their values, such as {'model.layers': 2}.")
    return found


def parse_flags(flags: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Keys and values, from `--key.path=value` or `--key.path value`. A value is YAML."""
    remaining = iter(flags)
    for flag in remaining:
        if not flag.startswith("--"):
            raise UsageError(f"Unexpected argument '{flag}'. Write a setting as --key.path=value.")
        key, equals, text = flag.removeprefix("--").partition("=")
        if not equals:
            text = next(remaining, "--")
        if key in FREE_TEXT and equals and not text.startswith(("'", '"')):
            yield key, text
            continue
        if not text or (not equals and text.startswith("--")):
            raise UsageError(f"--{key} is not an option, or lacks its value. Write a setting as --key.path=value.")
        yield key, parse_yaml(text, f"--{key}")


def format_flags(overrides: Overrides) -> list[str]:
    """Flags that `parse_flags` reads back."""
    return [f"--{key}={json.dumps(value, ensure_ascii=False)}" for key, value in pairs(overrides)]
