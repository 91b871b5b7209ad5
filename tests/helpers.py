"""What several test files share."""

import inspect
import json
import os
import socket
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from lightning import Trainer

import icl_lightning
from icl_lightning import Batch, Spec, Task
from icl_lightning.core.setup import Setup

ROOT = Path(__file__).parent.parent
ICL = str(Path(sysconfig.get_path("scripts")) / "icl")
PYTHON = sys.executable  # During the tests, sys.executable is a stand-in that forks: see forking.py.
ONE_THREAD = {**os.environ, "OMP_NUM_THREADS": "1"}

# Small enough to train in a second, with a curriculum and a schedule that a resume could get wrong.
TINY = """\
data:
  class_path: FunctionTask
  init_args:
    dims: 3
    points: 7
    batch_size: 12
    validation_examples: 129
    curriculum:
      class_path: RampCurriculum
      init_args: {start: {dims: 1, points: 3}, increment: {dims: 1, points: 2}, every: 4}
model:
  class_path: Transformer
  init_args: {layers: 2, width: 16, heads: 2, schedule: {warmup_steps: 3}}
trainer: {max_steps: 12, log_every_n_steps: 2, gradient_clip_val: 1.0, accelerator: cpu, precision: 32-true}
checkpoints: {every: 4}
evaluate:
  standard: {examples: 40, solvers: {least_squares: LeastSquares}}
expect:
  - {metric: error, x: 6, at_most: 100}
"""

SUDOKU = "53..7....6..195....98....6.8...6...34..8.3..17...2...6.6....28....419..5....8..79"
HARD_SUDOKU = "8..........36......7..9.2...5...7.......457.....1...3...1....68..85...1..9....4.."  # Inkala, 2012.
SUDOKU_SOLVED = "534678912672195348198342567859761423426853791713924856961537284287419635345286179"


class Echo(Task):
    """Repeat the token before. Examples have different numbers of scored positions."""

    @property
    def spec(self):
        return Spec(inputs="tokens", input_size=5, output_size=5, loss="cross_entropy", max_length=8)

    def sample(self, count, rng, stage):
        tokens = torch.randint(5, (count, 8), generator=rng)
        first_scored = torch.randint(1, 8, (count, 1), generator=rng)
        return Batch(tokens, tokens.roll(1, dims=1), torch.arange(8) >= first_scored)


def public_subclasses(base):
    """The exported classes of a plug point that can be built from settings alone. A language model needs its files."""
    exported = [getattr(icl_lightning, name) for name in icl_lightning.__all__]
    found = [each for each in exported if inspect.isclass(each) and issubclass(each, base)]
    assert found
    return [each for each in found if not inspect.isabstract(each) and each is not icl_lightning.LanguageModel]


def plain_trainer(**arguments):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(**{"accelerator": "cpu", "num_sanity_val_steps": 0, **quiet, **arguments})


def checkpoint(run, name="last"):
    return torch.load(Path(run) / "checkpoints" / f"{name}.ckpt", weights_only=True)


def how_it_ran(run):
    return json.loads(Path(run, "run.json").read_text())["training"][-1]


def weights(run, name="last"):
    return checkpoint(run, name)["state_dict"]


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=tolerance)


def snapshot(folder):
    """Every file's content and time."""
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def start(*arguments, program=ICL, env=ONE_THREAD, fresh=False, **options):
    """The installed command, in a process of its own: a fork that has torch already, unless `fresh`."""
    if fresh:
        program = PYTHON if program == sys.executable else program
    elif program == ICL:
        program, arguments = sys.executable, (ICL, *arguments)
    command = [program, *map(str, arguments)]
    return subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)


def finish(process, status=0):
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def python(*arguments, **options):
    return finish(start(*arguments, program=sys.executable, **options))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def run_of(model, task):
    """What an analysis reads of a run, for a model or a solver that was never trained."""
    return SimpleNamespace(model=model, task=task, setup=lambda _=None: Setup(task, model, {}, 128))
