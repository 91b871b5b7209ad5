"""Language models on our tasks. Both commands download GPT-2 and SmolLM2-135M.

python benchmarks/language.py speed          # One pass for all positions, beside one pass for each.
python benchmarks/language.py figure DIR     # The manual's figure and its table, in 20 minutes on one core.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from time import process_time

import pandas as pd
import torch
import typer
from matplotlib.figure import Figure
from torch import Tensor

import icl_lightning as icl

MODELS = {"GPT-2": "hf:openai-community/gpt2", "SmolLM2-135M": "hf:HuggingFaceTB/SmolLM2-135M"}
SKILLS = ["copy", "commute", "identity", "cancel", "associate"]
POSITIONS = 40
app = typer.Typer(add_completion=False)


def position_by_position(model: icl.Predictor, batch: icl.Batch) -> Tensor:
    """Each pass has all the examples, and only the text up to its position."""
    columns = []
    for end in range(1, POSITIONS + 1):
        last = (torch.arange(end) == end - 1).expand(len(batch.inputs), -1)
        columns.append(icl.predict(model, icl.Batch(batch.inputs[:, :end], batch.targets[:, :end], last))[:, -1])
    return torch.stack(columns, dim=1)


def timed(predict: Callable[[icl.Predictor, icl.Batch], Tensor], model: icl.Predictor, batch: icl.Batch) -> tuple:
    start = process_time()
    predictions = predict(model, batch)
    return process_time() - start, predictions


@app.command()
def speed(examples: int = 4, rounds: int = 3) -> None:
    """The median CPU time at 40 positions, in turns."""
    for label, name in MODELS.items():
        model = icl.LanguageModel(name)
        for task in (icl.FunctionTask(dims=2, points=POSITIONS), icl.AlgebraTask(facts=POSITIONS)):
            batch = task.batch("test", 0).select(slice(examples))
            ways = icl.predict, position_by_position
            turns = [[timed(way, model.fit(task), batch) for way in ways] for _ in range(rounds)]
            one, many = (median(seconds for seconds, _ in way) for way in zip(*turns, strict=True))
            gap = float((turns[0][0][1] - turns[0][1][1]).abs().max())
            print(f"{label}, {type(task).__name__}: {one:.2f} s against {many:.1f} s, {many / one:.1f}x, gap {gap:.0e}")


def scores() -> Iterator[icl.Row]:
    """The shipped models' own evaluations, with every predictor on the same examples."""
    models = {label: icl.LanguageModel(name) for label, name in MODELS.items()}
    studies = [
        ("regression", "regression/linear", "standard", icl.LeastSquares(), 256),
        ("recall", "induction/recall", "standard", icl.RecallSolver(), 256),
        *((skill, "algebra/groups", skill, icl.SymbolicSolver(), 128) for skill in SKILLS),
    ]
    for study, recipe, evaluation, solver, examples in studies:
        setup = icl.load_run(f"pretrained:{recipe}").setup(evaluation)
        predictors = {label: model.for_task(setup.task) for label, model in models.items()}
        predictors |= {"ours": setup.model, "solver": solver.fit(setup.task)}  # type: ignore[dict-item]
        if isinstance(setup.task, icl.AlgebraTask):
            predictors["guess within the group"] = guess_within(setup.task)  # type: ignore[assignment]
        yield from icl.evaluate(setup.task, predictors, examples=examples, name=study)


def guess_within(task: icl.AlgebraTask) -> icl.Predictor:
    """An oracle that is told which letters the query's group has, and nothing else."""
    return lambda batch: task.members(batch) + torch.rand(*batch.scored.shape, task.symbols)


def draw(table: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(10, 3.1), layout="constrained")
    regression, recall, algebra = map(icl.figures.tidy, figure.subplots(1, 3, width_ratios=[1, 1, 1.4]))
    for index, (predictor, own) in enumerate(table[table.metric != "closure"].groupby("predictor", sort=False)):
        colour = icl.figures.COLOURS[index]
        for panel, study in ((regression, "regression"), (recall, "recall")):
            curve = own[own.evaluation == study].astype({"x": float})
            panel.plot(curve.x, curve.value, "--" if predictor == "solver" else "-", c=colour)
            panel.fill_between(curve.x, curve.low, curve.high, color=colour, alpha=0.15, lw=0)
        dots = own.set_index("evaluation").loc[SKILLS]
        places = [skill + 0.14 * (index - 2) for skill in range(len(SKILLS))]
        errors = [dots.value - dots.low, dots.high - dots.value]
        algebra.errorbar(places, dots.value, errors, fmt="o", ms=4, c=colour, label=predictor)
    regression.set(title="Linear regression, d = 5", xlabel="in-context examples", ylabel="error")
    recall.set(title="Recall", xlabel="pairs", ylabel="accuracy", ylim=(0, 1.03), xticks=[2, 4, 8, 16])
    algebra.set(title="Algebra, 64 facts", ylabel="accuracy", ylim=(0, 1.03))
    algebra.set_xticks(range(len(SKILLS)), SKILLS)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    return figure


@app.command()
def figure(out: Path) -> None:
    """Write language-models.csv and language-models.png into a folder."""
    out.mkdir(parents=True, exist_ok=True)
    table = icl.Rows(scores()).table()
    table.to_csv(out / "language-models.csv", index=False)
    draw(table).savefig(out / "language-models.png", dpi=150)


if __name__ == "__main__":
    app()
