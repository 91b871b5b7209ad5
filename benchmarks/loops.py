"""A training step of `length/addition` in its two forms, on the CPU. Run it on a quiet machine:

python benchmarks/loops.py
"""

import itertools
import math
from statistics import median

from race import AfterStep, Contender

from icl_lightning.nn.loop import unroll
from icl_lightning.run.recipe import load_recipe

STEPS, ROUNDS = 12, 7


def train(after_step: AfterStep, fixed_shapes: bool) -> None:
    """Forward and backward at the curriculum's end. Every turn has the same batches, since their cost differs."""
    vars(unroll)["avoids_waiting"] = lambda _: fixed_shapes
    recipe = load_recipe("length/addition", {"data.curriculum": None})
    task = recipe.task()
    model = recipe.model(task.spec)
    for step, batch in itertools.cycle([(step, task.batch("train", step)) for step in range(STEPS)]):
        model.zero_grad()
        model.training_loss(batch, step).backward()
        after_step(lambda: math.nan)


if __name__ == "__main__":
    with Contender(train, False) as growing, Contender(train, True) as fixed:
        rounds = [[each.turn(STEPS).seconds for each in (growing, fixed)] for _ in range(ROUNDS + 1)][1:]
    for name, turns in zip(("growing batch", "fixed shapes"), zip(*rounds, strict=True), strict=True):
        print(f"{name}: {1000 * median(turns) / STEPS:.0f} ms")
