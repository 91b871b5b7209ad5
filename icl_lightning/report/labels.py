"""Short names for runs, from the settings that set them apart."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import pandas as pd

from icl_lightning.config.merge import flatten
from icl_lightning.core.rows import NAMES


def readable_labels(settings: pd.DataFrame) -> list[str]:
    """A label for each row, such as `lr = 0.01, mask = WindowMask`. Runs that differ in the seed alone share one.

    A key keeps as many of its last parts as tell it from the others. Of a value in JSON, only what varies is shown.
    """
    texts = settings.drop(columns="seed", errors="ignore").astype("string")
    if texts.empty:
        return [""] * len(texts)
    runs = texts.groupby(list(texts), sort=False, dropna=False)
    leaves = list(map(_leaves, runs.head(1).to_dict("records")))
    table = pd.DataFrame(leaves)
    shown = varying(table) or list(table.filter(texts.columns))
    prefixes = {key: "" if key in NAMES else f"{_shortest(key, shown)} = " for key in shown}
    labels = [", ".join(prefixes[key] + run[key] for key in shown if key in run) for run in leaves]
    return [labels[run] for run in runs.ngroup()]


def varying(settings: pd.DataFrame) -> list[str]:
    """The columns that have several values, other than the seed."""
    return [key for key in settings.columns if key != "seed" and settings[key].nunique(dropna=False) > 1]


def _leaves(run: dict[str, Any]) -> dict[str, str]:
    """A run's settings, with each part of a mapping under a dotted key of its own."""
    parsed = {key: text for key, text in run.items() if text is not None}
    for key, text in parsed.items():
        if text.startswith("{") and key not in NAMES:
            with suppress(ValueError, RecursionError):
                parsed[key] = json.loads(text)
    return {key: str(value).removeprefix("icl_lightning.") for key, value in flatten(parsed).items()}


def _shortest(key: str, keys: Iterable[str]) -> str:
    ending = ""
    for part in reversed(key.split(".")):
        ending = f".{part}{ending}"
        if sum(f".{other}".endswith(ending) for other in keys) == 1:
            break
    return ending.replace(".", " ").replace("_", " ").strip()
