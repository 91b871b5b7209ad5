"""The two ways to write facts `x y = z` as a model's inputs, and how to read them back.

    facts    inputs   (a, b, -)  (c, a, d)        tokens   inputs   , a b = d , c a =
             targets   d          b                        targets  a b = d , c a = b

In `facts`, a position holds three one-hot vectors: its own x and y, and the answer to the position before.
"""

from string import ascii_letters
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from icl_lightning import UsageError

Format = Literal["facts", "tokens"]


class FactLayout(NamedTuple):
    """As tokens, the symbols are followed by `,`, `=` and the paper's padding token, which no sequence holds."""

    format: Format
    symbols: int

    @property
    def classes(self) -> int:
        return self.symbols + (3 if self.format == "tokens" else 0)

    @property
    def answers(self) -> slice:
        """The positions at which a fact's answer is predicted."""
        return slice(3, None, 5) if self.format == "tokens" else slice(None)

    @property
    def texts(self) -> list[str]:
        """Of each class. A symbol is a letter or, if there are too many for that, a letter and a digit."""
        names = ascii_letters if self.symbols <= 52 else [letter + digit for digit in "12" for letter in ascii_letters]
        return [*(f" {name}" for name in names[: self.symbols]), ",", " =", " _"][: self.classes]

    def length(self, facts: int) -> int:
        return 5 * facts - 1 if self.format == "tokens" else facts

    def write(self, facts: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs and targets, from facts (example, fact, xyz)."""
        x, y, z = facts.unbind(dim=-1)
        if self.format == "tokens":
            comma = torch.full_like(x, self.symbols)
            tokens = rearrange([comma, x, y, comma + 1, z], "slot example fact -> example (fact slot)")
            return tokens[:, :-1], tokens[:, 1:]
        hot = F.one_hot(facts, self.symbols).float()
        return torch.cat([hot[:, :, 0], hot[:, :, 1], F.pad(hot[:, :, 2], (0, 0, 1, -1))], dim=-1), z


def read_facts(inputs: Tensor) -> tuple[Tensor, FactLayout]:
    """Facts (example, fact, xyz), with 0 for the last answer, which the inputs do not hold."""
    if inputs.ndim == 2 and inputs.shape[1] % 5 == 4 and (inputs[:, 0] == inputs[0, 0].clamp(min=2)).all():
        layout = FactLayout("tokens", int(inputs[0, 0]))
        slots = rearrange(F.pad(inputs, (0, 1)), "example (fact slot) -> example fact slot", slot=5)
        return slots[..., [1, 2, 4]].clamp(max=layout.symbols - 1), layout
    if inputs.ndim == 3 and inputs.shape[2] % 3 == 0 and ((inputs == 0) | (inputs == 1)).all():
        slots = rearrange(inputs, "example fact (slot symbol) -> slot example fact symbol", slot=3)
        x, y, before = slots.argmax(dim=-1)
        return torch.stack([x, y, F.pad(before, (-1, 1))], dim=-1), FactLayout("facts", inputs.shape[2] // 3)
    raise UsageError("These inputs are not facts of an AlgebraTask.")
