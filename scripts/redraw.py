"""Draw the figures of the docs again.

    scripts/run python scripts/redraw.py                # Those that need no training, in a few minutes.
    scripts/run python scripts/redraw.py sparse card    # These.
    scripts/run python scripts/redraw.py --everything   # All, which trains for hours.

Training is kept under runs/redraw, so a second call continues the first.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import icl_lightning as icl

ROOT = Path(__file__).resolve().parent.parent
RUNS = Path("runs/redraw")

Draw = Callable[[Path], object]
"""Draws into a folder that does not exist yet."""


def trained(recipe: str, seed: int = 0) -> Path | str:
    """The shipped run, if there is one."""
    if seed == 0 and any(each.name == recipe and each.pretrained for each in icl.list_recipes()):
        return f"pretrained:{recipe}"
    return icl.fit(recipe, {"seed": seed}, resume=RUNS / recipe / f"seed-{seed}").path


def results(recipe: str) -> Draw:
    return lambda out: icl.plot(trained(recipe), out=out)


def analysis(name: str, recipe: str | None = None, **options: Any) -> Draw:
    return lambda out: icl.analyze(name, recipe and trained(recipe), out=out, **options)


def sweep(recipe: str, grid: dict[str, list[Any]], settings: dict[str, Any]) -> Draw:
    kept = RUNS / f"{recipe}-by-{next(iter(grid))}"
    return lambda out: icl.plot(icl.sweep(recipe, grid, {**settings, "expect": []}, out=kept).path, out=out)


def wired_sgd(out: Path) -> None:
    solvers = {"wired_sgd": "WiredSGD", "averaging": None, "nearest_neighbours": None}
    icl.load_run(trained("regression/linear-attention-d5")).evaluate({"evaluate.standard.solvers": solvers}, out=out)


def command(*arguments: str) -> Draw:
    def draw(out: Path) -> None:
        out.mkdir()
        subprocess.run([sys.executable, *arguments], cwd=out, check=True, stdout=subprocess.DEVNULL)

    return draw


def lengths(out: Path) -> None:
    runs = [(task, trained(f"length/{task}", seed)) for task in ("parity", "copy", "addition") for seed in (40, 41, 42)]
    icl.plot(*(run for _, run in runs), labels=[task for task, _ in runs], out=out)


def curriculum(out: Path) -> None:
    recipe = "regression/gpt2-d20"
    without = icl.fit(recipe, {"seed": 11, "data.curriculum": None}, resume=RUNS / recipe / "no-curriculum").path
    icl.plot(trained(recipe, 11), without, labels=["curriculum", "none"], out=out)


def card(out: Path) -> None:
    mixers = ["softmax", "mamba2", "deltanet", "gated-deltanet", "deltaproduct", "gated-deltaproduct", "delta"]
    shutil.copytree(icl.compare(mixers, {"seed": 10}, seeds=3, out=RUNS / "card").path / "figures", out)


def reasoning(out: Path) -> None:
    ways = icl.compare(overrides={"seed": 20}, suite="reasoning", recipes="reasoning/hops", seeds=3, out=RUNS / "ways")
    icl.plot(ways.path, x="inference_flops", out=out)


def positions(out: Path) -> None:
    variants = {10: ["none", "rotary", "alibi", "t5", "fire", "randomized", "relative"], 13: ["abacus", "coupled"]}
    runs = []
    for seed, names in variants.items():
        card = icl.compare(names, {"seed": seed}, suite="positions", seeds=3, out=RUNS / f"positions-{seed}")
        runs += [(name, run) for name in names for run in sorted(card.path.glob(f"*/members/*variant={name}"))]
    icl.plot(*(run for _, run in runs), labels=[name for name, _ in runs], out=out)


_SUDOKU = "000000010400000000020000000000050407008000300001090000300400200050100000000806000"  # With 17 clues.


# For each figure of the docs: how it is drawn, and what it is called there.
QUICK: dict[str, tuple[Draw, str]] = {
    "linear": (results("regression/linear"), "standard-error"),
    "ray": (analysis("ray", "regression/linear"), "prediction-panels"),
    "shifts": (results("regression/linear-d20"), "error-panels"),
    "algorithm": (analysis("algorithm", "regression/linear-d20"), "distance-panels"),
    **{
        f"algebra-{name}": (analysis(name, "algebra/groups"), name)
        for name in ("phases", "coverage", "identity", "closure")
    },
    "algebra-copying": (analysis("copying", "algebra/copying"), "copying"),
    "completion-weights": (analysis("extract", "completion/centralized"), "weights"),
    "eagle-sweeps": (analysis("eagle"), "sweeps"),
    "eagle-convergence": (analysis("eagle"), "convergence"),
    "induction": (analysis("induction", "induction/recall"), "induction"),
    "sudoku-trace": (analysis("trace", "puzzles/sudoku", query=_SUDOKU), "trace"),
    "sudoku-loops": (analysis("loops", "puzzles/sudoku", examples=128, loops=512), "loops-exact_match"),
    "punchcard": (command("-m", "icl_lightning.cli", "compute", "hello", "--figure=a.png", "--figure-step=8"), "a"),
    "computer-errors": (command(str(ROOT / "benchmarks/computer_errors.py"), "."), "computer-errors"),
}
_CAPACITY = {"model.layers": [2, 5], "data.dims": [5, 10]}, {"data.points": 21, "data.batch_size": 32}
_DIVERSITY = {"data.function_pool": [4, 16, 64, 256, 1024], "model.width": [8, 16, 32], "seed": [0, 1, 2]}
TRAINED: dict[str, tuple[Draw, str]] = {
    "sparse": (results("regression/sparse"), "standard-error"),
    "tree": (results("regression/tree-d20"), "baselines-error"),
    "relu": (results("regression/relu"), "error-panels"),
    "noisy": (results("regression/noisy"), "standard-error"),
    "noiseless": (results("regression/noiseless"), "error-panels"),
    "diversity": (sweep("regression/diversity", _DIVERSITY, {}), "standard-error-by-function_pool-width"),
    "grokking": (analysis("phases", "algebra/grokking"), "phases"),
    "capacity": (sweep("regression/linear-attention-d5", *_CAPACITY), "standard-error"),
    "curriculum": (curriculum, "standard-error"),
    "lengths": (lengths, "standard-exact_match"),
    "loops-exact_match": (analysis("loops", "length/copy-hold"), "loops-exact_match"),
    "computer-sgd": (wired_sgd, "standard-error"),
    "card": (card, "card"),
    "reasoning": (reasoning, "standard-answer-by-inference_flops"),
    "positions": (positions, "standard-exact_match"),
    "language-models": (command(str(ROOT / "benchmarks/language.py"), "figure", "."), "language-models"),
}


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None,
    everything: bool = False,
    out: Path = ROOT / "docs/figures",
) -> None:
    """Replace figures in `out`."""
    figures = QUICK | TRAINED
    if unknown := [name for name in names or [] if name not in figures]:
        raise SystemExit(f"There is no figure '{unknown[0]}'. {icl.suggest(unknown[0], figures)}")
    out.mkdir(parents=True, exist_ok=True)
    for name in names or (figures if everything else QUICK):
        draw, drawn_as = figures[name]
        with tempfile.TemporaryDirectory() as scratch:
            draw(Path(scratch, "new"))
            (drawn,) = Path(scratch).rglob(f"{drawn_as}.png")
            print(f"Drew {shutil.copyfile(drawn, out / f'{name}.png')}")


if __name__ == "__main__":
    typer.run(main)
