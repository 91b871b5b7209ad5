"""Every family gives the CPU's results on another device: a pretend one here, and a GPU where there is one."""

import re
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import PYTHON, ROOT, finish, public_subclasses, python, start
from lightning.pytorch.callbacks import LambdaCallback

from icl_lightning import Task, fit
from icl_lightning.core.randomness import seeded

needs_python_backend = pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot register a device from Python",
)
DEVICES = [pytest.param("pretend", marks=needs_python_backend), pytest.param("cuda", marks=pytest.mark.gpu)]
COUNTING = """
import lightning, torch.distributed as dist

class Counting(lightning.Callback):
    def on_train_start(self, *_):
        self.calls = []
        for name in ("broadcast", "all_reduce"):
            def noting(*given, call=getattr(dist, name), **named):
                self.calls.append("own group" if len(given) > 2 else "default group")
                return call(*given, **named)
            setattr(dist, name, noting)

    def on_train_batch_start(self, trainer, *_):
        if 2 < trainer.global_step < 9:
            print("calls:", self.calls, flush=True)
        self.calls.clear()
"""
NOTING = """
import multiprocessing, icl_lightning as icl

class Mask(icl.CausalMask):
    def __init__(self):
        print("started by", type(multiprocessing.current_process()).__name__)
"""


def report(group, device):
    return python(ROOT / "tests/device_cases.py", group, device)


@needs_python_backend
def test_the_pretend_device_catches_planted_faults():
    assert "8 cases" in report("faults", "pretend")


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_every_task_trains_on_another_device_as_on_the_cpu(device):
    passed = set(re.findall(r"\w+", report("tasks", device)))
    assert {kind.__name__ for kind in public_subclasses(Task)} <= passed


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("group", ["models", "batches", "parts", "solvers", "tools", "runs"])
def test_another_device_gives_the_results_of_the_cpu(group, device):
    assert re.search(r"[1-9]\d* cases", report(group, device))


@needs_python_backend
@pytest.mark.slow
def test_training_needs_no_float64_on_the_device():
    assert "All trained" in report("mps", "pretend")


@needs_python_backend
def test_fit_waits_for_the_device_only_in_the_steps_that_it_logs():
    assert re.findall(r"waited in step (\d+)", report("reads", "pretend")) == ["4", "8"]


def test_noise_is_seeded_on_the_models_gpu_and_not_the_current_one(monkeypatch):
    states = {0: "first", 1: "second"}
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: states[device.index])
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: states.update({device.index: state}))
    monkeypatch.setattr(torch, "Generator", lambda device, on_cpu=torch.Generator: on_cpu())
    with seeded(7, torch.device("cuda", 1)):
        assert states[0] == "first" and torch.equal(states[1], torch.Generator(None).manual_seed(7).get_state())
    assert states == {0: "first", 1: "second"}


@pytest.mark.parametrize("deterministic", [False, True])
def test_tf32_is_on_in_training_alone(deterministic, icl):
    allowed = []
    note = LambdaCallback(on_train_start=lambda *_: allowed.append(torch.backends.cuda.matmul.allow_tf32))
    fit("tiny.yaml", {"trainer.callbacks": [note], "trainer.deterministic": deterministic, "trainer.max_steps": 1})
    assert allowed == [not deterministic] and not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.slow
def test_two_ranks_agree_on_a_signal_without_the_group_that_a_gpu_would_use(icl):
    Path("counting.py").write_text(COUNTING)
    flags = ["--allow=counting", "--trainer.callbacks=[counting.Counting]", "--trainer.log_every_n_steps=99"]
    printed = finish(start("fit", "--recipe=tiny.yaml", "--trainer.devices=2", "--checkpoints.every=99", *flags))
    assert set(re.findall(r"calls: (\[.*?\])", printed)) == {"['own group']"}


@pytest.mark.slow
def test_on_macos_a_sweeps_member_is_not_a_fork(icl, monkeypatch):
    Path("noting.py").write_text(NOTING)
    launch, pretending = subprocess.Popen, "import sys, psutil; from icl_lightning.run import worker; "
    pretending += "worker.sys = type('Mac', (), {'platform': 'darwin'}); worker.serve(worker.Connection(0))"

    def on_a_mac(command, **options):
        return launch([PYTHON, "-c", pretending] if command[-1].endswith("worker") else command, **options)

    monkeypatch.setattr(subprocess, "Popen", on_a_mac)
    icl("sweep", "--recipe=tiny.yaml", "--grid=seed=0", "--allow=noting", "--model.mask=noting.Mask", "--out=sweep")
    assert "started by SpawnProcess" in Path("sweep/members/seed=0/log.txt").read_text()
