from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import icl_lightning as icl
from icl_lightning import FixedHalting, load_run
from icl_lightning.core.evaluation import directions
from icl_lightning.report.results_file import read_results

TASK = icl.FunctionTask(dims=3, points=6)
LEARNED = """
data: {class_path: ParityTask, length: 3, test_lengths: [3], batch_size: 8, validation_examples: 8}
model: {class_path: LoopedTransformer, layers: 1, width: 8, halting: {class_path: LearnedHalting, cap: 6}}
trainer: {max_steps: 2}
evaluate:
  standard: {examples: 32, track: [loops]}
"""


@given(st.integers(2, 400))
def test_means_and_intervals_match_scipy_however_the_examples_are_chunked(examples):
    solver = icl.Averaging()
    errors = np.concatenate([(solver(b) - b.targets)[..., 0] ** 2 / 3 for b in TASK.held_out("test", examples)])
    rows = icl.evaluate(TASK, {"averaging": solver}, examples=examples)
    low, high = stats.norm.interval(0.9, errors.mean(axis=0), stats.sem(errors))
    assert [row.x for row in rows] == list(range(6))
    np.testing.assert_allclose([row[4:] for row in rows], np.stack([errors.mean(axis=0), low, high], 1), atol=1e-4)


def interval(values, **options):
    means = icl.Means()
    for part in values.split(50):
        means.add("e", "p", "m", part, **options)
    return means.rows()[0][5:]


@given(st.integers(1, 300), st.sampled_from([0, 1]) | st.floats(0, 1), st.sampled_from([torch.bool, torch.float32]))
def test_the_interval_of_an_accuracy_is_scipys_wilson_interval(examples, share, dtype):
    right = round(share * examples)
    low, high = interval((torch.arange(examples) < right).to(dtype))
    assert (low, high) == pytest.approx(stats.binomtest(right, examples).proportion_ci(0.9, "wilson"), abs=1e-12)
    assert 0 <= low <= right / examples <= high <= 1


@pytest.mark.parametrize(
    ("good", "bad", "failing"), [(0.5, 0.5, 0), (0.995, 0.995, 0), (1, 0, 0.01), (0.995, 0, 0.01), (0.9, 0.2, 0.3)]
)
def test_the_interval_of_a_mean_of_shares_holds_the_truth_and_is_narrower_than_wilsons(good, bad, failing):
    """128 sequences of 16 queries, of which some fail together. Each x is one such experiment."""
    rng, means = np.random.default_rng(0), icl.Means()
    shares = torch.tensor(rng.binomial(16, np.where(rng.random((128, 2000)) < failing, bad, good)) / 16)
    means.add("e", "p", "m", shares, torch.arange(2000), proportion=True)
    low, high = np.array([row[5:] for row in means.rows()]).T
    truth = good + failing * (bad - good)
    assert ((low <= truth) & (truth <= high)).mean() > 0.85  # Wilson's own coverage dips to 0.86 for rare events.
    assert low.min() >= 0 and high.max() <= 1 and (high - low).min() > 0
    wilson = stats.binomtest(round(128 * truth), 128).proportion_ci(0.9, "wilson")
    assert np.median(high - low) <= wilson.high - wilson.low + 1e-12


def test_what_is_no_proportion_keeps_the_normal_interval():
    assert interval(torch.zeros(8), proportion=False) == (0, 0)
    assert interval(torch.full((8,), 0.5)) == (0.5, 0.5)
    assert interval(torch.full((8,), 100.0), proportion=True) == (100, 100)
    assert {row[4:] for row in icl.evaluate(TASK, {"exact": lambda batch: batch.targets}, examples=8)} == {(0, 0, 0)}


@pytest.mark.parametrize(
    "task",
    [
        TASK,
        icl.FunctionTask(functions=icl.LinearClassifiers()),
        icl.AlgebraTask(facts=8, format="tokens"),
        icl.BurstyTask(),
        icl.CompletionTask(),
        icl.CopyTask(length=4),
        icl.MarkovTask(length=8),
        icl.MultiQueryRecallTask(),
    ],
    ids=lambda task: type(task).__name__,
)
def test_a_metric_declares_the_way_that_it_moves_when_predictions_improve(task, rng):
    def good(batch):
        if isinstance(task, icl.MarkovTask):
            return icl.BigramSolver().fit(task)(batch)
        return nn.functional.one_hot(batch.targets, task.spec.output_size) if task.spec.classifies else batch.targets

    def bad(batch):
        return 3 * torch.randn(*batch.scored.shape, task.spec.output_size, generator=rng)

    rows = icl.evaluate(task, {"good": good, "bad": bad}, examples=64)
    last = {(row.predictor, row.metric): row for row in rows}
    declared = {metric: way for metric, way in directions(task).items() if metric != "kl_to_unigram"}
    assert declared == {metric: last["good", metric].value > last["bad", metric].value for metric in declared} != {}
    assert all(0.9 < row.low < row.high == 1 for row in rows if row.predictor == "good" and declared.get(row.metric))


def test_a_users_metric_has_the_direction_that_it_declares_whatever_its_name():
    class Mine(icl.FunctionTask):
        def score(self, predictions, batch):
            values = predictions.flatten()
            return {"loss_avoided": icl.Score(values, higher_is_better=True), "error": icl.Score(values)}

    assert directions(Mine()) == {"loss_avoided": True, "error": None}


@given(st.sets(st.integers(1, 20), min_size=1), st.sampled_from([1, 2, 127, 129, 256, 257, 1280]))
def test_every_test_length_and_every_number_of_pairs_gets_examples(sizes, examples):
    for task in (icl.ParityTask(test_lengths=list(sizes)), icl.MultiQueryRecallTask(pairs=list(sizes))):
        xs = torch.cat([task.example_x(batch) for batch in task.held_out("test", examples)])
        assert set(xs.tolist()) == sizes and len(xs) == max(examples, len(sizes))


def test_lengths_take_whole_batches_if_each_gets_one_and_else_equal_shares():
    task = icl.ParityTask(test_lengths=[1, 2, 3])
    for examples, counts in ((257, [128, 128, 1]), (256, [86, 85, 85])):
        for index, (batch, count) in enumerate(zip(task.held_out("test", examples), counts, strict=True)):
            assert torch.equal(batch.inputs, task.batch("test", index).inputs[:count])


def test_a_predictor_with_noise_gets_the_same_results_whatever_ran_before_it():
    def noisy(batch):
        return torch.randn_like(batch.targets)

    alone = icl.evaluate(TASK, {"noisy": noisy}, examples=200)
    assert icl.evaluate(TASK, {"first": noisy, "noisy": noisy}, examples=200)[len(alone) :] == alone


def test_a_score_without_x_is_a_single_number():
    class Overall(icl.FunctionTask):
        def score(self, predictions, batch):
            return {"size": icl.Score(predictions.flatten())}

    (row,) = icl.evaluate(Overall(), {"two": lambda batch: torch.full_like(batch.targets, 2)})
    assert row == ("standard", "two", "size", None, 2, 2, 2)


def test_loops_used_is_a_metric_at_each_examples_x_or_else_one_number():
    task = icl.ParityTask(length=3, test_lengths=[2, 5])
    rows = icl.evaluate(task, {"model": icl.LoopedTransformer(task.spec, layers=1, width=8)}, examples=256)
    assert [(row.x, row.value) for row in rows if row.metric == "loops"] == [(2, 2), (5, 5)]  # n bits take n loops.
    model = icl.LoopedTransformer(TASK.spec, layers=1, width=8, halting=icl.FixedHalting(3))
    assert icl.evaluate(TASK, {"model": model}, examples=4)[-1] == ("standard", "model", "loops", None, 3, 3, 3)


def test_measurements_skip_unscored_examples_and_are_checked():
    batch, means = TASK.batch("test", 0).select(slice(3)), icl.Means()
    batch = batch._replace(scored=batch.scored & torch.tensor([[True], [True], [False]]))
    means.add_scores("e", "p", TASK, batch.targets, batch, {"size": torch.tensor([1, 2, 30])})
    assert means.rows()[-1][:5] == ("e", "p", "size", None, 1.5)
    for measurements, cause in [({"size": torch.ones(())}, "shape"), ({"size": 1}, "int"), ({"error": 1}, "the name")]:
        with pytest.raises(icl.UsageError, match=cause):
            means.add_scores("e", "p", TASK, batch.targets, batch, measurements)


def test_a_learned_rules_loops_reach_the_results_tensorboard_and_the_analysis(icl):
    Path("learned.yaml").write_text(LEARNED)
    icl("fit", "--recipe=learned.yaml", "--out=run")
    run = load_run("run")
    batch = run.setup().task.batch("test", 0).select(slice(32))
    stopped, stops = torch.zeros(32, dtype=torch.bool), torch.ones(32)
    for _, state, _ in run.model.loop(batch.inputs).states(FixedHalting(5)):  # The last loop before the cap.
        stopped |= run.model.halting(state.hidden, state.answer) > 0
        stops += ~stopped
    expected = stops.mean().item()
    assert expected != 3  # The oracle's.
    assert [row.value for row in run.results if row.metric == "loops"] == pytest.approx([expected])
    logged = {line.partition(",")[0] for line in icl("export", "curves", "run").out.splitlines()}
    assert {"validation/loops", "tracked/standard/loops"} <= logged
    assert "own rule (LearnedHalting)" in icl("analyze", "loops", "run", "--out=loops").out
    found = {row.predictor: row.value for row in read_results(Path("loops/results.csv")) if row.metric == "stop"}
    assert (found["own_rule"], found["oracle"]) == pytest.approx((expected, 3))


def test_evaluation_turns_dropout_off_and_back_on():
    model = icl.SequenceModel(TASK.spec, backbone=nn.Dropout(0.5), width=8)
    batch = TASK.batch("test", 0)
    assert not torch.equal(model(batch), model(batch))
    assert icl.evaluate(TASK, {"model": model}) == icl.evaluate(TASK, {"model": model}) != []
    assert model.backbone.training


def test_predictions_that_would_broadcast_are_refused():
    with pytest.raises(icl.UsageError, match="shape"):
        icl.evaluate(TASK, {"flat": lambda batch: batch.targets[..., 0]})


class OneAhead(icl.Mask):
    def allows(self, query, key):
        return key <= query + 1


class ClosedGate(nn.Module):
    """Looks ahead through a weight that starts at zero."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(1))

    def forward(self, hidden):
        return hidden + self.gate * hidden.flip(1)


@pytest.mark.parametrize(
    "cheat",
    [
        icl.FullMask(),
        icl.PrefixMask(2),
        OneAhead(),
        lambda batch: batch.targets,
        lambda batch: batch.inputs[..., -1:].roll(-1, dims=1),
        icl.SequenceModel(TASK.spec, backbone=ClosedGate(), width=8),
        icl.Transformer(TASK.spec, mixer="linear", norm="none", init_std=0.02, mask=OneAhead()),
    ],
)
def test_the_leak_check_catches_cheats(cheat):
    with pytest.raises(icl.UsageError, match="can see the answer"):
        icl.check_no_leak(cheat, TASK)


@pytest.mark.parametrize(
    ("mask", "score_from"), [(icl.CausalMask(), 0), (icl.WindowMask(2), 0), (icl.PrefixMask(4), 3), (icl.FullMask(), 5)]
)
def test_a_mask_passes_where_no_scored_position_sees_ahead_and_fails_one_earlier(mask, score_from):
    icl.check_no_leak(mask, icl.FunctionTask(points=6, score_from=score_from))
    if score_from:
        with pytest.raises(icl.UsageError, match=f"position {score_from - 1}"):
            icl.check_no_leak(mask, icl.FunctionTask(points=6, score_from=score_from - 1))
