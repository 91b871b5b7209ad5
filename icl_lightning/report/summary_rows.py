"""From how each run ended to the table over seeds."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from icl_lightning.core.rows import MODEL, Row, Rows, as_columns
from icl_lightning.report.labels import readable_labels
from icl_lightning.report.table import SERIES, headline, over_seeds

CHANCE = "chance"
OK = "ok"
LEARNED = 0.9
"""A run whose share of right answers at the training length is lower has not learned its task."""
MEASURE = ["evaluation", "metric", "x"]
_CURVE = MEASURE[:2]
COSTS = {"parameters": 0, "flops": 0, "seconds": 2, "cpu_seconds": 2, "inference_flops": 0}
"""The entries of `run.json` whose means a summary shows, with their decimal places."""
COLUMNS = [
    *("variant", "recipe", "metric", "mean", "low", "high", "seeds", *COSTS),
    *("evaluation", "axis", "x", "kind", "status", "higher_is_better", "examples", "left_out"),
    *("trained_to", "unlearned"),
]
"""The columns of a summary. The settings of its variants follow them."""


class Outcome(NamedTuple):
    """How one run ended: `ok`, or a word for what went wrong. `record` is its `run.json`."""

    labels: dict[str, str]
    status: str
    rows: Sequence[Row] = ()
    record: Mapping[str, Any] = {}


def summarize(
    outcomes: Sequence[Outcome],
    claimed: Sequence[tuple],
    guesses: Sequence[Row] = (),
    trained_to: int | None = None,
    rising: Collection[str] = (),
) -> pd.DataFrame:
    """One recipe's means over the seeds that finished. The caller fills in `recipe`, `axis` and `higher_is_better`.

    Args:
        outcomes: The runs. Those that differ in the seed alone are a variant.
        claimed: Measures, each an evaluation, a metric and an x. An evaluation shows these, or else its headlines.
        guesses: The scores of chance.
        trained_to: The largest x in training. Each metric is also shown at the largest that is tested up to there.
        rising: The metrics in which higher is better.
    """
    settings = as_columns(run.labels for run in outcomes).drop(columns="seed", errors="ignore")
    names = readable_labels(settings[["variant"]] if "variant" in settings else settings)
    rows = [row.at(variant=name) for name, run in zip(names, outcomes, strict=True) for row in run.rows]
    everything = Rows([*rows, *guesses]).table()

    claims = pd.DataFrame(claimed or [("", "", None)], columns=MEASURE).astype({"x": "Int64"})
    chosen = everything.reset_index().merge(claims).set_index("index")
    shown = pd.concat([chosen, headline(everything[~everything.evaluation.isin(chosen.evaluation)])])
    is_shown = everything.set_index(_CURVE).index.isin(shown.set_index(_CURVE).index)
    trained = headline(everything[is_shown & (everything.x <= (trained_to or -1))])
    scores = over_seeds(pd.concat([trained.drop(shown.index, errors="ignore"), shown]))
    measures = (scores if len(scores) else claims)[MEASURE].drop_duplicates().reset_index(names="order")

    models = _model_rows(measures.merge(_variants(outcomes, names), how="cross"), scores[scores.is_model])
    solvers = measures.merge(scores[~scores.is_model]).drop(columns="seeds").assign(status=OK)
    solvers["kind"] = solvers.predictor.where(solvers.predictor == CHANCE, "solver")

    table = pd.concat([models, solvers]).sort_values("order", kind="stable")
    table = table.assign(variant=table.label, mean=table.value, low=table.least, high=table.most, trained_to=trained_to)
    table = table.join(_unlearned(trained[trained.metric.isin(rising)]), on=["setting", *SERIES])
    settings = settings.drop(columns="variant", errors="ignore").assign(setting=names).drop_duplicates("setting")
    table = table.reindex(columns=[*COLUMNS, "setting"]).merge(settings, on="setting", how="left")
    whole = ["seeds", "parameters", "flops", "inference_flops", "trained_to", "unlearned"]
    table[whole] = table[whole].astype(float).convert_dtypes()
    return table.drop(columns="setting")


def _unlearned(trained: pd.DataFrame) -> pd.Series:
    """For each variant and metric, how many seeds fall short at the training length."""
    runs = trained.reindex(columns=["variant", *SERIES]).astype(str)  # If no run finished, there is no such column.
    runs["unlearned"] = trained.value.between(0, LEARNED, inclusive="left")
    return runs[runs.predictor == MODEL].groupby(["variant", *SERIES]).unlearned.sum()


def _variants(outcomes: Sequence[Outcome], names: list[str]) -> pd.DataFrame:
    """Each variant's name as `setting`, its mean costs, and the status of each of its runs as `ends`."""
    records = pd.DataFrame([run.record for run in outcomes], columns=list(COSTS)).apply(pd.to_numeric, errors="coerce")
    runs = records.assign(setting=names, ends=[run.status for run in outcomes])
    return runs.groupby("setting", sort=False, as_index=False).agg(dict.fromkeys(COSTS, "mean") | {"ends": list})


def _model_rows(wanted: pd.DataFrame, scores: pd.DataFrame) -> pd.DataFrame:
    """Each variant under the measures that it has. If none of its runs finished, it is under all, to say why."""
    rows = wanted.round(COSTS).merge(scores, how="left").fillna({"seeds": 0, "finite": 0})
    rows = rows[(rows.seeds > 0) | ~rows.setting.isin(scores.setting)]
    statuses = list(map(_status, rows.ends, rows.seeds - rows.finite))
    return rows.assign(label=rows.setting.replace("", MODEL), kind="model", status=statuses)


def _status(ends: list[str], not_finite: float) -> str:
    """Such as `diverged: 1 of 3`."""
    problems = Counter(end for end in ends if end != OK) + Counter(diverged=int(not_finite))
    notes = [name if count == len(ends) else f"{name}: {count} of {len(ends)}" for name, count in problems.items()]
    return ", ".join(notes) or OK
