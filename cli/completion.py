"""The commands of matrix completion: `icl complete`, `icl analyze extract` and `icl analyze eagle`."""

import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from icl_lightning.analysis.results import LabelledRow
from icl_lightning.files import write_atomically

from .options import Allow, NewFolder, Run, Step
from .printing import print_table, quoted, say

if TYPE_CHECKING:
    from icl_lightning.analysis.extraction import Extraction
    from icl_lightning.models.completion import CompletionTransformer

_RULE = """\
    A -= (eta / N) A A^T A        C -= (gamma / N) A A^T C
    B -= (eta / N) B A^T A        D += (gamma / N) B A^T C"""
_SKETCHED_RULE = """\
    A -= (eta / N) At At^T At S^T        C -= (gamma / N) At At^T C
    B -= (eta / N) Bt At^T At S^T        D += (gamma / N) Bt At^T C"""


def register(app: typer.Typer, analyze: typer.Typer) -> None:
    app.command()(complete)
    analyze.command()(extract)
    analyze.command()(eagle)


def complete(
    matrix: Annotated[Path, typer.Argument(metavar="MATRIX", help="CSV, TSV or .npy, with empty or NaN cells.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A new file. By default, standard output.")] = None,
    header: Annotated[
        bool | None, typer.Option("--header/--no-header", help="Whether a row names the columns. By default, if text.")
    ] = None,
    labels: Annotated[
        int | None, typer.Option(metavar="N", help="The first N columns label the rows. By default, those of text.")
    ] = None,
    decimal_comma: Annotated[
        bool | None, typer.Option("--decimal-comma/--decimal-point", help="By default, as the numbers show.")
    ] = None,
) -> None:
    """Fill the missing block of a matrix with EAGLE. With one column missing in some rows, that is least squares."""
    from icl_lightning.runs.completing import complete_file
    from icl_lightning.runs.tables import Layout

    filled = complete_file(matrix, out, Layout(header=header, labels=labels, decimal_comma=decimal_comma))
    if out is None:
        sys.stdout.buffer.writelines(filled.content)
        sys.stdout.flush()
    else:
        write_atomically(out, filled.content)
    print(filled.summary, file=sys.stderr)


def extract(
    run: Run,
    examples: Annotated[int, typer.Option(help="Unseen prompts. The norm N is the largest among them.")] = 1024,
    step: Step = None,
    out: NewFolder = None,
    allow: Allow = None,
) -> None:
    """Read the update rule out of a matrix completion model's weights, and draw them."""
    from icl_lightning.runs.completion_studies import extract_from_run

    model, extraction, folder = extract_from_run(run, examples, allow or [], step, out)
    if extraction.found:
        _print_rule(model, extraction)
    else:
        _print_no_rule(extraction)
    print_table(["weights", "error"], ([stage, _number(error)] for stage, error in extraction.errors.items()))
    say(f"The numbers and a figure of the weights are in {quoted(folder.path)}")


def eagle(
    size: Annotated[int, typer.Option(help="The rows and columns of A.")] = 240,
    seed: Annotated[int, typer.Option(help="Seeds the matrices and the sketches.")] = 0,
    max_iterations: Annotated[int, typer.Option(help="Give up on a method after so many.")] = 20_000,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder. By default, under runs/.")] = None,
) -> None:
    """Sweep the EAGLE solver over condition number, machines, diversity and sketch rank. It needs no run."""
    from icl_lightning.analysis.eagle_sweeps import TARGET_ERROR
    from icl_lightning.runs.completion_studies import sweep_eagle

    table, folder = sweep_eagle(size, seed, max_iterations, out)
    say(f"Iterations to a relative error of {TARGET_ERROR:g}:")
    _print_sweeps(table)
    say(f"Results and figures are in {quoted(folder.path)}")


def _print_rule(model: "CompletionTransformer", extraction: "Extraction") -> None:
    say(f"Found EAGLE, with eta = {_number(extraction.eta)} and gamma = {_number(extraction.gamma)}:\n")
    say(f"{_SKETCHED_RULE if model.sketch else _RULE}\n")
    if model.sketch:
        say(f"At = A S and Bt = B S, for a sketch S of rank {model.sketch} that each layer has of its own.")
    if model.machines > 1:
        say(f"Each of {model.machines} machines steps on its own columns of A and B. C and D are averaged.")
    say(f"N is the largest |{'At' if model.sketch else 'A'}|^2 in the batch.")
    lines = (
        [str(number), f"{match:.1%}", *map(_number, vars(layer).values())]
        for number, (match, layer) in enumerate(zip(extraction.matches, extraction.layers, strict=True), start=1)
    )
    distances = ["distance to\nstructured", "distance\nto law"]
    print_table(["layer", "match", "a1", "a2", "a3", "N", "eta", "gamma", *distances], lines)


def _print_no_rule(extraction: "Extraction") -> None:
    from icl_lightning.analysis.extraction import LEAST_MATCH

    say(f"Found no such structure as EAGLE's. It takes a match of {LEAST_MATCH:.0%} in every layer, with its signs.")
    print_table(["layer", "match"], ([str(n), f"{match:.1%}"] for n, match in enumerate(extraction.matches, start=1)))


def _print_sweeps(table: Sequence[LabelledRow]) -> None:
    errors = {(labels["setting"], *row[:2]): row.value for labels, row in table if row[2:4] == ("error", None)}
    sweeps: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for labels, row in table:
        if row.metric == "iterations":
            error = errors[labels["setting"], row.evaluation, row.predictor]
            cell = f"{row.value:,}" if math.isfinite(row.value) else f"missed, at {error:.0e}"
            sweeps[row.evaluation][labels["setting"]][row.predictor.replace("_", " ")] = cell
    for sweep, by_setting in sweeps.items():
        methods = list(next(iter(by_setting.values())))
        print_table([sweep, *methods], ([setting, *cells.values()] for setting, cells in by_setting.items()))


def _number(value: float | None) -> str:
    return "unused" if value is None else f"{value:.3g}"
