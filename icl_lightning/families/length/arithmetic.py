"""Addition and multiplication in any base, and each digit's significance, which some positions read.

A place counts from 1 at a number's lowest digit. A short factor's places are negative. With the answer reversed:

    inputs   4 7 + 8 5 > 2 3 1        inputs    1  2 * 3 4 5 > 0 4 1 4 0
    places   2 1 0 2 1 0 1 2 3        places   -2 -1 0 3 2 1 0 1 2 3 4 5
"""

import re
from abc import abstractmethod
from dataclasses import dataclass, replace
from string import ascii_lowercase, digits
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from icl_lightning import Batch, Spec, check_choice, check_range
from icl_lightning.families.length.task import LengthTask

MAX_SHORT = 8
_DIGITS = digits + ascii_lowercase
_THOUSANDS = re.compile(r"(?<=\d)[,_](?=\d{3}(?!\d))")

Order = Literal["high_first", "reversed_answer", "low_first"]


@dataclass(frozen=True)
class Significance:
    """The places in rows of an `ArithmeticTask`. Those of the answer follow from the query, whatever is written.

    Attributes:
        base: The task's, from which its tokens follow.
        order: The task's.
        multiplies: Whether the first operand is a short factor.
    """

    base: int
    order: Order
    multiplies: bool

    @property
    def step(self) -> int:
        """What each token of the answer adds to the place before."""
        return -1 if self.order == "high_first" else 1

    def __call__(self, tokens: Tensor) -> Tensor:
        _, _, start, padding, _ = range(self.base, self.base + 5)
        first, second = self.of_operands(tokens)
        sizes = first.amax(dim=1, keepdim=True), second.amax(dim=1, keepdim=True)
        answer_size = sizes[0] + sizes[1] if self.multiplies else torch.maximum(*sizes) + 1

        in_answer = (tokens == start).cumsum(dim=1) > 0
        written = (in_answer & (tokens != padding)).cumsum(dim=1) - 1  # 0 at `>`.
        answer = written if self.step > 0 else (answer_size + 1 - written).clamp(min=0)
        is_short = (first <= MAX_SHORT) & self.multiplies
        return answer.where(in_answer, second + torch.where(is_short, -first, first))

    def of_operands(self, tokens: Tensor) -> list[Tensor]:
        """For each operand, the places (example, position) of its digits, with 0 at all other tokens."""
        operator, _, start, padding, pause = range(self.base, self.base + 5)
        operators, starts = (tokens == operator).cumsum(dim=1), (tokens == start).cumsum(dim=1)
        present = tokens != padding
        past_a_gap = (~present & (present.cumsum(dim=1) > 0)).cumsum(dim=1) > 0
        # Any stray token counts as a digit, so that no row, however garbled, has many tokens at one place.
        is_mark = ((tokens == operator) & (operators == 1)) | ((tokens == pause) & ~past_a_gap)
        is_digit = (starts == 0) & present & ~is_mark
        places = []
        for in_operand in (is_digit & (operators == 0), is_digit & (operators > 0)):
            counts = in_operand.cumsum(dim=1)
            places.append(in_operand * (counts if self.order == "low_first" else counts[:, -1:] + 1 - counts))
        return places


class ArithmeticTask(LengthTask):
    """Two operands with an operator between them. A subclass defines `columns`."""

    operator: str
    format_arguments = (*LengthTask.format_arguments, "order")

    def __init__(self, *, base: int, order: Order, **kwargs: Any) -> None:
        check_range("base", base, 2, len(_DIGITS))
        check_choice("order", order, get_args(Order))
        self.base, self.order, self.symbols = base, order, _DIGITS[:base] + self.operator
        self.significance = Significance(base, order, multiplies=self.operator == "*")
        super().__init__(**kwargs)

    @property
    def spec(self) -> Spec:
        return replace(super().spec, places=None if self.has_chain else self.significance)

    @abstractmethod
    def columns(self, first: Tensor, second: Tensor) -> tuple[Tensor, int]:
        """From digits (example, place), low first: the sum in each column of the answer, and the loops needed."""

    def operands(self, queries: Tensor) -> list[Tensor]:
        """Both operands' digits (example, place), low first, and filled up with zeros."""
        operands = []
        for places in self.significance.of_operands(queries):
            by_place = queries.new_zeros(len(queries), int(places.max()) + 1).scatter_(1, places, queries)
            operands.append(by_place[:, 1:])
        return operands

    def solve(self, queries: Tensor) -> tuple[Tensor, int]:
        columns, loops = self.columns(*self.operands(queries))
        answers = _carried(columns, self.base) % self.base
        return answers.flip(-1) if self.order == "high_first" else answers, loops

    def rows(self, queries: Tensor, replaced: int | None = None) -> Batch:
        """A query with a shorter operand may hold padding, which moves to the end of its row."""
        batch = super().rows(queries, replaced)
        if not (queries == self.padding).any():
            return batch
        order = (batch.inputs == self.padding).argsort(dim=1, stable=True)
        inputs, targets, scored = (field.gather(1, order) for field in (batch.inputs, batch.targets, batch.scored))
        return batch._replace(inputs=inputs, targets=targets, scored=scored)

    def fits(self, text: str) -> bool:
        numbers = text.split(self.operator)
        return len(numbers) == 2 and all(numbers)

    def as_query(self, text: str) -> str:
        """People write the high digit first, and may end with `=` or group the digits in threes."""
        numbers = self.arranged(_THOUSANDS.sub("", text).lower().removesuffix("=").split(self.operator))
        return self.operator.join(number[::-1] if self.order == "low_first" else number for number in numbers)

    def arranged(self, numbers: list[str]) -> list[str]:
        """Typed operands, as the task would have drawn them."""
        return numbers

    def show_answer(self, batch: Batch, outputs: Tensor) -> str:
        """With the high digit first, and no zeros before it."""
        written = super().show_answer(batch, outputs)
        return re.sub("^0+(?=.)", "", written if self.order == "high_first" else written[::-1])


def _carried(columns: Tensor, base: int) -> Tensor:
    """Sums (example, place), low place first, each with the carry that reaches it."""
    totals = list(columns.unbind(dim=-1))
    for place in range(1, len(totals)):
        totals[place] = totals[place] + totals[place - 1] // base
    return torch.stack(totals, dim=-1)


class AdditionTask(ArithmeticTask):
    """The sum of two numbers of n digits, in n + 1 digits and n + 1 loops: 11+01 -> 100.

    Args:
        base: Digits past 9 are letters.
        order: Whether all numbers start with their high digit, only the operands do, or none does.
        unequal: Whether one operand, on either side, has any length from 1 to n.
        long_carries: The share of the columns that are made to sum to `base - 1`, and so pass a carry on.
    """

    operator, symbols, example = "+", "01+", "11+01"

    def __init__(
        self,
        *,
        base: int = 2,
        order: Order = "high_first",
        unequal: bool = False,
        long_carries: float = 0.0,
        **kwargs: Any,
    ) -> None:
        check_range("long_carries", long_carries, 0, 1)
        self.unequal, self.long_carries = unequal, long_carries
        super().__init__(base=base, order=order, **kwargs)

    @property
    def shifts(self) -> dict[str, dict[str, Any]]:
        return {"long-carries": {"long_carries": 0.9}, "unequal": {"unequal": True}}

    def draw(self, count: int, n: int, rng: torch.Generator) -> Tensor:
        queries = torch.randint(self.base, (count, 2 * n + 1), generator=rng)
        first, second = queries[:, :n], queries[:, n + 1 :]
        queries[:, n] = self.symbols.index("+")
        if self.long_carries:
            passes_on = torch.rand(count, n, generator=rng) < self.long_carries
            second[passes_on] = self.base - 1 - first[passes_on]
        if self.unequal:
            lengths, side = (torch.randint(top, (count, 1), generator=rng) for top in (n, 2))
            is_cut = torch.arange(n) > lengths
            is_cut = is_cut if self.order == "low_first" else is_cut.flip(-1)
            first[is_cut & (side == 0)] = second[is_cut & (side == 1)] = self.padding
        return queries

    def columns(self, first: Tensor, second: Tensor) -> tuple[Tensor, int]:
        size = max(first.shape[1], second.shape[1]) + 1
        return F.pad(first, (0, size - first.shape[1])) + F.pad(second, (0, size - second.shape[1])), size

    def chain(self, queries: Tensor) -> Tensor:
        """For each column, from the lowest: the sum's digit, and the carry. 11+01 -> 01 01."""
        totals = _carried(self.columns(*self.operands(queries))[0], self.base)[:, :-1]
        return torch.stack([totals % self.base, totals // self.base], dim=-1)

    def size(self, queries: Tensor) -> Tensor:
        return torch.maximum(*self.significance.of_operands(queries)).amax(dim=1)

    def arranged(self, numbers: list[str]) -> list[str]:
        """Zeros fill up the shorter one, unless the task has unequal operands."""
        width = 0 if self.unequal else max(map(len, numbers))
        return [number and number.zfill(width) for number in numbers]


class MultiplicationTask(ArithmeticTask):
    """m digits times n digits, in m + n digits and m n loops. By default the answer is reversed: 11*110 -> 01001.

    Args:
        base: Digits past 9 are letters.
        order: Whether all numbers start with their high digit, only the operands do, or none does.
        short: m in validation and test. Training has each m from 1 to this equally often.
    """

    operator, symbols, example = "*", "01*", "11*110"

    def __init__(self, *, base: int = 2, order: Order = "reversed_answer", short: int = 2, **kwargs: Any) -> None:
        check_range("short", short, 1, MAX_SHORT)
        self.short, self.example = short, "1" * short + "*110"
        super().__init__(base=base, order=order, **kwargs)

    def draw(self, count: int, n: int, rng: torch.Generator) -> Tensor:
        queries = torch.randint(self.base, (count, self.short + 1 + n), generator=rng)
        queries[:, self.short] = self.symbols.index("*")
        return queries

    def _training_queries(self, count: int, n: int, rng: torch.Generator, stage: dict[str, int]) -> list[Tensor]:
        queries, dropped = self.draw(count, n, rng), torch.randint(self.short, (count,), generator=rng)
        return [queries[dropped == cut, cut:] for cut in reversed(dropped.unique().tolist())]

    def columns(self, first: Tensor, second: Tensor) -> tuple[Tensor, int]:
        m = first.shape[1]
        shifted = [F.pad(first[:, [place]] * second, (place, m - place)) for place in range(m)]
        return torch.stack(shifted).sum(dim=0), m * second.shape[1]

    def size(self, queries: Tensor) -> Tensor:
        return self.significance.of_operands(queries)[1].amax(dim=1)

    def fits(self, text: str) -> bool:
        if super().fits(text):
            check_range("Under data.short, the digits of one factor", text.index("*"), 1, self.short)
        return super().fits(text)

    def arranged(self, numbers: list[str]) -> list[str]:
        """The short factor comes first."""
        return numbers[::-1] if len(numbers[0]) > self.short else numbers
