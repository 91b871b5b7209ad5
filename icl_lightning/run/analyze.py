"""Finding an analysis, running it, and recording its report. Importing this does not import torch."""

import ast
import inspect
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from icl_lightning.core.rows import Row, Rows
from icl_lightning.errors import UsageError, blaming, suggest
from icl_lightning.report.results_file import LabelledRow, Report
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.results import record

if TYPE_CHECKING:
    from icl_lightning.run.stored_run import Run

Analysis = Callable[..., Report | Iterable[Row]]
_MAX_CURVES = 8
_PACKAGE = Path(__file__).parents[1]


def shipped_analyses() -> dict[str, tuple[str, str]]:
    """The module and the docstring of each public function in an `analyses.py`. Importing them would take seconds."""
    found = {}
    for path in sorted(_PACKAGE.rglob("analyses.py"), key=lambda path: (len(path.parts), path)):
        module = ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts)
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                found[node.name] = module, ast.get_docstring(node) or ""
    return found


def find_analysis(name: str, run: Path | None = None, allow: Sequence[str] = ()) -> Analysis:
    """One of ours by its name, or a user's by its import path.

    To name a function is to allow its module, if that is installed or in the working folder. A file in a run folder may
    be a stranger's, so it also needs `allow`.
    """
    module, _, function = name.rpartition(".")
    if not module:
        if name not in (ours := shipped_analyses()):
            raise UsageError(f"Unknown analysis '{name}'. {suggest(name, ours)} Name your own as module.function.")
        module, _ = ours[name]
        return getattr(import_module(module), name)
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"An analysis of your own is named as module.function, such as mine.probe, not '{name}'.")
    from icl_lightning.config.allow import Imports

    folders = [Path(), *([run] if run else [])]
    holder = next((folder for folder in folders if (folder / f"{module}.py").is_file()), None)
    if holder and RunFolder(holder).holds_run and module not in allow:
        raise UsageError(f"{holder / module}.py came with a run. If you trust it, add --allow {module}.")
    Imports([module], [holder] if holder else [])
    loaded = sys.modules[module]
    if not inspect.isfunction(found := getattr(loaded, function, None)):
        own = [key for key, each in vars(loaded).items() if inspect.isfunction(each) and each.__module__ == module]
        raise UsageError(
            f"{getattr(loaded, '__file__', module)} has no function '{function}'. {suggest(function, own)}"
        )
    return found


def takes_run(analysis: Analysis) -> bool:
    """Whether its first argument is positional. An analysis with keywords alone needs no run."""
    first = next(iter(inspect.signature(analysis).parameters.values()), None)
    return first is not None and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)


def analyze(
    analysis: Analysis | str,
    run: "Run | Path | str | None" = None,
    /,
    *,
    step: int | Literal["all"] | None = None,
    out: Path | str | None = None,
    allow: Sequence[str] = (),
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
    from icl_lightning.run.stored_run import load_run

    allow = [allow] if isinstance(allow, str) else allow
    path = None if run is None else RunFolder(run).path if isinstance(run, str | Path) else run.path
    function = find_analysis(analysis, path, allow) if isinstance(analysis, str) else analysis
    name = getattr(function, "__name__", "analysis")
    if takes_run(function) != (run is not None):
        raise UsageError(f"The analysis '{name}' {'needs a' if run is None else 'takes no'} run.")
    try:
        arguments = inspect.signature(function).bind(*([] if run is None else [run]), **options)
    except TypeError as error:
        raise UsageError(f"The analysis '{name}': {error}.") from None
    if out is not None:
        RunFolder(out).require_unused()
    if run is None and step is not None:
        raise UsageError(f"The analysis '{name}' takes no run, and so no step.")
    if isinstance(run, str | Path):
        run = load_run(run, step=None if step == "all" else step, allow=allow)
    elif run is not None and isinstance(step, int):
        run = run.at(step)

    def report_on(run: "Run | None") -> Report:
        return _checked(function(**options) if run is None else function(run, **options), name)

    report = _over_steps(report_on, run) if run and step == "all" else report_on(run)
    if not report.rows and not report.figures:
        return report
    arguments.apply_defaults()
    used = dict(list(arguments.arguments.items())[run is not None :])
    results = record(
        list(zip(report.labels or [{}] * len(report.rows), report.rows, strict=True)),
        axis := report.axis or (run.task.axis if run else "x"),
        out=out,
        name=name if run is None else "all-steps" if step == "all" else f"step-{run.step}",
        run=run._location if run else None,
        figures=report.figures,
        recipe=(report.recipe or run.recipe) if run else None,
        counts=Rows(report.rows).counts,
        analysis=name,
        options=json.loads(json.dumps(used, default=str, skipkeys=True)),
        step=step if step == "all" else run and run.step,
    )
    return replace(report, axis=axis, path=results.path)


def _over_steps(report_on: "Callable[[Run], Report]", run: "Run") -> Report:
    """The rows of every kept step, with the step as a column, and drawn against it."""
    from icl_lightning.report.sweep_figures import draw_settings

    if len(steps := run.steps) < 2:
        raise UsageError(f"{run.path} keeps only step {run.step}. Train with, say, --checkpoints.keep_per_decade=3.")
    table: list[LabelledRow] = []
    for step in steps:
        with blaming(f"At step {step}"):
            if not (report := report_on(run.at(step))).rows:
                raise UsageError("this analysis gives no numbers to follow over the steps.")
        labels = report.labels or [{}] * len(report.rows)
        table += [({"step": str(step), **own}, row) for own, row in zip(labels, report.rows, strict=True)]
    # A few places on the axis, such as layers, each get a curve. Of many, the last stands for all.
    axis, has_few = report.axis or run.task.axis, len({row.x for _, row in table}) <= _MAX_CURVES
    drawn = [
        ({**own, axis: str(row.x)}, row._replace(x=None)) if has_few and row.x is not None else (own, row)
        for own, row in table
    ]
    return Report(
        Rows((row for _, row in table), Rows(report.rows).counts),
        axis=axis,
        figures=dict(draw_settings(drawn, axis, "step")),
        printed=[f"At step {steps[-1]}, the last of {len(steps)}:", *report.rows],
        labels=[own for own, _ in table],
    )


def _checked(found: object, name: str) -> Report:
    """A report whose rows hold plain numbers, as `results.csv` needs."""
    report = Report(Rows(found)) if isinstance(found, Iterable) else found
    if not isinstance(report, Report) or not all(isinstance(row, Row) for row in report.rows):
        raise UsageError(f"The analysis '{name}' must return a Report or a list of Row, but returned {found!r:.80}.")
    rows = Rows(counts=Rows(report.rows).counts)
    for row in report.rows:
        try:
            if row.x is not None and row.x != int(row.x):
                raise ValueError
            rows.append(Row._make([*map(str, row[:3]), None if row.x is None else int(row.x), *map(float, row[4:])]))
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise UsageError(f"A row needs a whole number or None as x, and one number as its value: {row}.") from None
    if report.labels and len(report.labels) != len(rows):
        raise UsageError(f"The analysis '{name}' gave {len(report.labels)} labels for {len(rows)} rows.")
    return replace(report, rows=rows)
