from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import run_of
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from torch import nn

import icl_lightning as icl
from icl_lightning import Averaging, load_run
from icl_lightning.families.regression import analyses
from icl_lightning.report.results_file import read_results

TASK = icl.FunctionTask(dims=3, points=7)


def test_least_squares_is_aligned_with_the_true_weights_only_from_d_examples():
    def cosines(solver, metric):
        return [row.value for row in analyses.gradient(run_of(solver, TASK), examples=512).rows if row.metric == metric]

    assert cosines(icl.LeastSquares(), "alignment") == pytest.approx([1] * 6, abs=1e-3)
    # A random direction in 3 dimensions has the mean cosines 1/2 with a line, and pi/4 with a plane.
    assert cosines(icl.LeastSquares(), "true_alignment") == pytest.approx([0.5, np.pi / 4, 1, 1, 1, 1], abs=0.04)
    first, *later = cosines(icl.Averaging(), "alignment")
    assert first == pytest.approx(1) and max(later) < 0.95


def test_least_squares_is_aligned_with_its_own_weights_on_noisy_prompts_from_a_subspace():
    task = icl.FunctionTask(dims=4, points=7, noise=1, inputs=icl.SubspaceInputs())
    rows = analyses.gradient(run_of(icl.LeastSquares(), task), examples=32).rows
    assert [row.value for row in rows if row.metric == "alignment"] == pytest.approx([1] * 6, abs=1e-3)


def test_along_a_ray_a_linear_solver_is_a_line_and_least_squares_the_true_one():
    def line(predictor):
        ours = (
            row
            for row in analyses.ray(run_of(icl.Averaging(), TASK)).rows
            if row.evaluation == "prompt 2 after 6 examples"
        )
        return np.array([row.value for row in ours if row.predictor == predictor])

    np.testing.assert_allclose(line("least_squares"), line("true_function"), atol=1e-3)
    np.testing.assert_allclose(line("model"), np.arange(-5, 6) * line("model")[6], atol=1e-4)
    assert abs(line("model")[6] - line("true_function")[6]) > 0.01


@pytest.mark.parametrize(
    ("model", "nearest"),
    [(icl.Ridge(1.2), "ridge_1"), (icl.GradientDescent(5), "gradient_descent_4"), (icl.Averaging(), "averaging")],
)
def test_the_ranking_finds_the_solver_behind_a_predictor(model, nearest):
    assert (
        analyses._rank_solvers(model, TASK, TASK.held_out("test", 64), analyses.CANDIDATES, "standard")[0].predictor
        == nearest
    )


def test_layers_that_hold_newtons_iterates_are_matched_to_them():
    model = icl.Transformer(TASK.spec, layers=2, width=4, heads=1)
    seen = []
    model.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    for block, steps in zip(model.backbone.blocks, (5, 9), strict=True):
        block.forward = lambda *_, steps=steps, **__: nn.functional.pad(icl.NewtonIteration(steps)(seen[-1]), (0, 3))
    rows = analyses._match_layers(model, TASK, TASK.held_out("test", 512), 512)
    found = {(row.predictor, row.metric, row.x): row.value for row in rows}
    assert [found["newton", "steps", layer] for layer in (1, 2)] == [5, 9]
    assert found["newton", "gap", 1] < found["gradient_descent", "gap", 1]
    assert found["probe", "error", 2] < found["probe", "error", 1]


def test_a_users_table_with_offsets_odd_scales_and_fewer_features_gets_the_least_squares_fit():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(3000, 3)) * [1e-4, 1e5, 0] + [5, 1e7, 0.1]
    labels = table @ [2e4, -3e-5, 0] + 7 + rng.normal(size=3000)
    task = icl.FunctionTask(dims=5, points=11)
    predicted = icl.predict_rows(icl.LeastSquares(), task, table[:10].tolist(), labels[:10], table[10:])
    scaled = table[:, :2] * [1e4, 1e-5]
    np.testing.assert_allclose(
        predicted, LinearRegression().fit(scaled[:10], labels[:10]).predict(scaled[10:]), atol=0.01
    )


def test_a_long_table_is_averaged_over_contexts_that_hold_each_row_equally_often():
    rng = np.random.default_rng(0)
    table, labels = rng.normal(size=(24, 3)), rng.normal(size=24)
    mean_label = icl.NearestNeighbours(6)  # A context holds 6 rows.
    for contexts in (4, 32):
        predicted = icl.predict_rows(mean_label, TASK, table, labels, table[:2], standardise=False, contexts=contexts)
        assert predicted.tolist() == pytest.approx([labels.mean()] * 2, abs=1e-6)
    one, other, again = (
        icl.predict_rows(mean_label, TASK, table, labels, table[:1], contexts=1, seed=seed) for seed in (0, 1, 0)
    )
    assert one == again != other


def test_more_contexts_bring_a_long_tables_predictions_nearer_to_the_fit_on_all_rows():
    features, labels = load_diabetes(return_X_y=True)
    task, whole = icl.FunctionTask(dims=20, points=41), LinearRegression().fit(features[8:], labels[8:])
    arguments = icl.LeastSquares(), task, features[8:], labels[8:], features[:8]
    one, many = (icl.predict_rows(*arguments, contexts=n).numpy() - whole.predict(features[:8]) for n in (1, 64))
    assert many.std() < 0.1 * labels.std() < one.std()


def test_without_standardising_a_table_is_a_prompt():
    model, batch = icl.Transformer(TASK.spec, layers=1), TASK.batch("test", 0)
    xs, ys = batch.inputs[0, :, :-1], batch.targets[0, :, 0]
    predicted = icl.predict_rows(model, TASK, xs[:4], ys[:4], xs[4:5], standardise=False)
    torch.testing.assert_close(predicted.float(), model(batch)[0, 4])


@pytest.mark.parametrize(
    ("features", "labels", "queries", "cause"),
    [
        ([[1, 2]], [1, 2], [[1, 2]], "shapes must be"),
        ([[1] * 4], [1], [[1] * 4], "at most 3 features"),
        ([[1], [None]], [1, 2], [[1]], r"features has a missing .* \[1, 0\]"),
        ([["tall"]], [1], [[1]], "numbers only"),
        ([[1]], [1], [1], "queries must have 2 axes"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(features, labels, queries, cause):
    with pytest.raises(icl.UsageError, match=cause):
        icl.predict_rows(icl.LeastSquares(), TASK, features, labels, queries)


def test_every_shift_lands_in_one_figure(icl, tiny_run):
    icl("eval", tiny_run, "--evaluate.standard.shifts=all", "--evaluate.standard.examples=400", "--out=shifts")
    errors = {
        (row.evaluation, row.x): row.value
        for row in read_results(Path("shifts/results.csv"))
        if row.predictor != "model"
    }
    assert len({evaluation for evaluation, _ in errors}) == 15
    assert errors["repeated_query", 1] < 1e-6 and errors["subspace", 1] < 1e-6 and errors["inputs_thrice", 6] < 1e-6
    assert errors["orthogonal_query", 2] == pytest.approx(1, abs=0.25) and errors["noise", 3] > 2 * errors["noise", 6]
    assert {path.name for path in Path("shifts/figures").glob("*.png")} == {"standard-error.png", "error-panels.png"}
    assert "'skewed'" in icl("eval", tiny_run, "--evaluate.standard.shifts=[skew]", status=2).err


def test_the_commands_that_analyse_regression(icl, tiny_run):
    assert "true_function" in icl("analyze", "ray", tiny_run, "--out=ray").out
    printed = icl("analyze", "algorithm", tiny_run, "--examples=16", "--out=algorithm").out
    assert all(word in printed for word in ("skewed", "ridge_0.1", "newton", "probe"))
    run = load_run(tiny_run)
    batch = run.task.batch("test", 0).select(slice(16))
    found = {row[:3]: row.value for row in read_results(Path("algorithm/results.csv"))}
    expected = (run.model(batch) - Averaging()(batch)).square().mean().item() / run.task.dims
    assert found["standard", "averaging", "distance"] == pytest.approx(expected, rel=1e-4)
    assert "LoopedTransformer" in icl("analyze", "loops", tiny_run, "--out=loops", status=2).err
    assert not Path("loops").exists()
