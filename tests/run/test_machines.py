"""What differs from one machine to the next: its GPU and driver, its memory, and its file system."""

import json
import os
from pathlib import Path

import pytest
import torch
from helpers import ONE_THREAD, ROOT, assert_same_weights, checkpoint, python, snapshot
from test_accelerator import DEVICES

from icl_lightning.core.hardware import default_accelerator, unusable_gpu
from icl_lightning.run.folder import RunFolder

LINE = ["fit", "--recipe=tiny.yaml", "--out=run"]
SMALL_MEMORY = """
import lightning, torch

class Small(lightning.Callback):
    def __init__(self, from_step: int = 0):
        self.from_step = from_step

    def on_train_batch_start(self, trainer, model, batch, *_):
        if trainer.global_step >= self.from_step and len(batch.inputs) > 6:
            torch.empty(2**60, dtype=torch.uint8)
"""
OFF_THE_CPU = """
import sys, torch, pretend_device, icl_lightning as icl
from device_cases import AnyDevice
from lightning.pytorch.strategies import SingleDeviceStrategy

class Layer(torch.nn.Linear):
    def forward(self, hidden, allowed):
        assert not hidden.is_cpu
        return super().forward(hidden)

class Picky(icl.Mixer):
    def build(self, shape):
        return Layer(shape.width, shape.width)

settings = {"model.mixer": Picky(), "model.layers": 1, "trainer.max_steps": 2, "trainer.accelerator": "cuda"}
settings |= {"data.validation_examples": 2, "evaluate.standard.examples": 2}
if sys.argv[1] == "pretend":
    import icl_lightning.run.trainer as ours
    pretend_device.register()
    ours._hardware = lambda _: {"accelerator": "auto", "strategy": SingleDeviceStrategy("pretend:0", AnyDevice())}
with pretend_device.using(sys.argv[1]):
    print("trained", icl.fit("tiny.yaml", settings).step)
"""


@pytest.fixture
def idle_gpu(monkeypatch, tmp_path):
    """A driver that lists a GPU, and a torch that sees none."""
    program = tmp_path / "bin/nvidia-smi"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho 'Tesla T4, 470.82'\n")
    program.chmod(0o700)
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_a_run_opens_with_how_it_runs_after_a_warning_of_an_unusable_gpu(icl, idle_gpu):
    warning, opening = icl(*LINE, "--trainer.accelerator=auto", "--trainer.max_steps=1").err.splitlines()[:2]
    assert warning.startswith("Warning:") and "Tesla T4" in warning and "470.82" in warning
    assert opening == "Running on cpu: 1 process, precision 32-true, not compiled."
    assert icl("fit", "--resume=run", "--trainer.accelerator=cpu", "--trainer.max_steps=2").err.startswith(opening)


def test_asking_for_an_unusable_gpu_says_why(icl, idle_gpu):
    assert "cannot use this machine's Tesla T4" in icl(*LINE, "--trainer.accelerator=cuda", status=2).err


@pytest.mark.parametrize(
    ("built", "capability", "usable"),
    [
        ("sm_75 sm_80 sm_90a sm_120 compute_120", (7, 5), True),
        ("sm_75 sm_80 sm_90a sm_120 compute_120", (8, 9), True),
        ("sm_75 sm_80 sm_90a sm_120 compute_120", (7, 0), False),
        ("sm_75 sm_80 sm_90a sm_120 compute_120", (6, 0), False),
        ("sm_50 sm_90", (12, 0), False),
        ("sm_50 sm_90 compute_90", (12, 0), True),
        ("gfx90a gfx942", (9, 4), True),
    ],
)
def test_a_gpu_that_the_build_has_no_kernels_for_is_unusable(monkeypatch, built, capability, usable):
    answers = {"is_available": True, "get_arch_list": built.split(), "get_device_capability": capability}
    for name, answer in (answers | {"get_device_name": "GPU"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    assert (unusable_gpu() is None) == usable
    assert default_accelerator() == ("cuda" if usable else "cpu")


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_weights_of_16_bits_are_refused_before_anything_changes(icl, tiny_run, precision):
    before, flags = snapshot(tiny_run), [f"--trainer.precision={precision}", "--trainer.max_steps=20"]
    assert "Use bf16-mixed" in icl(*LINE, *flags, status=2).err
    assert "Use bf16-mixed" in icl("fit", "--resume", tiny_run, *flags, status=2).err
    assert snapshot(tiny_run) == before and not Path("run").exists()


def with_small_memory(from_step):
    Path("memory.py").write_text(SMALL_MEMORY)
    callback = {"class_path": "memory.Small", "init_args": {"from_step": from_step}}
    return ["--allow=memory", f"--trainer.callbacks={json.dumps([callback])}"]


@pytest.mark.parametrize(("where", "step"), [("--out=run", 0), ("--resume=run", 3)])
def test_too_large_a_batch_says_what_to_lower_and_the_corrected_command_runs(icl, where, step):
    line = ["fit", "--recipe=tiny.yaml", where, "--checkpoints.keep_every=100", *with_small_memory(step)]
    assert f"Out of memory at step {step}. Lower data.batch_size, now 12" in icl(*line, status=1).err
    assert RunFolder("run").state() == "out of memory"
    icl(*line, "--data.batch_size=6")
    assert len(json.loads(Path("run/run.json").read_text())["training"]) == 1
    assert "already holds a run" in icl(*LINE, status=2).err


def test_a_run_that_saved_before_memory_ran_out_is_kept_and_the_advice_continues_it(icl, tiny_run):
    advice = icl(*LINE, *with_small_memory(6), status=1).err.rpartition("Continue with: icl ")[2]
    assert checkpoint("run")["global_step"] == 4
    assert "already holds a run" in icl(*LINE, "--data.batch_size=6", status=2).err
    icl(*advice.split())
    assert_same_weights("run", tiny_run, tolerance=1e-4)


def test_a_batch_too_large_to_draw_is_refused(icl, monkeypatch):
    monkeypatch.setattr("icl_lightning.FunctionTask.sample_training", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "Lower data.batch_size" in icl(*LINE, status=2).err
    assert not Path("run").exists()


def test_running_out_of_memory_in_the_dry_run_is_reported_as_that(icl, monkeypatch):
    monkeypatch.setattr("icl_lightning.Transformer.forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "Out of memory on two examples" in icl(*LINE, status=2).err
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_mixer_that_refuses_the_cpu_trains_and_is_evaluated(device):
    Path("off_cpu.py").write_text(OFF_THE_CPU)
    assert "trained 2" in python("off_cpu.py", device, env={**ONE_THREAD, "PYTHONPATH": str(ROOT / "tests")})


def test_the_dry_run_checks_for_leaks_once_for_each_layout(icl, monkeypatch):
    checked = []
    monkeypatch.setattr("icl_lightning.run.evaluations.check_no_leak", lambda model, task, **_: checked.append(task))
    others = "{noisy: {data: {noise: 1.0}}, short: {data: {points: 5}}, sparse: {data: {score_every: 2}}}"
    Path("four.yaml").write_text(f"extends: tiny.yaml\nevaluate: {others}")
    icl("fit", "--recipe=four.yaml", "--trainer.max_steps=1")
    assert [(task.points, task.score_every) for task in checked] == [(7, 1), (5, 1), (7, 2)]
