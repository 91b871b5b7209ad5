"""Under `icl fit`, each callback, logger and trainer key of Lightning's has its effect, or is refused by name."""

import csv
import inspect
import json
import logging
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import yaml
from helpers import ONE_THREAD, assert_same_weights, checkpoint, python, weights
from lightning import Trainer
from lightning.fabric.utilities.spike import TrainingSpikeException
from lightning.pytorch import callbacks, loggers
from lightning.pytorch.plugins import MixedPrecision, TorchCheckpointIO
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from icl_lightning import RunFailed, UsageError, fit, load_run
from icl_lightning.run.folder import RunFolder

pytestmark = pytest.mark.usefixtures("icl")  # For its quick figures.
SHORT = {"trainer.max_steps": 4, "trainer.val_check_interval": 2, "data.validation_examples": 4}
SHORT |= {"evaluate.standard.examples": 4, "evaluate.standard.solvers.least_squares": None, "model.layers": 1}


def short(*given, **keys):
    """A run of four steps in the folder `run`, or what is left of it."""
    settings = {f"trainer.{key}": value for key, value in keys.items()}
    return fit(
        "tiny.yaml", SHORT | {"trainer.callbacks": list(given), "checkpoints.keep_every": 1} | settings, resume="run"
    )


def logged(run):
    return {each.name for each in run.curves()}


def kill_at(step):
    """Leave `run` as a kill after the checkpoint of this step would."""
    Path("run/results.csv").unlink()
    Path("run/checkpoints", f"step-{step}.ckpt").replace("run/checkpoints/last.ckpt")


@pytest.fixture
def said(capsys):
    """What was printed, or written to Lightning's log."""
    records = []
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    logging.getLogger("lightning.pytorch").addHandler(handler)
    yield lambda: "".join([*capsys.readouterr(), *records])
    logging.getLogger("lightning.pytorch").removeHandler(handler)


class Writer(callbacks.BasePredictionWriter):
    pass


REFUSED = {
    "BackboneFinetuning": callbacks.BackboneFinetuning,
    "BaseFinetuning": callbacks.BaseFinetuning,
    "BasePredictionWriter": Writer,
    "BatchSizeFinder": callbacks.BatchSizeFinder,
    "GradientAccumulationScheduler": lambda: callbacks.GradientAccumulationScheduler({0: 2}),
    "LearningRateFinder": callbacks.LearningRateFinder,
    "ModelPruning": lambda: callbacks.ModelPruning("l1_unstructured"),
    "OnExceptionCheckpoint": lambda: callbacks.OnExceptionCheckpoint("."),
    "StochasticWeightAveraging": lambda: callbacks.StochasticWeightAveraging(0.1),
}
EFFECTS = {}
NO_EFFECT_OF_THEIR_OWN = {"Callback", "Checkpoint", "ProgressBar"}


def effect_of(*names):
    return lambda check: EFFECTS.update(dict.fromkeys(names, check))


@effect_of("DeviceStatsMonitor")
def logs_the_processor(kind, said):
    assert any("cpu_percent" in name for name in logged(short(kind())))


@effect_of("LearningRateMonitor")
def logs_the_rates_that_were_used(kind, said):
    curves = short(kind("step"), log_every_n_steps=1).curves()
    first_group = min(name for name, _, _ in curves if name.startswith("lr-"))
    theirs, ours = ([each.value for each in curves if each.name == name] for name in (first_group, "train/rate"))
    assert theirs == ours and len(set(ours)) > 1


@effect_of("ThroughputMonitor")
def logs_the_examples_seen(kind, said):
    with pytest.warns(UserWarning, match="flops_per_batch"):
        run = short(kind(lambda batch: len(batch.inputs), window_size=2))
    assert [each.value for each in run.curves() if each.name == "train/samples"] == [24, 48]


@effect_of("EarlyStopping")
def ends_the_run(kind, said):
    assert short(kind("validation/error", stopping_threshold=1e9, verbose=True)).step == 2
    assert "Stopping threshold reached" in said()


@effect_of("LambdaCallback")
def is_called(kind, said):
    steps = []
    short(kind(on_validation_end=lambda trainer, _: steps.append(trainer.global_step)))
    assert steps == [2, 4]


@effect_of("ModelCheckpoint")
def keeps_the_best(kind, said):
    run = short(keeper := kind("best", monitor="validation/error"))
    best = min((each for each in run.curves() if each.name == "validation/error"), key=lambda each: each.value)
    kept = torch.load(keeper.best_model_path, weights_only=True)["state_dict"]
    torch.testing.assert_close(kept, weights(run, f"step-{best.step}"))


@effect_of("ModelSummary", "RichModelSummary")
def lists_the_layers(kind, said):
    short(kind())
    assert "read_out" in said()


@effect_of("RichProgressBar", "TQDMProgressBar")
def replaces_our_bar(kind, said):
    short(kind())
    assert "4/4" in (output := said()) and "Epoch 0" in output and "step 2/4" not in output


@effect_of("SpikeDetection")
def stops_at_a_spike(kind, said):
    with pytest.raises(TrainingSpikeException):
        short(kind(warmup=1, atol=1e-9, rtol=1e-9))
    assert RunFolder("run").state() == "failed" and Path("run/skip_batches.json").exists()


@effect_of("Timer")
def stops_the_run_for_now(kind, said):
    with pytest.raises(RunFailed, match="time limit"):
        short(kind("00:00:00:00"))
    assert RunFolder("run").state() == "stopped" and short(kind("01:00:00:00")).step == 4


@effect_of("WeightAveraging", "EMAWeightAveraging")
def gives_the_average_and_resumes_exactly(kind, said):
    options, shares = (
        ({}, [1 / 4] * 4) if kind is callbacks.WeightAveraging else ({"decay": 0.5}, [1 / 8, 1 / 8, 1 / 4, 1 / 2])
    )
    run = short(kind(**options))
    steps = [checkpoint(run, f"step-{step}")["current_model_state"]["read_out.weight"] for step in range(1, 5)]
    average = sum(share * each for share, each in zip(shares, steps, strict=True))
    torch.testing.assert_close(run.model.read_out.weight.detach(), average)
    assert not torch.allclose(average, steps[-1])
    kill_at(2)
    assert short(kind(**options)).results == run.results


@pytest.mark.parametrize("name", sorted(set(callbacks.__all__) - NO_EFFECT_OF_THEIR_OWN))
def test_a_callback_has_its_effect_or_is_refused_by_name(name, said):
    if name in REFUSED:
        with pytest.raises(UsageError, match=type(callback := REFUSED[name]()).__name__):
            short(callback)
        assert not Path("run").exists()
    else:
        EFFECTS[name](getattr(callbacks, name), said)


def test_tracked_metrics_are_those_of_the_averaged_weights():
    settings = {"trainer.callbacks": [callbacks.WeightAveraging()], "evaluate.standard.track": ["error"]}
    last = {each.name: each.value for each in fit("tiny.yaml", SHORT | settings).curves()}
    assert last["tracked/standard/error"] == pytest.approx(last["validation/error"], rel=1e-6)


def test_a_run_that_was_stopped_early_is_finished_and_never_trains_on():
    def stopping():
        return callbacks.EarlyStopping("validation/error", min_delta=1e9, patience=1)

    run = short(stopping(), max_steps=8, val_check_interval=1, min_steps=4)
    assert run.step == 4 and RunFolder("run").state() == "finished"
    assert RunFolder("run").read_record()["reason"] == "A callback ended training at step 4."
    for killed_at in (4, 3, 1):  # While it evaluates, while only min_steps keeps it going, and before the decision.
        kill_at(killed_at)
        again = short(stopping(), max_steps=8, val_check_interval=1, min_steps=4)
        assert (again.step, again.results) == (4, run.results)
    Path("run/results.csv").unlink()
    assert short(max_steps=8).step == 4
    with pytest.raises(UsageError, match="init_from"):
        short(stopping(), max_steps=9)


def test_a_new_patience_acts_on_a_resume():
    short(callbacks.EarlyStopping("validation/error", min_delta=1e9, patience=9), val_check_interval=1)
    kill_at(2)
    assert short(callbacks.EarlyStopping("validation/error", min_delta=1e9, patience=2), val_check_interval=1).step == 3


@pytest.mark.parametrize(
    ("arguments", "state", "cause"),
    [
        ({"monitor": "validation/error", "divergence_threshold": 0.0}, "diverged", "Divergence threshold"),
        ({"monitor": "validation/eror"}, "failed", "Did you mean 'validation/error'"),
    ],
)
def test_early_stopping_for_a_fault_is_no_success(arguments, state, cause):
    with pytest.raises(RunFailed, match=cause):
        short(callbacks.EarlyStopping(**arguments))
    assert RunFolder("run").state() == state and cause in RunFolder("run").read_record()["reason"]


def from_csv():
    (folder,) = Path("logs").glob("*/*")
    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    return yaml.safe_load((folder / "hparams.yaml").read_text()), float(rows[-1]["final/standard/error"])


def from_tensorboard():
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    (folder,) = Path("logs").glob("*/*")
    log = EventAccumulator(str(folder)).Reload()
    start = HParamsPluginData.FromString(log.PluginTagToContent("hparams")["_hparams_/session_start_info"])
    settings = {key: value.number_value for key, value in start.session_start_info.hparams.items()}
    return settings, log.Scalars("final/standard/error")[-1].value


READERS = {"CSVLogger": from_csv, "TensorBoardLogger": from_tensorboard}
SERVICES = {"CometLogger": "comet_ml", "LitLogger": "litlogger", "MLFlowLogger": "mlflow", "NeptuneLogger": "neptune"}


@pytest.mark.parametrize("name", sorted(set(loggers.__all__) - {"Logger", "WandbLogger"}))  # W&B has its own test.
def test_a_logger_gets_the_settings_and_the_results_or_names_its_missing_package(icl, name):
    line = ["fit", "--recipe=tiny.yaml", "--out=run", "--trainer.max_steps=2", f"--trainer.logger={name}"]
    if name in READERS:
        icl(*line, "--trainer.logger.save_dir=logs")
        settings, error = READERS[name]()
        assert settings["model.width"] == 16 and error == pytest.approx(load_run("run").results[6].value)
    elif find_spec(SERVICES[name]):
        pytest.skip("it would contact its service")
    else:
        message = icl(*line, status=2).err
        assert SERVICES[name][:5] in message.lower() and message.count("\n") <= 2
        icl(*line[:-1])


TWO_FITS = """
import json, icl_lightning as icl, wandb
from lightning.pytorch.loggers import WandbLogger

def fit(seed, logger):
    return icl.fit("tiny.yaml", {"seed": seed, "trainer.max_steps": 2, "trainer.logger": logger})

found, finish = [], wandb.Run.finish
def note(run, exit_code):
    found.append([run.id, run.config["seed"], run.summary["final/standard/error"], exit_code])
    finish(run, exit_code)
wandb.Run.finish = note
errors = [fit(seed, logger := WandbLogger()).results[6].value for seed in (1, 2)]
wandb.Run.finish = finish
try:
    fit(3, logger)
except icl.UsageError as error:
    reused = str(error)
with wandb.init() as own:
    fit(4, WandbLogger())
    assert wandb.run is own
open("found.json", "w").write(json.dumps([found, errors, reused]))
"""


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("wandb"), reason="needs wandb")
def test_two_fits_in_one_process_are_two_wandb_runs(tmp_path):
    Path("two.py").write_text(TWO_FITS)
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "OTEL_SDK_DISABLED": "true"}
    offline |= {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    assert "Traceback" not in python("two.py", env=ONE_THREAD | offline)
    (first, second), errors, reused = json.loads(Path("found.json").read_text())
    assert first[0] != second[0] and [first[1:], second[1:]] == [[1, errors[0], 0], [2, errors[1], 0]]
    assert "WandbLogger cannot start" in reused and len(list(Path("wandb").glob("offline-run-*"))) == 3


REFUSED_KEYS = {
    "barebones": True,
    "check_val_every_n_epoch": 1,
    "enable_autolog_hparams": False,
    "enable_checkpointing": False,
    "fast_dev_run": True,
    "inference_mode": True,
    "limit_predict_batches": 1,
    "limit_test_batches": 1,
    "limit_train_batches": 2,
    "max_epochs": 3,
    "min_epochs": 3,
    "model_registry": "mine",
    "overfit_batches": 1,
    "plugins": [TorchCheckpointIO()],
    "reload_dataloaders_every_n_epochs": 1,
    "strategy": "ddp_spawn",
    "use_distributed_sampler": False,
    "val_check_interval": 0.5,
}
# Lightning applies these by itself, and `fit` passes them on.
PASSED_ON = {"accelerator", "devices", "num_nodes", "precision", "logger", "callbacks", "max_steps", "min_steps"}
PASSED_ON |= {"max_time", "limit_val_batches", "num_sanity_val_steps", "log_every_n_steps", "enable_progress_bar"}
PASSED_ON |= {"enable_model_summary", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"}
PASSED_ON |= {"deterministic", "benchmark", "profiler", "detect_anomaly", "sync_batchnorm", "default_root_dir"}


@pytest.mark.parametrize("key", sorted(inspect.signature(Trainer).parameters.keys() - PASSED_ON))
def test_a_trainer_key_that_cannot_act_is_refused_by_name(key):
    with pytest.raises(UsageError, match=f"trainer.{key}"):
        short(**{key: REFUSED_KEYS[key]})
    assert not Path("run").exists()


def test_keys_that_have_defaults_of_ours_act(said):
    seen = []
    note = callbacks.LambdaCallback(on_validation_batch_end=lambda trainer, *_: seen.append(trainer.global_step))
    keys = {"num_sanity_val_steps": 1, "enable_model_summary": True, "enable_checkpointing": True, "logger": False}
    keys |= {"profiler": "simple", "default_root_dir": "root", "enable_progress_bar": False, "precision": None}
    run = short(note, **keys, plugins=[MixedPrecision("bf16-mixed", "cpu")])
    output = said()
    assert seen == [0, 2, 4] and list(Path("root/checkpoints").glob("*.ckpt")) and not run.curves()
    assert "Profiler Report" in output and "read_out" in output and "bf16-mixed" in output and "step 2/4" not in output


def test_a_time_limit_leaves_no_trace_in_the_run():
    class Instant(callbacks.Timer):
        """It runs out in the third step."""

        def on_train_batch_start(self, trainer, *_):
            self.time_elapsed = lambda *_: 2.0 * (trainer.global_step == 3)

    def patient():
        return callbacks.EarlyStopping("validation/error", min_delta=1e9, patience=2)

    short(patient(), max_steps=8)
    Path("run").rename("unbroken")
    with pytest.raises(RunFailed, match="time limit stopped the run at step 3"):
        short(patient(), Instant("00:00:00:01"), max_steps=8)
    assert short(patient(), max_steps=8).step == 6
    assert_same_weights("run", "unbroken")
