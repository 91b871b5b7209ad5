from pathlib import Path

import pytest
import torch

from icl_lightning import (
    CompletionTask,
    CompletionTransformer,
    extract_rule,
)
from icl_lightning.families.completion import extraction
from icl_lightning.families.completion.model import Sketches
from icl_lightning.families.completion.sketch_check import check_sketches
from icl_lightning.report.results_file import read_results

REGIMES = pytest.mark.parametrize(
    "regime", [{}, {"machines": 3}, {"machines": 3, "shared_heads": True}, {"sketch": 5}], ids=str
)
TASK = CompletionTask()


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
    assert found.layers[0].overlap == (pytest.approx(1, abs=1e-4) if "sketch" in regime else None)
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
    torch.manual_seed(0)
    found = extract_rule(CompletionTransformer(TASK.spec, **regime), TASK, examples=16)
    assert not found.found and max(found.matches) < 0.5 and (found.layers, found.eta) == ([], None)
    backwards = CompletionTransformer.from_rule(TASK.spec, TASK.batch("test", 0), eta=-0.3, rng=rng, **regime)
    assert not extract_rule(backwards, TASK, examples=16).found
    assert not extract_rule(CompletionTransformer(TASK.spec, init_std=0, **regime), TASK, examples=16).found


def test_a_stray_weight_of_the_other_sign_does_not_hide_a_small_step():
    model = CompletionTransformer.from_rule(TASK.spec, TASK.batch("test", 0), eta=0.1, gamma=1)
    projection = model.layers[1].projection.data
    projection[0, 1] = -projection[0, 0] / 2
    found = extract_rule(model, TASK, examples=128)
    assert found.found and found.matches == pytest.approx([1] * 4)


class WithOneLargePrompt(CompletionTask):
    def sample(self, count, rng, stage):
        batch = super().sample(count, rng, stage)
        batch.inputs[0] *= 100
        return batch


def test_a_prompt_on_which_the_model_explodes_is_counted_and_decides_no_constant():
    model = CompletionTransformer.from_rule(TASK.spec, TASK.batch("test", 0).select(slice(1, None)), eta=1, gamma=1.9)
    found = extract_rule(model, WithOneLargePrompt(), examples=128)
    assert found.exploded == 1 and (found.eta, found.gamma) == pytest.approx((1, 1.9), rel=1e-3)
    assert found.errors["trained"] < 0.01 and extract_rule(model, TASK, examples=128).exploded == 0


def test_a_structure_that_no_longer_predicts_is_not_found(monkeypatch):
    model = CompletionTransformer.from_rule(TASK.spec, TASK.batch("test", 0), eta=1, gamma=1.9)
    fit = extraction._fit_structure
    monkeypatch.setattr(extraction, "_fit_structure", lambda *given: (2 * fit(*given)[0], fit(*given)[1]))
    found = extract_rule(model, TASK, examples=128)
    assert not found.found and found.matches == pytest.approx([1] * 4) and not found.errors["structured"] < 1


def test_extraction_tells_a_layer_that_changes_other_columns_than_it_attends_on():
    model, batch, columns = CompletionTransformer(TASK.spec, sketch=4), TASK.batch("test", 0), torch.eye(18)
    sketches = [Sketches(columns[:, start : start + 4], columns[:, start + 3 : start + 7]) for start in (0, 3, 6, 9)]
    model.assign(model.rule_layers(batch, 1.0, 1.5, sketches))
    found = extract_rule(model, TASK, examples=128)
    assert found.found and (found.eta, found.gamma) == pytest.approx((1, 1.5), rel=1e-3)
    assert [layer.overlap for layer in found.layers] == [*[pytest.approx(1 / 4)] * 3, None]  # One column of four.


def test_the_papers_check_of_a_sketch_has_its_closed_forms(rng):
    def figures(model):
        return [list(vars(check).values()) for check in check_sketches(model)]

    batch, columns = TASK.batch("test", 0), torch.eye(18)
    model = CompletionTransformer.from_rule(TASK.spec, batch, sketch=4, rng=rng)
    assert figures(model) == [pytest.approx([1, 1, 1, last], abs=1e-4) for last in (0, 0, 0, None)]

    # Projectors of rank 4 that share one column differ in six diagonal entries, each a half once scaled.
    model.assign(model.rule_layers(batch, 1.0, 1.5, [Sketches(columns[:, :4], columns[:, 3:7])] * 4))
    assert figures(model)[0] == pytest.approx([1, 1, 1, 1.5**0.5])
    model.layers[0].query.data[0] /= 2  # An uneven spectrum.
    model.layers[1].query.data[18, 0] = 1  # A fifth entry of W_QK, outside the blocks.
    model.layers[2].value.data[9, 4] = 1  # A fifth direction in the large block of W_VP.
    model.layers[2].projection.data[9, 4] = model.layers[2].projection.data[3, 0]
    first, second, third, _ = check_sketches(model)
    assert (first.spectrum, second.block_diagonal, third.in_rank) == pytest.approx((0.5, 0.8, 0.8))
    assert check_sketches(CompletionTransformer(TASK.spec)) == []


def test_extraction_counts_the_heads_that_follow_the_rule_and_needs_most():
    model = CompletionTransformer.from_rule(TASK.spec, TASK.batch("test", 0), eta=1, gamma=2, machines=3)
    heads = model.layers[2].query.data.chunk(3)
    heads[0].copy_(heads[0].roll(1, dims=0) / 1000)
    found = extract_rule(model, TASK, examples=128)
    assert [layer.heads for layer in found.layers] == [3, 3, 2, 3]
    assert found.layers[2].gamma == pytest.approx(2, rel=1e-3)
    assert found.errors["structured"] == pytest.approx(found.errors["trained"], rel=1e-2)
    heads[1].zero_()
    assert not extract_rule(model, TASK, examples=128).found


@pytest.mark.slow
def test_a_small_model_learns_the_rule_that_its_random_start_lacks(icl, tiny_run):
    sizes = [f"--data.{key}" for key in ("rows=6", "columns=6", "rank=3", "batch_size=64", "max_training_norm=60")]
    settings = [
        "--model.layers=2",
        "--model.optimizer.lr=0.02",
        "--trainer.max_steps=500",
        "--checkpoints.keep_every=500",
    ]
    icl("fit", "--recipe=completion/centralized", "--out=run", "--evaluate.standard.examples=64", *sizes, *settings)
    assert "Found EAGLE" in icl("analyze", "extract", "run", "--out=rule", "--examples=128").out
    values = {row[1:4]: row.value for row in read_results(Path("rule/results.csv"))}
    assert values["structured", "error", None] < 0.14  # Half of what predicting zero scores.
    assert values["model", "structured_distance", 1] < 6e-4 and Path("rule/figures/weights.png").exists()
    assert "already holds" in icl("analyze", "extract", "run", "--out=rule", status=2).err
    assert "this is a Transformer" in icl("analyze", "extract", tiny_run, status=2).err
    assert "Found no such structure" in icl("analyze", "extract", "run", "--step=0", "--examples=8").out
