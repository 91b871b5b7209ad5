"""FLEQ's functions: the plug point, the exact blocks, products by linearised softmax, and sums of sigmoids.

The scratchpad has one column, a *lane*, for each column of an operand. A block finds its operands in rows of its own,
padded with zeros, and has four layers in which to leave its result there.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache

import torch
from einops import einsum, rearrange
from torch import Tensor

from icl_lightning import UsageError, check_range
from icl_lightning.families.computer import MAX_LARGEST, MAX_VALUE, MIN_LARGEST
from icl_lightning.families.computer.wiring import BIG, SCRATCHPAD, Site, Wiring

Shape = tuple[int, int]

BLOCK_LAYERS = [f"block {number}" for number in range(1, 5)]
ENTRIES, ANCHOR = "entries", "anchor"
"""Groups that have columns only if a block asks: one for each entry of an operand, and one to be a sigmoid's key."""

REACH = 0.05
"""The largest score `c x` that a product accepts."""

# For each number of heads: their multiples of c, and the weight of each.
_STENCILS = {1: {1: 1.0}, 2: {1: 1 / 2, -1: -1 / 2}, 4: {1: 2 / 3, -1: -2 / 3, 2: -1 / 12, -2: 1 / 12}}


class Area:
    """A block's share of the machine.

    Attributes:
        a, b: The operands: fields of `size` rows, which hold column j in lane j. They are zero for an idle block.
        out: The field for the result.
        one: The form that is 1 in every column.
        lane: A field of `size` rows, one-hot for the lane.
        size: The most rows and columns of an operand.
    """

    def __init__(self, wiring: Wiring, name: str, rows: int, idle: Tensor) -> None:
        self._wiring, self._name, self._idle, self._row = wiring, name, idle, wiring.fields["row"]
        self.one, self.lane, self.size = wiring.one, wiring.fields["lane"], len(self._row)
        self.a, self.b, self.out = (self.field(rows) for _ in range(3))

    def field(self, rows: int, group: str = SCRATCHPAD) -> Tensor:
        """More rows, which are zero at the start of each step."""
        return self._wiring.field(f"{self._name}: {self._wiring.width}", rows, group)

    def layer(self, index: int, group: str = SCRATCHPAD) -> Site:
        """One of the block's layers, from 0 to 3."""
        check_range(f"The layer of block '{self._name}'", index, 0, len(BLOCK_LAYERS) - 1)
        return self._wiring.site(BLOCK_LAYERS[index], group)

    def require(self, index: int, x: Tensor, low: float, high: float) -> None:
        """Raise the fault flag in a layer if `x` is outside a range, at an entry that the result has."""
        ignored = BIG * (self._wiring.fields["unused"] + self._idle)
        low, high = low - 1e-3 * abs(low), high + 1e-3 * abs(high)  # So that noise does not fail the bounds themselves.
        excess = torch.cat([low * self.one - x - ignored, x - high * self.one - ignored])
        _, out_of_range, _ = self._wiring.fields["fault"].split(1)
        self.layer(index).relu(excess, into=out_of_range)

    def _spread(self) -> Tensor:
        """In layer 0, give entry (i, j) of `a` a column of its own. Return the field that holds it."""
        self._wiring.columns[ENTRIES] = self.size**2
        site, column, entry = self.layer(0, ENTRIES), self.field(self.size, ENTRIES), self.field(1, ENTRIES)
        site.match(2 * self.lane, self.lane, best=2, value=self.a, into=column)
        site.add(column, into=entry, unless=others(self._row))
        return entry

    def _gather(self, entry: Tensor, transposed: bool = False) -> None:
        """In layers 1 and 2, collect the entries' columns into `out`."""
        row, lane = (self.lane, self._row) if transposed else (self._row, self.lane)
        placed = self.field(self.size, ENTRIES)
        self.layer(1, ENTRIES).add(entry, into=placed, unless=others(row))
        # A lane attends evenly to the `size` entries that belong in it.
        self.layer(2).match(2 * self.lane, lane, best=2, value=placed, into=self.size * self.out, source=ENTRIES)


def others(one_hot: Tensor) -> Tensor:
    """`1 - one_hot`, as a gate needs it: from terms that are all exactly 0 where it is open."""
    return one_hot.sum(dim=0) - one_hot


class FunctionBlock(ABC):
    """A function that FLEQ instructions can name.

    Attributes:
        operands: 1 or 2.
        limits: What `Area.require` enforces, in words, for the error message.
    """

    operands = 1
    limits = "a value is outside its range"

    @abstractmethod
    def wire(self, area: Area) -> None:
        """Add the heads and ReLU units that compute `area.out`."""

    def shape(self, *operands: Shape) -> Shape:
        """The result's rows and columns. By default those of the operands, which must be equal."""
        if len(set(operands)) > 1:
            raise UsageError("the shapes must be equal.")
        return operands[0]


class Copy(FunctionBlock):
    def wire(self, area: Area) -> None:
        area.layer(0).add(area.a, into=area.out)


class Add(FunctionBlock):
    """`a + sign * b`."""

    operands = 2

    def __init__(self, sign: int = 1) -> None:
        self.sign = sign

    def wire(self, area: Area) -> None:
        area.layer(0).add(area.a + self.sign * area.b, into=area.out)


class Transpose(FunctionBlock):
    """Spread the entries over columns. The head that gathers them again also permutes them."""

    def wire(self, area: Area) -> None:
        area._gather(area._spread(), transposed=True)

    def shape(self, *operands: Shape) -> Shape:
        ((rows, columns),) = operands
        return columns, rows


class Pointers(FunctionBlock):
    """Add in binary, lane by lane. Its operands are instructions, whose lanes hold the addresses a, b and c."""

    operands = 2

    def wire(self, area: Area) -> None:
        area.layer(0).round(torch.cat([area.a, area.b]), low=0)
        area.layer(1).sum_bits(area.a + area.b, 0, into=area.out, low=0)


class MatrixProduct(FunctionBlock):
    """`a^T b`, by linearised softmax. Results past `0.05 / scale` raise the fault flag.

    Beside a sink that scores C, a key that scores `c x` gets the weight `e^-C (1 + c x + (c x)^2 / 2 + ...)`. One head
    gives x with an error of `c x^2 / 2`. More heads are a finite difference of higher order: two, at +c and -c, leave
    `c^2 x^3 / 6`, and four leave `c^4 x^5 / 30`.

    Args:
        scale: The factor c on the scores.
        sink: The sink's score C.
        heads: 1, 2 or 4.
    """

    operands = 2

    def __init__(self, *, scale: float = 5e-7, sink: float = 30.0, heads: int = 4) -> None:
        check_range("scale", scale, 1e-14, 1)
        check_range("sink", sink, 0, 60)
        if heads not in _STENCILS:
            raise UsageError(f"heads must be 1, 2 or 4, but is {heads}.")
        self.scale, self.sink, self.heads, self.largest = scale, sink, heads, REACH / scale
        self.limits = f"its results must be at most {self.largest:g} in size"

    def wire(self, area: Area) -> None:
        # Lane j asks with column j of b. Lane i answers with column i of a, and its weight lands in row i.
        self._linearise(area, area.b[None], area.a, area.lane, area.out[None])

    def shape(self, *operands: Shape) -> Shape:
        (rows, columns), (other_rows, other_columns) = operands
        if rows != other_rows:
            raise UsageError("it is a^T b, so both need the same number of rows.")
        return columns, other_columns

    def _linearise(
        self, area: Area, query: Tensor, key: Tensor, value: Tensor, into: Tensor, lanes: Tensor | None = None
    ) -> None:
        """`into += sum (query . key) value` for each stacked query, over the one-hot `lanes`, or else over all."""
        stencil, gain = _STENCILS[self.heads], math.exp(self.sink) / self.scale
        query = torch.cat([multiple * self.scale * query for multiple in stencil])
        if lanes is not None:
            query = torch.cat([query, lanes.expand(len(query), -1, -1)], dim=1)
            key = torch.cat([key, -BIG * others(area.lane)])
        # Far out of range, four heads' result returns to 0. That of two keeps growing, so the range is checked on it.
        rough, rough_stencil = area.field(area.size), _STENCILS[min(self.heads, 2)]
        into_rough = into @ area.out.T @ rough
        by_head = [weight * into + rough_stencil.get(multiple, 0) * into_rough for multiple, weight in stencil.items()]
        into = gain * torch.cat(by_head)
        area.layer(0).attend(query=query, key=key, sink=self.sink * area.one, value=value, into=into)
        if self.heads == 1:
            area.layer(0).relu(area.one, into=-(area.out + rough) / self.scale)
        area.require(1, rough, -self.largest, self.largest)


class EntrywiseProduct(MatrixProduct):
    """`a * b`, entry by entry. There are heads for each row, and a lane attends only to itself."""

    shape = FunctionBlock.shape

    def wire(self, area: Area) -> None:
        one_row_each = einsum(torch.eye(area.size, dtype=area.a.dtype), area.a, "head f, head row -> head f row")
        self._linearise(area, one_row_each, area.b, area.one, _heads(area.out), lanes=area.lane)


class ScalarProduct(MatrixProduct):
    """`a * b` for a scalar b, which is in lane 0."""

    def wire(self, area: Area) -> None:
        first_lane = torch.cat([area.one, 0 * area.lane[1:]])
        self._linearise(area, _heads(area.a), area.b[:1], area.one, _heads(area.out), lanes=first_lane)

    def shape(self, *operands: Shape) -> Shape:
        if operands[1] != (1, 1):
            raise UsageError("the second must be a scalar.")
        return operands[0]


def _heads(field: Tensor) -> Tensor:
    return rearrange(field, "head row -> head 1 row")


class Sigmoid(FunctionBlock):
    """The sigmoid of each entry, exactly: a head with two keys, which score `a x + b` and 0, is one sigmoid."""

    def __init__(self) -> None:
        self.slopes, self.offsets, self.weights = torch.tensor([[1.0], [0.0], [1.0]], dtype=torch.float64)

    def wire(self, area: Area) -> None:
        area._wiring.columns[ANCHOR] = 1
        x, y = area._spread(), area.field(1, ENTRIES)
        query = _heads(self.slopes.outer(x[0]) + self.offsets.outer(area.one[0]))
        into = _heads(self.weights.outer(y[0]))
        site = area.layer(1, ENTRIES)
        site.attend(query=query, source=ANCHOR, key=area.one, sink=0 * area.one, value=area.one, into=into)
        area._gather(y)


class SigmoidSum(Sigmoid):
    """A function of each entry, fitted by least squares. An entry outside `low .. high` raises the fault flag.

    Args:
        function: From a tensor to a tensor, entry by entry. It is called only here, to fit the weights.
        low: The least argument. If it is positive, the sigmoids are spaced in the logarithm.
        high: The greatest argument.
        heads: The number of sigmoids.
        relative: Fit the relative error, not the absolute one.
    """

    def __init__(
        self, function: Callable[[Tensor], Tensor], low: float, high: float, *, heads: int = 32, relative: bool = False
    ) -> None:
        check_range("heads", heads, 2, 512)
        check_range("low", low, -MAX_VALUE, MAX_VALUE)
        check_range("high", high, math.nextafter(low, math.inf), MAX_VALUE)
        self.low, self.high, self.limits = low, high, f"its operand must be between {low:g} and {high:g}"
        xs = _spaced(low, high, 8 * heads, logarithmic=low > 0)
        ys = function(xs).double()
        importance = 1 / ys.abs() if relative else torch.ones_like(ys)
        if not (ys * importance).isfinite().all():
            raise UsageError(f"The function must be finite from {low:g} to {high:g}, and not 0 if the fit is relative.")

        def fit(steepness: float) -> tuple[float, Tensor, Tensor, Tensor]:
            slopes, offsets = self._sigmoids(heads, steepness)
            basis = (xs.outer(slopes) + offsets).sigmoid() * importance.unsqueeze(1)
            norms = basis.norm(dim=0)
            target = (ys * importance).unsqueeze(1)
            weights = torch.linalg.lstsq(basis / norms, target, rcond=1e-14, driver="gelsd").solution[:, 0] / norms
            return float((basis @ weights - target[:, 0]).abs().max()), slopes, offsets, weights

        _, self.slopes, self.offsets, self.weights = min(map(fit, (0.3, 0.45, 0.65, 0.9, 1.3)), key=lambda f: f[0])

    def _sigmoids(self, heads: int, steepness: float) -> tuple[Tensor, Tensor]:
        """Slopes and offsets. The centres reach past both ends, and a score falls by `steepness` between two."""
        if self.low > 0:
            centres = _spaced(self.low / 3, self.high * 3, heads, logarithmic=True)
            gaps = centres * (centres[1] / centres[0]).log()
        else:
            margin = (self.high - self.low) / 5
            centres = _spaced(self.low - margin, self.high + margin, heads, logarithmic=False)
            gaps = (centres[1] - centres[0]).expand(heads)
        return -steepness / gaps, steepness * centres / gaps

    def wire(self, area: Area) -> None:
        area.require(0, area.a, self.low, self.high)
        super().wire(area)


def _spaced(low: float, high: float, count: int, logarithmic: bool) -> Tensor:
    if logarithmic:
        return torch.linspace(math.log(low), math.log(high), count, dtype=torch.float64).exp()
    return torch.linspace(low, high, count, dtype=torch.float64)


@cache
def standard_blocks(largest: float) -> dict[str, FunctionBlock]:
    check_range("largest", largest, MIN_LARGEST, MAX_LARGEST)
    heads = round(24 * math.log10(3 * largest))  # Twelve for each factor of ten.
    fitted = {"inverse": torch.reciprocal, "sqrt": torch.sqrt, "rsqrt": torch.rsqrt}
    return {
        "copy": Copy(),
        "add": Add(),
        "subtract": Add(sign=-1),
        "transpose": Transpose(),
        "product": MatrixProduct(scale=REACH / largest),
        "multiply": EntrywiseProduct(scale=REACH / largest),
        "scale": ScalarProduct(scale=REACH / largest),
        "sigmoid": Sigmoid(),
        **{name: SigmoidSum(f, 1 / largest, largest, heads=heads, relative=True) for name, f in fitted.items()},
    }
