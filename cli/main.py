"""The commands: each parses, calls the library, and prints."""

import re
import sys
import threading
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Literal

import typer

import icl_lightning as icl
from icl_lightning.config import read as config
from icl_lightning.config.yaml_text import format_yaml
from icl_lightning.errors import RunFailed, UsageError
from icl_lightning.run.sweeps.grids import parse_grid

from .analyze import analyze
from .complete import complete
from .computer import compute
from .generate import generate
from .options import Allow, Index, Jobs, NewFolder, Recipe, Run, Seeds, Step, import_libraries
from .printing import (
    installed_command,
    print_outcome,
    print_summary,
    print_table,
    print_verdicts,
    printable,
    quoted,
    say,
)

app = typer.Typer(
    help="In-context learning experiments as recipes. Start with: icl fit --recipe regression/linear",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(analyze, name="analyze")
_FIRST_RECIPES = ["regression/linear", "length/addition", "induction/recall", "algebra/copying"]
# Options are long only: a short one would take letters out of these extra arguments.
_TAKES_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}


@app.command(context_settings=_TAKES_SETTINGS)
def fit(
    context: typer.Context,
    recipe: Annotated[str | None, typer.Option(metavar="NAME|FILE", help="See: icl recipes")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A new run folder. By default, under runs/.")] = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Continue this run. With --recipe, start it if need be.")
    ] = None,
    print_config: Annotated[bool, typer.Option("--print-config", help="Print the resolved recipe, and stop.")] = False,
    allow: Allow = None,
) -> None:
    """Train, evaluate and draw. Change any setting with --key.path=value, such as --trainer.max_steps=200.

    --model.help and --data.help explain the settings of the recipe's model and task. So does --KEY.help for any part
    of them, such as model.optimizer, and --KEY.help=CLASS for another class.
    """
    asked = {flag: found for flag in context.args if (found := re.fullmatch(r"--([\w.]+)\.help(?:=(.+))?", flag))}
    overrides = list(config.parse_flags([flag for flag in context.args if flag not in asked]))
    import_libraries()
    if asked:
        from .settings_help import settings_help

        resolved = icl.resolve_recipe(recipe, overrides, resume=resume, allow=allow or []) if recipe or resume else {}
        for key, class_name in (found.groups("") for found in asked.values()):
            say(settings_help(key, class_name, resolved, allow or []))
        return
    if print_config:
        print(format_yaml(icl.resolve_recipe(recipe, overrides, resume=resume, allow=allow or [])), end="")
        return
    from icl_lightning.run.trainer import keep_freed_memory

    keep_freed_memory()  # It cannot be undone, so `icl.fit` leaves it to the program that owns the process.
    run = icl.fit(recipe, overrides, out=out, resume=resume, allow=allow or [], relaunch=True)
    print_outcome(run.results, run.task.axis, run.verdicts, run.path)
    say(f"To see how training went: {installed_command('tensorboard')} --logdir {quoted(run.path / 'tensorboard')}")


@app.command("eval", context_settings=_TAKES_SETTINGS)
def evaluate(
    context: typer.Context,
    run: Run,
    recipe: Recipe = None,
    step: Step = None,
    out: NewFolder = None,
    allow: Allow = None,
) -> None:
    """Evaluate a run again. Change the task, the model or the evaluations with --key.path=value."""
    import_libraries()
    opened = icl.load_run(run, step=step, allow=allow or [], recipe=recipe)
    report = opened.evaluate(config.parse_flags(context.args), out=out)
    print_outcome(report.rows, report.axis, report.verdicts, report.path)


@app.command()
def plot(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Runs, evaluations or sweeps.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to put the figures.")] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="A folder's name in the legend. Repeat it for each folder.")
    ] = None,
    x: Annotated[
        str | None, typer.Option(metavar="KEY", help="Draw against a swept key, flops, inference_flops or parameters.")
    ] = None,
    y: Annotated[str | None, typer.Option(metavar="KEY", help="And against this one, as a heat map.")] = None,
    at: Annotated[int | None, typer.Option(help="With --x, the place on the task's axis, if not the last.")] = None,
) -> None:
    """Draw one run's results, or several side by side, or a sweep's against its settings."""
    for path in icl.plot(*folders, out=out, labels=label or [], x=x, y=y, at=at):
        say(f"Drew {quoted(path)}, and a PDF beside it")


@app.command()
def recipes(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Print this one.")] = None,
    show_all: Annotated[bool, typer.Option("--all", help="Also list baselines, cards and the -paper recipes.")] = False,
) -> None:
    """List the recipes by family, with their cost and whether pretrained:NAME has their weights, or print one."""
    if name is not None:
        config.read_recipe(name)
        sys.stdout.buffer.write(config.find_recipe(name).read_bytes())
        return
    groups: dict[str, list[list[str]]] = {"Start with these": []}
    for recipe in icl.list_recipes():
        is_minor = recipe.name.endswith(("-paper", "-card")) or recipe.description.startswith("Baseline")
        if show_all or not is_minor:
            title = "Start with these" if recipe.name in _FIRST_RECIPES else recipe.name.partition("/")[0]
            groups.setdefault(title, []).append([*recipe[:3], "yes" * recipe.pretrained])
    groups["Start with these"].sort(key=lambda line: _FIRST_RECIPES.index(line[0]))
    for title, lines in groups.items():
        print_table(["recipe", "cost", "description", "pretrained"], lines, title)
    say(
        "Run one with: icl fit --recipe NAME"
        + ("" if show_all else ". For baselines and the papers' settings, add --all.")
    )


@app.command(context_settings=_TAKES_SETTINGS)
def example(
    context: typer.Context,
    recipe: Annotated[str, typer.Option(metavar="NAME|FILE", help="See: icl recipes")],
    index: Annotated[int, typer.Option(help="Which test example, counted from 0.")] = 0,
    allow: Allow = None,
) -> None:
    """Print an example of a recipe's task, with its answers. Change the task with --data.key=value."""
    import_libraries()
    from icl_lightning.run.recipe import load_recipe

    say(icl.show_example(load_recipe(recipe, config.parse_flags(context.args), allow or []).task(), index))


@app.command(context_settings=_TAKES_SETTINGS)
def sweep(
    context: typer.Context,
    recipe: Annotated[str, typer.Option(metavar="NAME|FILE", help="See: icl recipes")],
    grid: Annotated[list[str], typer.Option(metavar="KEY=a,b", help="A key and its values. Repeat for more keys.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The folder. By default, under runs/.")] = None,
    index: Index = None,
    jobs: Jobs = None,
    allow: Allow = None,
) -> None:
    """Run a grid of settings, and merge the results. Repeat the command to finish an interrupted sweep."""
    values = parse_grid(grid)  # Before the slow imports, so that a grid past the limit is refused at once.
    overrides = config.parse_flags(context.args)
    report = icl.sweep(recipe, values, overrides, out=out, index=index, jobs=jobs, allow=allow or [], progress=say)
    if index is None:
        print_summary(report.summary)
    say(f"The merged results, their summary and the figures are in {quoted(report.path)}")


@app.command(context_settings=_TAKES_SETTINGS)
def compare(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[VARIANT]...", help="Mixers by short name or import path, or YAML files of settings."),
    ] = None,
    suite: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="Recipes with their variants, such as reasoning.")
    ] = None,
    recipe: Annotated[
        list[str] | None, typer.Option(metavar="NAME|FILE", help="Repeat for more. By default, the *-card recipes.")
    ] = None,
    seeds: Seeds = 1,
    lr: Annotated[
        list[str] | None, typer.Option(metavar="a,b", help="Try these learning rates, and choose on validation.")
    ] = None,
    equal: Annotated[Literal["steps", "flops"], typer.Option(help="What every variant trains for.")] = "steps",
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default, runs/card or runs/SUITE.")] = None,
    index: Index = None,
    jobs: Jobs = None,
    allow: Allow = None,
) -> None:
    """Write a report card for architectures. Repeat the command to finish it. Settings come after the variants."""
    variants, overrides = _names_and_settings(arguments or [])
    try:
        rates = [float(rate) for text in lr or [] for rate in text.strip("[]").split(",")]
    except ValueError:
        raise UsageError(f"--lr takes numbers, such as 0.003,0.01, but got '{','.join(lr or [])}'.") from None
    card = icl.compare(
        variants,
        overrides,
        suite=suite,
        recipes=recipe or [],
        seeds=seeds,
        lr=rates,
        equal=equal,
        out=out,
        index=index,
        jobs=jobs,
        allow=allow or [],
        progress=say,
    )
    if index is None:
        print_summary(card)
    say(f"summary.csv, summary.md, summary.tex and figures/card.pdf are in {quoted(card.path)}")
    if card.failed:
        raise RunFailed(f"Some runs diverged, leaked or failed: {len(card.failed)}. Their logs are named above.")


@app.command(context_settings=_TAKES_SETTINGS)
def reproduce(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="By default, all but the *-paper recipes.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Holds the runs, and lets them continue.")] = None,
    seeds: Seeds = 1,
    jobs: Jobs = None,
    allow: Allow = None,
) -> None:
    """Run recipes, and print expected beside measured. Fails if one misses. Settings come after the names."""
    names, overrides = _names_and_settings(arguments or [])
    found = icl.reproduce(names, overrides, seeds=seeds, out=out, jobs=jobs, allow=allow or [], progress=say)
    for name, by_seed in found.items():
        print_verdicts(by_seed, name)
    if missed := [name for name, runs in found.items() if not all(each.holds for run in runs.values() for each in run)]:
        raise RunFailed(f"Not reproduced: {', '.join(missed)}.")
    say("Every claim holds.")


def _names_and_settings(arguments: list[str]) -> tuple[list[str], config.Overrides]:
    names = list(takewhile(lambda argument: not argument.startswith("--"), arguments))
    return names, config.parse_flags(arguments[len(names) :])


@app.command()
def export(
    what: Annotated[Literal["curves", "predictions"], typer.Argument(metavar="curves|predictions")],
    run: Run,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A new file. By default, standard output.")] = None,
    evaluation: Annotated[str, typer.Option(help="The evaluation whose examples are predicted.")] = "standard",
    recipe: Recipe = None,
    step: Step = None,
    allow: Allow = None,
) -> None:
    """Write a run's training curves, or its predictions for each example, as CSV."""
    import_libraries()
    if what == "curves":
        sys.stdout.writelines(icl.export_curves(run, out))
    else:
        opened = icl.load_run(run, step=step, allow=allow or [], recipe=recipe)
        sys.stdout.writelines(icl.export_predictions(opened, out, evaluation=evaluation))


app.command()(generate)
app.command()(complete)
app.command()(compute)


def main() -> None:
    """Run `icl`. A user's mistake exits with status 2, and a run that did not finish with another that is not 0."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # Names may not fit the locale.
    threading.excepthook = _report_from_thread
    try:
        app(prog_name="icl")
    except UsageError as error:
        _exit(str(error), 2)
    except RunFailed as error:
        _exit(str(error), error.status)
    except OSError as error:
        _exit(str(error), 1)


def _report_from_thread(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard's writer also raises its error in the main thread, where it becomes one line."""
    if not type(failure.thread).__module__.startswith("tensorboard."):
        threading.__excepthook__(failure)


def _exit(message: str, status: int) -> None:
    print(f"icl: {printable(message)}", file=sys.stderr)
    sys.exit(status)
