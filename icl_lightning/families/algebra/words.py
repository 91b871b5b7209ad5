"""State tracking: each target is the value of all that came before, which a finite state can hold.

word problem in C3   inputs   > 1 2 2 0        arithmetic modulo 5   inputs   > 3 + 4 * 2 - 1
                     targets  . 1 0 2 2                              targets  . 3 . 2 . 1 . 0
"""

import re
from abc import abstractmethod
from functools import cached_property
from itertools import combinations, permutations
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from icl_lightning import Batch, Spec, Task, TaskSolver, UsageError, check_range
from icl_lightning.families.algebra.cayley import read_table
from icl_lightning.families.algebra.structures import kind, named_tables

MAX_LENGTH = 2**16


class StateTask(Task):
    """Sequences after a start token. A subclass defines `sizes`, `draw` and `solve`.

    Args:
        length: Tokens in training.
        test_length: Tokens in validation and test, which score every length up to it. By default, 4 times `length`.
    """

    axis = "input length"
    shots = 8
    """A language model gets so many solved examples, since a sequence does not show what is asked."""

    def __init__(self, *, length: int = 16, test_length: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.length = self.trained_to = length
        self.test_length = 4 * length if test_length is None else test_length
        check_range("length", length, 1, MAX_LENGTH)
        check_range("test_length", self.test_length, 1, 4 * MAX_LENGTH)

    @property
    @abstractmethod
    def sizes(self) -> tuple[int, int]:
        """How many tokens there are besides the start, and how many values. The first tokens are the values."""

    @abstractmethod
    def draw(self, count: int, length: int, rng: torch.Generator) -> Tensor:
        """Tokens (example, position)."""

    @abstractmethod
    def solve(self, tokens: Tensor) -> Tensor:
        """The value so far (example, position). It is scored wherever the token is a value."""

    @property
    def spec(self) -> Spec:
        (tokens, values), length = self.sizes, 1 + max(self.length, self.test_length)
        return Spec(inputs="tokens", input_size=tokens + 1, output_size=values, loss="cross_entropy", max_length=length)

    @property
    def difficulty(self) -> dict[str, int]:
        return {"length": self.length}

    def sample(self, count: int, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        tokens, (start, values) = self.draw(count, stage["length"], rng), self.sizes
        inputs = F.pad(tokens, (1, 0), value=start)
        return Batch(inputs, F.pad(self.solve(tokens), (1, 0)), inputs < values)

    def sample_held_out(self, count: int, rng: torch.Generator, index: int) -> Batch:
        return self.sample(count, rng, {"length": self.test_length})

    def as_text(self, inputs: Tensor) -> list[str]:
        """Such as `> 3 + 4 * 2`, or `> 1 2 2 0` for a word."""
        start, values = self.sizes
        texts = dict(enumerate([*numerals(values), " +", " -", " *"])) | {start: ">"}
        return [texts.get(token, f" #{token}") for token in inputs.tolist()]

    def answer_texts(self) -> list[str]:
        return [f" ={numeral}" for numeral in numerals(self.sizes[1])]


def numerals(count: int) -> list[str]:
    """The numbers from 0, each after a space. All have one width, so that none starts another."""
    return [f" {number:0{len(str(count - 1))}}" for number in range(count)]


class WordProblemTask(StateTask):
    """Each token is an element of one fixed group, and each target the product so far (Merrill et al., 2024).

    Args:
        group: S2 to S5, A3 to A5, or a name such as C5, D4, Q8 or C4xC2.
        table: A text file with a group's Cayley table, to use in place of `group`. A run keeps a copy.
    """

    file_arguments = ("table",)

    def __init__(self, *, group: str = "S3", table: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if table is not None and group != "S3":
            raise UsageError(f"Give a group or a table, but not both {group} and {table}.")
        self.group, self.table = group, table

    @cached_property
    def products(self) -> Tensor:
        """The Cayley table (x, y). It is read on first use, since a run points `table` at its own copy."""
        with torch.device("cpu"):
            table = _named_group(self.group) if self.table is None else read_table(Path(self.table).expanduser())
            if kind(table) != "group":
                raise UsageError(f"A word problem needs a group, but {self.table or self.group} is a {kind(table)}.")
        return table

    @property
    def sizes(self) -> tuple[int, int]:
        return len(self.products), len(self.products)

    def draw(self, count: int, length: int, rng: torch.Generator) -> Tensor:
        return torch.randint(len(self.products), (count, length), generator=rng, device=rng.device)

    def solve(self, tokens: Tensor) -> Tensor:
        products, span = self.products.to(tokens.device), 1
        while span < tokens.shape[1]:  # Each round doubles the number of factors that a position holds.
            tokens = torch.cat([tokens[:, :span], products[tokens[:, :-span], tokens[:, span:]]], dim=1)
            span *= 2
        return tokens


def _named_group(name: str) -> Tensor:
    if not re.fullmatch(r"[sa]\d+", plain := name.strip().lower()):
        return named_tables(name)[0]
    if not re.fullmatch(r"s[2-5]|a[3-5]", plain):
        raise UsageError(f"The groups of permutations are S2 to S5 and A3 to A5, but group is {name[:80]}.")
    maps = list(permutations(range(int(plain[1]))))
    if plain[0] == "a":
        maps = [each for each in maps if sum(x > y for x, y in combinations(each, 2)) % 2 == 0]
    return torch.tensor([[maps.index(tuple(second[point] for point in first)) for second in maps] for first in maps])


class ModularArithmeticTask(StateTask):
    """Numbers with +, - and * between them, where * binds first and there are no brackets (Deletang et al., 2023).

    Args:
        modulus: The numbers are 0 to `modulus - 1`, and the next three tokens are +, - and *.
    """

    def __init__(self, *, modulus: int = 5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_range("modulus", modulus, 2, 4096)
        self.modulus = modulus

    @property
    def sizes(self) -> tuple[int, int]:
        return self.modulus + 3, self.modulus

    def draw(self, count: int, length: int, rng: torch.Generator) -> Tensor:
        tokens = torch.randint(self.modulus, (count, length), generator=rng, device=rng.device)
        tokens[:, 1::2] = self.modulus + torch.randint(3, (count, length // 2), generator=rng, device=rng.device)
        return tokens

    def solve(self, tokens: Tensor) -> Tensor:
        values = tokens % self.modulus
        finished, term = torch.zeros_like(values[:, 0]), values[:, 0]
        for position in range(2, tokens.shape[1], 2):
            operator, number = tokens[:, position - 1] - self.modulus, tokens[:, position]
            finished = torch.where(operator == 2, finished, finished + term)
            term = number * torch.where(operator == 2, term, 1 - 2 * operator) % self.modulus
            values[:, position] = (finished + term) % self.modulus
        return values


class StateSolver(TaskSolver[StateTask]):
    """Computes a word problem or modular arithmetic from its tokens. It is always right."""

    solves = StateTask

    def __call__(self, batch: Batch) -> Tensor:
        tokens, values = self.task.sizes
        return 20.0 * F.one_hot(F.pad(self.task.solve(batch.inputs[:, 1:] % tokens), (1, 0)), values)
