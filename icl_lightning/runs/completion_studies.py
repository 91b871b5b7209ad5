"""`icl analyze extract` and `icl analyze eagle`: measure, and write a new folder of results and figures."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from matplotlib.figure import Figure

from icl_lightning.analysis.completion_figures import draw_convergence, draw_sweeps, draw_weights, save_figure
from icl_lightning.analysis.eagle_sweeps import run_sweeps
from icl_lightning.analysis.extraction import Extraction, extract_rule
from icl_lightning.analysis.results import MODEL, LabelledRow, Row, format_results
from icl_lightning.files import write_atomically
from icl_lightning.models.completion import CompletionTransformer
from icl_lightning.runs.folder import RunFolder, versions
from icl_lightning.runs.loading import load_run


def extract_from_run(
    path: Path, examples: int, allow: Sequence[str], step: int | None, out: Path | None
) -> tuple[CompletionTransformer, Extraction, RunFolder]:
    """Look for the rule in a run's weights, and draw them, whether it is there or not."""
    if out is not None:
        RunFolder(out).require_unused()
    run = load_run(path, step=step, allow=allow)
    extraction = extract_rule(run.model, run.task, examples=examples)
    model = cast(CompletionTransformer, run.model)
    folder = RunFolder(out) if out else RunFolder.create_numbered(RunFolder(path).evaluations, f"step-{run.step}")
    table: list[LabelledRow] = [({}, row) for row in _rows(extraction)]
    _save(folder, table, {"weights": draw_weights(model)}, "layer", step=run.step, examples=examples)
    return model, extraction, folder


def sweep_eagle(size: int, seed: int, max_iterations: int, out: Path | None) -> tuple[list[LabelledRow], RunFolder]:
    """Run the solver's sweeps."""
    if out is not None:
        RunFolder(out).require_unused()
    table = run_sweeps(size, seed, max_iterations)
    folder = RunFolder(out) if out else RunFolder.create_numbered(Path("runs"), "eagle")
    figures = {"sweeps": draw_sweeps(table, max_iterations), "convergence": draw_convergence(table)}
    _save(folder, table, figures, "iterations", size=size, seed=seed, max_iterations=max_iterations)
    return table, folder


def _rows(extraction: Extraction) -> list[Row]:
    found: list[tuple[str, str, int | None, float | None]]
    found = [(stage, "error", None, error) for stage, error in extraction.errors.items()]
    found += [(MODEL, "found", None, int(extraction.found))]
    found += [("law", "fitted_eta", None, extraction.eta), ("law", "fitted_gamma", None, extraction.gamma)]
    found += [(MODEL, "match", number, match) for number, match in enumerate(extraction.matches, start=1)]
    for number, layer in enumerate(extraction.layers, start=1):
        found += [(MODEL, name, number, value) for name, value in asdict(layer).items()]
    return [
        Row("extraction", predictor, metric, x, value, math.nan, math.nan)
        for predictor, metric, x, value in found
        if value is not None
    ]


def _save(
    folder: RunFolder, table: Sequence[LabelledRow], figures: Mapping[str, Figure], axis: str, **settings: Any
) -> None:
    with folder.lock():
        folder.require_unused()
        folder.write_record(axis, **settings, versions=versions())
        for name, figure in figures.items():
            save_figure(figure, folder.figures, name)
        write_atomically(folder.results, format_results(table))  # Last, as the sign that all is there.
