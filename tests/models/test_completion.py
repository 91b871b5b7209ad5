import math
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from icl_lightning import (
    CompletionSolver,
    CompletionTask,
    CompletionTransformer,
    FunctionTask,
    UsageError,
    check_no_leak,
    eagle,
    evaluate,
    extract_rule,
)
from icl_lightning.analysis.results import read_results

REGIMES = pytest.mark.parametrize("regime", [{}, {"machines": 3}, {"sketch": 5}], ids=str)
TASK = CompletionTask()


def prompts(count):
    batch = TASK.batch("test", 0).select(slice(count))
    return batch._replace(inputs=batch.inputs.double())


def random_model(**regime):
    torch.manual_seed(0)
    return CompletionTransformer(TASK.spec, init_std=0.1, **regime).double().eval()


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
    *solvers, zero = evaluate(TASK, {**predictors, "zero": lambda batch: 0 * batch.targets}, examples=128)
    assert all(row.value < 1e-9 and row.x is None for row in solvers)
    assert zero.value == pytest.approx(float(TASK.batch("test", 0).targets[:, 18:].square().mean()))
    check_no_leak(CompletionSolver(), TASK)


@REGIMES
def test_the_model_is_masked_linear_attention_and_nothing_else(regime):
    model, batch, heads = random_model(**regime), prompts(3), regime.get("machines", 1)
    z = torch.cat([batch.inputs, *[batch.inputs[..., 18:]] * (heads - 1)], dim=-1)
    mask = torch.tensor([1] * 18 + [0] * 2)
    for layer in model.layers:
        update = 0
        for head in range(heads):
            own = z[..., [*range(head * 18 // heads, (head + 1) * 18 // heads), 18 + 2 * head, 19 + 2 * head]]
            q, k, v, p = (w.chunk(heads)[head] for w in (layer.query, layer.key, layer.value, layer.projection))
            update += ((own @ q) @ (own @ k).mT * mask) @ own @ v @ p.T
        z = z + update
    assert_close(model(batch), -sum(z[..., 18:].chunk(heads, dim=-1)) / heads)
    assert (q.shape[1], v.shape[1]) == ((5, 7) if "sketch" in regime else (18 // heads + 2,) * 2)


@REGIMES
def test_the_model_sees_neither_the_answer_nor_the_order_of_the_visible_rows(regime, rng):
    model, batch = random_model(**regime), prompts(4)
    order = [*torch.randperm(18, generator=rng).tolist(), 18, 19]
    changed = batch._replace(inputs=batch.inputs[:, order], targets=batch.targets + 1)
    assert_close(model(changed)[:, 18:], model(batch)[:, 18:])
    assert model(batch)[:, 18:].std() > 1e-3


def test_a_prompt_that_blows_up_leaves_the_gradient_finite_in_training_and_shows_in_evaluation():
    batch = TASK.batch("train", 0)
    model = CompletionTransformer.from_rule(TASK.spec, batch, eta=1)
    batch.inputs[0] *= 100
    assert not model(batch).isfinite().all()
    model.loss(model.train()(batch), batch).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@REGIMES
def test_the_transformer_built_from_the_rule_is_the_solver_at_every_layer(regime):
    batch = prompts(1)
    model = CompletionTransformer.from_rule(TASK.spec, batch, layers=12, rng=torch.Generator().manual_seed(1), **regime)
    blocks = batch.inputs[:, :18, :18], batch.inputs[:, 18:, :18], batch.inputs[:, :18, 18:]
    for layers, state in enumerate(model.states(batch), start=1):
        solved = eagle(*blocks, max_iterations=layers, rng=torch.Generator().manual_seed(1), **regime)
        assert_close(model.read_out(state)[:, 18:], solved.block, rtol=0, atol=1e-12)


@REGIMES
def test_extraction_returns_the_constants_that_built_the_model(regime, rng):
    batch = TASK.batch("test", 0)
    model = CompletionTransformer.from_rule(TASK.spec, batch, eta=1, gamma=1.9, rng=rng, **regime)
    with torch.no_grad():  # Neither changes the model.
        model.layers[1].query *= -3
        model.layers[1].value /= -3
    found = extract_rule(model, TASK, examples=128)
    assert found.found and (found.eta, found.gamma) == pytest.approx((1, 1.9), rel=1e-3)
    assert list(found.errors.values()) == pytest.approx([found.errors["trained"]] * 5, rel=1e-3)
    assert max(layer.law_distance for layer in found.layers) < 1e-8
    if not regime:
        assert found.layers[0].norm == pytest.approx(
            float(torch.linalg.matrix_norm(batch.inputs[:, :18, :18], 2).max() ** 2), 1e-4
        )

    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.01 * parameter.abs().max() * torch.randn(parameter.shape, generator=rng)
    noisy = extract_rule(model, TASK, examples=128)
    assert noisy.found and (noisy.eta, noisy.gamma) == pytest.approx((1, 1.9), rel=0.15)
    assert all(layer.law_distance > 1e-7 for layer in noisy.layers)


@REGIMES
def test_extraction_finds_nothing_in_random_weights_or_with_the_wrong_sign(regime, rng):
    found = extract_rule(random_model(**regime), TASK, examples=16)
    assert not found.found and max(found.matches) < 0.5 and (found.layers, found.eta) == ([], None)
    backwards = CompletionTransformer.from_rule(TASK.spec, prompts(16), eta=-0.3, rng=rng, **regime)
    assert not extract_rule(backwards, TASK, examples=16).found
    assert not extract_rule(CompletionTransformer(TASK.spec, init_std=0, **regime), TASK, examples=16).found


def test_what_the_model_cannot_be_is_named():
    with pytest.raises(UsageError, match="divide the 18 columns"):
        CompletionTransformer(TASK.spec, machines=4)
    with pytest.raises(UsageError, match="rows of a matrix"):
        CompletionTransformer(FunctionTask().spec)


def test_a_small_model_learns_the_rule_from_a_random_start(icl, tiny_run):
    sizes = [f"--data.{key}" for key in ("rows=6", "columns=6", "rank=3", "batch_size=64", "training_scale=1.5")]
    settings = [
        "--model.layers=2",
        "--model.optimizer.lr=0.02",
        "--trainer.max_steps=500",
        "--checkpoints.keep_every=500",
    ]
    icl("fit", "--recipe=completion/centralized", "--out=run", "--evaluate.standard.examples=64", *sizes, *settings)
    assert "Found EAGLE" in icl("analyze", "extract", "run", "--out=rule", "--examples=128").out
    values = {row[1:4]: row.value for _, row in read_results(Path("rule/results.csv"))}
    assert values["structured", "error", None] < 0.1  # Predicting zero scores 0.28.
    assert values["model", "structured_distance", 1] < 6e-4 and Path("rule/figures/weights.png").exists()
    assert "already holds" in icl("analyze", "extract", "run", "--out=rule", status=2).err
    assert "this is a Transformer" in icl("analyze", "extract", tiny_run, status=2).err


def test_the_command_says_that_an_untrained_model_has_no_rule(icl):
    icl(
        "fit", "--recipe=completion/distributed", "--out=run", "--trainer.max_steps=1", "--evaluate.standard.examples=2"
    )
    assert "Found no such structure" in icl("analyze", "extract", "run", "--examples=8").out


def test_the_sweeps(icl):
    assert "missed" in icl("analyze", "eagle", "--size=120", "--max-iterations=80", "--out=sweeps").out
    table = read_results(Path("sweeps/results.csv"))

    def iterations(*key):
        return {float(labels["setting"]): row.value for labels, row in table if row[:3] == (*key, "iterations")}

    for condition, count in iterations("condition", "eagle").items():
        assert 0 < count - math.log(condition, 1.5) < 7  # The least singular value grows by half at each step.
    assert iterations("condition", "conjugate_gradients")[1e4] == math.inf
    assert list(iterations("diversity", "eagle")) == [1, 0.9, 0.36, 0.04, 0.004]  # Measured on the matrices.
    assert max(iterations("machines", "eagle").values()) < 25
    assert Path("sweeps/figures/sweeps.pdf").exists()
    assert "--size must be" in icl("analyze", "eagle", "--size=5", status=2).err
