"""Try the package on a GPU within 10 minutes, and write a report: the benchmark, the GPU tests, the paper recipes.

pip install -e '.[dev,bench]'
python benchmarks/gpu.py

Any other --key=value is a setting for every recipe.
"""

import argparse
import math
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any, NamedTuple

import contenders
import torch
from lightning import Callback, LightningModule, Trainer

from icl_lightning import fit
from icl_lightning.config.read import parse_flags, shipped_recipes
from icl_lightning.core.hardware import unusable_gpu
from icl_lightning.run.folder import versions

ROOT = Path(__file__).resolve().parent.parent
PARTS = ("benchmark", "tests", "recipes")
WARM_UP_STEPS = 3  # They compile.
BENCHMARK_SECONDS = 5
BENCHMARK_SHARE = 0.4  # Of the time. It has the GPU to itself, and the rest runs side by side.
BENCHMARK = {
    "Garg et al.'s recipe, 12 x 256": ["baseline"],
    "regression/linear-paper, in the fastest precision": ["regression/linear-paper", "--trainer.precision=null"],
    "length/addition-paper, not compiled": ["length/addition-paper", "--compile=false"],
    "length/addition-paper": ["length/addition-paper"],
}


class Clock(Callback):
    """Lets training go on for so many seconds after its warm-up, prints how it went, and ends the process."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.steps, self.start = seconds, -WARM_UP_STEPS, monotonic()
        self.losses: list[torch.Tensor] = []

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        self.losses = [*self.losses[:1], outputs["loss"].detach().clone()]
        self.after_step()

    def after_step(self, *_: Any) -> None:
        self.steps += 1
        if self.steps == 0:
            self.warm_up = self._elapsed()
        elif self.steps > 0 and monotonic() - self.start > self.warm_up + self.seconds:
            step = (self._elapsed() - self.warm_up) / self.steps
            facts = [f"{1000 * step:.1f} ms a step over {self.steps} steps", f"{self.warm_up:.0f} s to start"]
            if self.losses:
                facts.append("loss from {:.3g} to {:.3g}".format(*map(float, self.losses)))
            if torch.cuda.is_initialized():
                facts.append(f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
            print(f"Result: {', '.join(facts)}", flush=True)
            sys.exit(not all(loss.isfinite() for loss in self.losses))

    def _elapsed(self) -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return monotonic() - self.start


def train(seconds: str, accelerator: str, name: str, *flags: str) -> None:
    """One recipe, at the full size that needs the most memory and runs compiled."""
    clock = Clock(float(seconds))
    if name == "baseline":
        contenders.baseline(clock.after_step, 20, (12, 256, 8), accelerator)
    settings = {"data.curriculum": None, "trainer.accelerator": accelerator, "trainer.callbacks": [clock]}
    with TemporaryDirectory() as folder:
        fit(name, [*settings.items(), ("trainer.enable_progress_bar", False), *parse_flags(flags)], out=folder)


class Outcome(NamedTuple):
    name: str
    status: str
    said: str


def run(name: str, arguments: Sequence[str], seconds: float, out: Path) -> Outcome:
    """Run Python for at most so long, with its output in a log."""
    log = out / f"{''.join(each if each.isalnum() else '-' for each in name)}.log"
    environment = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // 3)), **os.environ}  # They share cores.
    with log.open("w") as file:
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True)
    try:
        status = "FAILED" if process.wait(max(seconds, 0)) else "ok"
    except subprocess.TimeoutExpired:
        status = "OUT OF TIME"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # With the compiler's workers.
        process.wait()
    lines = log.read_text(errors="replace").strip().splitlines()
    said = [line.removeprefix("Result: ") for line in lines if line.startswith(("Running on", "Result: "))]
    outcome = Outcome(name, status, " ".join(said if said and status == "ok" else lines[-1:]))
    print(f"{name}: {status}. {outcome.said}", flush=True)
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="A new folder for the report and the logs")
    parser.add_argument("--minutes", type=float, default=10, help="For everything")
    parser.add_argument("--seconds", type=float, default=60, help="For each recipe, if the time allows")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--recipes", nargs="+", default=[name for name in shipped_recipes() if name.endswith("-paper")])
    parser.add_argument("--jobs", type=int, default=min(6, os.cpu_count() or 1), help="Recipes at once")
    parser.add_argument("--accelerator", choices=("cuda", "cpu"), default="cuda")
    options, flags = parser.parse_known_args()
    start, out, on_gpu = monotonic(), options.out.resolve(), options.accelerator == "cuda"
    if on_gpu and (unusable_gpu() or not torch.cuda.is_available()):
        parser.error(unusable_gpu() or "There is no GPU. To try the script itself, add --accelerator=cpu.")
    if options.jobs < 1 or out.exists():
        parser.error(f"{out} exists. Choose another --out." if out.exists() else "--jobs must be at least 1.")
    out.mkdir(parents=True)

    def left(share: float = 1) -> float:
        return start + share * (60 * options.minutes - 15) - monotonic()  # Importing and reporting take the rest.

    def trained(name: str, arguments: list[str], seconds: float, limit: float) -> Outcome:
        return run(name, [__file__, "train", str(seconds), options.accelerator, *arguments, *flags], limit, out)

    sections: dict[str, list[Outcome]] = {}
    if "benchmark" in options.parts:
        share = BENCHMARK_SHARE if len(options.parts) > 1 else 1
        outcomes = (
            trained(f"step of {name}", each, BENCHMARK_SECONDS, left(share)) for name, each in BENCHMARK.items()
        )
        sections["Benchmark, one at a time"] = list(outcomes)
    with ThreadPoolExecutor(1) as beside, ThreadPoolExecutor(options.jobs) as pool:
        pytest = ["-m", "pytest", "-m", "gpu", "-q", "-rfs", "--maxprocesses=3"]
        tests = beside.submit(run, "pytest -m gpu", pytest, left(), out) if "tests" in options.parts else None
        if "recipes" in options.parts:
            # Half of each turn is for starting and compiling.
            seconds = min(options.seconds, left() / math.ceil(len(options.recipes) / options.jobs) / 2)
            title = f"Recipes, for {seconds:.0f} s each. Up to {options.jobs} share the device, which slows each"
            sections[title] = list(pool.map(lambda name: trained(name, [name], seconds, left()), options.recipes))
        if tests:
            sections["Tests"] = [tests.result()]

    device = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if on_gpu else "the CPU, not a GPU"
    lines = [f"# On {device}", "", f"`{' '.join(sys.argv)}` took {monotonic() - start:.0f} s. {versions()}"]
    for title, outcomes_of_section in sections.items():
        lines += ["", f"## {title}", "", "| What | Status | Result |", "|---|---|---|"]
        lines += [f"| {name} | {status} | {said.replace('|', '/')} |" for name, status, said in outcomes_of_section]
    (out / "report.md").write_text("\n".join(lines) + "\n")
    print(f"The report and the logs are in {out}.")
    sys.exit(any(each.status != "ok" for section in sections.values() for each in section))


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        train(*sys.argv[2:])
    else:
        main()
