"""`icl analyze`: any analysis as a command, with its options and help taken from the function."""

import inspect
from collections.abc import Callable, Iterator
from inspect import Parameter
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

import typer
from typer.core import TyperGroup

import icl_lightning as icl
from icl_lightning.errors import UsageError
from icl_lightning.run.folder import RunFolder

from .options import Allow, Documented, NewFolder, Recipe, Run, import_libraries
from .printing import print_report

# Importing the analyses takes seconds, so the help has its own list. A test holds it to the functions.
HELP = """Look inside a trained model. Name one of these analyses, or a function of your own as module.function.

\b
For any task:
  attention  Every head's attention map on one example
  probe      How well a linear probe reads something from each layer
  lens       The metrics if the read-out came after each layer and loop
  paths      What each head gives the answer through one later activation
  phases     The step of training at which each tracked skill appears
  loops      A looped model's score after each loop, and where rules stop
  trace      A looped model's answer to a query of yours, loop by loop
  induction  Induction and previous-token heads, and what ablating them costs

\b
For regression:
  gradient   The prediction's gradient beside the least-squares weights
  ray        The prediction as the query moves along a line
  algorithm  The solvers and the iterations that are nearest to the model

\b
For algebra:
  coverage   The share of queries that each symbolic mechanism solves
  copying    The heads that copy a fact
  identity   The heads that answer queries with the identity
  closure    A subspace that carries the query's group
  table      The axioms and the model's score on a Cayley table of yours

\b
For matrix completion:
  extract    The update rule in a model's weights
  eagle      The EAGLE solver's iterations in four sweeps. It needs no run.
"""

_Steps = Annotated[
    str | None, typer.Option(metavar="N|all", help="Use the checkpoint kept at this step, or follow all that are kept.")
]


class _Analyses(TyperGroup):
    """Builds a command only once it is named, since that imports the analysis, and torch with it."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        import_libraries()
        from icl_lightning.run.analyze import find_analysis, takes_run

        # The function may be in the run's folder, and is needed before its options can be parsed.
        name, *rest = args
        words = [part for word in rest for part in (word.split("=", 1) if word.startswith("--allow=") else [word])]
        allow = [value for flag, value in pairwise(words) if flag == "--allow"]
        run = next(map(Path, filter(_is_run, words)), None)
        function = find_analysis(name, run, allow)
        return name, _command(name, function, takes_run(function)), rest


analyze = typer.Typer(cls=_Analyses, help=HELP, no_args_is_help=True)


def _is_run(word: str) -> bool:
    try:
        return RunFolder(word).holds_run
    except (OSError, RuntimeError, UsageError):  # Not every argument is a possible path.
        return False


def _command(name: str, function: Callable, takes_run: bool) -> Any:
    def command(
        *, _run: Run, recipe: Recipe = None, step: _Steps = None, out: NewFolder = None, allow: Allow = None
    ) -> None:
        """The arguments that analyses share. Those without a run have the last two."""

    def call(_run: Any = None, recipe: Any = None, step: Any = None, allow: Any = None, **options: Any) -> None:
        if step is not None and not step.isdecimal() and step.lower() != "all":
            raise UsageError(f"--step takes a whole number or 'all', but got '{step}'.")
        step = step and (int(step) if step.isdecimal() else "all")
        run = icl.load_run(_run, allow=allow, recipe=recipe) if recipe else _run
        print_report(icl.analyze(function, run, step=step, allow=allow, **options))

    own = _own_parameters(function, takes_run)
    run, *others = inspect.signature(command).parameters.values()
    parameters = [run, *own, *others] if takes_run else [*own, *others[-2:]]
    vars(call)["__signature__"] = inspect.Signature(parameters)
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(name, cls=Documented, help=function.__doc__ or "")(call)
    try:
        return typer.main.get_command(app)
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"'{name}' has an argument that cannot be typed as an option. {error}.") from error


def _own_parameters(function: Callable, takes_run: bool) -> Iterator[Parameter]:
    """Those after the run. A positional one without a default is an argument, and any other is an option."""
    for own in list(inspect.signature(function).parameters.values())[takes_run:]:
        if own.name in ("recipe", "step", "out", "allow", "help"):
            raise UsageError(f"Every analysis has --{own.name} already. Give that argument another name.")
        if own.kind in (own.VAR_POSITIONAL, own.VAR_KEYWORD):
            continue
        annotation = own.annotation
        if annotation is own.empty:
            annotation = str if own.default in (own.empty, None) else type(own.default)
        # One at a time, so that the run's own annotation need not be importable.
        holder: Any = SimpleNamespace(__annotations__={"type": annotation})
        annotation = get_type_hints(holder, inspect.unwrap(function).__globals__)["type"]
        kind = typer.Option if own.kind == own.KEYWORD_ONLY or own.default is not own.empty else typer.Argument
        yield own.replace(kind=own.KEYWORD_ONLY, annotation=Annotated[annotation, kind()])
