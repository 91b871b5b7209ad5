"""What several commands share: arguments, options, and a quick start."""

import gc
import re
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import docstring_parser
import typer
from typer.core import TyperCommand

from icl_lightning.errors import Number, UsageError


def _with_typed_models(names: list[str] | None) -> list[str]:
    """To type a language model's name anywhere in a command is to allow it."""
    return [*(names or []), *re.findall(r"""\bhf:[^\s,"'\]}]+""", " ".join(sys.argv))]


Run = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, pretrained:NAME, or hf:NAME.")]
RecipeToRun = Annotated[str, typer.Option(help="A name or a file. See: icl recipes")]
Recipe = Annotated[str | None, typer.Option(help="For hf:NAME, the recipe that gives the task and the evaluations.")]
Step = Annotated[int | None, typer.Option(help="Use the checkpoint kept at this step, not the latest.")]
NewFolder = Annotated[Path | None, typer.Option(help="A new folder. By default, in the run or runs/.")]
Allow = Annotated[
    list[str] | None,
    typer.Option(
        metavar="MODULE",
        help="Let the recipe import this module: installed, or a file beside the recipe. Or let it load hf:NAME.",
        callback=_with_typed_models,
    ),
]
Index = Annotated[int | None, typer.Option(help="Do only this run, counted from 0, as in an array job.")]
Jobs = Annotated[int | None, typer.Option(help="Runs at once. By default, one for each core or GPU.")]
Seeds = Annotated[int, typer.Option(help="Run so many seeds, counted up from the recipe's own.")]

# How a table of numbers is laid out.
Header = Annotated[
    bool | None, typer.Option("--header/--no-header", help="Whether a row names the columns. By default, if text.")
]
Labels = Annotated[
    int | None, typer.Option(help="So many columns on the left label the rows. By default, those of text.")
]
DecimalComma = Annotated[
    bool | None, typer.Option("--decimal-comma/--decimal-point", help="By default, as the numbers show.")
]


class Documented(TyperCommand):
    """A command whose function explains its arguments under `Args` in its docstring."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        docstring = docstring_parser.parse(self.help or "")
        helps = {argument.arg_name: argument.description for argument in docstring.params}
        self.help = docstring.description
        for parameter in self.params:
            vars(parameter)["help"] = helps.get(str(parameter.name), vars(parameter)["help"])


def numbers(flag: str, texts: list[str] | None, kind: Callable[[str], Number]) -> list[Number]:
    """Those of an option that is repeated, or that has commas between them."""
    try:
        return [kind(number) for text in texts or () for number in text.strip("[]").split(",")]
    except ValueError:
        raise UsageError(f"{flag} takes numbers with commas between them, but got {texts}.") from None


def import_libraries() -> None:
    """Import torch and Lightning out of the garbage collector's sight, which would spend seconds on their objects."""
    if "lightning" not in sys.modules:
        gc.disable()
        import_module("icl_lightning.run.stored_run")
        gc.freeze()
        gc.enable()
