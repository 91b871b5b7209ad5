"""YAML as plain data of a bounded size, with errors that give the line."""

import re
from pathlib import Path
from typing import Any

import yaml

from icl_lightning.config.merge import MAX_DEPTH
from icl_lightning.errors import UsageError

MAX_BYTES = 256 * 1024
MAX_VALUES = 10_000  # With every alias expanded.
MAX_TEXT = 4096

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

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self.depth = self.values = 0
        self.extents: dict[yaml.Node, tuple[int, int]] = {}  # For each finished node: its values and its height.

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, values_before = self.peek_event().start_mark, self.values
        self.depth += 1
        _require(self.depth <= MAX_DEPTH, f"nested deeper than the limit of {MAX_DEPTH} levels", mark)
        is_alias = self.check_event(yaml.AliasEvent)
        node: Any = super().compose_node(parent, index)
        if is_alias:
            _require(node in self.extents, "an alias is inside the value that it names", mark)
            values, height = self.extents[node]
            self.values += values
            _require(self.depth + height <= MAX_DEPTH, f"nested deeper than the limit of {MAX_DEPTH} levels", mark)
        else:
            self.values += 1
            heights = [self.extents[child][1] + 1 for child in _checked_children(node)]
            self.extents[node] = self.values - values_before, max(heights, default=0)
        _require(self.values <= MAX_VALUES, f"more than the limit of {MAX_VALUES:,} values, aliases expanded", mark)
        self.depth -= 1
        return node

    def construct_number(self, node: yaml.Node) -> int | float:
        text = node.value.replace("_", "")
        if text.lstrip("+-").isdigit():
            return int(text)
        number = float(text)
        return int(number) if "e" in text.lower() and 1 <= number < 2**53 and number.is_integer() else number


_Loader.add_implicit_resolver(_TAG + "float", _NUMBER, list("-+.0123456789"))
_Loader.add_constructor(_TAG + "float", _Loader.construct_number)


def _checked_children(node: yaml.Node) -> list[yaml.Node]:
    _require(node.tag in _PLAIN_TAGS, f"the tag {node.tag} is not plain data", node.start_mark)
    if isinstance(node, yaml.ScalarNode):
        _require(len(node.value) <= MAX_TEXT, f"text longer than the limit of {MAX_TEXT} characters", node.start_mark)
        return []
    if isinstance(node, yaml.SequenceNode):
        return list(node.value)
    seen = set()
    for key, _ in node.value:
        _require(key.tag in (_TAG + "str", _TAG + "merge"), "a key must be text: put it in quotes", key.start_mark)
        _require(key.value not in seen, f"the key '{key.value}' appears twice", key.start_mark)
        seen.add(key.value)
    return [value for _, value in node.value]


def _require(condition: bool, problem: str, mark: yaml.Mark) -> None:
    if not condition:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Parse a document or a flag's value. `source` names it in errors."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        context = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        buffer = (error.problem_mark and error.problem_mark.buffer) or ""
        hint = next((f" {hint}" for pasted, hint in _PASTING_HINTS.items() if pasted in buffer), "")
        raise UsageError(f"{source}{line}: {error.problem}{context}.{hint}") from error
    except yaml.reader.ReaderError as error:
        raise UsageError(f"{source} is not UTF-8 text ({error.reason}, at position {error.position}).") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:  # Such as `!!int x`.
        raise UsageError(f"{source}: a value does not match its tag ({error}).") from error


def read_mapping(path: Path) -> dict[str, Any]:
    """Read a file of keys and values."""
    if not path.is_file():
        raise UsageError(f"{path} is not a file.")
    if path.stat().st_size > MAX_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_BYTES // 1024} KiB.")
    content = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(content, dict):
        raise UsageError(f"{path} is empty." if content is None else f"{path} must hold `key: value` lines.")
    return content


class _Dumper(yaml.SafeDumper):
    """Also quotes the text that `_Loader` would take for a number."""


_Dumper.add_implicit_resolver(_TAG + "float", _NUMBER, list("-+.0123456789"))


def format_yaml(content: Any) -> str:
    """Text that `parse_yaml` reads back as `content`."""
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
