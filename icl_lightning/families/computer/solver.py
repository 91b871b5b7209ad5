"""The FLEQ program `sgd` as a solver, so that a constructed transformer is scored beside the trained ones."""

from functools import cache

import torch
from torch import Tensor

from icl_lightning import PrefixSolver, UsageError, check_range
from icl_lightning.families.computer import DEFAULT_LARGEST, MAX_SIZE, MAX_STEPS, MIN_SIZE
from icl_lightning.families.computer.blocks import standard_blocks
from icl_lightning.families.computer.compute import load_program
from icl_lightning.families.computer.fleq import FleqMachine

_PROMPTS_AT_ONCE = 16


class WiredSGD(PrefixSolver):
    """Stochastic gradient descent from zero, as a program on the FLEQ transformer.

    Args:
        rate: The learning rate. By default `1 / (d + 2)`, the best for one pass over standard normal points.
        epochs: Passes over the examples. With more than one, each prefix of a prompt needs a run of its own.
    """

    def __init__(self, *, rate: float | None = None, epochs: int = 1) -> None:
        if rate is not None:
            check_range("rate", rate, 0, DEFAULT_LARGEST)
        check_range("epochs", epochs, 1, 10_000)
        self.rate, self.epochs = rate, epochs

    def predict(self, xs: Tensor, ys: Tensor, queries: Tensor, prefixes: list[int] | None = None) -> Tensor:
        if self.epochs == 1 and torch.equal(xs, queries):  # The program guesses each label before it learns from it.
            return ys.new_tensor(self._run("guesses", xs=xs, ys=ys))
        return super().predict(xs, ys, queries, prefixes)

    def predict_one(self, xs: Tensor, ys: Tensor, query: Tensor) -> Tensor:
        return ys.new_tensor(self._run("prediction", xs=xs, ys=ys, query=query))

    def _run(self, answer: str, **data: Tensor) -> list[float | list[float]]:
        """Run the program on each prompt's part of `data`, and read one of its variables."""
        prompts, _, dims = data["xs"].shape
        if dims > MAX_SIZE:
            raise UsageError(f"WiredSGD takes up to {MAX_SIZE} dimensions, but the points have {dims}.")
        machine = _machine(max(dims, MIN_SIZE), data["xs"].device)
        settings = {"rate": 1 / (dims + 2) if self.rate is None else self.rate, "epochs": self.epochs}
        answers = []
        for some in torch.arange(prompts).split(_PROMPTS_AT_ONCE):
            programs = [
                load_program("sgd", settings | {name: values[i] for name, values in data.items()}) for i in some
            ]
            for end in machine.run(programs, max_steps=MAX_STEPS):
                if end.error:
                    raise UsageError(f"WiredSGD diverged, or its data are too large. Try a lower rate. {end.error}")
                answers.append(end.memory[answer])
        return answers


@cache
def _machine(size: int, device: torch.device) -> FleqMachine:
    unneeded = standard_blocks(DEFAULT_LARGEST).keys() - {"copy", "add", "subtract", "product", "scale"}
    return FleqMachine(size=size, blocks=dict.fromkeys(unneeded)).to(device)
