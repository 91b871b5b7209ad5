"""Recipes as written: finding them, following `extends`, and laying overrides over them.

Nothing here imports torch or a user's code.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple, Self

from icl_lightning.config.merge import LIVE, Config, as_list, flatten, merge, short_key
from icl_lightning.config.migrate import FORMER, lay_recipe, written_format
from icl_lightning.config.yaml_text import parse_yaml, read_mapping
from icl_lightning.errors import UsageError, suggest

Overrides = Mapping[str, Any] | Iterable[tuple[str, Any]]
"""Dotted keys and their values, applied in order."""
Pairs = list[tuple[str, Any]]

MAX_EXTENDS = 16
_FREE_TEXT = ("description", "cost")


@dataclass
class RecipeSource:
    """A recipe as written.

    Attributes:
        config: Its merged settings.
        layers: The file of each layer, beside the settings that it gives, by short dotted key. Overrides have no file.
        folders: The folders that those files are in.
    """

    name: str
    config: Config
    layers: list[tuple[str, Config]]
    folders: list[Path]

    def override(self, overrides: Overrides, evaluating: bool = False) -> Self:
        """With overrides laid over it in order. They are plain data."""
        if not (changes := [{key: value} for key, value in pairs(overrides)]):
            return self
        typed = flatten(reduce(merge, changes, {}))
        config = reduce(merge, changes, _yielding_to(self.config, typed, evaluating))
        return replace(self, config=config, layers=[*self.layers, ("", typed)])

    def layers_setting(self, *keys: str) -> list[int]:
        """The indices of the layers that give one of these keys a value."""
        return [
            index for index, (_, given) in enumerate(self.layers) if any(given.get(key) is not None for key in keys)
        ]

    def last_setting(self, key: str) -> int:
        """The index of the last such layer, or -1."""
        return max(self.layers_setting(key), default=-1)

    @contextmanager
    def naming_origins(self) -> Iterator[None]:
        """Add the file that a key was inherited from to an error about it.

        Such an error starts with the key, or with its owner's key and then mentions its name.
        """
        try:
            yield
        except UsageError as error:
            origins = {key: file for file, given in self.layers for key in given}
            subject, *words = re.split(r"[.:,']* |'", str(error).removeprefix("Unknown key '"))
            for key in [*(f"{subject}.{word}" for word in words), subject]:
                found = {file for setting, file in origins.items() if f"{setting}.".startswith(f"{key}.")}
                if len(found) == 1 and found.isdisjoint({"", self.layers[-1][0]}):
                    error.args = (f"{error} ({key} is inherited from {found.pop()}.)",)
                    break
            raise


def _yielding_to(config: Config, typed: Config, evaluating: bool) -> Config:
    """The config without those of its evaluations' own changes that would hide the keys that the user typed.

    In training, `data` sets the training task, so only a `test_` key is meant for the evaluations. Other evaluations
    than `standard` are defined by their changes to the model, and keep them.
    """
    if not isinstance(evaluations := config.get("evaluate"), dict):
        return config
    yielding = {}
    for name, evaluation in evaluations.items():
        meant = ["data." if evaluating else "data.test_"]
        if name == "standard" or (evaluating and not evaluations.get("standard")):
            meant.append("model.")
        yielding[name] = _without(evaluation, [key for key in typed if key.startswith(tuple(meant))])
    return config | {"evaluate": yielding}


def _without(node: Any, dropped: list[str], key: str = "") -> Any:
    if not isinstance(node, dict) or LIVE in node:
        return node
    return {
        name: _without(child, dropped, child_key)
        for name, child in node.items()
        if (child_key := short_key(key, name)) not in dropped
    }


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
    recipes = []
    for name, path in shipped_recipes().items():
        config = read_recipe(name).config
        recipes.append(RecipeInfo(name, config["cost"], config["description"], path))
    return recipes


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
    current = [recipe for recipe in shipped if not recipe.startswith(FORMER)]
    raise UsageError(f"There is no recipe or file '{name}'. {suggest(name, [*current, *beside])} See: icl recipes")


def read_recipe(recipe: str | Path | Config) -> RecipeSource:
    """Read a recipe, or take its keys and values, and lay it over those that it extends. Each comes only once."""
    shipped = shipped_recipes("**/*.yaml")
    source = RecipeSource("", {}, [], [])
    seen: set[Path] = set()

    def read(name: str, children: list[Path]) -> None:
        """`children` are the files that led here, each of which extends the next."""
        path = find_recipe(name, children[-1].parent if children else Path())
        real, lineage = path.resolve(), [*children, path]
        if real in map(Path.resolve, children):
            raise UsageError(f"Recipes extend each other in a circle: {' -> '.join(file.name for file in lineage)}.")
        if real not in seen:
            if len(seen) > MAX_EXTENDS:
                raise UsageError(f"A recipe extends more than the limit of {MAX_EXTENDS} recipes.")
            seen.add(real)
            source.folders.append(real.parent)
            lay(name, read_mapping(path), lineage)

    def lay(name: str, layer: Config, lineage: list[Path]) -> None:
        subject, parents = name or "The recipe", as_list(layer.pop("extends", None))
        if not all(isinstance(parent, str) for parent in parents):
            raise UsageError(f"{subject}: extends must be a recipe's name or path, or a list of them.")
        version = written_format(layer, parents, shipped, is_shipped=name in shipped)
        for parent in parents:
            read(FORMER + parent if version == 1 and FORMER + parent in shipped else parent, lineage)
        source.config.pop("cost", None)  # A parent's cost says nothing of its child's.
        source.config = lay_recipe(source.config, layer, version, subject)
        source.layers.append((name, flatten(merge({}, layer))))

    if isinstance(recipe, dict):
        lay("", dict(recipe), [])
        name = as_list(recipe.get("extends") or "run")[0]
    else:
        name = os.fspath(recipe)
        read(name, [])
    source.name = name.replace("/", "-") if name in shipped_recipes() else Path(name).stem
    return source


def pairs(overrides: Overrides | None) -> Pairs:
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
        if key in _FREE_TEXT and equals and not text.startswith(("'", '"')):
            yield key, text
        elif text and (equals or not text.startswith("--")):
            yield key, parse_yaml(text, f"--{key}")
        else:
            raise UsageError(f"--{key} is not an option, or lacks its value. Write a setting as --key.path=value.")


def format_flags(overrides: Overrides) -> list[str]:
    """Flags that `parse_flags` reads back."""
    return [f"--{key}={json.dumps(value, ensure_ascii=False)}" for key, value in pairs(overrides)]
