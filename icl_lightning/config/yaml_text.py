"""YAML as plain data of a bounded size, with errors that give the line."""

import re
from collections.abc import Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any

import yaml

from icl_lightning.config.merge import MAX_DEPTH, Config
from icl_lightning.errors import UsageError

MAX_BYTES = 256 * 1024
MAX_VALUES = 10_000  # With every alias expanded.
MAX_TEXT = 4096

_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + name for name in ("null", "bool", "int", "float", "str", "seq", "map", "merge")}
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?$")
_PASTING_HINTS = {
    "\xa0": "It has no-break spaces, which YAML does not count as spaces.",
    "\n\t": "Indent with spaces, not tabs.",
    "\n```": "Remove the ``` lines around it.",
}


class _Loader(yaml.SafeLoader):
    """Reads numbers as people mean them: YAML 1.1 takes `1e-3` for text, `010` for 8 and `1:30` for 90.

    A YAML 1.2 reader would do that too. But it takes `no` for text and `5e5` for a float, which would break users'
    recipes, and it has no limits of depth or size.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag in {_TAG + "null", _TAG + "bool", _TAG + "merge"}]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> Any:
        _check(node, [], count(1))
        return super().construct_document(node)

    def construct_number(self, node: yaml.Node) -> int | float:
        text = node.value.replace("_", "")
        if text.lstrip("+-").isdigit():
            return int(text)
        number = float(text)
        return int(number) if "e" in text.lower() and 1 <= number < 2**53 and number.is_integer() else number


class _Dumper(yaml.SafeDumper):
    """Also quotes the text that `_Loader` would take for a number."""


for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(_TAG + "float", _NUMBER, "-+.0123456789")
_Loader.add_constructor(_TAG + "float", _Loader.construct_number)


def _check(node: yaml.Node, parents: list[yaml.Node], values: Iterator[int]) -> None:
    """Refuse what is not plain data within the limits. An alias is the node that it names, so it counts in full."""
    _require(node not in parents, "an alias is inside the value that it names", node)
    _require(len(parents) < MAX_DEPTH, _TOO_DEEP, node)
    _require(next(values) <= MAX_VALUES, f"more than the limit of {MAX_VALUES:,} values, aliases expanded", node)
    _require(node.tag in _PLAIN_TAGS, f"the tag {node.tag} is not plain data", node)
    if isinstance(node, yaml.ScalarNode):
        _require(len(node.value) <= MAX_TEXT, f"text longer than the limit of {MAX_TEXT} characters", node)
        return
    children = node.value
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, _ in node.value:
            _require(key.tag in (_TAG + "str", _TAG + "merge"), "a key must be text: put it in quotes", key)
            _require(key.value not in seen, f"the key '{key.value}' appears twice", key)
            seen.add(key.value)
        children = chain(*node.value)
    for child in children:
        _check(child, [*parents, node], values)


def _require(condition: bool, problem: str, node: yaml.Node) -> None:
    if not condition:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Parse a document or a flag's value. `source` names it in errors."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark: Any = error.problem_mark
        context = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        hint = next((f" {hint}" for pasted, hint in _PASTING_HINTS.items() if pasted in mark.buffer), "")
        raise UsageError(f"{source}, line {mark.line + 1}: {error.problem}{context}.{hint}") from error
    except RecursionError:
        raise UsageError(f"{source}: {_TOO_DEEP}.") from None
    except yaml.reader.ReaderError as error:
        raise UsageError(f"{source} is not UTF-8 text ({error.reason}, at position {error.position}).") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:  # Such as `!!int x`.
        raise UsageError(f"{source}: a value does not match its tag ({error}).") from error


def read_mapping(path: Path) -> Config:
    """Read a file of keys and values."""
    if not path.is_file():
        raise UsageError(f"{path} is not a file.")
    if path.stat().st_size > MAX_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_BYTES // 1024} KiB.")
    content = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(content, dict):
        raise UsageError(f"{path} is empty." if content is None else f"{path} must hold `key: value` lines.")
    return content


def format_yaml(content: Any) -> str:
    """Text that `parse_yaml` reads back as `content`."""
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
