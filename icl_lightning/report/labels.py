"""Short names for runs, from the settings that set them apart."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_NAMES = ("run", "variant")  # Their values are names already.


def readable_labels(settings: Sequence[Mapping[str, str]]) -> list[str]:
    """A label for each run, such as `lr = 0.01, mask = WindowMask`. Runs that differ in the seed alone share one.

    A key keeps as many of its last parts as tell it from the others. Of a value in JSON, only what varies is shown.
    """
    distinct = {tuple(each.items()): each for each in settings}
    flat = {
        run: dict(leaf for key, text in each.items() if key != "seed" for leaf in _leaves(key, _parsed(key, text)))
        for run, each in distinct.items()
    }
    keys = dict.fromkeys(key for each in flat.values() for key in each)
    swept = {key for each in distinct.values() for key in each}
    varying = [key for key in keys if len({each.get(key) for each in flat.values()}) > 1]
    shown = varying or [key for key in keys if key in swept]
    prefixes = {key: "" if key in _NAMES else f"{_shortest(key, shown)} = " for key in shown}
    labels = {run: ", ".join(prefixes[key] + each[key] for key in shown if key in each) for run, each in flat.items()}
    return [labels[tuple(each.items())] for each in settings]


def varying_keys(settings: Sequence[Mapping[str, str]]) -> list[str]:
    """The keys that have several values, other than the seed."""
    keys = [key for key in (settings[0] if settings else ()) if key != "seed"]
    return [key for key in keys if len({each.get(key) for each in settings}) > 1]


def _parsed(key: str, text: str) -> Any:
    try:
        return json.loads(text) if text.startswith("{") and key not in _NAMES else text
    except (ValueError, RecursionError):
        return text


def _leaves(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if not isinstance(value, dict) or not value:
        text = value if isinstance(value, str) else json.dumps(value)
        yield key, text.removeprefix("icl_lightning.")
        return
    for name, each in value.items():
        yield from _leaves(key if name in ("class_path", "init_args") else f"{key}.{name}", each)


def _shortest(key: str, keys: Sequence[str]) -> str:
    parts = key.split(".")
    endings = (parts[-count:] for count in range(1, len(parts) + 1))
    unique = (each for each in endings if sum(other.split(".")[-len(each) :] == each for other in keys) == 1)
    return " ".join(next(unique, parts)).replace("_", " ")
