"""What a run logs to TensorBoard, and what happens when that log is damaged."""

import shutil
import struct
from pathlib import Path

import pytest
import torch
from helpers import weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

import icl_lightning as icl


def curve(run, name):
    """As TensorBoard's own reader finds it."""
    return {each.step: each.value for each in EventAccumulator(str(Path(run, "tensorboard"))).Reload().Scalars(name)}


def test_the_logged_norms_are_those_of_the_weights_and_of_their_unclipped_gradient(tiny_run):
    run = icl.load_run(tiny_run, step=0)
    first = icl.fit("tiny.yaml", {"trainer.max_steps": 1, "trainer.gradient_clip_val": 1e-3})
    run.model.train().training_step(run.task.batch("train", 0)).backward()
    gradient = torch.cat([each.grad.flatten() for each in run.model.parameters()])
    values = torch.cat([each.flatten() for each in weights(tiny_run, "step-0").values()])
    assert curve(first, "train/gradient_norm") == {1: pytest.approx(gradient.norm().item(), rel=1e-4)}
    assert curve(first, "train/weight_norm") == {1: pytest.approx(values.norm().item(), rel=1e-4)}


def test_a_short_run_has_a_validation_curve_that_reaches_its_end():
    run = icl.fit("tiny.yaml", {"trainer.max_steps": 43, "data.validation_examples": 4})
    assert list(curve(run, "validation/error")) == [10, 20, 30, 40, 43]


def test_the_hparams_tab_has_the_final_metrics(tiny_run):
    content = EventAccumulator(str(tiny_run / "tensorboard")).Reload().PluginTagToContent("hparams")
    columns = HParamsPluginData.FromString(content["_hparams_/experiment"]).experiment.metric_infos
    assert "final/standard/error" in [each.name.tag for each in columns]
    assert curve(tiny_run, "final/standard/error") == {12: pytest.approx(icl.load_run(tiny_run).results[6].value)}


def test_loops_used_are_a_metric_in_the_results_and_in_tensorboard():
    looped = {"model": "LoopedTransformer", "model.layers": 1, "model.width": 8, "model.heads": 1}
    looped |= {"model.loops": icl.FixedLoops(2), "model.halting": icl.FixedHalting(3)}
    run = icl.fit("tiny.yaml", {**looped, "trainer.max_steps": 2, "evaluate.standard.track": ["loops"]})
    assert [row.value for row in run.results if row.metric == "loops"] == [3]
    assert curve(run, "validation/loops") == curve(run, "final/standard/loops") == {2: 3}
    assert curve(run, "tracked/standard/loops") == {1: 3, 2: 3}


@pytest.mark.parametrize("returned", [None, torch.tensor(1.0), {"loss": 1.0}], ids=["nothing", "a loss", "a dict"])
def test_a_validation_step_need_not_return_the_predictions(tiny_run, returned):
    class Mine(icl.Transformer):
        def validation_step(self, batch, batch_idx=0):
            return returned

    model = {"class_path": Mine, "layers": 2, "width": 16, "heads": 2, "schedule": {"warmup_steps": 3}}
    assert curve(icl.fit("tiny.yaml", {"model": model}), "validation/error") == curve(tiny_run, "validation/error")


def test_a_users_own_log_keeps_its_steps_across_a_resume():
    class Mine(icl.Transformer):
        def training_step(self, batch, batch_idx=0):
            self.log("mine", float(self.global_step))
            return super().training_step(batch)

    settings = {"model": {"class_path": Mine, "layers": 1, "width": 8}, "trainer.log_every_n_steps": 1}
    for steps in (2, 5):
        run = icl.fit("tiny.yaml", {**settings, "trainer.max_steps": steps}, resume="run")
    assert [each[1:] for each in run.curves() if each.name == "mine"] == [(step, step) for step in range(5)]


def record_ends(content):
    end = 0
    while end < len(content):
        end += 16 + struct.unpack_from("<Q", content, end)[0]
        yield end


DAMAGES = {
    "a flipped bit": lambda log: log[:3000] + bytes([log[3000] ^ 1]) + log[3001:],
    "a block of zeros": lambda log: log[:4096] + bytes(512) + log[4608:],
    "cut inside a record": lambda log: log[: list(record_ends(log))[20] + 5],
    "cut between records": lambda log: log[: list(record_ends(log))[20]],
    "emptied": lambda log: b"",
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_log_is_named(icl, tiny_run, damage):
    (log,) = Path(shutil.copytree(tiny_run, "run"), "tensorboard").glob("*tfevents*")
    log.write_bytes(DAMAGES[damage](log.read_bytes()))
    for command in (["export", "curves"], ["analyze", "phases"]):
        result = icl(*command, "run", status=2)
        assert f"{log.name} is damaged" in result.err and not result.out


def test_the_torn_end_of_a_killed_run_is_no_damage(icl, tiny_run):
    (log,) = Path(shutil.copytree(tiny_run, "run"), "tensorboard").glob("*tfevents*")
    log.write_bytes(log.read_bytes()[:-3])
    Path("run/results.csv").unlink()
    Path("run/run.json").write_text('{"format": 1}')  # Without the sizes that a finished run records.
    whole = icl("export", "curves", tiny_run).out.splitlines()
    assert icl("export", "curves", "run").out.splitlines() == [line for line in whole if not line.startswith("final/")]


def test_a_torn_log_is_damaged_if_the_run_has_finished_or_its_resume_leaves_a_gap(icl, tiny_run):
    (log,) = Path(shutil.copytree(tiny_run, "run"), "tensorboard").glob("*tfevents*")
    torn = DAMAGES["cut inside a record"](log.read_bytes())
    icl("fit", "--resume=run", "--trainer.max_steps=14")
    log.write_bytes(torn)
    Path("run/run.json").write_text('{"format": 1}')
    assert f"{log.name} is damaged" in icl("export", "curves", "run", status=2).err
    for later in set(log.parent.glob("*tfevents*")) - {log}:
        later.unlink()
    assert f"{log.name} is damaged" in icl("export", "curves", "run", status=2).err
