"""The base of the tasks that test length generalization (Fan et al., 2024).

A row is the query, `>`, and room for the longest answer that a query of its size can have. To copy 011:

    full_output   inputs   0 1 1 > # # #        next_token   inputs   0 1 1 > 0 1 1
                  targets  . . . 0 1 1 #                     targets  . . . 0 1 1 #

A task with a chain can write that first, and then `=`. In stages, its first steps turn into pauses. For parity:

    chain         inputs   1 1 0 > 1 0 0 = 0    staged       inputs   1 1 0 ~ ~ > 0 = 0
                  targets  . . . 1 0 0 = 0 #                 targets  . . . . . 0 = 0 #
"""

import re
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from icl_lightning import Batch, QueryTask, Score, Spec, TaskSolver, UsageError, check_range

MAX_LENGTH = 10_000
_MARKS = "#>_~"  # After the task's own symbols: the end, the answer's start, padding, and a pause.

Format = Literal["full_output", "next_token", "chain", "staged"]


class LengthTask(QueryTask):
    """A problem of any size n. A subclass defines `solve`, and may change `symbols`, `example`, `draw` and `fits`.

    One that also defines `chain` has the formats `chain` and `staged`.

    Args:
        length: The largest n in training. Each n from 1 to the curriculum's `length` is equally likely.
        test_lengths: The n of validation and test, by default `length` alone. They take turns in batches of 128,
            or share the examples equally if those are too few for that.
        format: Whether the whole answer is filled in at once, written token by token, or written after the task's
            chain. `staged` starts as `chain`, and turns one more step into a pause in each stage, as Coconut does.
            Its tests have a pause for every step.
        stage_steps: With the format `staged`, the optimiser steps in each stage.
        pauses: Pause tokens between the query and `>`.
        lengths_per_batch: Draw only so many lengths for a training batch. By default, one for each example.
    """

    axis = "input length"
    format_arguments: tuple[str, ...] = ("format", "pauses", "stage_steps")

    symbols: str = "01"
    """The characters of queries and answers. A token is an index into them."""

    example: str = "1011"
    """A query, as a user would type it."""

    longest: int = MAX_LENGTH

    def __init__(
        self,
        *,
        length: int = 20,
        test_lengths: list[int] | None = None,
        format: Format = "full_output",
        stage_steps: int | None = None,
        pauses: int = 0,
        lengths_per_batch: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_range("length", length, 1, self.longest)
        for each in test_lengths or []:
            check_range("test_lengths", each, 1, self.longest)
        check_range("pauses", pauses, 0, MAX_LENGTH)
        if lengths_per_batch is not None:
            check_range("lengths_per_batch", lengths_per_batch, 1)
        if format not in get_args(Format):
            raise UsageError(f"format must be one of {', '.join(get_args(Format))}, but is '{format}'.")
        self.has_chain = format in ("chain", "staged")
        if self.has_chain and type(self).chain is LengthTask.chain:
            raise UsageError(f"format={format} needs a task that defines `chain`, and {type(self).__name__} does not.")
        if stage_steps is not None and format != "staged":
            raise UsageError(f"stage_steps cannot act with format={format}. Set format to staged.")
        self.stage_steps = 200 if stage_steps is None else stage_steps
        check_range("stage_steps", self.stage_steps, 1)
        self.length = self.trained_to = length
        # The longest comes first, so that a model that cannot take it fails in the dry run.
        self.test_lengths = sorted(set(test_lengths or [length]), reverse=True)
        self.format, self.pauses, self.lengths_per_batch = format, pauses, lengths_per_batch
        self.vocabulary = self.symbols + _MARKS
        self.end, self.start, self.padding, self.pause = range(len(self.symbols), len(self.vocabulary))
        self.equals = len(self.vocabulary)
        self.vocabulary += "=" * self.has_chain

    @cached_property
    def _width(self) -> int:
        """Found on first use, when a subclass has set its own attributes."""
        with torch.device("cpu"):
            queries = self.draw(1, max(self.length, *self.test_lengths), torch.Generator())
            # The first stage has the longest rows, since one pause takes the place of a whole step.
            return self.rows(queries, replaced=0).inputs.shape[1]

    def draw(self, count: int, n: int, rng: torch.Generator) -> Tensor:
        """Queries of size n, as tokens (example, position). By default, n random symbols."""
        return torch.randint(len(self.symbols), (count, n), generator=rng, device=rng.device)

    @abstractmethod
    def solve(self, queries: Tensor) -> tuple[Tensor, int]:
        """The answers (example, slot), filled up with `self.end`, and the loops that queries of this size need."""

    def chain(self, queries: Tensor) -> Tensor:
        """The steps on the way to each answer, as tokens (example, step), or else (example, step, token)."""
        raise NotImplementedError

    def size(self, queries: Tensor) -> Tensor:
        """n (example,), from queries (example, position) that are filled up with `self.padding`."""
        return (queries != self.padding).sum(dim=-1)

    def as_query(self, text: str) -> str:
        """Typed text in the task's own form, if people write it in another."""
        return text

    def fits(self, text: str) -> bool:
        """Whether typed text, made of the task's symbols, is a query."""
        return True

    @property
    def spec(self) -> Spec:
        return Spec(
            inputs="tokens",
            input_size=len(self.vocabulary),
            output_size=len(self.vocabulary),
            loss="cross_entropy",
            max_length=self._width,
            causal=self.format != "full_output",
            answer_token=self.start,
            padding_token=self.padding,
            autoregressive=self.format != "full_output",
            stop_token=self.end,
            pause_token=self.pause,
        )

    @property
    def difficulty(self) -> dict[str, int]:
        return {"length": self.length}

    def stage(self, step: int) -> dict[str, int]:
        return super().stage(step) | ({"replaced": step // self.stage_steps} if self.format == "staged" else {})

    def sample(self, count: int, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        drawn = min(count, self.lengths_per_batch or count)
        lengths = torch.randint(1, stage["length"] + 1, (drawn,), generator=rng, device=rng.device)
        lengths, counts = lengths[torch.arange(count, device=rng.device) % drawn].unique(return_counts=True)
        sizes = zip(counts.tolist(), lengths.tolist(), strict=True)
        by_size = (queries for size in sizes for queries in self._training_queries(*size, rng, stage))
        groups = [self.rows(queries, stage.get("replaced")) for queries in by_size]
        width = max(group.inputs.shape[1] for group in groups)

        def joined(field: str, filler: int) -> Tensor:
            parts = (getattr(group, field) for group in groups)
            return torch.cat([F.pad(part, (0, width - part.shape[1]), value=filler) for part in parts])

        loops = torch.cat([group.loops for group in groups])  # type: ignore[misc]
        return Batch(joined("inputs", self.padding), joined("targets", self.padding), joined("scored", False), loops)

    def _training_queries(self, count: int, n: int, rng: torch.Generator, stage: dict[str, int]) -> list[Tensor]:
        return [self.draw(count, n, rng)]

    def sample_held_out(self, count: int, rng: torch.Generator, index: int) -> Batch:
        return self.rows(self.draw(count, self.test_lengths[index % len(self.test_lengths)], rng))

    def held_out_counts(self, examples: int) -> list[int]:
        counts, turns = super().held_out_counts(examples), len(self.test_lengths)
        return counts if len(counts) >= turns else [max(1, len(range(turn, examples, turns))) for turn in range(turns)]

    def rows(self, queries: Tensor, replaced: int | None = None) -> Batch:
        """Queries of one size, laid out with their answers. `staged` has so many steps `replaced`, by default all."""
        (answers, loops), pauses = self.solve(queries), self.pauses
        if self.has_chain:
            steps = self.chain(queries)
            silent = steps[:, : replaced if self.format == "staged" else 0].shape[1]
            answers = torch.cat([steps[:, silent:].flatten(1), F.pad(answers, (1, 0), value=self.equals)], dim=1)
            pauses += silent
        prompt = F.pad(F.pad(queries, (0, pauses), value=self.pause), (0, 1), value=self.start)
        targets = F.pad(F.pad(answers, (0, 1), value=self.end), (prompt.shape[1] - 1, 0), value=self.padding)
        scored, written = targets != self.padding, torch.full_like(answers, self.end)
        if self.format != "full_output":  # Writing stops at the first end mark.
            scored, written = scored & (F.pad(targets == self.end, (1, -1)).cumsum(dim=-1) == 0), answers
        return Batch(torch.cat([prompt, written], dim=-1), targets, scored, torch.full_like(queries[:, 0], loops))

    def final_answers(self, tokens: Tensor, batch: Batch) -> Tensor:
        """What stands before the first end mark and, after a chain, behind the last `=`."""
        _, written = self.spec.regions(batch.inputs)
        kept = written & (((tokens == self.end) & written).cumsum(dim=1) == 0)
        if self.has_chain:
            marks = ((tokens == self.equals) & kept).cumsum(dim=1)
            kept &= (marks > 0) & (marks == marks[:, -1:]) & (tokens != self.equals)
        return tokens.where(kept, -1).gather(1, (~kept).argsort(dim=1, stable=True))

    def score(self, predictions: Tensor, batch: Batch) -> dict[str, Score]:
        """Whether all that is written is right, and whether the final answer is, whatever led to it."""
        given, true = (self.final_answers(tokens, batch) for tokens in (predictions.argmax(dim=-1), batch.targets))
        exact = self.exact_match(predictions, batch)
        right = (given == true).all(dim=1)[batch.scored.any(dim=1)]
        return {"exact_match": exact, "answer": exact._replace(values=right.float())}

    def example_x(self, batch: Batch) -> Tensor:
        after_query = ((batch.inputs == self.pause) | (batch.inputs == self.start)).cumsum(dim=-1) > 0
        return self.size(batch.inputs.masked_fill(after_query, self.padding))

    def queries(self, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        """For each size in a batch, the indices of its examples and their queries (example, position)."""
        widths = ((batch.inputs == self.pause) | (batch.inputs == self.start)).int().argmax(dim=1)
        sizes, groups = torch.stack([widths, self.example_x(batch)], dim=1).unique(dim=0, return_inverse=True)
        for group, (width, _) in enumerate(sizes.tolist()):
            examples = (groups == group).nonzero()[:, 0]
            yield examples, batch.inputs[examples, :width]

    def encode(self, text: str) -> Batch:
        """A batch of one typed query. Spaces, and a `>` at the end, are ignored."""
        query = self.as_query(re.sub(r"\s+", "", text).removesuffix(">"))
        if not query or set(query) - set(self.symbols) or not self.fits(query):
            raise UsageError(f"'{text[:80]}' is not a query of {type(self).__name__}. Type one such as {self.example}")
        tokens = torch.tensor([[self.symbols.index(symbol) for symbol in query]])
        check_range("The query's length", int(self.size(tokens)), 1, MAX_LENGTH)
        return self.rows(tokens)

    def show(self, batch: Batch, outputs: Tensor) -> str:
        return self.decode(outputs[batch.scored[0]].argmax(dim=-1))

    def show_answer(self, batch: Batch, outputs: Tensor) -> str:
        (tokens,) = self.final_answers(outputs.argmax(dim=-1)[None], batch)
        return self.decode(tokens[tokens >= 0])

    def decode(self, tokens: Tensor) -> str:
        """Tokens (position,) as text."""
        return "".join(self.vocabulary[token] for token in tokens.tolist())


class ExactSolver(TaskSolver[LengthTask]):
    """Works out the answer to any length task, and its chain, from the query alone. It is always right."""

    solves = LengthTask

    def __call__(self, batch: Batch) -> Tensor:
        tokens = torch.full_like(batch.inputs, self.task.end)
        for examples, queries in self.task.queries(batch):
            solved = self.task.rows(queries).targets[:, : tokens.shape[1]]
            tokens[examples, : solved.shape[1]] = solved
        return 20.0 * F.one_hot(tokens, len(self.task.vocabulary))
