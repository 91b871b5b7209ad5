"""The two ways to fail that users see as a short message."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from math import inf
from pathlib import Path
from sysconfig import get_path
from textwrap import shorten
from traceback import extract_tb
from typing import TypeVar

Number = TypeVar("Number", bound=float | None)
Word = TypeVar("Word", bound=str | None)


class UsageError(ValueError):
    """A mistake in what the user gave. The command line exits with `status`."""

    status = 2


class Leak(UsageError):
    """A predictor can see the answer, or other examples."""


class RunFailed(RuntimeError):
    """A run that started and did not finish. The command line exits with `status`."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class AllRanksFailed(RunFailed):
    """Every rank raises this at the same step, so none is left waiting for another."""


class Diverged(AllRanksFailed):
    """The loss, the weights or the predictions are no longer finite."""


@contextmanager
def blaming(place: str, *foreign: type[Exception]) -> Iterator[None]:
    """Say where a mistake is. Errors of the `foreign` kinds, as a library raises them, count as mistakes too."""
    try:
        yield
    except UsageError as error:
        raise type(error)(f"{place}: {error}") from None
    except foreign as error:
        raise UsageError(f"{place}: {root_cause(error)}") from error


def root_cause(error: BaseException) -> str:
    """The first line of the innermost error's message, and the last line of the user's code that it passed."""
    while error.__cause__ and not isinstance(error, UsageError):
        error = error.__cause__
    message = str(error).strip().partition("\n")[0]
    if isinstance(error, UsageError):
        return message
    place = ""
    for frame in extract_tb(error.__traceback__):
        if is_users_file(Path(frame.filename)):
            place = f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {message}{place}"


def is_users_file(path: Path) -> bool:
    """Whether a file or folder of code is neither ours, nor Python's, nor an installed library's."""
    is_library = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    is_ours_or_pythons = path.is_relative_to(Path(__file__).parent) or path.is_relative_to(get_path("stdlib"))
    return path.exists() and not is_library and not is_ours_or_pythons


def check_range(name: str, value: Number, low: float, high: float = inf) -> Number:
    """The value, unless it is outside `low .. high`, NaN or infinite. None stands for a setting that is left out."""
    if value is not None and (not low <= value <= high or value == inf):
        allowed = f"at least {low}" if high == inf else f"between {low} and {high}"
        raise UsageError(f"{name} must be {allowed}, but is {value}.")
    return value


def check_choice(name: str, value: Word, choices: Collection[str | None]) -> Word:
    """The word, unless it is none of the choices. If a setting may be left out, None is among them."""
    if value not in choices:
        raise UsageError(f"Unknown {name} '{value}'. {suggest(str(value), filter(None, choices))}")
    return value


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice or, if none is near, lists as many as can be read."""
    by_lower_case = {choice.lower(): choice for choice in sorted(choices)}
    if near := get_close_matches(word.lower(), by_lower_case, n=1):
        return f"Did you mean '{by_lower_case[near[0]]}'?"
    return f"Choose from: {shorten(', '.join(by_lower_case.values()), 400) or 'nothing'}."
