"""The commands: each parses, calls the library, and prints."""

import re
import sys
import threading
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Literal

import typer

import icl_lightning as icl
from icl_lightning.config import read as config
from icl_lightning.config.yaml_text import format_yaml
from icl_lightning.errors import RunFailed, UsageError
from icl_lightning.report.results_file import Report
from icl_lightning.run.sweeps.grids import parse_grid

from .analyze import analyze
from .complete import complete
from .computer import compute
from .generate import generate
from .options import (
    Allow,
    Documented,
    Index,
    Jobs,
    NewFolder,
    Recipe,
    RecipeToRun,
    Run,
    Seeds,
    Step,
    import_libraries,
    numbers,
)
from .printing import (
    installed_command,
    print_report,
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
command = partial(app.command, cls=Documented)
# Options are long only: a short one would take letters out of these extra arguments.
with_settings = partial(command, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})


@with_settings()
def fit(
    context: typer.Context,
    recipe: str | None = None,
    out: Path | None = None,
    resume: Path | None = None,
    print_config: Annotated[bool, typer.Option("--print-config")] = False,
    allow: Allow = None,
) -> None:
    """Train, evaluate and draw. Change any setting with --key.path=value, such as --trainer.max_steps=200.

    --model.help and --data.help explain the settings of the recipe's model and task. So does --KEY.help for any part
    of them, such as model.optimizer, and --KEY.help=CLASS for another class.

    Args:
        recipe: A name or a file. See: icl recipes
        out: A new run folder. By default, under runs/.
        resume: Continue the run in this folder. With --recipe, start it if need be.
        print_config: Print the resolved recipe, and stop.
    """
    asked = {flag: found for flag in context.args if (found := re.fullmatch(r"--([\w.]+)\.help(?:=(.+))?", flag))}
    overrides = list(config.parse_flags([flag for flag in context.args if flag not in asked]))
    import_libraries()
    if asked:
        from .settings_help import settings_help

        resolved = icl.resolve_recipe(recipe, overrides, resume=resume, allow=allow) if recipe or resume else {}
        for key, class_name in (found.groups("") for found in asked.values()):
            say(settings_help(key, class_name, resolved, allow))
        return
    if print_config:
        print(format_yaml(icl.resolve_recipe(recipe, overrides, resume=resume, allow=allow)), end="")
        return
    from icl_lightning.run.trainer import keep_freed_memory

    keep_freed_memory()  # It cannot be undone, so `icl.fit` leaves it to the program that owns the process.
    run = icl.fit(recipe, overrides, out=out, resume=resume, allow=allow, relaunch=True)
    print_report(Report(run.results, axis=run.task.axis, path=run.path), run.verdicts)
    say(f"To see how training went: {installed_command('tensorboard')} --logdir {quoted(run.path / 'tensorboard')}")


@with_settings("eval")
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
    opened = icl.load_run(run, step=step, allow=allow, recipe=recipe)
    results = opened.evaluate(config.parse_flags(context.args), out=out)
    print_report(Report(results.rows, axis=results.axis, path=results.path), results.verdicts)


@command()
def plot(
    folders: list[Path],
    out: Path | None = None,
    label: list[str] | None = None,
    x: str | None = None,
    y: str | None = None,
    at: int | None = None,
) -> None:
    """Draw one run's results, or several side by side, or a sweep's against its settings.

    Args:
        folders: Runs, evaluations or sweeps.
        out: The folder for the figures.
        label: A folder's name in the legend. Repeat it for each folder.
        x: Draw against a swept key, flops, inference_flops or parameters.
        y: And against this key, as a heat map.
        at: With --x, the place on the task's axis, if not the last.
    """
    for path in icl.plot(*folders, out=out, labels=label, x=x, y=y, at=at):
        say(f"Drew {quoted(path)}, and a PDF beside it")


@command()
def recipes(
    name: Annotated[str | None, typer.Argument(help="Print this one.")] = None,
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


@with_settings()
def example(context: typer.Context, recipe: RecipeToRun, index: int = 0, allow: Allow = None) -> None:
    """Print an example of a recipe's task, with its answers. Change the task with --data.key=value.

    Args:
        index: Which test example, counted from 0.
    """
    import_libraries()
    from icl_lightning.run.recipe import load_recipe

    say(icl.show_example(load_recipe(recipe, config.parse_flags(context.args), allow).task(), index))


@with_settings()
def sweep(
    context: typer.Context,
    recipe: RecipeToRun,
    grid: Annotated[list[str], typer.Option(metavar="KEY=a,b", help="A key and its values. Repeat for more keys.")],
    out: Path | None = None,
    index: Index = None,
    jobs: Jobs = None,
    allow: Allow = None,
) -> None:
    """Run a grid of settings, and merge the results. Repeat the command to finish an interrupted sweep.

    Args:
        out: The sweep's folder. By default, under runs/.
    """
    values = parse_grid(grid)  # Before the slow imports, so that a grid past the limit is refused at once.
    overrides = config.parse_flags(context.args)
    report = icl.sweep(recipe, values, overrides, out=out, index=index, jobs=jobs, allow=allow, progress=say)
    if index is None:
        print_summary(report.summary)
    say(f"The merged results, their summary and the figures are in {quoted(report.path)}")


@with_settings()
def compare(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[VARIANT]...", help="Mixers by short name or import path, or YAML files of settings."),
    ] = None,
    suite: str | None = None,
    recipe: list[str] | None = None,
    seeds: Seeds = 1,
    lr: list[str] | None = None,
    equal: Literal["steps", "flops"] = "steps",
    out: Path | None = None,
    index: Index = None,
    jobs: Jobs = None,
    allow: Allow = None,
) -> None:
    """Write a report card for architectures. Repeat the command to finish it. Settings come after the variants.

    Args:
        suite: Recipes with their variants: a name, such as reasoning, or a file.
        recipe: A name or a file. Repeat it for more. By default, the *-card recipes.
        lr: Try these learning rates, such as 0.003,0.01, and choose on validation.
        equal: What every variant trains for.
        out: The comparison's folder. By default, runs/card or runs/SUITE.
    """
    variants, overrides = _names_and_settings(arguments or [])
    card = icl.compare(
        variants,
        overrides,
        suite=suite,
        recipes=recipe,
        seeds=seeds,
        lr=numbers("--lr", lr, float),
        equal=equal,
        out=out,
        index=index,
        jobs=jobs,
        allow=allow,
        progress=say,
    )
    if index is None:
        print_summary(card)
    say(f"summary.csv, summary.md, summary.tex and figures/card.pdf are in {quoted(card.path)}")
    if card.failed:
        raise RunFailed(f"Some runs diverged, leaked or failed: {len(card.failed)}. Their logs are named above.")


@with_settings()
def reproduce(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="By default, all but the *-paper recipes.")
    ] = None,
    out: Path | None = None,
    seeds: Seeds = 1,
    jobs: Jobs = None,
    allow: Allow = None,
) -> None:
    """Run recipes, and print expected beside measured. Fails if one misses. Settings come after the names.

    Args:
        out: A folder that holds the runs, and lets them continue.
    """
    names, overrides = _names_and_settings(arguments or [])
    found = icl.reproduce(names, overrides, seeds=seeds, out=out, jobs=jobs, allow=allow, progress=say)
    for name, by_seed in found.items():
        print_verdicts(by_seed, name)
    if missed := [name for name, runs in found.items() if not all(each.holds for run in runs.values() for each in run)]:
        raise RunFailed(f"Not reproduced: {', '.join(missed)}.")
    say("Every claim holds.")


def _names_and_settings(arguments: list[str]) -> tuple[list[str], config.Overrides]:
    names = list(takewhile(lambda argument: not argument.startswith("--"), arguments))
    return names, config.parse_flags(arguments[len(names) :])


@command()
def export(
    what: Literal["curves", "predictions"],
    run: Run,
    out: Path | None = None,
    evaluation: str = "standard",
    recipe: Recipe = None,
    step: Step = None,
    allow: Allow = None,
) -> None:
    """Write a run's training curves, or its predictions for each example, as CSV.

    Args:
        out: A new file. By default, standard output.
        evaluation: The evaluation whose examples are predicted.
    """
    import_libraries()
    if what == "curves":
        sys.stdout.writelines(icl.export_curves(run, out))
    else:
        opened = icl.load_run(run, step=step, allow=allow, recipe=recipe)
        sys.stdout.writelines(icl.export_predictions(opened, out, evaluation=evaluation))


command()(generate)
command()(complete)
command()(compute)


def main() -> None:
    """Run `icl`. A user's mistake exits with status 2, and a run that did not finish with another that is not 0."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # Names may not fit the locale.
    threading.excepthook = _report_from_thread
    try:
        app(prog_name="icl")
    except (UsageError, RunFailed, OSError) as error:
        print(f"icl: {printable(str(error))}", file=sys.stderr)
        sys.exit(getattr(error, "status", 1))


def _report_from_thread(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard's writer also raises its error in the main thread, where it becomes one line."""
    if not type(failure.thread).__module__.startswith("tensorboard."):
        threading.__excepthook__(failure)
