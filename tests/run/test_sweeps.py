import csv
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from helpers import assert_same_weights, finish, how_it_ran, snapshot, start, wait_for

from icl_lightning import RunFailed, load_sweep, sweep
from icl_lightning.run.processes import share_machine
from icl_lightning.run.sweeps.grids import as_labels, combinations, folder_name, parse_grid

SWEEP = ["sweep", "--recipe=tiny.yaml", "--out=sweep"]


def merged():
    return list(csv.DictReader(Path("sweep/results.csv").read_text().splitlines()))


@pytest.mark.slow
def test_a_sweep_survives_a_failure_skips_what_is_done_and_grows(icl, tiny_run):
    rate = "model.optimizer.adam_lr"
    result = icl(*SWEEP, "--grid=seed=0", f"--grid={rate}=1e30,0.003", "--jobs=2", status=1)
    assert "1 of 2 members failed" in result.err
    assert "diverged" in next(Path("sweep/members").glob("*30*/log.txt")).read_text()
    first = Path(f"sweep/members/{rate}=0.003,seed=0")
    assert_same_weights(first, tiny_run)
    before = snapshot(first)

    grown = ["--grid=seed=0,1,2", f"--grid={rate}=0.003"]
    icl(*SWEEP, *grown, "--index=1")
    assert "0 of 1 members left" in icl(*SWEEP, *grown, "--index=0").out
    assert snapshot(first) == before
    rows = merged()
    assert list(rows[0]) == ["seed", rate, "evaluation", "predictor", "metric", "x", "value", "low", "high"]
    assert [row["seed"] for row in rows] == ["0"] * 14 + ["1"] * 14
    own = csv.DictReader((tiny_run / "results.csv").read_text().splitlines())
    assert [row["value"] for row in rows[:14]] == [row["value"] for row in own]
    assert Path("sweep/figures/standard-error.png").exists()
    model, solver = csv.DictReader(Path("sweep/summary.csv").read_text().splitlines())
    last = [float(row["value"]) for row in rows if (row["predictor"], row["x"]) == ("model", "6")]
    assert [float(model[key]) for key in ("mean", "low", "high")] == [sum(last) / 2, min(last), max(last)]
    assert [model[key] for key in ("seeds", "status", rate)] == ["2", "unfinished: 1 of 3", "0.003"]
    assert (solver["variant"], solver["kind"]) == ("least_squares", "solver")

    icl(*SWEEP, *grown, "--index=1", "--trainer.max_steps=14")
    assert [row["seed"] for row in merged()] == ["1"] * 14

    assert "another experiment" in icl(*SWEEP, *grown, "--index=2", "--model.layers=1", status=2).err
    assert "holds a sweep over" in icl(*SWEEP, "--grid=seed=0", status=2).err
    assert "holds" in icl("fit", "--recipe=tiny.yaml", "--out=sweep", status=2).err


def test_a_signal_reaches_the_members_and_they_save():
    process = start(*SWEEP, "--grid=seed=0,1", "--jobs=1", "--trainer.max_steps=100000", "--compile=false")
    wait_for(Path("sweep/members/seed=0/checkpoints/last.ckpt").exists, process)
    process.send_signal(signal.SIGTERM)
    finish(process, 143)
    assert "and saved" in Path("sweep/members/seed=0/log.txt").read_text()
    assert not Path("sweep/members/seed=1").exists()


STALLS = """\
import os, time
from pathlib import Path
from icl_lightning import FunctionTask

class Stalls(FunctionTask):
    def batch(self, split, index, *rest):
        if (split, index) == ("train", 7) and Path("stall").exists():
            Path(f"{os.getpid()}.stalled").touch()
            time.sleep(600)
        return super().batch(split, index, *rest)
"""


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_members_end_with_a_killed_sweep_and_an_immediate_repeat_finishes_it(icl, tiny_run, devices):
    Path("stalls.py").write_text(STALLS)
    Path("tiny.yaml").write_text(Path("tiny.yaml").read_text().replace("FunctionTask", "stalls.Stalls"))
    Path("stall").touch()
    command = [*SWEEP, "--grid=seed=0,1", "--jobs=2", "--allow=stalls", f"--trainer.devices={devices}"]
    with start(*command) as process:
        wait_for(lambda: len(list(Path().glob("*.stalled"))) == 2 * devices, process)
        members = [psutil.Process(int(path.stem)) for path in Path().glob("*.stalled")]
        process.kill()
        Path("stall").unlink()
        icl(*command)
    assert [member for member in members if member.is_running() and member.status() != psutil.STATUS_ZOMBIE] == []
    assert [row["seed"] for row in merged()] == ["0"] * 14 + ["1"] * 14
    assert_same_weights("sweep/members/seed=0", tiny_run, tolerance=1e-4 * (devices - 1))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--grid=seed"], "KEY=a,b"),
        (["--grid=seed=1,1"], "repeats"),
        (["--grid=seed=1", "--grid=seed=2"], "twice"),
        (["--grid=sed=1"], "Did you mean 'seed'"),
        (["--grid=model.layers=1,two"], "whole number"),
        (["--grid=seed=0,1", "--index=2"], "between 0 and 1"),
        ([f"--grid=k{key}=0,1,2,3,4,5,6,7,8,9" for key in range(12)], "limit of 10,000"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(icl, arguments, cause):
    assert cause in icl(*SWEEP, *arguments, status=2).err
    assert not Path("sweep").exists()


def test_members_have_distinct_plain_names_in_a_fixed_order():
    grid = combinations(parse_grid(["a=[1,2],../x,..-x", "b=1e-3,true"]))
    assert grid[:3] == [
        {"a": [1, 2], "b": 0.001},
        {"a": [1, 2], "b": True},
        {"a": "../x", "b": 0.001},
    ]
    names = {folder_name(as_labels(each)) for each in grid}
    assert len(names) == 6 and not any("/" in name for name in names)


def test_slots_share_the_cores_and_the_visible_gpus(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert share_machine(2, None, devices=1, use_gpus=False) == [{"OMP_NUM_THREADS": "4"}] * 2
    assert share_machine(50, None, devices=1, use_gpus=False) == [{"OMP_NUM_THREADS": "1"}] * 8
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in share_machine(9, None, devices=2, use_gpus=True)] == ["4,5", "6,7"]


@pytest.mark.slow
def test_a_sweep_over_devices_gives_each_member_its_own_count(icl):
    icl(*SWEEP, "--grid=trainer.devices=1,2", "--trainer.max_steps=2")
    assert [how_it_ran(f"sweep/members/trainer.devices={count}")["processes"] for count in (1, 2)] == [1, 2]


def test_a_sweep_over_devices_gives_each_member_its_own_gpus(monkeypatch):
    def trainer_on_gpus(recipe):
        strategy = SimpleNamespace(root_device=torch.device("cuda"))
        return SimpleNamespace(num_devices=recipe.config["trainer"]["devices"], strategy=strategy)

    def note_gpus(jobs, slots):
        jobs = list(jobs)
        visible[jobs[0].name] = [slot["CUDA_VISIBLE_DEVICES"] for slot in slots]
        return [(job, 1) for job in jobs]

    visible = {}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    monkeypatch.setattr("icl_lightning.run.sweeps.member.build_trainer", trainer_on_gpus)
    monkeypatch.setattr("icl_lightning.run.sweeps.sweep.run_jobs", note_gpus)
    with pytest.raises(RunFailed):  # No member really runs.
        sweep("tiny.yaml", {"trainer.devices": [1, 2], "seed": [0, 1]})
    assert list(visible.values()) == [["0", "1"], ["0,1", "2,3"]]


def test_reproduce_fails_if_a_claim_misses(icl):
    Path("bold.yaml").write_text("extends: tiny.yaml\nexpect: [{metric: error, x: 6, at_most: 1e-6}]")
    result = icl("reproduce", "tiny.yaml", "bold.yaml", "--out=runs", status=1)
    assert "Not reproduced: bold.yaml." in result.err
    assert " ok " in result.out and " MISS " in result.out
    assert "nothing to reproduce" in icl("reproduce", "tiny.yaml", "--expect=[]", status=2).err


@pytest.mark.slow
def test_reproduce_counts_the_seeds_that_meet_each_bound(icl):
    short = ["--trainer.max_steps=2", "--seed=3"]
    icl("reproduce", "tiny.yaml", "--seeds=2", "--jobs=1", "--out=runs", *short)
    runs = [run for _, run in load_sweep("runs/tiny").runs()]
    errors = [run.results[6].value for run in runs]
    assert [run.recipe["seed"] for run in runs] == [3, 4]
    bounds = [{"metric": "error", "x": 6, "at_most": bound} for bound in (100, sum(errors) / 2, 0)]
    printed = icl("reproduce", "tiny.yaml", "--seeds=2", "--out=runs", *short, f"--expect={bounds}", status=1).out
    assert re.findall(r"(\d) of 2 +(ok|MISS)", printed) == [("2", "ok"), ("1", "MISS"), ("0", "MISS")]
    assert "seeds 3 to 4" in printed and f"{errors[0]:.3g}, {errors[1]:.3g}" in printed
