"""From how each run ended to the rows of a table over seeds."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import fmean, mean
from typing import Any, NamedTuple

from icl_lightning.core.rows import MODEL, Row
from icl_lightning.report.labels import readable_labels

CHANCE = "chance"
OK = "ok"
OUR_MIXERS = ("linear", "delta", "recurrent")
"""These are this package's own variants, on which no paper reports."""

Measure = tuple[str, str, int | None]
"""An evaluation, a metric, and a place on the axis."""


class Outcome(NamedTuple):
    """How one run ended: `ok`, or a word for what went wrong. `record` is its `run.json`."""

    labels: dict[str, str]
    status: str
    rows: Sequence[Row] = ()
    record: Mapping[str, Any] = {}


class SummaryRow(NamedTuple):
    """A mean over the seeds that finished, with the lowest and the highest. Costs are means for one run."""

    variant: str
    recipe: str
    metric: str
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    seeds: int | None = None
    parameters: int | None = None
    flops: int | None = None
    seconds: float | None = None
    cpu_seconds: float | None = None
    evaluation: str = ""
    axis: str = ""
    x: int | None = None
    kind: str = "model"
    status: str = OK
    higher_is_better: bool | None = None
    settings: Mapping[str, str] = {}

    @property
    def label(self) -> str:
        """The variant, marked if it is a mixer of this package that no paper describes."""
        return self.variant + " (icl's own)" * (self.kind == "model" and self.variant in OUR_MIXERS)

    @property
    def place(self) -> str:
        """Where the metric was measured, such as `skewed, in-context examples: 10`."""
        parts = [self.evaluation.replace("_", " ")] * (self.evaluation not in ("standard", ""))
        return ", ".join(parts + [f"{self.axis}: {self.x}"] * (self.x is not None))


class _Variant(NamedTuple):
    """The runs that differ in the seed alone. `values` has, by measure and predictor, a value from each seed."""

    label: str
    settings: dict[str, str]
    runs: list[Outcome]
    values: dict[Measure, dict[str, list[float]]]


def grouped(items: Iterable[Any], key: Callable[[Any], Any]) -> dict[Any, list[Any]]:
    """Items by their key, in the order in which the keys first appear."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def summarize(
    recipe: str, axis: str, outcomes: Sequence[Outcome], claimed: Sequence[Measure], chance: Sequence[Row] = ()
) -> list[SummaryRow]:
    """One recipe's rows. An evaluation shows what is `claimed` of it, or else each metric at its largest x."""
    groups = grouped(outcomes, lambda run: tuple(each for each in run.labels.items() if each[0] != "seed"))
    settings = [dict(each) for each in groups]
    labels = readable_labels([{"variant": each["variant"]} if "variant" in each else each for each in settings])
    variants = [
        _Variant(label, own, runs, _values([row for run in runs for row in run.rows], claimed))
        for label, own, runs in zip(labels, settings, groups.values(), strict=True)
    ]
    measures = dict.fromkeys(measure for each in variants for measure in each.values)
    found: list[SummaryRow] = []
    for measure in measures or _values(chance, claimed) or claimed or [("", "", None)]:
        evaluation, metric, x = measure
        blank = SummaryRow("", recipe, metric, evaluation=evaluation, axis=axis, x=x)
        found += [_model_row(blank, each, measure) for each in variants if measure in each.values or not each.values]
        found += (solvers := list(_solver_rows(blank, variants, measure)))
        guessed = [row.value for row in chance if (row.evaluation, row.metric, row.x) == measure]
        if guessed and all(row.kind != CHANCE for row in solvers):
            found.append(blank._replace(variant=CHANCE, kind=CHANCE, **_spread(guessed)))
    return found


def _values(rows: Sequence[Row], claimed: Sequence[Measure]) -> dict[Measure, dict[str, list[float]]]:
    measured = grouped(rows, lambda row: (row.evaluation, row.metric, row.x))
    values = {}
    for evaluation, own in grouped(rows, lambda row: row.evaluation).items():
        last = {row.metric: (evaluation, row.metric, row.x) for row in own}  # x rises, and a single number comes last.
        for measure in [each for each in claimed if each in measured and each[0] == evaluation] or last.values():
            by_predictor = grouped(measured[measure], lambda row: row.predictor)
            values[measure] = {name: [row.value for row in seeds] for name, seeds in by_predictor.items()}
    return values


def _spread(values: Sequence[float]) -> dict[str, Any]:
    if any(map(math.isnan, values)):
        return dict.fromkeys(("mean", "low", "high"), math.nan)
    return {"mean": mean(values), "low": min(values), "high": max(values)} if values else {}


def _model_row(blank: SummaryRow, variant: _Variant, measure: Measure) -> SummaryRow:
    runs, values = variant.runs, variant.values.get(measure, {}).get(MODEL, [])
    problems = Counter(run.status for run in runs if run.status != OK)
    problems += Counter("diverged" for value in values if not math.isfinite(value))
    notes = [name if count == len(runs) else f"{name}: {count} of {len(runs)}" for name, count in problems.items()]
    cells = {"seeds": len(values), "status": ", ".join(notes) or OK, **_spread(values)}
    for name, digits in (("parameters", None), ("flops", None), ("seconds", 2), ("cpu_seconds", 2)):
        if known := [value for run in runs if isinstance(value := run.record.get(name), int | float)]:
            cells[name] = round(fmean(known), digits)
    settings = {key: text for key, text in variant.settings.items() if key != "variant"}
    return blank._replace(variant=variant.label or MODEL, settings=settings, **cells)


def _solver_rows(blank: SummaryRow, variants: Sequence[_Variant], measure: Measure) -> Iterator[SummaryRow]:
    """A row for each solver or, where a sweep's settings change its score, a row for each setting."""
    scores = [(name, each, values) for each in variants for name, values in each.values.get(measure, {}).items()]
    for name, own in grouped((each for each in scores if each[0] != MODEL), lambda each: each[0]).items():
        row = blank._replace(variant=name, kind=CHANCE if name == CHANCE else "solver")
        if "variant" in variants[0].settings or len({repr(sorted(set(values))) for *_, values in own}) == 1:
            yield row._replace(**_spread(max((values for *_, values in own), key=len)))
        else:
            for _, each, values in own:
                yield row._replace(variant=f"{name} ({each.label})", settings=each.settings, **_spread(values))
