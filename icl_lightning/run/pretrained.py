"""The trained runs that come with the package, and their names. Nothing here imports torch."""

import os
from pathlib import Path

from icl_lightning.errors import UsageError, suggest

PREFIX = "pretrained:"
ROOT = Path(__file__).resolve().parents[1] / "pretrained"


def pretrained_names() -> list[str]:
    """The recipes that have weights."""
    return sorted(path.parent.relative_to(ROOT).as_posix() for path in ROOT.glob("*/*/run.json"))


def locate(path: Path | str) -> Path:
    """A path, in which `pretrained:NAME` stands for a shipped run. A folder that really has that name comes first."""
    given = Path(path).as_posix()
    if not given.lower().startswith(PREFIX) or os.path.lexists(given):
        return Path(path).expanduser()
    name = given.lower().removeprefix(PREFIX).strip()
    if name not in (names := pretrained_names()):
        raise UsageError(f"No recipe called '{name[:80]}' comes with weights. {suggest(name, names)}")
    return ROOT / name


def pretrained_name(path: Path) -> str | None:
    """The name of the shipped run that a path is in, if it is in one."""
    real = Path(os.path.realpath(path))
    return "/".join(real.relative_to(ROOT).parts[:2]) if real.is_relative_to(ROOT) else None
