"""Drawing a sequence: first its world, then the cells of that world that it shows as facts.

A world is some structures side by side, under new names, as one table (example, x, y) of symbols. A cell is the number
`x * symbols + y`. Each distribution returns cells (example, fact), of which the last is the query.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from icl_lightning import UsageError, check_range
from icl_lightning.families.algebra.mechanisms import UNKNOWN

_MIN_FREE_SYMBOLS = 3  # With fewer, no further structure joins.


class Catalogue:
    """Tables (table, x, y) filled up to one size. Each structure is equally likely, however many tables it has."""

    def __init__(self, structures: Sequence[Tensor], symbols: int) -> None:
        tables = [table for structure in structures for table in structure]
        self.tables = torch.stack([F.pad(table, (0, symbols - len(table)) * 2) for table in tables])
        self.orders = torch.tensor([len(table) for table in tables])
        self.weights = torch.tensor([1 / len(structure) for structure in structures for _ in structure])
        self.identities = torch.tensor([_identity(table) for table in tables])


def _identity(table: Tensor) -> int:
    elements = torch.arange(len(table))
    found = elements[((table == elements) & (elements == table.T)).all(dim=-1)]
    return int(found) if len(found) else UNKNOWN


def draw_worlds(
    choices: Catalogue, count: int, mix: float, largest: int, rng: torch.Generator, never_identity: int | None = None
) -> Tensor:
    """Tables with `UNKNOWN` wherever x and y do not belong to one structure."""
    tables, orders, weights = (part.to(rng.device) for part in (choices.tables, choices.orders, choices.weights))
    symbols = tables.shape[-1]
    slots = torch.arange(symbols, device=rng.device)
    # The structures fill the slots from the left. Each slot notes its structure's table and first slot.
    table_of, start_of = torch.zeros(2, count, symbols, dtype=torch.long, device=rng.device)
    used, goes_on = torch.zeros_like(table_of[:, :1]), torch.ones_like(table_of[:, :1], dtype=torch.bool)
    smallest = int(orders.min())
    while goes_on.any():
        fits = orders <= (symbols - used).clamp(max=largest).clamp(min=smallest)
        chosen = torch.multinomial(weights * fits, 1, generator=rng)
        table_of, start_of = chosen.where(slots >= used, table_of), used.where(slots >= used, start_of)
        used = used + orders[chosen] * goes_on
        another = torch.rand(count, 1, generator=rng, device=rng.device) < mix
        goes_on &= another & (symbols - used >= max(smallest, _MIN_FREE_SYMBOLS))
    element, filled = slots - start_of, slots < used

    slot_of = torch.rand(count, symbols, generator=rng, device=rng.device).argsort(dim=-1)
    if never_identity is not None:
        identity = choices.identities.to(rng.device)[table_of]
        own = torch.multinomial((~filled | (element != identity)).float(), 1, generator=rng)
        slot_of = torch.where(slot_of == own, slot_of[:, never_identity, None], slot_of)
        slot_of[:, never_identity] = own[:, 0]
    table_of, start_of, element, filled = (part.gather(1, slot_of) for part in (table_of, start_of, element, filled))
    product_slots = start_of[..., None] + tables[table_of[..., None], element[..., None], element[:, None]]
    together = (start_of[..., None] == start_of[:, None]) & filled[..., None] & filled[:, None]
    products = slot_of.argsort(dim=-1).gather(1, product_slots.where(together, 0).flatten(1))
    return rearrange(products, "example (x y) -> example x y", x=symbols).where(together, UNKNOWN)


def few_cells(worlds: Tensor, most: int, rng: torch.Generator) -> Tensor:
    """The worlds with only so many cells, chosen at random, and the others unknown."""
    filled = _filled(worlds)
    chosen = torch.zeros_like(filled).scatter(1, _each_once_first(filled, most, rng), True)
    return worlds.where(chosen.view_as(worlds), UNKNOWN)


def _uniform(worlds: Tensor, facts: int, rng: torch.Generator) -> Tensor:
    """Any cells, with replacement."""
    return _draw(_filled(worlds), facts, rng)


def _unrepeated(worlds: Tensor, facts: int, rng: torch.Generator) -> Tensor:
    """Every cell once, in random order, before any comes again."""
    return _each_once_first(_filled(worlds), facts, rng)


def _hold_out(worlds: Tensor, facts: int, rng: torch.Generator, reverse_too: bool = True) -> Tensor:
    """Any cells but the query `x y`, and perhaps its reverse `y x`."""
    query = _uniform(worlds, 1, rng)
    shown = _filled(worlds).scatter(1, _both_ways(query, worlds) if reverse_too else query, False)
    return torch.cat([_draw(shown, facts - 1, rng), query], dim=-1)


def _row_and_column(worlds: Tensor, facts: int, rng: torch.Generator) -> Tensor:
    symbols, query = worlds.shape[-1], _uniform(worlds, 1, rng)
    cells = torch.arange(symbols**2, device=rng.device)
    in_line = (cells // symbols == query // symbols) | (cells % symbols == query % symbols)
    return _all_shuffled(_filled(worlds) & in_line, query, facts, rng)


def _chain(worlds: Tensor, facts: int, rng: torch.Generator) -> Tensor:
    """For random a, b, c: the facts `a b` and `b c`, then one of `(a b) c` and `a (b c)`. The other is the query."""
    symbols, products = worlds.shape[-1], worlds.flatten(1)
    first, other = _uniform(worlds, 2, rng).split(1, dim=-1)
    a, b, c = first // symbols, first % symbols, other % symbols
    second = b * symbols + c
    ends = torch.cat([products.gather(1, first) * symbols + c, a * symbols + products.gather(1, second)], dim=-1)
    swapped = torch.rand(len(worlds), 1, generator=rng, device=rng.device) < 0.5
    third, query = ends.flip(-1).where(swapped, ends).split(1, dim=-1)
    shown = torch.zeros_like(_filled(worlds)).scatter(1, torch.cat([first, second, third], dim=-1), True)
    return _all_shuffled(shown, query, facts, rng)


def _paper_chain(worlds: Tensor, facts: int, rng: torch.Generator) -> Tensor:
    """As Todd et al. draw it: first a query without the identity, then one of its chains, whose three facts repeat."""
    check_range("The number of facts for associate_paper", facts, 4)
    symbols = torch.arange(worlds.shape[-1], device=rng.device)
    identities = ((worlds == symbols) | (worlds == UNKNOWN)).all(dim=-1)
    candidates = _filled(worlds) & ~(identities[:, :, None] | identities[:, None]).flatten(1)
    query = _draw(candidates, 1, rng)
    while True:
        if not candidates.any(dim=-1).all():
            raise UsageError("A structure has no query that a chain of three other facts answers. Choose others.")
        chains, valid = _chains(worlds, query)
        if (found := valid.any(dim=-1, keepdim=True)).all():
            break
        candidates.scatter_(1, query, found)
        query = query.where(found, _draw(candidates, 1, rng))
    chain = chains.take_along_dim(_draw(valid, 1, rng).unsqueeze(-1), dim=1).squeeze(1)
    repeats = chain.gather(1, torch.randint(3, (len(worlds), facts - 4), generator=rng, device=rng.device))
    return torch.cat([_shuffled(torch.cat([chain, repeats], dim=-1), rng), query], dim=-1)


def _chains(worlds: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
    """Cells (example, chain, 3) for every pair g, d, and whether each chain answers `x y` without `x y` or `y x`.

    With `g d = y`, a chain is `x g`, `g d` and `(x g) d`. With `g d = x`, it is `d y`, `g d` and `g (d y)`.
    """
    symbols, products = worlds.shape[-1], worlds.flatten(1)
    g_d = torch.arange(symbols**2, device=worlds.device).expand_as(products)
    x, y, g, d = query // symbols, query % symbols, g_d // symbols, g_d % symbols
    x_g, d_y = x * symbols + g, d * symbols + y
    # Where g or d is outside the structure, `g d` is unknown and the chain is not valid.
    left = torch.stack([x_g, g_d, products.gather(1, x_g).clamp(min=0) * symbols + d], dim=-1)
    right = torch.stack([d_y, g_d, g * symbols + products.gather(1, d_y).clamp(min=0)], dim=-1)
    chains, splits = torch.cat([left, right], dim=1), torch.cat([products == y, products == x], dim=1)
    answers = products.gather(1, chains[..., 2]) == products.gather(1, query)
    shows_query = (chains.unsqueeze(-1) == _both_ways(query, worlds)[:, None, None]).flatten(2).any(dim=-1)
    return chains, splits & answers & ~shows_query


DISTRIBUTIONS: dict[str, Callable[[Tensor, int, torch.Generator], Tensor]] = {
    "standard": _uniform,
    "unrepeated": _unrepeated,
    "holdout": _hold_out,
    "copy": _uniform,
    "commute": partial(_hold_out, reverse_too=False),
    "identity": _hold_out,
    "cancel": _row_and_column,
    "associate": _chain,
    "associate_paper": _paper_chain,
}
"""The five named for a mechanism are proposals for rejection sampling: `AlgebraTask.draw` filters them."""


def _filled(worlds: Tensor) -> Tensor:
    return worlds.flatten(1) != UNKNOWN


def _both_ways(cell: Tensor, worlds: Tensor) -> Tensor:
    symbols = worlds.shape[-1]
    return torch.cat([cell, cell % symbols * symbols + cell // symbols], dim=-1)


def _draw(allowed: Tensor, count: int, rng: torch.Generator) -> Tensor:
    totals = allowed.cumsum(dim=-1)  # Several times faster than torch.multinomial.
    picks = torch.randint(2**40, (len(allowed), count), generator=rng, device=rng.device)
    return torch.searchsorted(totals, picks % totals[:, -1:].clamp(min=1) + 1).clamp(max=allowed.shape[1] - 1)


def _each_once_first(allowed: Tensor, count: int, rng: torch.Generator) -> Tensor:
    order = (torch.rand(allowed.shape, generator=rng, device=rng.device) - 2 * allowed).argsort(dim=-1)
    places = torch.arange(count, device=rng.device)
    once = order[:, places % allowed.shape[1]]
    return once.where(places < allowed.sum(dim=-1, keepdim=True), _draw(allowed, count, rng))


def _all_shuffled(shown: Tensor, query: Tensor, facts: int, rng: torch.Generator) -> Tensor:
    cells = _each_once_first(shown.scatter(1, query, False), facts - 1, rng)
    return torch.cat([_shuffled(cells, rng), query], dim=-1)


def _shuffled(cells: Tensor, rng: torch.Generator) -> Tensor:
    return cells.gather(1, torch.rand(cells.shape, generator=rng, device=rng.device).argsort(dim=-1))
