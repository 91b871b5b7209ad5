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

from icl_lightning import Batch, Score, Spec, Task, UsageError, check_range, suggest
from icl_lightning.families.algebra.cayley import read_table
from icl_lightning.families.algebra.facts import FactLayout, Format, read_facts
from icl_lightning.families.algebra.mechanisms import MECHANISMS, UNKNOWN, credit
from icl_lightning.families.algebra.sampling import DISTRIBUTIONS, Catalogue, draw_worlds, few_cells
from icl_lightning.families.algebra.structures import MAX_ORDER, named_tables

MAX_FACTS = 2000
MAX_STRUCTURES = 256
PAPER_GROUPS = ("C3", "C4", "C5", "C6", "C7", "C8", "C9", "C10", "D2", "D3", "D4", "D5")
_MAX_DRAWS_PER_SEQUENCE = 2000
_MIN_DRAWS = 64
_ALL_SCORED = ("standard", "unrepeated")
_UNMIXED = {"cancel", "associate", "associate_paper"}
_PAPER_MIX = 0.7

Distribution = Literal[
    "standard", "unrepeated", "holdout", "copy", "commute", "identity", "cancel", "associate", "associate_paper"
]


class AlgebraTask(Task):
    """Predict the product of two symbols from earlier facts about them.

    Args:
        facts: Facts in a sequence, the query included.
        symbols: How many symbols there are to name elements with.
        structures: Names such as C5, D4, Q8, C4xC2 or magma8. By default, the paper's C3 to C10 and D2 to D5.
        table: A text file with a Cayley table, to use in place of `structures`. A run keeps a copy.
        mix: The probability that one more structure joins a sequence, while there are symbols left for it.
        distribution: Which facts are shown. In all but `standard` and `unrepeated`, only the last answer is scored.
        format: One position for each fact, or the paper's five tokens with the loss on all of them.
        mixture: Shares of the training steps that draw from other distributions, such as `{unrepeated: 0.25}`.
        never_identity: A symbol that training never makes an identity. Validation and test do.
    """

    axis = "facts"
    file_arguments = ("table",)

    def __init__(
        self,
        *,
        facts: int = 100,
        symbols: int = 16,
        structures: list[str] | None = None,
        table: str | None = None,
        mix: float = _PAPER_MIX,
        distribution: Distribution = "standard",
        format: Format = "facts",
        mixture: dict[str, float] | None = None,
        never_identity: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_range("facts", facts, 1, MAX_FACTS)
        check_range("symbols", symbols, 2, MAX_ORDER)
        check_range("mix", mix, 0, 1)
        mixture = mixture or {}
        for name, share in mixture.items():
            check_range(f"mixture.{name}", share, 0, 1)
        check_range("The sum of the mixture's shares", round(sum(mixture.values()), 9), 0, 1)
        if never_identity is not None:
            check_range("never_identity", never_identity, 0, symbols - 1)
        if structures is not None:
            check_range("The number of structures", len(structures), 1, MAX_STRUCTURES)
        if structures and table is not None:
            raise UsageError("Give either structures or a table, and set the other to null.")
        for name in (distribution, *mixture):
            if name not in DISTRIBUTIONS:
                raise UsageError(f"Unknown distribution '{name}'. {suggest(name, DISTRIBUTIONS)}")
        if format not in get_args(Format):
            raise UsageError(f"format must be facts or tokens, but is '{format}'.")
        self.facts, self.symbols, self.structures, self.table = facts, symbols, structures or PAPER_GROUPS, table
        self.distribution: str = distribution
        self.mix, self.mixture, self.never_identity = mix, mixture, never_identity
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
            return Catalogue([tables for _, tables in named], self.symbols)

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
        return {"facts": self.facts, "order": self.symbols, "cells": self.symbols**2}

    def sample(self, count: int, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        return self.rows(*self.draw(count, rng, stage, self.distribution), self.distribution)

    def sample_training(self, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        # Only training refuses this, since an evaluation with another distribution inherits the mix.
        if self.mix not in (0, _PAPER_MIX) and {self.distribution, *self.mixture} <= _UNMIXED:
            raise UsageError(f"mix does nothing with distribution {self.distribution}, which has one structure.")
        left = float(torch.rand((), generator=rng, device=rng.device))
        name = next((name for name, share in self.mixture.items() if (left := left - share) < 0), self.distribution)
        return self.rows(*self.draw(self.batch_size, rng, stage, name, self.never_identity), name)

    def draw(
        self,
        count: int,
        rng: torch.Generator,
        stage: dict[str, int],
        distribution: str,
        never_identity: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Facts (example, fact, xyz), and the worlds (example, x, y) in which they are true."""
        mix = 0.0 if distribution in _UNMIXED else self.mix
        fewer = stage.get("cells", self.symbols**2) < self.symbols**2
        if fewer and distribution not in _ALL_SCORED:
            raise UsageError(f"A curriculum cannot lower cells under distribution {distribution}, which chooses them.")

        def propose(count: int) -> tuple[Tensor, Tensor]:
            worlds = draw_worlds(self._catalogue, count, mix, stage["order"], rng, never_identity)
            shown = few_cells(worlds, stage["cells"], rng) if fewer else worlds
            cells = DISTRIBUTIONS[distribution](shown, stage["facts"], rng)
            products = worlds.flatten(1).gather(1, cells)
            return torch.stack([cells // self.symbols, cells % self.symbols, products], dim=-1), worlds

        if distribution not in MECHANISMS:
            return propose(count)
        kept, found, drawn, at_once = [], 0, 0, max(count, _MIN_DRAWS)
        while found < count:
            if drawn > _MAX_DRAWS_PER_SEQUENCE * (found + 4):
                raise UsageError(
                    f"Only {found} of {drawn} sequences of {stage['facts']} facts need '{distribution}'. "
                    "Show more facts, or choose structures in which that mechanism works."
                )
            facts, worlds = propose(at_once)
            wanted = credit(facts, self.symbols) == list(MECHANISMS).index(distribution)
            if distribution == "associate":  # A chain may hold a `y x` with another answer.
                wanted &= (facts[:, :-1, :2] != facts[:, -1:, :2].flip(-1)).any(dim=-1).all(dim=-1)
            kept.append((facts[wanted], worlds[wanted]))
            found, drawn = found + int(wanted.sum()), drawn + at_once
        facts, worlds = (torch.cat(parts)[:count] for parts in zip(*kept, strict=True))
        return facts, worlds

    def rows(self, facts: Tensor, worlds: Tensor, distribution: str) -> Batch:
        """Facts laid out in the task's format. The latents are the worlds, flattened."""
        inputs, targets = self.layout.write(facts)
        scored = torch.full_like(targets, distribution in _ALL_SCORED, dtype=torch.bool)
        scored[:, -1] = True
        return Batch(inputs, targets, scored, latents=worlds.flatten(1))

    def as_text(self, inputs: Tensor) -> list[str]:
        """Facts such as `a b = c,` in either format."""
        texts = self.layout.texts
        if self.layout.format == "tokens":
            return [texts[token] for token in inputs.tolist()]
        facts = [[texts[symbol] for symbol in fact] for fact in inputs.unflatten(1, (3, -1)).argmax(dim=2).tolist()]
        return [f"{before}," * (index > 0) + f"{x}{y} =" for index, (x, y, before) in enumerate(facts)]

    def answer_texts(self) -> list[str]:
        return self.layout.texts

    def members(self, batch: Batch) -> Tensor:
        """Booleans (example, fact, class): the symbols of the structure that each fact is about."""
        assert batch.latents is not None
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
            "accuracy": Score(right[:, answers][asked].float(), facts, higher_is_better=True),
            "closure": Score(closed[asked].float(), facts, higher_is_better=True),
        }
        if self.layout.format == "tokens" and self.distribution in _ALL_SCORED:
            marks = batch.scored & (batch.targets >= self.symbols)
            scores["structure"] = Score(right[marks].float(), higher_is_better=True)
        return scores
