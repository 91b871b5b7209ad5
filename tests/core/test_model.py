"""Losses, and Lightning's habits on a model of ours."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import Echo, plain_trainer
from lightning import seed_everything
from torch.testing import assert_close

import icl_lightning as icl

TASK = icl.FunctionTask(dims=2, points=5, batch_size=8, validation_examples=8)
SMALL = {"layers": 1, "width": 8, "heads": 2}


class AbsoluteError(icl.Loss):
    def __call__(self, predictions, targets):
        return (predictions - targets).abs().mean(dim=-1)


class RobustTask(icl.FunctionTask):
    @property
    def spec(self):
        return replace(super().spec, loss=AbsoluteError())


def small(architecture=icl.Transformer, task=TASK):
    torch.manual_seed(0)
    return architecture(task.spec, **SMALL)


def test_a_task_brings_its_own_loss_and_reports_it():
    task = RobustTask(score_from=4)
    model, batch = small(task=task), task.batch("test", 0)
    spoiled = batch._replace(targets=batch.targets.where(batch.scored[..., None], torch.nan))
    assert_close(model.training_step(spoiled), F.l1_loss(model(batch)[:, 4:], batch.targets[:, 4:]))
    rows = {(row.metric, row.x): row.value for row in icl.evaluate(task, {"model": model}, examples=128)}
    assert rows["loss", 10] == pytest.approx(F.l1_loss(model(batch)[:, 10], batch.targets[:, 10]).item())
    assert task.spec == task.spec


@pytest.mark.parametrize("loss", ["huber", "Cross_Entropy", F.l1_loss, AbsoluteError, None])
def test_an_unknown_loss_is_refused_when_the_model_is_built(loss):
    with pytest.raises(icl.UsageError, match="Unknown loss"):
        icl.Transformer(replace(TASK.spec, loss=loss))


def test_a_loss_that_is_not_by_position_is_refused():
    class Mean(icl.Loss):
        __call__ = staticmethod(F.l1_loss)

    with pytest.raises(icl.UsageError, match=r"must return \(example, position\)"):
        icl.Transformer(replace(TASK.spec, loss=Mean())).training_step(TASK.batch("train", 0))


def test_a_model_adds_a_term_in_training():
    class Shrunk(icl.Transformer):
        def extra_loss(self, batch):
            return self.read_out.weight.square().sum()

    batch = TASK.batch("train", 0)
    added = small(Shrunk).training_step(batch) - small().training_step(batch)
    assert_close(added, small().read_out.weight.square().sum())


@pytest.mark.parametrize(
    "step",
    [
        lambda self, batch, batch_idx: F.mse_loss(self(batch), batch.targets),
        lambda self, batch: {"loss": F.mse_loss(self(batch), batch.targets)},
        lambda self, batch, batch_idx: icl.Transformer.training_step(self, batch, batch_idx),
    ],
)
def test_a_training_step_of_ones_own_trains_and_is_logged_as_ours_is(step):
    found = []
    for model in (small(), small(type("Own", (icl.Transformer,), {"training_step": step}))):
        trainer = plain_trainer(max_steps=3, accumulate_grad_batches=2)
        trainer.fit(model, TASK)
        found.append((model.state_dict(), trainer.callback_metrics["train/loss"]))
    assert_close(*found, atol=1e-4, rtol=1e-4)


def test_the_logged_loss_is_the_whole_batchs_under_accumulation():
    trainer = plain_trainer(max_steps=1, accumulate_grad_batches=2)
    trainer.fit(small(), TASK)
    assert_close(trainer.callback_metrics["train/loss"], small().training_step(TASK.batch("train", 0)))


def test_optimisers_and_validation_of_ones_own_are_left_alone():
    class Own(icl.Transformer):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def validation_step(self, batch, batch_idx):
            pass

    model, expected = small(Own), small()
    plain_trainer(max_steps=1, val_check_interval=1).fit(model, TASK)
    expected.training_step(TASK.batch("train", 0)).backward()
    assert_close(model.read_out.bias, expected.read_out.bias - 0.1 * expected.read_out.bias.grad)


@pytest.mark.parametrize("task", [Echo(), icl.CopyTask(length=1, format="next_token")])
def test_a_trainer_tests_and_predicts_on_the_test_split(task):
    model, batches = small(task=task), list(task.held_out("test", 1280))
    (metrics,) = plain_trainer().test(model, task, verbose=False)
    logits, targets = (
        torch.cat([get(batch)[batch.scored] for batch in batches]) for get in (model, lambda batch: batch.targets)
    )
    assert metrics["test/loss"] == pytest.approx(F.cross_entropy(logits, targets).item(), rel=1e-4)
    predictions = plain_trainer().predict(model, task)
    *_, headline = icl.evaluate(task, {"model": model})
    assert metrics[f"test/{headline.metric}"] == pytest.approx(headline.value)
    if not task.spec.autoregressive:
        assert_close(predictions[3], model(batches[3]))


def test_a_task_without_a_seed_takes_that_of_seed_everything(monkeypatch):
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")  # So that what seed_everything sets is undone afterwards.
        monkeypatch.delenv(name)

    def first(task, split="train"):
        return task.batch(split, 0).inputs

    made_before, made_under = icl.FunctionTask(), []
    assert torch.equal(first(made_before), first(icl.FunctionTask(seed=0)))
    for seed in (1, 2):
        seed_everything(seed)
        made_under.append(icl.FunctionTask())
        assert torch.equal(first(made_before), first(icl.FunctionTask(seed=seed)))
    assert [task.seed for task in (*made_under, icl.FunctionTask(seed=0))] == [1, 2, 0]
    assert torch.equal(first(made_under[0], "test"), first(made_under[1], "test"))
