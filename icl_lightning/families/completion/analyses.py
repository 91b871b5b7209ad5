"""The analyses of matrix completion. Each public function here is a command of `icl analyze`."""

import math
from collections import defaultdict

from icl_lightning import Report, Run, TextTable
from icl_lightning.families.completion.eagle_sweeps import TARGET_ERROR, run_sweeps
from icl_lightning.families.completion.extraction import MIN_MATCH, extract_rule
from icl_lightning.families.completion.figures import draw_convergence, draw_sweeps, draw_weights
from icl_lightning.families.completion.model import CompletionTransformer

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
    if extraction.exploded:
        printed.append(f"The model explodes on {extraction.exploded} of {examples} prompts, which are left out.")
    errors = [[stage, _number(error)] for stage, error in extraction.errors.items()]
    printed += [TextTable(header, lines), TextTable(["weights", "error"], errors)]
    return Report(extraction.rows(), axis="layer", figures={"weights": draw_weights(model)}, printed=printed)


def eagle(*, size: int = 240, seed: int = 0, max_iterations: int = 20_000) -> Report:
    """Sweep the EAGLE solver over condition number, machines, diversity and sketch rank. It needs no run.

    Args:
        size: The rows and columns of A.
        seed: Seeds the matrices and the sketches.
        max_iterations: Give up on a method after so many.
    """
    table = run_sweeps(size, seed, max_iterations)
    errors = {(labels["setting"], *row[:2]): row.value for labels, row in table if row[2:4] == ("error", None)}
    sweeps: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for labels, row in table:
        if row.metric == "iterations":
            error = errors[labels["setting"], row.evaluation, row.predictor]
            cell = f"{row.value:,}" if math.isfinite(row.value) else f"missed, at {error:.0e}"
            sweeps[row.evaluation][labels["setting"]][row.predictor.replace("_", " ")] = cell
    printed: list[str | TextTable] = [f"Iterations to a relative error of {TARGET_ERROR:g}:"]
    for sweep, by_setting in sweeps.items():
        lines = [[setting, *cells.values()] for setting, cells in by_setting.items()]
        printed.append(TextTable([sweep, *next(iter(by_setting.values()))], lines))
    figures = {"sweeps": draw_sweeps(table, max_iterations), "convergence": draw_convergence(table)}
    labels_by_row, rows = zip(*table, strict=True)
    return Report(rows, axis="iterations", figures=figures, printed=printed, labels=labels_by_row)


def _number(value: float | None) -> str:
    return "unused" if value is None else f"{value:.3g}"
