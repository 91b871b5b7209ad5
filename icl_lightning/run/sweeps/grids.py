"""The grid of a sweep, and the names of its members. Nothing here imports torch."""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from icl_lightning.config.read import Config, Overrides, pairs
from icl_lightning.config.yaml_text import parse_yaml
from icl_lightning.errors import UsageError

MAX_MEMBERS = 10_000


def parse_grid(options: Sequence[str]) -> dict[str, list[Any]]:
    """The grid of `--grid KEY=a,b`. Values are the items of a YAML list, so `[0.9,0.99],[0.8,0.9]` is two."""
    grid = []
    for option in options:
        key, _, text = option.partition("=")
        key = key.strip().removeprefix("--")
        values = parse_yaml(f"[{text}]", f"--grid {key}")
        if not key or not isinstance(values, list) or not values:
            raise UsageError(f"--grid takes KEY=a,b,c, but got '{option}'.")
        grid.append((key, values))
    return checked_grid(grid)


def checked_grid(given: Overrides) -> dict[str, list[Any]]:
    """Each short key's values, which are plain data."""
    grid: dict[str, list[Any]] = {}
    for key, values in pairs(given):
        key = key.replace(".init_args.", ".")
        if not isinstance(values, list) or not values:
            raise UsageError(f"The grid needs a list of values for {key}.")
        if key in grid:
            raise UsageError(f"The grid names {key} twice. Give all its values at once.")
        if len({folder_name(as_labels({key: value})) for value in values}) < len(values):
            raise UsageError(f"The grid repeats a value of {key}.")
        grid[key] = values
    if not grid:
        raise UsageError("The grid is empty.")
    if (size := math.prod(map(len, grid.values()))) > MAX_MEMBERS:
        raise UsageError(f"The grid has {size:,} members, more than the limit of {MAX_MEMBERS:,}.")
    return grid


def combinations(grid: dict[str, list[Any]]) -> list[Config]:
    """Each member's settings. The last key changes fastest."""
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def as_labels(settings: Config) -> dict[str, str]:
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in settings.items()}


def folder_name(labels: Mapping[str, str]) -> str:
    """It does not depend on the member's index, so a grid can grow and keep its finished members."""
    name = ",".join(f"{key}={value}" for key, value in sorted(labels.items()))
    safe = re.sub(r"[^\w.,=-]", "_", name, flags=re.ASCII)[:120]
    return name if safe == name else f"{safe}-{digest(name)[:8]}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
