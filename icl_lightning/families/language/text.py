"""A task as text. It says how with two methods, which need no base class:

    as_text(inputs)    from one example's inputs (position, ...) to the text that each position adds
    answer_texts()     a list with the text of each class, or a dict from texts to the numbers that they stand for

The prompt for a position is the text up to and including its own. For the facts `a b = c, b a = ?`:

    as_text            " a b ="      " c, b a ="
    answer_texts       " a", " b", " c"

A task of tokens whose classes are its tokens can instead have a `vocabulary`, with the text of each token.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor

from icl_lightning import Batch, QueryTask, Task, UsageError, check_range

MAX_INDEX = 10**5
_USUAL_SHOTS = 8
_LATE_STEP = 2**30  # Past any curriculum.


class Text:
    """How one task is written, and how its answers are read.

    Attributes:
        answers: The texts among which a model chooses.
        values: The number that each stands for (answer,), or None if they are classes.
        usual_shots: The solved examples that a prompt needs before it, if it does not show the task by itself.
    """

    def __init__(self, task: Any) -> None:
        if not has_text(task):
            raise UsageError(f"{type(task).__name__} has no form as text. Give it as_text and answer_texts.")
        self.task, self.spec = task, task.spec
        answers = task.answer_texts() if hasattr(task, "as_text") else [f" {token}" for token in task.vocabulary]
        self.answers: list[str] = list(answers)
        self.values = torch.tensor([*map(float, answers.values())]) if isinstance(answers, Mapping) else None
        if self.spec.classifies and (self.values is not None or len(answers) != self.spec.output_size):
            raise UsageError(f"answer_texts must be a list with a text for each of {self.spec.output_size} classes.")
        if not self.spec.classifies and self.values is None:
            raise UsageError("answer_texts must be a dict from texts to numbers, since the task's targets are numbers.")
        check_range("The number of answer_texts", len(answers), 2)
        self.usual_shots: int = getattr(task, "shots", 0 if self.spec.answer_token is None else _USUAL_SHOTS)

    def pieces(self, inputs: Tensor) -> Sequence[str]:
        """The text that each position adds."""
        if not hasattr(self.task, "as_text"):
            return [self.answers[token] for token in inputs.tolist()]
        pieces = self.task.as_text(inputs)
        if isinstance(pieces, str) or len(pieces) != len(inputs):
            raise UsageError(f"as_text must return a list with a text for each of the {len(inputs)} positions.")
        return pieces

    def question(self, inputs: Tensor) -> str:
        """The text before the answer starts, or all of it in a task without an answer token."""
        end = None if self.spec.answer_token is None else 1 + inputs.tolist().index(self.spec.answer_token)
        return "".join(self.pieces(inputs)[:end])

    def written(self, targets: Tensor) -> list[str]:
        """Targets (position,) or (position, 1), each as its nearest answer."""
        indices = targets if self.values is None else (targets - self.values).abs().argmin(dim=1)
        return [self.answers[index] for index in indices.tolist()]

    def predictions(self, logits: Tensor) -> Tensor:
        """From the answers' logits. A number is the answers' mean, with their variance if the loss takes it."""
        if self.values is None:
            return logits
        chances, values = logits.softmax(dim=-1), self.values.to(logits)
        mean = chances @ values[:, None]
        if from_moments := getattr(self.spec.loss, "from_moments", None):
            return from_moments(mean, (chances * (values - mean).square()).sum(dim=-1, keepdim=True))
        return mean

    def shots(self, wanted: int) -> list[tuple[str, str]]:
        """Examples from training, as a question and its answer."""
        return list(islice(self._solved(), wanted))

    def _solved(self) -> Iterator[tuple[str, str]]:
        for step in count(_LATE_STEP):  # One from each batch, since a batch may be sorted or all of one length.
            batch = self.task.batch("train", step)
            row = hash((step,)) % len(batch.inputs)
            inputs, targets, scored = batch.inputs[row], batch.targets[row], batch.scored[row]
            answers = self.written(targets[scored])
            yield (
                self.question(inputs[: asked_length(scored)]),
                "".join(answers if self.spec.answer_token is not None else answers[-1:]),
            )


def has_text(task: Any) -> bool:
    return hasattr(task, "as_text") or len(getattr(task, "vocabulary", ())) == task.spec.output_size


def asked_length(scored: Tensor) -> int:
    """The positions up to an example's last scored one. Those after it are left out of its text."""
    return int(scored.cumsum(dim=0).argmax()) + 1


def show_example(task: Task, index: int = 0) -> str:
    """One of a task's test examples with its scored answers: as text if the task has that form, or else as tensors."""
    check_range("index", index, 0, min(MAX_INDEX, task.available("test") - 1))
    size = len(task.batch("test", 0).inputs)
    example = task.batch("test", index // size).select(slice(index % size, index % size + 1))
    inputs, targets, scored = example.inputs[0], example.targets[0], example.scored[0]
    if not has_text(task):
        return f"Inputs, by position:\n{inputs.numpy().round(2)}\n\nScored targets:\n{_shown_targets(task, example)}"
    text, last = Text(task), asked_length(scored) - 1
    answers = text.written(targets[scored])
    if example.queries is not None:  # Each has a prompt of its own.
        inputs, answers = torch.cat([inputs[:last], example.queries[0, last : last + 1]]), answers[-1:]
    title = "The scored answer" if len(answers) == 1 else f"The {len(answers)} scored answers, in order"
    return f"{text.question(inputs[: last + 1])}\n\n{title}:{''.join(answers)}"


def _shown_targets(task: Task, example: Batch) -> Any:
    targets, scored = example.targets[0], example.scored[0]
    if isinstance(task, QueryTask):
        return task.show(example, torch.eye(task.spec.output_size)[targets.where(scored, 0)])
    return targets[scored].numpy().round(2)
