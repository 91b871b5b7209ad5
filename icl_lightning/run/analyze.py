"""Finding an analysis, running it, and recording its report."""

import inspect
import json
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from icl_lightning.config.allow import Allow, Imports, is_import_path
from icl_lightning.config.merge import as_list
from icl_lightning.core.rows import Row, Rows
from icl_lightning.errors import UsageError, blaming, suggest
from icl_lightning.report.results_file import Report
from icl_lightning.report.views import against_settings
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.results import record
from icl_lightning.run.stored_run import Run, opened

Analysis = Callable[..., Report | Iterable[Row]]
_MAX_CURVES = 8
_PACKAGE = Path(__file__).parents[1]


def shipped_analyses() -> dict[str, Analysis]:
    """Every public function of an `analyses.py` in this package."""
    modules = (
        ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts) for path in _PACKAGE.rglob("analyses.py")
    )
    return {name: found for module in modules for name, found in _functions(import_module(module)).items()}


def _functions(module: ModuleType) -> dict[str, Analysis]:
    members = inspect.getmembers(module, inspect.isfunction)
    return {name: found for name, found in members if found.__module__ == module.__name__ and name[0] != "_"}


def find_analysis(name: str, run: Path | None = None, allow: Allow = ()) -> Analysis:
    """One of ours by its name, or a user's by its import path.

    To name a function is to allow its module, if that is installed or in the working folder. A file in a run folder may
    be a stranger's, so it also needs `allow`.
    """
    module, _, function = name.rpartition(".")
    if not module:
        if name not in (ours := shipped_analyses()):
            raise UsageError(f"Unknown analysis '{name}'. {suggest(name, ours)} Name your own as module.function.")
        return ours[name]
    if not is_import_path(name):
        raise UsageError(f"An analysis of your own is named as module.function, such as mine.probe, not '{name}'.")
    holders = [folder for folder in (Path(), run) if folder and (folder / f"{module}.py").is_file()]
    if holders and RunFolder(holders[0]).holds_run and module not in as_list(allow):
        raise UsageError(f"{holders[0] / module}.py came with a run. If you trust it, add --allow {module}.")
    Imports([module], holders)
    loaded = sys.modules[module]
    if not inspect.isfunction(found := getattr(loaded, function, None)):
        place = getattr(loaded, "__file__", module)
        raise UsageError(f"{place} has no function '{function}'. {suggest(function, _functions(loaded))}")
    return found


def takes_run(analysis: Analysis) -> bool:
    """Whether its first argument is positional. An analysis with keywords alone needs no run."""
    return any(own.kind <= own.POSITIONAL_OR_KEYWORD for own in inspect.signature(analysis).parameters.values())


def analyze(
    analysis: Analysis | str,
    run: Run | Path | str | None = None,
    /,
    *,
    step: int | Literal["all"] | None = None,
    out: Path | str | None = None,
    allow: Allow = (),
    **options: Any,
) -> Report:
    """Run an analysis, write its rows and figures to a new folder, and return its report, which names that folder.

    Args:
        analysis: A function from a `Run` to a `Report` or to rows, its import path, or the name of one of ours.
        run: A run, or its folder.
        step: Use the weights that are kept at this step. `all` runs at each, and draws the numbers against the step.
        out: A new folder. By default, inside the run.
        allow: With a folder, the modules that its recipe may import.
        options: The analysis's own arguments.
    """
    if isinstance(analysis, str):
        analysis = find_analysis(analysis, RunFolder(Path(run)).path if run else None, allow)
    name = getattr(analysis, "__name__", "analysis")
    entries: dict[str, Any] = {"analysis": name, "options": _all_options(analysis, name, run, options), "name": name}
    if out is not None:
        RunFolder(out).require_unused()

    if run is None:
        if step is not None:
            raise UsageError(f"The analysis '{name}' takes no run, and so no step.")
        report = _as_report(analysis(**options))
    else:
        run = opened(run, None if step == "all" else step, allow)
        report = _over_steps(analysis, run, options) if step == "all" else _as_report(analysis(run, **options))
        report.axis = report.axis or run.task.axis
        entries |= {"run": run._location, "recipe": report.recipe or run.recipe, "step": step or run.step}
        entries["name"] = "all-steps" if step == "all" else f"step-{run.step}"
    if report.rows or report.figures:
        report.path = record(report.rows, report.axis or "x", out=out, figures=report.figures, **entries).path
    return report


def _all_options(analysis: Analysis, name: str, run: object, options: dict[str, Any]) -> dict[str, Any]:
    """The options with their defaults, as plain data. Those that the analysis does not take are refused."""
    runs = [] if run is None else [run]
    if takes_run(analysis) != bool(runs):
        raise UsageError(f"The analysis '{name}' {'takes no' if runs else 'needs a'} run.")
    with blaming(f"The analysis '{name}'", TypeError):
        bound = inspect.signature(analysis).bind(*runs, **options)
    bound.apply_defaults()
    return json.loads(json.dumps(dict([*bound.arguments.items()][len(runs) :]), default=str, skipkeys=True))


def _as_report(found: Any) -> Report:
    return found if isinstance(found, Report) else Report(list(found) if isinstance(found, Iterable) else [found])


def _over_steps(analysis: Analysis, run: Run, options: dict[str, Any]) -> Report:
    """The rows of every kept step, with the step as a coordinate, and drawn against it."""
    if len(steps := run.steps) < 2:
        raise UsageError(f"{run.path} keeps only step {run.step}. Train with, say, --checkpoints.keep_per_decade=3.")
    rows = Rows()
    for step in steps:
        with blaming(f"At step {step}"):
            if not (report := _as_report(analysis(run.at(step), **options))).rows:
                raise UsageError("this analysis gives no numbers to follow over the steps.")
        rows += [row.at(step=str(step)) for row in report.rows]
    # A few places on the axis, such as layers, each get a curve. Of many, the last stands for all.
    axis, table = report.axis or run.task.axis, rows.table()
    if table.x.nunique() <= _MAX_CURVES:
        table.insert(1, f"{axis} ", table.x)  # With a space, it is not the name of another column.
        table["x"] = None
    printed: list[str | Row] = [f"At step {steps[-1]}, the last of {len(steps)}:", *report.rows]
    return Report(rows, axis=axis, figures=dict(against_settings(table, axis, "step")), printed=printed)
