"""Teach a trained model longer inputs, with answers that it writes itself (after Lee et al., 2025).

    icl fit --recipe length/addition --out runs/adder
    python examples/self_training.py runs/adder --longest 64 --test 100 --out adder.pt

Each step has true examples of the trained lengths, and a few longer queries. A copy of the model answers those, and
says how many loops it took. Only its sure answers count. The model thus sees longer inputs, but never their true
answers or loop counts. This works on the run of any `LengthTask` whose model stops by itself.
"""

from copy import deepcopy
from pathlib import Path
from typing import Annotated

import torch
import typer

import icl_lightning as icl

TRUE_EXAMPLES, OWN_EXAMPLES = 16, 4
STEPS_PER_TEACHER = 40
GROWING_SHARE = 0.6  # Of the steps. The others stay at the longest queries.
SURE = 0.95  # A model that learns from its unsure answers soon gets every long query wrong.


def label(teacher: icl.Model, task: icl.LengthTask, queries: torch.Tensor) -> icl.Batch:
    """The queries that the teacher is sure of, with its answers. Only the prompts of the task's rows are used."""
    rows = task.rows(queries).inputs
    _, in_answer = task.spec.regions(rows)
    is_written = in_answer & in_answer.roll(1, dims=1) & (rows != task.start)
    inputs = rows.masked_fill(is_written, task.end)
    logits = icl.predict(teacher, icl.Batch(inputs, torch.zeros_like(inputs), in_answer))
    confidence, answers = logits.softmax(dim=-1).max(dim=-1)
    if task.spec.autoregressive:  # The model reads what it wrote, up to its first end mark.
        ends = (in_answer & (answers == task.end)).long()
        inputs, in_answer = answers.roll(1, dims=1).where(is_written, inputs), in_answer & (ends.cumsum(dim=1) == ends)
    is_sure = (confidence.where(in_answer, 1) >= SURE).all(dim=1)
    return icl.Batch(inputs, answers, in_answer, teacher.measurements.get("loops")).select(is_sure)


def self_train(model: icl.Model, task: icl.LengthTask, longest: int, steps: int, rate: float) -> None:
    """Change the model in place. The longer queries grow from 1.5 times the trained length to `longest`."""
    icl.check_range("longest", longest, task.length + 1, task.longest)
    torch.manual_seed(task.seed)
    model.learning_rate = rate
    optimizer, scheduler = model.build_optimizer(steps)
    shortest = min(1.5 * task.length, longest)
    for step in range(steps):
        if step % STEPS_PER_TEACHER == 0:
            teacher = deepcopy(model)
        grown = min(step / (GROWING_SHARE * steps), 1)
        length = round(shortest + grown * (longest - shortest))
        rng = icl.generator(task.seed, 100, step)  # Numbers that neither training nor any test has drawn.
        own = label(teacher, task, task.draw(OWN_EXAMPLES, length, rng))
        for batch in (task.sample(TRUE_EXAMPLES, rng, task.difficulty), own):
            if len(batch.inputs):
                model.train().training_loss(batch, step).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def main(
    run: Annotated[str, typer.Argument(help="A run's folder, or pretrained:length/addition.")],
    longest: Annotated[int, typer.Option(help="The longest query that the model labels.")] = 64,
    steps: int = 160,
    rate: Annotated[float, typer.Option(help="The peak learning rate.")] = 0.002,
    test: Annotated[int, typer.Option(help="The length to test at, before and after.")] = 100,
    examples: Annotated[int, typer.Option(help="Test examples.")] = 128,
    out: Annotated[Path | None, typer.Option(help="A new file for the weights, as a state_dict.")] = None,
) -> None:
    if out is not None and (out.exists() or not out.parent.is_dir()):
        raise icl.UsageError(f"--out must be a new file in a folder that exists, unlike {out}.")
    stored = icl.load_run(run, overrides={"data.test_lengths": [test]})
    if not isinstance(stored.task, icl.LengthTask):
        raise icl.UsageError(f"{run} is a run of {type(stored.task).__name__}, which is not a LengthTask.")
    model = deepcopy(stored.model)
    self_train(model, stored.task, longest, steps, rate)
    if out is not None:
        torch.save(model.state_dict(), out)
    for row in icl.evaluate(stored.task, {"before": stored.model, "after": model}, examples=examples):
        if row.metric == "exact_match":
            print(f"{row.predictor}: exact match {row.value:.3f} at length {row.x}")


if __name__ == "__main__":
    try:
        typer.run(main)
    except icl.UsageError as error:
        raise SystemExit(str(error)) from None
