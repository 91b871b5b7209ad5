"""The hand-wired transformer's errors beside the theory, as tables and as the figure computer-errors.png:

python benchmarks/computer_errors.py FOLDER
"""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from computer import WALK
from matplotlib.figure import Figure
from torch import Tensor

from icl_lightning import FleqMachine, FunctionBlock, MatrixProduct, SigmoidSum, SubleqMachine, load_program
from icl_lightning.families.computer import DEFAULT_LARGEST
from icl_lightning.families.computer.blocks import standard_blocks
from icl_lightning.families.computer.fleq_language import parse
from icl_lightning.report.figures import save_figure, tidy

SIZE = 8
STANDARD = standard_blocks(DEFAULT_LARGEST)
A, B = torch.randn(2, 8, SIZE, SIZE, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
PRODUCTS = A.mT @ B
STYLES = [("#0072B2", "o"), ("#D55E00", "s"), ("#009E73", "x")]


class Panel(NamedTuple):
    """For each line's label: the largest errors that were measured along `xs`, and the theory's, if there is one."""

    title: str
    axis: str
    xs: Sequence[float]
    lines: dict[str, tuple[list[float], list[float]]]
    logarithmic: bool = False


def error(block: FunctionBlock, operands: Sequence[Tensor], truth: Tensor, **settings: Any) -> float:
    """The largest error of one whole instruction, from memory to memory, over a batch of matrices."""
    machine = FleqMachine(size=SIZE, blocks={**dict.fromkeys(STANDARD), "f": block}, **settings)
    names = "ab"[: len(operands)]
    text = "".join(f"matrix {name} = 0\n" for name in names) + f"c = f {' '.join(names)}"
    programs = [parse("f", text, dict(zip(names, each, strict=True))) for each in zip(*operands, strict=True)]
    ends = machine.run(programs, max_steps=1)
    if failures := [end.error for end in ends if end.error]:
        sys.exit(failures[0])
    return float((truth.new_tensor([end.memory["c"] for end in ends]) - truth).abs().max())


def temperature() -> Panel:
    """A read loses `e^-lambda` of its value to the sink, and so does a write."""
    xs = range(6, 40, 3)
    measured = [error(STANDARD["copy"], [A], A, temperature=x) for x in xs]
    theory = [2 * math.exp(-x) * float(A.abs().max()) for x in xs]
    return Panel("Copy: a read and a write", r"temperature $\lambda$", xs, {"copy": (measured, theory)})


def products(settings: Sequence[tuple[float, float]]) -> dict[str, tuple[list[float], list[float]]]:
    """The theory adds the series cut short, the keys' share of the softmax, and the rounding of `c x - C`."""
    x, lines = float(PRODUCTS.abs().max()), {}
    for heads, divisor in ((1, 2), (2, 6), (4, 30)):
        measured = [error(MatrixProduct(scale=c, sink=sink, heads=heads), [A, B], PRODUCTS) for c, sink in settings]
        theory = [
            x * (c * x) ** heads / divisor + SIZE * math.exp(-sink) * (1 / c if heads == 1 else x) + 2**-53 * sink / c
            for c, sink in settings
        ]
        lines[f"{heads} head{'s' * (heads > 1)}"] = measured, theory
    return lines


def scale() -> Panel:
    xs = [10.0**power for power in range(-11, -2)]
    return Panel("Product, C = 40", "scale c", xs, products([(x, 40) for x in xs]), logarithmic=True)


def sink() -> Panel:
    xs = range(10, 50, 5)
    return Panel("Product, c = 1e-6", "the sink's score C", xs, products([(1e-6, x) for x in xs]))


def sigmoids() -> Panel:
    """The theory is Barron's rate for any smooth function, `1 / sqrt(heads)`, drawn through the first point."""
    xs, points = [4, 8, 12, 16, 24, 32, 48, 64], torch.logspace(-1, 1, 1024, dtype=torch.float64).view(-1, SIZE, SIZE)
    lines = {}
    for name, f in (("1 / x", torch.reciprocal), ("sqrt x", torch.sqrt)):
        measured = [error(SigmoidSum(f, 0.1, 10, heads=x), [points], f(points)) for x in xs]
        lines[name] = measured, [measured[0] * math.sqrt(xs[0] / x) for x in xs]
    return Panel("Sum of sigmoids, on 0.1 to 10", "heads", xs, lines)


def newton() -> Panel:
    """The theory is the same iteration in torch."""
    program, matrix = load_program("inverse", {"A": A[0]}), A[0]
    updated = 1 + next(pc for pc, each in enumerate(program.instructions) if each.text == "X = product Xt T")  # type: ignore[union-attr]
    iterates = [now[0].memory["X"] for now in FleqMachine(size=SIZE).trace([program]) if now[0].pc == updated]
    x, exact = matrix.T / (2 * matrix.square().sum()), []
    for _ in iterates:
        exact.append(x := 2 * x - x @ matrix @ x)
    measured, theory = (
        (each - matrix.inverse()).abs().amax(dim=(1, 2)).tolist()
        for each in (matrix.new_tensor(iterates), torch.stack(exact))
    )
    return Panel("The program inverse", "iteration", range(1, len(iterates) + 1), {"8 x 8": (measured, theory)})


def rounding() -> Panel:
    """How far the words' bits are from those of a machine at the default temperature, in float64."""

    xs = range(4, 81, 4)

    def words(**settings: Any) -> Tensor:
        machine = SubleqMachine(bits=8, **settings).double()
        states = torch.stack([now[0].state for now in machine.trace([WALK], max_steps=xs[-1])])
        return states[xs, machine.columns["memory"], machine.rows["word"]]

    errors = {
        name: (words(temperature=25, rounding=on) - words()).abs().amax(dim=(1, 2)).tolist()
        for name, on in (("with rounding", True), ("without", False))
    }
    lines: dict[str, tuple[list[float], list[float]]] = {name: (each, []) for name, each in errors.items()}
    return Panel(r"SUBLEQ, 8 bits, $\lambda$ = 25", "step", xs, lines)


def main(folder: Path) -> None:
    figure = Figure(figsize=(9, 5.4), layout="constrained")
    measures = (temperature, scale, sink, sigmoids, newton, rounding)
    for axes, measure in zip(figure.subplots(2, 3).flat, measures, strict=True):
        panel = measure()
        print(f"\n{panel.title}\n{panel.axis:>24}", *(f"{x:7g}" for x in panel.xs))
        for (label, (measured, theory)), (colour, marker) in zip(panel.lines.items(), STYLES, strict=False):
            print(f"{label:>24}", *(f"{each:7.1e}" for each in measured))
            axes.plot(panel.xs, [max(each, 1e-16) for each in measured], marker, ms=4, color=colour, label=label)
            if theory:
                print(f"{'theory':>24}", *(f"{each:7.1e}" for each in theory))
                axes.plot(panel.xs, theory, lw=1, color=colour)
        tidy(axes).set(xlabel=panel.axis, yscale="log", xscale="log" if panel.logarithmic else "linear")
        axes.set_title(panel.title, fontsize=10)
        if len(panel.lines) > 1:
            axes.legend(frameon=False, fontsize=8, handletextpad=0.1)
    figure.supylabel("largest error: measured (points) and theory (lines)", fontsize=10)
    print(f"\nDrew {save_figure(figure, folder, 'computer-errors')}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
