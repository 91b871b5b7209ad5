"""Every callback and tuner that Lightning ships, on a stock Trainer: each has its effect, or is refused."""

import csv
import inspect
import sys
from pathlib import Path

import pytest
import torch
from helpers import plain_trainer
from lightning.pytorch import callbacks, loggers
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close
from torch.utils.data import DataLoader

import icl_lightning as icl

STEPS = 6
SMALL = {"layers": 1, "width": 8, "heads": 2}
EFFECTS = {}
REFUSED = {
    "StochasticWeightAveraging": {"swa_lrs": 0.01, "swa_epoch_start": 1},
    "GradientAccumulationScheduler": {"scheduling": {0: 2}},
    "BackboneFinetuning": {},
    "EarlyStopping": {"monitor": "validation/error"},  # Without val_check_interval.
    "ModelCheckpoint": {"every_n_epochs": 2},
}


def pair(**settings):
    task = icl.FunctionTask(dims=2, points=4, batch_size=8, validation_examples=8, seed=0)
    torch.manual_seed(0)
    return icl.Transformer(task.spec, **SMALL, **settings), task


def train(*used, model=None, ckpt_path=None, **arguments):
    fresh, task = pair()
    trainer = plain_trainer(**{"max_steps": STEPS, "callbacks": list(used), **arguments})
    trainer.fit(model or fresh, task, ckpt_path=ckpt_path)
    return trainer


def logged(callback, **arguments):
    train(callback, logger=loggers.CSVLogger("logs", version=0), log_every_n_steps=1, **arguments)
    with Path("logs/lightning_logs/version_0/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    return {name: [float(row[name]) for row in rows if row[name]] for name in rows[0]}


def weights_of(trainer):
    return {name: each.clone() for name, each in trainer.lightning_module.state_dict().items()}


@pytest.fixture
def rates():
    """The rates of each optimiser step, by parameter group."""
    used = []
    with register_optimizer_step_post_hook(lambda each, *_: used.append([group["lr"] for group in each.param_groups])):
        yield used


def effect_of(*names):
    def register(test):
        EFFECTS.update(dict.fromkeys(names, test))
        return test

    return register


def test_no_callback_is_left_out():
    shipped = {name for name in callbacks.__all__ if inspect.isclass(getattr(callbacks, name))}
    assert shipped - {"Callback", "Checkpoint", "ProgressBar"} == EFFECTS.keys() | REFUSED.keys()


@pytest.mark.parametrize("name", REFUSED)
def test_what_needs_epochs_is_refused_before_training(name, rates):
    with pytest.raises(icl.UsageError, match=f"{name}.*no epochs"):
        train(getattr(callbacks, name)(**REFUSED[name]), enable_checkpointing=True)
    assert not rates


@pytest.mark.parametrize(
    "setting",
    [
        {"max_steps": -1, "max_epochs": 2},
        {"max_epochs": 2},
        {"min_epochs": 1},
        {"min_steps": 2},
        {"limit_train_batches": 1},
        {"overfit_batches": 1},
        {"check_val_every_n_epoch": 2},
        {"reload_dataloaders_every_n_epochs": 1},
    ],
    ids=str,
)
def test_a_setting_in_epochs_is_refused_by_name(setting):
    with pytest.raises(icl.UsageError, match=next(iter(setting))):
        train(**setting)


def test_a_loader_of_ones_own_has_epochs_and_the_rate_decays_over_them(rates):
    model, task = pair(optimizer=icl.AdamW(lr=1), schedule=icl.RateSchedule(warmup_steps=0))
    loader = DataLoader([task.batch("train", step) for step in range(2)], batch_size=None)
    plain_trainer(max_epochs=2).fit(model, loader)
    assert [each[0] for each in rates] == [1, 0.75, 0.5, 0.25]


def test_a_quick_trial_runs():
    assert train(fast_dev_run=2).global_step == 2


@effect_of("EarlyStopping")
def test_early_stopping_watches_a_metric_of_the_task():
    stopping = callbacks.EarlyStopping("validation/error", min_delta=100, patience=1)
    assert train(stopping, val_check_interval=2).global_step == 4


@effect_of("ModelCheckpoint")
def test_the_best_checkpoint_has_the_lowest_error_and_resumes_exactly():
    saver = callbacks.ModelCheckpoint("saved", monitor="validation/error", save_top_k=-1)
    whole = train(saver, val_check_interval=2, enable_checkpointing=True)
    model, task = icl.Transformer.load_from_checkpoint(saver.best_model_path), pair()[1]
    batch = next(task.held_out("validation", 8))
    error = task.score(model(batch), batch)["error"]
    assert saver.best_model_score == min(saver.best_k_models.values()) and len(saver.best_k_models) == 3
    assert_close(saver.best_model_score, error.values[error.x == 3].mean().detach())
    assert_close(weights_of(train(ckpt_path=min(saver.best_k_models))), weights_of(whole), atol=0, rtol=0)


@effect_of("OnExceptionCheckpoint", "LambdaCallback")
def test_a_run_that_fails_is_saved_and_resumes_exactly():
    failing = callbacks.LambdaCallback(on_train_batch_start=lambda trainer, *_: 1 / (3 - trainer.global_step))
    with pytest.raises(ZeroDivisionError):
        train(callbacks.OnExceptionCheckpoint("saved"), failing, enable_checkpointing=True)
    assert_close(weights_of(train(ckpt_path="saved/on_exception.ckpt")), weights_of(train()), atol=0, rtol=0)


@effect_of("LearningRateMonitor")
def test_the_rates_that_are_logged_are_those_that_were_used(rates):
    found = logged(callbacks.LearningRateMonitor("step"))
    assert found["lr-MuonAdamW/pg1"] == found["train/rate"] == [each[0] for each in rates]
    assert found["lr-MuonAdamW/pg2"] == [each[1] for each in rates] and len(rates) == STEPS


def test_lr_find_uses_the_rates_that_it_reports_and_restores_the_weights(rates):
    model, task = pair(optimizer=icl.AdamW())
    trainer = plain_trainer(max_steps=STEPS, log_every_n_steps=1)
    found = Tuner(trainer).lr_find(model, datamodule=task, max_lr=1e30, num_training=15, update_attr=False)
    reported = found.results["lr"]
    assert [each[0] for each in rates] == pytest.approx(reported[: len(rates)], rel=1e-6) and max(reported) > 1
    trainer.fit(model, task)
    assert_close(weights_of(trainer), weights_of(train(model=pair(optimizer=icl.AdamW())[0])), atol=0, rtol=0)


@effect_of("LearningRateFinder")
@pytest.mark.parametrize("as_callback", [False, True])
def test_the_rate_that_is_found_becomes_the_peak(as_callback, rates):
    model, task = pair(schedule=icl.RateSchedule(warmup_steps=0))
    finder = callbacks.LearningRateFinder(num_training_steps=20, early_stop_threshold=None)
    trainer = plain_trainer(max_steps=4, callbacks=[finder] if as_callback else [])
    if not as_callback:
        Tuner(trainer).lr_find(model, datamodule=task, num_training=20, early_stop_threshold=None)
    trainer.fit(model, task)
    assert len(rates) == 24
    assert rates[20:] == [[model.learning_rate * share] * 2 for share in (1, 0.75, 0.5, 0.25)]


@effect_of("BatchSizeFinder")
@pytest.mark.parametrize("as_callback", [False, True])
def test_the_batch_size_that_is_found_is_used(as_callback):
    (model, task), sizes = pair(), []
    note = callbacks.LambdaCallback(on_train_batch_start=lambda _, __, batch, ___: sizes.append(len(batch.inputs)))
    search = {"init_val": 4, "max_trials": 2, "steps_per_trial": 1}
    trainer = plain_trainer(max_steps=3, callbacks=[note, *[callbacks.BatchSizeFinder(**search)] * as_callback])
    if not as_callback:
        Tuner(trainer).scale_batch_size(model, datamodule=task, **search)
    trainer.fit(model, task)
    assert sizes == [task.batch_size] * 3 and task.batch_size in (8, 16)


@effect_of("WeightAveraging", "EMAWeightAveraging")
@pytest.mark.parametrize("name", ["WeightAveraging", "EMAWeightAveraging"])
def test_the_model_ends_with_the_average_of_its_weights(name):
    seen = []
    note = callbacks.LambdaCallback(on_train_batch_end=lambda _, model, *__: seen.append(model.read_out.bias.item()))
    plain = name == "WeightAveraging"
    model = train(getattr(callbacks, name)(**{} if plain else {"decay": 0.5}), note).lightning_module
    shares = [1 / 6] * 6 if plain else [1 / 32, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2]
    assert model.read_out.bias.item() == pytest.approx(float(torch.tensor(seen) @ torch.tensor(shares)), rel=1e-5)


@effect_of("ModelPruning")
def test_pruning_acts_when_the_one_epoch_ends():
    model = train(callbacks.ModelPruning("l1_unstructured", amount=0.5, parameter_names=["weight"])).lightning_module
    pruned = torch.cat([each.flatten() for name, each in model.named_parameters() if name.endswith("weight")])
    assert (pruned == 0).float().mean() == pytest.approx(0.5, abs=0.01)


@effect_of("BaseFinetuning")
def test_what_is_frozen_stays_as_it_was():
    class Frozen(callbacks.BaseFinetuning):
        def freeze_before_training(self, model):
            self.freeze(model.backbone)

        def finetune_function(self, model, epoch, optimizer):
            pass

    before, after = pair()[0].state_dict(), weights_of(train(Frozen()))
    assert all(torch.equal(after[name], before[name]) == name.startswith("backbone") for name in before)


@effect_of("BasePredictionWriter")
def test_predictions_are_written():
    class Writer(callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, model, prediction, *_):
            written.append(prediction)

    written, (model, task) = [], pair()
    plain_trainer(callbacks=[Writer()], limit_predict_batches=2).predict(model, task)
    assert_close(written, [model(task.batch("test", index)) for index in range(2)])


@effect_of("DeviceStatsMonitor", "ThroughputMonitor")
@pytest.mark.parametrize("name", ["DeviceStatsMonitor", "ThroughputMonitor"])
def test_the_monitors_log(name):
    if name == "DeviceStatsMonitor":
        assert any("cpu_percent" in key for key in logged(callbacks.DeviceStatsMonitor(cpu_stats=True)))
    else:
        found = logged(callbacks.ThroughputMonitor(lambda batch: len(batch.inputs)))
        assert found["train/samples"][:STEPS] == [8 * step for step in range(1, STEPS + 1)]


@effect_of("ModelSummary", "RichModelSummary", "TQDMProgressBar", "RichProgressBar")
@pytest.mark.parametrize("name", ["ModelSummary", "RichModelSummary", "TQDMProgressBar", "RichProgressBar"])
def test_summaries_and_bars_print(name, capsys, caplog):
    with caplog.at_level("INFO", "lightning.pytorch"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.modules["lightning.pytorch"]._logger, "propagate", True)
        train(getattr(callbacks, name)(), enable_progress_bar="Bar" in name)
    assert ("6/6" if "Bar" in name else "read_out") in "".join(capsys.readouterr()) + caplog.text


@effect_of("Timer")
def test_a_timer_stops_the_run():
    assert train(callbacks.Timer({"seconds": 0})).global_step <= 1


@effect_of("SpikeDetection")
def test_a_spike_is_detected():
    class Spiking(icl.Transformer):
        def training_loss(self, batch, step):
            return super().training_loss(batch, step) + 1000 * (step == 4)

    with pytest.raises(Exception, match="spike detected in batch 4"):
        train(callbacks.SpikeDetection(atol=100, window=2), model=Spiking(pair()[1].spec, **SMALL))


def test_a_stock_cli_trains_with_its_seed_and_repeats_a_run_from_its_config(monkeypatch):
    class Cli(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.link_arguments("data.spec", "model.spec", apply_on="instantiate")

    def run(*arguments):
        return Cli(icl.LoopedTransformer, icl.CopyTask, args=["fit", *arguments])

    monkeypatch.setattr(sys, "argv", ["cli"])
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")  # So that what the CLI sets is undone afterwards.
    settings = ["--model.layers=1", "--model.width=8", "--model.halting=LearnedHalting", "--data.length=3"]
    first = run("--seed_everything=5", "--trainer.max_steps=2", "--trainer.accelerator=cpu", *settings)
    again = run("--config=lightning_logs/version_0/config.yaml")
    assert first.datamodule.seed == 5
    assert_close(again.model.state_dict(), first.model.state_dict(), atol=0, rtol=0)
    stored = icl.LoopedTransformer.load_from_checkpoint(first.trainer.checkpoint_callback.best_model_path)
    assert_close(stored.state_dict(), first.model.state_dict())
