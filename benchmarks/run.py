"""Speed and memory on the CPU, beside the paper's recipe. Run it on a quiet machine:

pip install '.[bench]'
python benchmarks/run.py [step] [quality] [overhead] [memory] [sweep]
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import contenders
import torch
from race import Contender, megabytes

from icl_lightning.config.read import read_recipe
from icl_lightning.core.hardware import has_fast_bfloat16
from icl_lightning.run.folder import versions

SIZES = {"tiny": (3, 64, 2), "small": (6, 128, 4), "standard": (12, 256, 8)}  # Layers, width, heads.
TARGET_ERROR = 0.02
ROUNDS = 7


def step_flops(layers: int, width: int, tokens: int) -> int:
    """The blocks' matrix products, forward and backward, with attention counted as a full square."""
    return 3 * contenders.BATCH_SIZE * tokens * layers * (24 * width**2 + 4 * tokens * width)


def step() -> None:
    """The same model, batch and optimiser at d = 20: time for a step, peak memory, and share of the matmul rate."""
    dtype = torch.bfloat16 if has_fast_bfloat16(torch.device("cpu")) else torch.float32
    for name, steps in (("small", 4), ("standard", 1)):
        layers, width, heads = SIZES[name]
        flags = [f"--model.layers={layers}", f"--model.width={width}", f"--model.heads={heads}"]
        flags += ["--data.curriculum=null", "--trainer.enable_progress_bar=false"]
        with (
            Contender(contenders.baseline, 20, SIZES[name]) as baseline,
            Contender(contenders.ours, "regression/linear-paper", flags) as ours,
            Contender(contenders.matrix_products, dtype) as products,
        ):
            rounds = [(baseline.turn(steps), ours.turn(steps), products.turn(4)) for _ in range(ROUNDS + 1)][1:]
        theirs, mine, product = (median(turn.seconds for turn in turns) for turns in zip(*rounds, strict=True))
        rate = 4 * 2 * contenders.MATRIX_SIDE**3 / product
        share = steps * step_flops(layers, width, tokens=81) / mine / rate
        their_peak, my_peak, _ = (turn.peak_megabytes for turn in rounds[-1])
        print(
            f"step, {layers} x {width}: baseline {1000 * theirs / steps:.0f} ms and {their_peak:.0f} MB; "
            f"ours {1000 * mine / steps:.0f} ms and {my_peak:.0f} MB; {theirs / mine:.2f} times "
            f"as fast, at {share:.0%} of the {rate / 1e9:.0f} GFLOP/s that {dtype} products reach"
        )


def quality() -> None:
    """Time to an error of 0.02 at k = 10, d = 5. The baseline gets 20 times our best, and 6 times our worst."""
    names = ("regression/linear", "regression/linear-attention-d5")
    seconds, steps, error = dict.fromkeys((*names, "baseline"), 0.0), 0, 1.0
    with ExitStack() as stack:
        baseline = stack.enter_context(Contender(contenders.baseline, 5, SIZES["tiny"]))
        quiet = ["--trainer.enable_progress_bar=false"]
        ours = {name: stack.enter_context(Contender(contenders.ours, name, quiet)) for name in names}
        # Our rate decays to zero, so a recipe's time is that of its whole run.
        left = {name: read_recipe(name).config["trainer"]["max_steps"] - 1 for name in names}
        while True:
            for name in [name for name in names if left[name]]:
                length = min(150, left[name])
                left[name] -= length
                turn = ours[name].turn(length, measure_error=not left[name])
                seconds[name] += turn.seconds
                if turn.error is not None:
                    verdict = "reached" if turn.error <= TARGET_ERROR else "MISSED"
                    print(f"quality, {name}: {verdict}, with error {turn.error:.4f} after {seconds[name]:.1f} s")
            if error > TARGET_ERROR:
                turn = baseline.turn(500, measure_error=True)
                seconds["baseline"], steps, error = seconds["baseline"] + turn.seconds, steps + 500, turn.error or 0
            times = [seconds[name] for name in names]
            out_of_time = seconds["baseline"] > max(20 * min(times), 6 * max(times))
            if not any(left.values()) and (error <= TARGET_ERROR or out_of_time):
                break
    bound = "" if error <= TARGET_ERROR else "over "
    ratios = ", ".join(f"{bound}{seconds['baseline'] / seconds[name]:.1f} times {name}" for name in names)
    print(f"quality, baseline 3 x 64: error {error:.4f} after {steps} steps and {seconds['baseline']:.0f} s: {ratios}")


def overhead() -> None:
    """The quickstart under `icl fit`, against a bare loop."""
    name = "regression/linear"
    turns = (read_recipe(name).config["trainer"]["max_steps"] - 1) // 50
    with Contender(contenders.bare_loop, name) as bare, Contender(contenders.ours, name) as ours:
        rounds = [(bare.turn(50).seconds, ours.turn(50).seconds) for _ in range(turns)]
    plain, full = map(sum, zip(*rounds, strict=True))
    print(f"overhead, {50 * turns} steps: bare loop {plain:.1f} s, icl fit {full:.1f} s: {full / plain - 1:.1%}")


def memory() -> None:
    """Peak memory of the quickstart, for a run and an evaluation ten times as long."""
    with TemporaryDirectory() as folder:
        for steps in (300, 3000):
            flags = [f"--trainer.max_steps={steps}", "--trainer.val_check_interval=100", "--compile=false"]
            peak = _peak("fit", "--recipe=regression/linear", f"--out={folder}/{steps}", *flags)
            print(f"memory, {steps} steps: {peak:.0f} MB")
        for examples in (1280, 12_800):
            peak = _peak("eval", f"{folder}/300", f"--evaluate.standard.examples={examples}")
            print(f"memory, evaluation of {examples} prompts: {peak:.0f} MB")


def sweep() -> None:
    """A member of a sweep of 24 runs of 20 steps, with the sweep's own start and figures, against a lone `icl fit`."""

    def seconds(*arguments: str) -> float:
        start = perf_counter()
        _peak(*arguments, "--recipe=regression/linear", "--trainer.max_steps=20")
        return perf_counter() - start

    with TemporaryDirectory() as folder:
        lone = median(seconds("fit", f"--out={folder}/{number}") for number in range(3))
        member = seconds("sweep", f"--out={folder}/sweep", "--jobs=1", f"--grid=seed={str([*range(24)])[1:-1]}") / 24
    print(f"sweep: a lone run {lone:.1f} s, a member {member:.2f} s: {member / lone:.2f} of it")


def _peak(*arguments: str) -> float:
    command = [sys.executable, "-m", "icl_lightning.cli", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: icl {' '.join(arguments)}")
    return megabytes(usage)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (step, quality, overhead, memory, sweep)}
    if not set(sys.argv[1:]) <= parts.keys():
        sys.exit(__doc__)
    print(f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads, {versions()}")
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
