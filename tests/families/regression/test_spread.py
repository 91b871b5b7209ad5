"""Predictions with a spread, against scipy and scikit-learn."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import DotProduct, WhiteKernel
from torch.testing import assert_close

import icl_lightning as icl
from icl_lightning import load_run
from icl_lightning.run.sweeps.compare import Chance

SETTINGS = {"dims": 3, "points": 8, "noise": 0.4, "weight_scale": 2}
TASK = icl.FunctionTask(**SETTINGS, loss=icl.GaussianLoss())


def by_metric(rows):
    return {(row.predictor, row.metric, row.x): row.value for row in rows}


def test_the_metrics_are_those_of_a_normal_distribution():
    batch, predictions = TASK.batch("test", 0), torch.randn(128, 8, 2)
    found = by_metric(icl.evaluate(TASK, {"any": lambda _: predictions}, examples=128))
    targets, (mean, log_variance) = batch.targets[..., 0].numpy(), predictions.double().numpy().transpose(2, 0, 1)
    normal = norm(mean, np.exp(log_variance / 2))
    low, high = normal.interval(0.9)
    assert found["any", "nll", 5] == pytest.approx(-normal.logpdf(targets)[:, 5].mean(), rel=1e-5)
    assert found["any", "coverage", None] == pytest.approx(((low <= targets) & (targets <= high)).mean())
    assert found["any", "error", 5] == pytest.approx(((mean - targets)[:, 5] ** 2).mean() / 12, rel=1e-5)


@pytest.mark.parametrize("queries", [None, icl.OrthantExamples()])
def test_the_bayes_predictor_is_a_gaussian_process_with_a_linear_kernel(queries):
    batch = icl.FunctionTask(**SETTINGS, queries=queries).batch("test", 0).select(slice(1))
    (found,), inputs = icl.LinearBayes().fit(TASK)(batch), batch.inputs[0].double().numpy()
    asked = inputs if queries is None else batch.queries[0].double().numpy()
    for seen in range(8):
        process = GaussianProcessRegressor(4 * DotProduct(0, "fixed") + WhiteKernel(0.16), optimizer=None)
        if seen:
            process.fit(inputs[:seen, :-1], inputs[1 : seen + 1, -1])
        mean, deviation = process.predict(asked[seen : seen + 1, :-1], return_std=True)
        assert [found[seen, 0].item(), (found[seen, 1] / 2).exp().item()] == pytest.approx(
            [mean.item(), deviation.item()], rel=1e-4
        )


def test_the_bayes_predictor_covers_nine_in_ten_and_point_solvers_get_only_an_error():
    solvers = {"bayes": icl.LinearBayes().fit(TASK), "ridge": icl.Ridge(0.04), "chance": Chance(TASK, 128)}
    found = by_metric(icl.evaluate(TASK, solvers))
    assert found["bayes", "coverage", None] == pytest.approx(0.9, abs=0.01)
    assert found["bayes", "error", 7] == pytest.approx(found["ridge", "error", 7], rel=1e-4)
    assert {metric for predictor, metric, _ in found if predictor != "bayes"} == {"error"}
    icl.check_no_leak(solvers["bayes"], TASK)
    plain, batch = icl.FunctionTask(**SETTINGS), TASK.batch("test", 0)
    assert_close(icl.LinearBayes().fit(plain)(batch), solvers["ridge"](batch), atol=1e-4, rtol=1e-4)


class Quartiles(icl.Loss):
    outputs, point = 3, 1

    def __call__(self, predictions, targets):
        misses, levels = targets - predictions, torch.tensor([0.25, 0.5, 0.75])
        return torch.maximum(levels * misses, (levels - 1) * misses).mean(dim=-1)


def test_a_loss_of_ones_own_says_which_output_is_the_point_prediction():
    task = icl.FunctionTask(**SETTINGS, loss=Quartiles(), batch_size=4)
    found = by_metric(icl.evaluate(task, {"any": lambda batch: batch.targets + torch.tensor([-1, 0, 1])}, examples=4))
    assert found["any", "error", 3] == 0 and found["any", "loss", 3] == pytest.approx(0.5 / 3)
    model, clean, corrupt = (
        icl.Transformer(task.spec, layers=1, width=8),
        task.batch("train", 0),
        task.batch("train", 1),
    )
    moved = icl.patch_heads(model, corrupt, icl.capture(model, clean), {"0.heads": (torch.arange(4) == 2).expand(4, 4)})
    before, after = ((median - clean.targets[:, -1, 0]).square() for median in (model(corrupt)[:, -1, 1], moved[:, 1]))
    assert_close(icl.indirect_effects(model, clean, corrupt)["0.heads"][:, 2], before - after, atol=1e-4, rtol=1e-3)


def test_what_has_no_spread_or_no_exact_posterior_is_refused():
    for task in (icl.FunctionTask(), icl.FunctionTask(noise=1, functions=icl.SparseLinearFunctions()), icl.CopyTask()):
        with pytest.raises(icl.UsageError, match="LinearFunctions with noise"):
            icl.LinearBayes().fit(task)
    batch = TASK.batch("train", 0)
    with pytest.raises(icl.UsageError, match="a mean and a log-variance"):
        icl.Transformer(TASK.spec).loss(batch.targets, batch)


def test_a_run_with_a_spread_is_exported_and_analysed_by_its_means(icl):
    small = ["--trainer.max_steps=2", "--data.points=6", "--evaluate.standard.examples=4", "--expect=[]"]
    assert "coverage" in icl("fit", "--recipe=regression/spread", "--out=run", *small).out
    icl("export", "predictions", "run", "--out=predictions.csv")
    run = load_run("run")
    means = run.model(run.task.batch("test", 0))[:4, :, 0].flatten().tolist()
    exported = [float(line["model"]) for line in csv.DictReader(Path("predictions.csv").read_text().splitlines())]
    assert exported == pytest.approx(means, abs=1e-5)
    icl("analyze", "algorithm", "run", "--examples=8")
    icl("analyze", "gradient", "run", "--examples=8")
    icl("analyze", "ray", "run")
