"""A sweep as a study: members forked from a warm worker, figures against the settings, and the folder from Python."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_weights, python

import icl_lightning
from icl_lightning import Row, UsageError
from icl_lightning.core.rows import Rows
from icl_lightning.report.views import against_settings, usual_figures
from icl_lightning.run import worker

MOODY = """\
import multiprocessing, os
import icl_lightning as icl

class Moody(icl.Mask):
    made = 0

    def __init__(self, kills: str = "nothing"):
        self.kills = kills

    def allows(self, query, key):
        Moody.made += 1  # State that a later member must not inherit.
        worker = multiprocessing.parent_process()  # None outside a member, where nothing may be killed.
        if worker and self.kills != "nothing":
            os.kill(os.getpid() if self.kills == "itself" else worker.pid, 9)
            os._exit(1)
        return (key <= query) & (key > query - 1 - Moody.made // 40)
"""


@pytest.mark.slow
def test_members_equal_lone_runs_and_outlive_a_killed_one_or_its_worker(icl):
    Path("moody.py").write_text(MOODY)
    settings = ["--recipe=tiny.yaml", "--allow=moody", "--model.mask=moody.Moody", "--model.dropout=0.1"]
    grid = ["--grid=model.mask.kills=itself,worker,nothing", "--grid=seed=0,1", "--jobs=1", "--out=sweep"]
    printed = icl("sweep", *settings, *grid, status=1)
    assert printed.out.count(f"FAILED with status {-signal.SIGKILL}") == 4 and "4 of 6" in printed.err
    python("-m", "icl_lightning.cli", "fit", *settings, "--seed=1", "--out=lone")
    assert_same_weights("lone", member := Path("sweep/members/model.mask.kills=nothing,seed=1"))
    assert (member / "results.csv").read_text() == Path("lone/results.csv").read_text()


@pytest.mark.slow
def test_a_worker_starts_no_thread_of_torchs_and_never_asks_for_cuda():
    code = f"""
import os, torch, lightning
torch.cuda._lazy_init = torch._C._cuda_getDeviceCount = None
count = lambda: len(os.listdir("/proc/self/task")) if os.path.exists("/proc/self/task") else 0
before = count()
import {worker.__name__} as worker
worker._warm_up()
assert count() <= before
"""
    python("-c", code, env={**os.environ, "OMP_NUM_THREADS": "2"})


def table(firsts, seconds=(1,), seeds=(0, 1)):
    """The model's error is `first x second + seed` at the last place, and the solver's is `first`."""
    return Rows(
        Row("standard", name, "error", x, value).at(**{"data.first": str(a), "model.second": str(b), "seed": str(seed)})
        for index, a in enumerate(firsts, start=1)
        for b in seconds
        for seed in seeds
        for name, last in (("model", index * b + seed), ("solver", index))
        for x, value in ((0, 7.0), (5, last))
    ).table()


@pytest.mark.parametrize(
    ("values", "scale"),
    [((1, 2, 3), "linear"), ((2, 8, 32), "log"), ((1e-4, 1e-3, 0.01), "log"), ((0, 1, 10, 100), "symlog")],
)
def test_one_key_gives_curves_with_the_spread_over_seeds_and_the_solver(values, scale):
    _, (name, figure) = usual_figures(table(values), "k", None)
    panel, ranks = figure.axes[0], np.arange(1, len(values) + 1)
    assert (name, panel.get_xscale()) == ("standard-error-by-first", scale)
    model, solver = panel.lines
    assert model.get_xdata().tolist() == list(values)
    assert model.get_ydata().tolist() == list(ranks + 0.5) and solver.get_ydata().tolist() == list(ranks)
    assert set(panel.collections[0].get_paths()[0].vertices[:, 1]) == {*ranks, len(values) + 1}


def test_values_that_are_no_numbers_are_named_and_stay_text():
    ((_, figure),) = against_settings(table(["null", "$a$", 3]), "k", "first", at=0)
    assert [each.get_text() for each in figure.axes[0].get_xticklabels()] == ["3", "null", r"\$a\$"]
    assert figure.axes[0].lines[0].get_ydata().tolist() == [7, 7, 7]


def test_two_keys_give_heat_maps_on_one_scale():
    _, (name, figure) = usual_figures(table([4, 32, 256], [2, 1])[4:], "k", None)  # Without one member.
    model, solver = (panel.images[0] for panel in figure.axes[:2])
    assert name == "standard-error-by-first-second" and model.norm is solver.norm
    assert model.get_array().tolist() == [[1.5, 2.5, 3.5], [3, 4.5, 6.5]]
    assert solver.get_array().tolist() == [[1, 2, 3]] * 2


def test_a_sweeps_folder_is_drawn_and_opened(icl):
    grid = ["--grid=model.layers=1,2", "--grid=model.optimizer.lr=1e-3,1e-2"]
    icl("sweep", "--recipe=tiny.yaml", *grid, "--trainer.max_steps=2", "--out=sweep")
    assert Path("sweep/figures/standard-error-by-layers-lr.png").exists()
    assert "standard-error-by-lr.png" in icl("plot", "sweep", "--x=lr", "--at=3").out
    for flags, cause in [
        (["--x=model.layer"], "'model.layers'?"),
        (["--y=lr"], "need --x"),
        (["--x=lr", "--y=model.optimizer.lr"], "both name"),
        (["--x=lr", "--at=99"], "No result"),
    ]:
        assert cause in icl("plot", "sweep", *flags, status=2).err

    sweep = icl_lightning.load_sweep(Path("sweep").rename("moved"))
    runs = list(sweep.runs())
    assert [len(run.model.backbone.blocks) for _, run in runs] == [int(each["model.layers"]) for each, _ in runs]
    assert len(runs) == 4 and sweep.rows == [row for _, run in runs for row in run.results]
    assert sweep.plot(x="layers", y="lr").axes[0].images[0].get_array()[0, 0] == runs[0][1].results[6].value
    last = sweep.table().query("predictor == 'model' and x == 6")
    assert last[["model.layers", "model.optimizer.lr", "value", "examples"]].values.tolist() == [
        [int(own["model.layers"]), float(own["model.optimizer.lr"]), run.results[6].value, 40] for own, run in runs
    ]
    with pytest.raises(UsageError, match="not the folder of a sweep"):
        icl_lightning.load_sweep(runs[0][1].path)
