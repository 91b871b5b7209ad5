"""`icl analyze`: any analysis as a command, with its options and help taken from the function."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

import docstring_parser
import typer
from typer.core import TyperGroup

from icl_lightning.core.rows import Row, Rows
from icl_lightning.errors import UsageError
from icl_lightning.report.results_file import Report, TextTable
from icl_lightning.run import analyze as analyses
from icl_lightning.run.folder import RunFolder

from .options import Allow, NewFolder, Run
from .printing import print_counts, print_results, print_table, quoted, say

_Steps = Annotated[
    str | None, typer.Option(metavar="N|all", help="Use the checkpoint kept at this step, or follow all that are kept.")
]


class _Analyses(TyperGroup):
    """Builds a command only once it is named, since that imports the analysis, and torch with it."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        ours = analyses.shipped_analyses()
        with formatter.section("Analyses"):
            formatter.write_dl([(name, docstring.partition("\n")[0]) for name, (_, docstring) in ours.items()])

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        # The function may be in the run's folder, and is needed before its options can be parsed.
        name, *rest = args
        words = [word for each in rest for word in (each.split("=", 1) if each.startswith("--allow=") else [each])]
        allow = [value for flag, value in zip(words, words[1:], strict=False) if flag == "--allow"]  # noqa: RUF007
        run = next((Path(word) for word in words if "." in name and _is_run(word)), None)
        return name, _command(name, analyses.find_analysis(name, run, allow)), rest


analyze = typer.Typer(
    cls=_Analyses,
    help="Look inside a trained model. Name one of these analyses, or a function of your own as module.function.",
    no_args_is_help=True,
)


def _is_run(word: str) -> bool:
    try:
        return RunFolder(word).holds_run
    except (OSError, RuntimeError, UsageError):  # Not every argument is a possible path.
        return False


def _command(name: str, function: analyses.Analysis) -> Any:
    def command(_run: Path | None = None, **options: Any) -> None:
        allow = options.pop("allow", None) or []
        if (step := options.get("step")) is not None:
            if not (step.isdecimal() or step.lower() == "all"):
                raise UsageError(f"--step takes a whole number or 'all', but got '{step}'.")
            options["step"] = int(step) if step.isdecimal() else "all"
        _print_report(analyses.analyze(function, _run, allow=allow, **options))

    def shared(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)

    docstring = docstring_parser.parse(function.__doc__ or "")
    own = _own_parameters(function, {each.arg_name: each.description for each in docstring.params})
    if analyses.takes_run(function):
        own = [shared("_run", Run, inspect.Parameter.empty), *own, shared("step", _Steps)]
    parameters = [*own, shared("out", NewFolder), shared("allow", Allow)]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    text = "\n\n".join(filter(None, [docstring.short_description, docstring.long_description]))
    app.command(name, help=text)(command)
    try:
        return typer.main.get_command(app)
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"'{name}' has an argument that cannot be typed as an option. {error}.") from error


def _own_parameters(function: analyses.Analysis, helps: dict[str, str | None]) -> Sequence[inspect.Parameter]:
    """Those after the run. A positional one without a default is an argument, and any other is an option."""
    found = []
    for each in list(inspect.signature(function).parameters.values())[analyses.takes_run(function) :]:
        if each.name in ("step", "out", "allow", "help"):
            raise UsageError(f"Every analysis has --{each.name} already. Give that argument another name.")
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            continue
        annotation = each.annotation
        if annotation is each.empty:
            annotation = str if each.default is each.empty or each.default is None else type(each.default)
        # One at a time, so that the run's own annotation need not be importable.
        holder: Any = SimpleNamespace(__annotations__={"type": annotation})
        annotation = get_type_hints(holder, inspect.unwrap(function).__globals__)["type"]
        kind = typer.Option if each.kind == each.KEYWORD_ONLY or each.default is not each.empty else typer.Argument
        annotation = Annotated[annotation, kind(help=helps.get(each.name))]
        found.append(each.replace(kind=each.KEYWORD_ONLY, annotation=annotation))
    return found


def _print_report(report: Report) -> None:
    printed = report.rows if report.printed is None else report.printed
    for each in printed:
        if isinstance(each, TextTable):
            print_table(*each)
        elif not isinstance(each, Row):
            say(each)
    print_results([each for each in printed if isinstance(each, Row)], report.axis or "x")
    print_counts(Rows(report.rows).counts)
    if report.path is not None:
        say(f"Results and figures are in {quoted(report.path)}")
    elif not printed:
        say("The analysis returned no rows, so nothing was written.")
