import pytest
import torch
from helpers import plain_trainer
from torch.testing import assert_close

from icl_lightning import (
    CompletionSolver,
    CompletionTask,
    FeatureTransformer,
    FixedHalting,
    FixedLoops,
    LoopedTransformer,
    Transformer,
    UsageError,
    check_no_leak,
    evaluate,
)

TASK = CompletionTask()


def test_a_prompt_is_a_matrix_of_low_rank_without_its_corner():
    batch = CompletionTask(batch_size=2000, rows=14, hidden_rows=3).batch("train", 0)
    assert (batch.inputs[:, 14:, 18:] == 0).all() and batch.scored.tolist() == [[False] * 14 + [True] * 3] * 2000
    whole = torch.cat([batch.inputs[..., :18], batch.targets], dim=-1)
    assert (torch.linalg.matrix_rank(whole[:50]) == 10).all()
    assert float(whole.square().mean()) == pytest.approx(sum(0.49**i for i in range(1, 11)) / 10, rel=0.03)


def test_noise_has_its_variance_and_only_training_is_scaled():
    noise = CompletionTask(noise_variance=0.01).batch("test", 0).targets - TASK.batch("test", 0).targets
    assert float(noise.var()) == pytest.approx(0.01, rel=0.06)
    scaled = CompletionTask(training_scale=2)
    for split, factor in (("train", 2), ("validation", 1), ("test", 1)):
        assert_close(scaled.batch(split, 3)[:2], [factor * field for field in TASK.batch(split, 3)[:2]])


def test_the_solvers_recover_the_corner_and_zero_scores_its_variance():
    predictors = {method: CompletionSolver(method) for method in ("eagle", "conjugate_gradients", "direct")}
    rows = evaluate(TASK, {**predictors, "zero": lambda batch: 0 * batch.targets}, examples=128)
    *solvers, zero = (row for row in rows if row.metric == "error")
    assert all(row.value < 1e-9 and row.x is None for row in solvers)
    assert zero.value == pytest.approx(float(TASK.batch("test", 0).targets[:, 18:].square().mean()))
    check_no_leak(CompletionSolver(), TASK)


@pytest.mark.parametrize("blown_up", [1e6, torch.inf, torch.nan])
def test_prompts_that_explode_are_counted_and_do_not_move_the_median(blown_up):
    def predictor(batch):
        misses = torch.arange(101.0) / 1000
        misses[-2:] = blown_up
        return batch.targets + misses.view(-1, 1, 1)

    values = {row.metric: row.value for row in evaluate(TASK, {"model": predictor}, examples=101)}
    assert values["median_error"] == pytest.approx(0.05**2, rel=1e-3) and values["exploded"] == 2 / 101
    assert not values["error"] < 1e9


def test_large_training_matrices_are_shrunk_whole_to_the_norm():
    plain, capped = TASK.batch("train", 0), CompletionTask(training_scale=2, max_training_norm=60).batch("train", 0)
    norms = [torch.linalg.svdvals(batch.inputs[:, :18, :18]).square().norm(dim=-1) for batch in (plain, capped)]
    assert 0 < (4 * norms[0] > 60).sum() < 64
    assert_close(norms[1], (4 * norms[0]).clamp(max=60))
    assert_close(capped.targets, plain.targets * (norms[1] / norms[0]).sqrt().view(-1, 1, 1))


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [(Transformer, {}), (LoopedTransformer, {"loops": FixedLoops(2), "halting": FixedHalting(2)})],
)
def test_general_architectures_train_on_it(architecture, arguments):
    task = CompletionTask(rows=4, columns=3, rank=1, batch_size=8, validation_examples=2)
    model = architecture(task.spec, layers=1, width=16, **arguments)
    check_no_leak(model, task)
    before, *_ = evaluate(task, {"model": model}, examples=64)
    plain_trainer(max_steps=30, limit_val_batches=0).fit(model, task)
    after, *_ = evaluate(task, {"model": model}, examples=64)
    assert after.value < before.value


def test_an_architecture_for_points_and_labels_is_refused_with_the_reason():
    with pytest.raises(UsageError, match="points with one label"):
        FeatureTransformer(TASK.spec)
