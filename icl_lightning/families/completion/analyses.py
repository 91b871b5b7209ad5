"""The analyses of matrix completion. Each public function here is a command of `icl analyze`."""

import math

from icl_lightning import Count, Report, Rows, Run, TextTable
from icl_lightning.families.completion.eagle_sweeps import TARGET_ERROR, run_sweeps
from icl_lightning.families.completion.extraction import MIN_MATCH, Extraction, extract_rule
from icl_lightning.families.completion.figures import draw_convergence, draw_sweeps, draw_weights
from icl_lightning.families.completion.model import CompletionTransformer
from icl_lightning.families.completion.sketch_check import (
    PUBLISHED_DIFFERENCE,
    SketchCheck,
    check_sketches,
    sketch_rows,
)

_RULE = """
    A -= (eta / N) A A^T A        C -= (gamma / N) A A^T C
    B -= (eta / N) B A^T A        D += (gamma / N) B A^T C

N is the largest |A|^2 in the batch."""
_SKETCHED_RULE = """
    A -= (eta / N) At At^T A T T^T        C -= (gamma / N) At At^T C
    B -= (eta / N) Bt At^T A T T^T        D += (gamma / N) Bt At^T C

At = A S and Bt = B S, and N is the largest |At|^2 in the batch. Each layer has its own sketches S and T.
The published rule has T = S, an overlap of 1."""
_HEADINGS = {"norm": "N", "structured_distance": "distance to\nstructured", "law_distance": "distance\nto law"}


def extract(run: Run, *, examples: int = 1024) -> Report:
    """Read the update rule out of a matrix completion model's weights, and draw them.

    Args:
        examples: Unseen prompts. The norm N is the largest among them.
    """
    task, model, *_ = run.setup()
    extraction = extract_rule(model, task, examples=examples)
    assert isinstance(model, CompletionTransformer)
    checks = check_sketches(model)
    printed = [*_describe_sketches(checks), *_describe_rule(extraction, model)]
    if extraction.exploded:
        printed.append(f"The model explodes on {extraction.exploded} of {examples} prompts, which are left out.")
    errors = [[stage, _number(error)] for stage, error in extraction.errors.items()]
    printed.append(TextTable(["weights", "error"], errors))
    rows = Rows([*extraction.rows(), *sketch_rows(checks)], Count(examples - extraction.exploded))
    return Report(rows, axis="layer", figures={"weights": draw_weights(model)}, printed=printed)


def _describe_sketches(checks: list[SketchCheck]) -> list[str | TextTable]:
    if not checks:
        return []
    header = ["layer", *(field.replace("_", " ") for field in vars(checks[0]))]
    lines = [[str(number), *map(_number, vars(check).values())] for number, check in enumerate(checks, start=1)]
    return [
        "The paper's test of a sketch, on the weights as trained. The rule has 1, 1, 1 and 0, and the published "
        f"difference is {PUBLISHED_DIFFERENCE}.",
        TextTable(header, lines),
        "Our own test, which puts simplified weights into the model:",
    ]


def _describe_rule(extraction: Extraction, model: CompletionTransformer) -> list[str | TextTable]:
    printed: list[str | TextTable] = []
    header, lines = ["layer", "match"], [[str(n), f"{match:.1%}"] for n, match in enumerate(extraction.matches, 1)]
    if extraction.found:
        name = "EAGLE with two sketches" if model.sketch else "EAGLE"
        printed.append(f"Found {name}, with eta = {_number(extraction.eta)} and gamma = {_number(extraction.gamma)}:")
        printed.append(_SKETCHED_RULE if model.sketch else _RULE)
        if model.machines > 1:
            printed.append(
                f"Each of {model.machines} machines steps on its own columns of A and B. C and D are averaged."
            )
        if others := sum(model.machines - layer.heads for layer in extraction.layers):
            printed.append(f"Of all heads, {others} did not follow the rule. The structured weights leave them out.")
        applies = {"overlap": model.sketch is not None, "heads": model.machines > 1}
        fields = [field for field in vars(extraction.layers[0]) if applies.get(field, True)]
        header += [_HEADINGS.get(field, field) for field in fields]
        for line, layer in zip(lines, extraction.layers, strict=True):
            line += [_number(getattr(layer, field)) for field in fields]
    else:
        printed.append(
            f"Found no such structure as EAGLE's. It takes a match of {MIN_MATCH:.0%} in every layer, its signs, "
            "and structured weights that still predict."
        )
    return [*printed, TextTable(header, lines)]


def eagle(*, size: int = 240, seed: int = 0, max_iterations: int = 20_000) -> Report:
    """Sweep the EAGLE solver over condition number, machines, diversity and sketch rank. It needs no run.

    Args:
        size: The rows and columns of A.
        seed: Seeds the matrices and the sketches.
        max_iterations: Give up on a method after so many.
    """
    rows = Rows(run_sweeps(size, seed, max_iterations), Count(1))
    table = rows.table()
    printed: list[str | TextTable] = [f"Iterations to a relative error of {TARGET_ERROR:g}:"]
    for sweep, own in table[table.x.isna()].groupby("evaluation", sort=False):
        ends = own.pivot_table("value", ["setting", "predictor"], "metric", aggfunc="first", sort=False)
        cells = (
            ends.iterations.combine(ends.error, _ending)
            .unstack()
            .reindex(own.setting.unique(), columns=own.predictor.unique())
        )
        lines = [[f"{setting:g}", *line] for setting, *line in cells.itertuples()]
        printed.append(TextTable([sweep, *cells.columns.str.replace("_", " ")], lines))
    figures = {"sweeps": draw_sweeps(table, max_iterations), "convergence": draw_convergence(table)}
    return Report(rows, axis="iterations", figures=figures, printed=printed)


def _ending(iterations: float, error: float) -> str:
    return f"{iterations:,.0f}" if math.isfinite(iterations) else f"missed, at {error:.0e}"


def _number(value: float | None) -> str:
    return "unused" if value is None else f"{value:.3g}"
