"""Time every command, public function and analysis, with its peak memory. It needs Linux.

    python benchmarks/commands.py [WORD...]    # Only the rows that hold one of these words.

Commands and functions get a small input and one ten times as large. Analyses get their defaults, on every shipped
model that they apply to, and the exit status is 1 if one takes over 2 minutes or 2 GB.

Each case runs on one thread, in a fork of a process that has imported the library. So the times leave out the start of
Python and torch, which the first row gives, but the memory holds it.
"""

import inspect
import os
import shlex
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from race import megabytes

import icl_lightning as icl
from icl_lightning.run.analyze import shipped_analyses, takes_run
from icl_lightning.run.pretrained import pretrained_names

app = import_module("icl_lightning.cli.main").app  # mypy cannot follow the package into the folder cli/.

Call = Callable[[], Any]
MAX_SECONDS, MAX_MEGABYTES = 120, 2000
REFUSED = 2
LINEAR, ADDER = "pretrained:regression/linear", "pretrained:length/addition"
SHORT = "--trainer.max_steps=10 --evaluate.standard.examples=32 --jobs=1"
SHORT += " '--expect=[{metric: error, x: 10, at_most: 9}]'"
SUDOKU = "000000010400000000020000000000050407008000300001090000300400200050100000000806000"
QUERIES = {"length/addition": "10110111+01101101", "puzzles/sudoku": SUDOKU}
QUERIES["puzzles/maze"] = "#######/#S#E  #/# ### #/# # # #/# # # #/#     #/#######"
# A command is one call of these, and is timed in their place.
BEHIND_COMMANDS = {"analyze", "compare", "complete", "compute", "evaluate_run", "export_curves"}
BEHIND_COMMANDS |= {"fit", "list_recipes", "load_program", "plot", "reproduce", "show_example", "sweep"}
WITHOUT_A_SIZE = {"blaming", "check_choice", "check_range", "generator", "list_programs", "resolve_recipe", "suggest"}
WITHOUT_A_SIZE |= {"load_run", "load_sweep"}


def commands(n: int) -> dict[str, str]:
    """The arguments of `icl`, for an input of size n."""
    seeds = ",".join(map(str, range(n)))
    return {
        "fit, 30 steps": f"--recipe=regression/linear --trainer.max_steps={30 * n}",
        "eval, 1,280 prompts": f"{LINEAR} --evaluate.standard.examples={1280 * n}",
        "plot, 1 run": " ".join(f"{LINEAR} --label={label}" for label in range(n)) + " --out=figures",
        "recipes, all": "--all",
        "example, 100 bits": f"--recipe=length/copy --data.length={100 * n}",
        "sweep, 1 run": f"--recipe=regression/linear --grid=seed={seeds} {SHORT}",
        "compare, 1 run": f"softmax --recipe=regression/linear --seeds={n} {SHORT}",
        "reproduce, 1 run": f"regression/linear --seeds={n} {SHORT}",
        "export curves, 1 run": LINEAR,
        "export predictions, 1,280 prompts": LINEAR,
        "generate, 10 bits": f"{ADDER} {'10' * 5 * n}+{'11' * 5 * n}",
        "complete, 2,000 rows": f"../table-{n}.csv --out=filled.csv",
        "compute, 1,000 as the larger number": f"gcd --set=a={1000 * n} --set=b=1",
    }


def functions(n: int) -> dict[str, Call]:
    """Calls on inputs of size n. Unless a name says otherwise, that is 128 n prompts of `regression/linear`."""
    task, model, *_ = icl.load_run(LINEAR, overrides={"data.batch_size": 128 * n}).setup()
    clean, corrupt = task.batch("train", 0), task.batch("train", 1)
    heads, rng = icl.capture(model, corrupt, "*.heads"), icl.generator(0)
    best = torch.arange(16) < 2
    chosen = partial(icl.beside_random_heads, best, best, dict.fromkeys(heads, 4), 128 * n, rng)
    features, classes = torch.randn(2000 * n, 64), torch.randint(10, (2000 * n,))
    rows, matrix = features[: 100 * n, :5], torch.randn(1000 * n, 64, dtype=torch.float64)
    writer = icl.Transformer(icl.CopyTask(length=200, format="next_token").spec)
    completion, completer, *_ = icl.load_run("pretrained:completion/centralized").setup()
    long_prompts = icl.FunctionTask(dims=5, points=11 * n)
    more_prompts = icl.load_run(LINEAR, overrides={"evaluate.standard.examples": 1280 * n})
    return {
        "export_predictions, 1,280 prompts": lambda: list(icl.export_predictions(more_prompts)),
        "evaluate": lambda: icl.evaluate(task, {"model": model}, examples=128 * n),
        "predict": lambda: icl.predict(model, clean),
        "capture": lambda: icl.capture(model, clean),
        "patch": lambda: icl.patch(model, clean, heads),
        "indirect_effects": lambda: icl.indirect_effects(model, clean, corrupt),
        "path_effects": lambda: icl.path_effects(model, clean, corrupt, "3.values"),
        "logit_attribution": lambda: icl.logit_attribution(model, clean),
        "logit_lens": lambda: icl.logit_lens(model, clean),
        "beside_random_heads": chosen,
        "patch_heads": lambda: icl.patch_heads(model, clean, heads, chosen()["best heads"]),
        "probe": lambda: icl.probe(model, clean, clean.targets),
        "learn_subspace": lambda: icl.learn_subspace(model, "1.state", [(clean, corrupt)] * 10, rank=4),
        "swap_subspace": lambda: icl.swap_subspace(model, "1.state", clean, corrupt, torch.eye(64, 4)),
        "fit_probe, 2,000 rows": lambda: icl.fit_probe(features, classes),
        "linear_probe, 2,000 rows": lambda: icl.linear_probe(features[:, None], classes[:, None]),
        "predict_rows, 100 rows": lambda: icl.predict_rows(model, task, rows, rows.sum(dim=1), rows),
        "generate, 32 tokens for 8 prompts": lambda: icl.generate(writer, [[0, 3]] * 8, max_tokens=32 * n, stop=-1),
        "check_no_leak, 11 points": lambda: icl.check_no_leak(icl.Transformer(long_prompts.spec), long_prompts),
        "eagle, 63 x 1,000": lambda: icl.eagle(matrix.T[1:, 1:], matrix.T[:1, 1:], matrix.T[1:, :1]),
        "extract_rule, 128 prompts": lambda: icl.extract_rule(completer, completion, examples=128 * n),
        "DatasetTask, 12.8 MB": lambda: icl.DatasetTask(path=f"../bytes-{n}.npz").batch("train", 0),
        "MazeTask, 361 cells": lambda: icl.MazeTask(size=round(19 * n**0.5)).batch("train", 0),
        "SudokuTask, 10,000 lines": lambda: icl.SudokuTask(test_puzzles=f"../sudoku-{n}.csv").batch("test", 0),
        "FullMask, 1,000 tokens": partial(forward, icl.FullMask(), 1000 * n),
        "WindowMask, 1,000 tokens": partial(forward, icl.WindowMask(16), 1000 * n),
        "PrefixMask, 1,000 tokens": partial(forward, icl.PrefixMask(16), 1000 * n),
    }


def forward(mask: icl.Mask, tokens: int) -> None:
    spec = icl.Spec(inputs="vectors", input_size=4, output_size=1, loss="squared_error", max_length=tokens)
    batch = icl.Batch(torch.randn(1, tokens, 4), torch.zeros(1, tokens, 1), torch.ones(1, tokens, dtype=torch.bool))
    icl.Transformer(spec, layers=2, mask=mask).training_loss(batch, 0).backward()


def write_inputs(n: int) -> None:
    rng = np.random.default_rng(0)
    table = rng.normal(size=(2000 * n, 5)) @ rng.normal(size=(5, 20))
    np.savetxt(f"../table-{n}.csv", np.where(rng.random(table.shape) < 0.01, np.nan, table), delimiter=",")
    text = rng.integers(256, size=(25_000 * n, 257), dtype=np.uint8)
    np.savez(f"../bytes-{n}.npz", inputs=text[:, :-1], targets=text[:, 1:])
    puzzles = icl.SudokuTask(pool=100).training_puzzles().flatten(1).tolist()
    lines = ["".join(map(str, [*pair[:81], ",", *pair[81:], "\n"])) for pair in puzzles]
    Path(f"../sudoku-{n}.csv").write_text("".join(lines) * 100 * n)
    np.savetxt("../cayley.csv", np.add.outer(range(5), range(5)) % 5, fmt="%d", delimiter=",")


def analyses() -> Iterator[str]:
    for name, analysis in shipped_analyses().items():
        for model in pretrained_names() if takes_run(analysis) else [None]:
            argument = {"trace": QUERIES.get(model or "", "1"), "table": "../cayley.csv"}.get(name)
            yield "\t".join(filter(None, ["analyze", name, model and f"pretrained:{model}", argument]))


class Cost(NamedTuple):
    seconds: float  # Of CPU time, with that of any processes that it starts.
    megabytes: float
    silence: float  # The longest wait for any output, by the clock.

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"


def measure(prepare: Callable[[], Call], may_refuse: bool = False) -> Cost | None:
    """Run what `prepare` returns, in a fork and in a new folder. None if it is refused."""
    with TemporaryDirectory(dir=".") as folder:
        output, input = os.pipe()
        if not (child := os.fork()):
            os.chdir(folder)
            os.dup2(input, 1), os.dup2(input, 2)
            os._exit(run(prepare))
        os.close(input)
        printed, times = b"", [perf_counter()]
        with os.fdopen(output, "rb", buffering=0) as pipe:
            while chunk := pipe.read(2**16):
                printed = printed[-2000:] + chunk
                times.append(perf_counter())
        _, status, usage = os.wait4(child, 0)
    if (code := os.waitstatus_to_exitcode(status)) and not (code == REFUSED and may_refuse):
        sys.exit(printed.decode(errors="replace"))
    return None if code else Cost(float(printed.split()[-1]), megabytes(usage), np.diff(times).max())


def run(prepare: Callable[[], Call]) -> int:
    """The fork's exit status. The last word that it prints is the call's CPU time."""
    try:
        call = prepare()
        start = sum(os.times()[:4])
        call()
        print(f"\n{sum(os.times()[:4]) - start}", flush=True)
    except BaseException as error:
        traceback.print_exc()
        return REFUSED if isinstance(error, icl.UsageError) else 1
    return 0


def command(arguments: list[str]) -> Call:
    return partial(app, arguments, standalone_mode=False)


def cases() -> Iterator[tuple[str, list[Callable[[], Call]]]]:
    """Each row's name, and how to prepare its calls."""
    start = [sys.executable, "-m", "icl_lightning.cli", "fit", "--recipe=regression/linear", "--print-config"]
    yield "start-up", [lambda: partial(subprocess.check_call, start)]
    for name in commands(1):
        words, lines = name.partition(",")[0].split(), dict.fromkeys(commands(n)[name] for n in (1, 10))
        yield f"icl {name}", [partial(command, words + shlex.split(line)) for line in lines]
    for name in functions(1):
        yield name, [lambda n=n, name=name: functions(n)[name] for n in (1, 10)]  # type: ignore[misc]
    for line in analyses():
        yield " ".join(["icl", *line.split("\t")[:3]]), [partial(command, line.split("\t"))]


def check_complete(rows: list[str]) -> None:
    """Every command and public function needs a row. This also imports the whole library."""
    names = (
        {name for name, _ in inspect.getmembers(icl, inspect.isfunction) if name[0] != "_"}
        - BEHIND_COMMANDS
        - WITHOUT_A_SIZE
    )
    names |= {f"icl {found.name or found.callback.__name__}" for found in app.registered_commands}
    timed = {row.partition(",")[0].removesuffix(" curves") for row in rows}
    if missing := names - timed:
        sys.exit(f"These are not timed: {missing}")


def main(words: list[str]) -> None:
    rows = dict(cases())
    check_complete([*rows])
    for n in (1, 10):
        measure(lambda n=n: partial(write_inputs, n))  # type: ignore[misc]
    print("| What | Cost | With ten times the input | Longest silence |\n|---|---|---|---|", flush=True)
    too_costly = []
    for name, calls in rows.items():
        if words and not any(word in name for word in words):
            continue
        costs = [cost for cost in (measure(call, may_refuse="analyze" in name) for call in calls) if cost]
        if costs:
            first, silence = costs[0], max(cost.silence for cost in costs)
            print(f"| {name} | {first} | {''.join(map(str, costs[1:]))} | {silence:.0f} s |", flush=True)
            too_costly += [name] * (first.seconds > MAX_SECONDS or first.megabytes > MAX_MEGABYTES)
    if too_costly:
        sys.exit(f"Over the limits: {too_costly}")


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"  # For the processes that sweeps start.
    torch.set_num_threads(1)
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(sys.argv[1:])
