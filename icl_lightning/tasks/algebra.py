"""In-context algebra (Todd et al., 2025): facts about symbols whose meaning is new in every sequence.

a b = c,  b b = a,  c a = a,  b c = ?        b, since here a, b, c stand for 1, 2, 0 under addition modulo 3
"""

from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from icl_lightning.contracts import Batch, Spec
from icl_lightning.errors import UsageError, check_range, suggest
from icl_lightning.solvers.facts import FactLayout, Format, read_facts
from icl_lightning.solvers.mechanisms import MECHANISMS, UNKNOWN, credit
from icl_lightning.tasks.base import Score, Task
from icl_lightning.tasks.cayley import read_table
from icl_lightning.tasks.distributions import DISTRIBUTIONS, without_repeats
from icl_lightning.tasks.structures import MAX_ORDER, named_tables
from icl_lightning.tasks.worlds import Catalogue, catalogue, draw_worlds

MAX_FACTS = 2000
MAX_STRUCTURES = 256
PAPER_GROUPS = ("C3", "C4", "C5", "C6", "C7", "C8", "C9", "C10", "D2", "D3", "D4", "D5")
_MAX_DRAWS_FOR_ONE = 2000
_LEAST_DRAWS = 128


class AlgebraTask(Task):
    """Predict the product of two symbols from earlier facts about them.

    Args:
        facts: Facts in a sequence, the query included.
        symbols: How many symbols there are to name elements with.
        structures: Names such as C5, D4, Q8, C4xC2 or magma8. By default, the paper's C3 to C10 and D2 to D5.
        table: A CSV file with a Cayley table, to use in place of `structures`.
        mix: The probability that one more structure joins a sequence, while there are symbols left for it.
        distribution: Which facts are shown. In all but `standard`, only the last answer is scored.
        format: One position for each fact, or the paper's five tokens with the loss on all of them.
        unrepeated: The share of `standard` training sequences that show every cell before they repeat one.
        never_identity: A symbol that training never makes an identity. Validation and test do.
    """

    axis = "facts"

    def __init__(
        self,
        *,
        facts: int = 100,
        symbols: int = 16,
        structures: list[str] | None = None,
        table: str | None = None,
        mix: float = 0.7,
        distribution: Literal["standard", "holdout", "copy", "commute", "identity", "cancel", "associate"] = "standard",
        format: Format = "facts",
        unrepeated: float = 0.0,
        never_identity: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_range("facts", facts, 1, MAX_FACTS)
        check_range("symbols", symbols, 2, MAX_ORDER)
        check_range("mix", mix, 0, 1)
        check_range("unrepeated", unrepeated, 0, 1)
        if never_identity is not None:
            check_range("never_identity", never_identity, 0, symbols - 1)
        if structures is not None:
            check_range("The number of structures", len(structures), 1, MAX_STRUCTURES)
        for name, value, choices in (
            ("distribution", distribution, DISTRIBUTIONS),
            ("format", format, get_args(Format)),
        ):
            if value not in choices:
                raise UsageError(f"Unknown {name} '{value}'. {suggest(value, choices)}")
        self.facts, self.symbols, self.structures, self.table = facts, symbols, structures or PAPER_GROUPS, table
        self.mix, self.distribution, self.unrepeated, self.never_identity = (
            mix,
            distribution,
            unrepeated,
            never_identity,
        )
        self.layout = FactLayout(format, symbols)

    @cached_property
    def _catalogue(self) -> Catalogue:
        """Built on first use, so that a trained model still loads after the table's file has moved."""
        with torch.device("cpu"):
            if self.table is None:
                named = [(name, named_tables(name)) for name in self.structures]
            else:
                named = [(self.table, read_table(Path(self.table).expanduser())[None])]
            for name, tables in named:
                if tables.shape[-1] > self.symbols:
                    raise UsageError(f"{name} has {tables.shape[-1]} elements, but there are {self.symbols} symbols.")
            return catalogue([tables for _, tables in named], self.symbols)

    @property
    def spec(self) -> Spec:
        as_tokens = self.layout.format == "tokens"
        return Spec(
            inputs="tokens" if as_tokens else "vectors",
            input_size=self.layout.classes if as_tokens else 3 * self.symbols,
            label_size=0 if as_tokens else self.symbols,
            output_size=self.layout.classes,
            loss="cross_entropy",
            max_length=self.layout.length(self.facts),
        )

    @property
    def difficulty(self) -> dict[str, int]:
        return {"facts": self.facts, "order": self.symbols}

    def sample(self, count: int, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        return self.rows(*self.draw(count, rng, stage))

    def _training_batch(self, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        return self.rows(*self.draw(self.batch_size, rng, stage, training=True))

    def draw(
        self, count: int, rng: torch.Generator, stage: dict[str, int], training: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Facts (example, fact, xyz), and the worlds (example, x, y) in which they are true."""
        if self.distribution not in MECHANISMS:
            return self._propose(count, rng, stage, training)
        kept, found, drawn, at_once = [], 0, 0, max(count, _LEAST_DRAWS)
        while found < count:
            if drawn > _MAX_DRAWS_FOR_ONE * (found + 4):
                raise UsageError(
                    f"Only {found} of {drawn} sequences of {stage['facts']} facts need '{self.distribution}'. "
                    "Show more facts, or choose structures in which that mechanism works."
                )
            facts, worlds = self._propose(at_once, rng, stage, training)
            wanted = credit(facts, self.symbols) == list(MECHANISMS).index(self.distribution)
            if self.distribution == "associate":  # A chain may hold `y x` without its giving the answer away.
                wanted &= (facts[:, :-1, :2] != facts[:, -1:, :2].flip(-1)).any(dim=-1).all(dim=-1)
            kept.append((facts[wanted], worlds[wanted]))
            found, drawn = found + int(wanted.sum()), drawn + at_once
        facts, worlds = (torch.cat(parts)[:count] for parts in zip(*kept, strict=True))
        return facts, worlds

    def _propose(
        self, count: int, rng: torch.Generator, stage: dict[str, int], training: bool
    ) -> tuple[Tensor, Tensor]:
        mix = 0.0 if self.distribution in ("cancel", "associate") else self.mix
        worlds = draw_worlds(
            self._catalogue, count, mix, stage["order"], rng, self.never_identity if training else None
        )
        cells = DISTRIBUTIONS[self.distribution](worlds, stage["facts"], rng)
        if training and self.unrepeated and self.distribution == "standard":
            chosen = torch.rand(count, 1, generator=rng, device=rng.device) < self.unrepeated
            cells = without_repeats(worlds, stage["facts"], rng).where(chosen, cells)
        return torch.stack(
            [cells // self.symbols, cells % self.symbols, worlds.flatten(1).gather(1, cells)], -1
        ), worlds

    def rows(self, facts: Tensor, worlds: Tensor) -> Batch:
        """Facts laid out in the task's format. The latents are the worlds, flattened."""
        inputs, targets = self.layout.write(facts)
        scored = torch.full_like(targets, self.distribution == "standard", dtype=torch.bool)
        scored[:, -1] = True
        return Batch(inputs, targets, scored, latents=worlds.flatten(1))

    def members(self, batch: Batch) -> Tensor:
        """Booleans (example, fact, class): the symbols of the structure that each fact is about."""
        worlds = rearrange(batch.latents, "example (x y) -> example x y", x=self.symbols)
        facts, _ = read_facts(batch.inputs)
        rows = worlds.take_along_dim(facts[..., :1], dim=1) != UNKNOWN
        return F.pad(rows, (0, self.layout.classes - self.symbols))

    def score(self, predictions: Tensor, batch: Batch) -> dict[str, Score]:
        chosen, answers = predictions.argmax(dim=-1), self.layout.answers
        asked, right = batch.scored[:, answers], chosen == batch.targets
        closed = self.members(batch).gather(-1, chosen[:, answers, None])[..., 0]
        facts = asked.nonzero()[:, 1] + 1
        scores = {
            "accuracy": Score(right[:, answers][asked].float(), facts),
            "closure": Score(closed[asked].float(), facts),
        }
        if self.layout.format == "tokens" and self.distribution == "standard":
            scores["structure"] = Score(right[batch.scored & (batch.targets >= self.symbols)].float())
        return scores
