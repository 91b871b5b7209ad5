"""Does a language model do this too? Score one beside a shipped model and a solver, on the same prompts.

    pip install transformers
    python examples/language_model.py --model openai-community/gpt2

A prompt is written out as text, and the language model continues it. It is not trained.
"""

from abc import abstractmethod
from collections.abc import Callable
from itertools import pairwise
from string import ascii_lowercase

import torch
import typer
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import icl_lightning as icl


class LanguageModel(icl.Solver):
    """Predicts a prompt's last position from the probabilities of a few next tokens."""

    def __init__(self, name: str = "openai-community/gpt2") -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name).eval()

    @abstractmethod
    def last_answer(self, inputs: Tensor) -> Tensor:
        """From one prompt's inputs (position, feature) to its last prediction (output,)."""

    def __call__(self, batch: icl.Batch) -> Tensor:
        if batch.scored[:, :-1].any():
            raise icl.UsageError("A language model answers only the last position. Score no other.")
        last = torch.stack([self.last_answer(inputs) for inputs in batch.inputs]).to(batch.inputs)
        return last.unsqueeze(1).expand(-1, batch.inputs.shape[1], -1)

    @torch.no_grad()
    def logits(self, text: str, choices: list[str]) -> Tensor:
        """For each word that could come next, after a space."""
        words = self.tokenizer([f" {choice}" for choice in choices], add_special_tokens=False).input_ids
        if any(len(word) != 1 for word in words):
            raise icl.UsageError(f"This tokenizer lacks a token for one of the answers {choices[0]} to {choices[-1]}.")
        tokens = self.tokenizer(text, return_tensors="pt").input_ids
        return self.model(tokens, logits_to_keep=1).logits[0, -1, [word for (word,) in words]]


class OnRegression(LanguageModel):
    """Lines of `112 95 103 = 87`, where v is written as 100 + 10 v, since GPT-2 has a token for each such number.

    The prediction is the mean of the next number.
    """

    def last_answer(self, inputs: Tensor) -> Tensor:
        written = (100 + 10 * inputs).round().clamp(0, 200).long().tolist()
        points = [" ".join(map(str, row[:-1])) for row in written]
        labels = [row[-1] for row in written[1:]]  # A position holds the label of the point before.
        examples = "".join(f" {point} = {label}\n" for point, label in zip(points, labels, strict=False))
        chances = self.logits(f"{examples} {points[-1]} =", [str(number) for number in range(201)]).softmax(dim=0)
        return (chances @ torch.arange(201.0) - 100).reshape(1) / 10


class OnAlgebra(LanguageModel):
    """Facts such as `a b = d,`, with a letter for each symbol."""

    def last_answer(self, inputs: Tensor) -> Tensor:
        letters = list(ascii_lowercase[: inputs.shape[1] // 3])
        rows = [[letters[symbol] for symbol in row] for row in inputs.unflatten(1, (3, -1)).argmax(dim=-1).tolist()]
        facts = "".join(f" {x} {y} = {z}," for (x, y, _), (_, _, z) in pairwise(rows))
        return self.logits(f"{facts} {rows[-1][0]} {rows[-1][1]} =", letters)


def main(model: str = "openai-community/gpt2", examples: int = 64) -> None:
    """Print each predictor's score at the last position, with its 90% interval."""
    linear, groups = icl.load_run("pretrained:regression/linear"), icl.load_run("pretrained:algebra/groups")
    predictors: dict[str, Callable[[icl.Batch], Tensor]]
    predictors = {"ours": linear.model, "solver": icl.LeastSquares(), "language model": OnRegression(model)}
    rows = icl.evaluate(linear.build_task({"score_from": 10}), predictors, examples=examples, name="linear")
    predictors = {"ours": groups.model, "solver": icl.SymbolicSolver(), "language model": OnAlgebra(model)}
    for skill in ("copy", "commute", "identity"):
        task = groups.build_task({"distribution": skill, "facts": 32})
        rows += icl.evaluate(task, predictors, examples=examples, name=skill)
    for row in rows:
        if row.metric in ("error", "accuracy"):
            interval = f"({row.low:.3f} to {row.high:.3f})"
            print(f"{row.evaluation:9} {row.metric:9} {row.predictor:15} {row.value:.3f} {interval}")


if __name__ == "__main__":
    typer.run(main)
