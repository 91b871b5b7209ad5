"""Whatever a log, an export or an analysis says of the whole model is what `evaluate` says."""

import csv
from collections import defaultdict
from statistics import fmean

import pytest
import torch
from helpers import plain_trainer
from pytest import approx

import icl_lightning
from icl_lightning import UsageError, analyze, evaluate, fit
from icl_lightning.run.analyze import shipped_analyses

SMALL = {"layers": 2, "width": 16, "heads": 2, "tokens": "plain", "positions": "NoPositions", "convolution": 2}
NOISY = {
    "layers": 1,
    "injection": {"class_path": "AddedInjection", "init_args": {"noise": 0.5}},
    "loops": {"class_path": "FixedLoops", "init_args": {"loops": 2}},
    "halting": {"class_path": "FixedHalting", "init_args": {"loops": 2}},
}
KINDS = {
    "plain": ("full_output", "Transformer", {}),
    "noisy": ("full_output", "LoopedTransformer", NOISY),
    "next token": ("next_token", "Transformer", {}),
    "looped next token": ("next_token", "LoopedTransformer", NOISY | {"injection": True}),
}
OF_OTHER_TASKS = {"gradient", "ray", "algorithm", "coverage", "copying", "identity", "closure", "table", "extract"}
OF_NO_WHOLE_MODEL = {"attention", "probe", "paths", "eagle"}


class Graded(icl_lightning.CopyTask):
    """Scored by the share of right tokens, which teacher forcing would change, unlike exact match."""

    def score(self, predictions, batch):
        right = (predictions.argmax(dim=-1) == batch.targets) & batch.scored
        return {"share": icl_lightning.Score(right.sum(dim=1) / batch.scored.sum(dim=1), self.example_x(batch))}


@pytest.fixture(scope="module", params=KINDS)
def run(request, tmp_path_factory):
    """Half trained, so that another split, noise or decoding would give other numbers."""
    layout, model, settings = KINDS[request.param]
    data = {"length": 3, "test_lengths": [3, 4], "format": layout, "validation_examples": 64}
    recipe = {
        "data": {"class_path": Graded, "init_args": data},
        "model": {
            "class_path": model,
            "init_args": {**SMALL, **settings, "schedule": {"warmup_steps": 2}, "optimizer": {"adam_lr": 0.03}},
        },
        "trainer": {"max_steps": 12, "precision": "bf16-mixed", "enable_progress_bar": False},
        "evaluate": {"standard": {"examples": 256, "track": ["share"]}},
    }
    return fit(recipe, out=tmp_path_factory.mktemp("one-way") / "run")


def by_length(rows):
    return {row.x: row.value for row in rows if row.metric == "share"}


@pytest.fixture
def truth(run):
    found = by_length(evaluate(run.task, {"model": run.model}, examples=256))
    assert 0 < found[3] < 1
    return found


def test_results_logs_and_a_trainers_test(run, truth):
    logged = {point.name: point.value for point in run.curves()}
    validated = by_length(evaluate(run.task, {"model": run.model}, examples=64, split="validation"))[4]
    assert by_length(run.results) == by_length(run.evaluate(out="again").rows) == truth
    assert logged["final/standard/share"] == approx(truth[4])
    assert logged["validation/share"] == logged["tracked/standard/share"] == approx(validated)
    (tested,) = plain_trainer().test(run.model, run.task, verbose=False)
    assert tested["test/share"] == approx(by_length(evaluate(run.task, {"model": run.model}))[4])


def test_exported_predictions(run, truth):
    right = defaultdict(list)
    for line in csv.DictReader(icl_lightning.export_predictions(run)):
        right[line["example"]].append(line["model"] == line["target"])
    assert {n: fmean(fmean(each) for each in right.values() if len(each) == n + 1) for n in truth} == approx(truth)


def lens(run, truth):
    for at in truth:
        *_, last = (row for row in analyze("lens", run, at=at).rows if row.evaluation == "by_layer")
        assert last.value == truth[at]
    assert "At input length 3" in analyze("lens", run).printed[0]


def loops(run, truth):
    after_two = analyze("loops", run, loops=3).table().query("metric == 'share' and loop == 2")
    assert dict(zip(after_two.x, after_two.value, strict=True)) == truth
    after_one = analyze("loops", run, loops=1).table().query("metric == 'share'")
    shorter = by_length(evaluate(run.task, {"model": run.model.with_loops(1)}, examples=256))
    assert dict(zip(after_one.x, after_one.value, strict=True)) == shorter != truth


def trace(run, truth):
    batch = run.task.encode("011")
    table, _ = analyze("trace", run, query="011").printed
    assert table.lines[1][1] == run.task.show(batch, icl_lightning.predict(run.model, batch)[0])


def induction(run, truth):
    (intact,) = (row for row in analyze("induction", run, examples=256).rows if row.evaluation == "intact")
    assert intact.value == approx(fmean(truth.values()))


def phases(run, truth):
    validated = by_length(evaluate(run.task, {"model": run.model}, examples=64, split="validation"))
    last = analyze("phases", run).rows[-1]
    assert last.value == approx(validated[4]) and last.over == (64, 0)


CHECKS = {check.__name__: check for check in (lens, loops, trace, induction, phases)}


@pytest.mark.parametrize("name", shipped_analyses())
def test_every_analysis(run, truth, name, icl):
    if name in OF_OTHER_TASKS or (name in ("loops", "trace") and not hasattr(run.model, "halting")):
        with pytest.raises(UsageError, match=r"needs|only from"):
            analyze(name, run, **{"table": {"file": "table.csv"}, "trace": {"query": "011"}}.get(name, {}))
    elif name not in OF_NO_WHOLE_MODEL:
        CHECKS[name](run, truth)


@pytest.mark.parametrize(
    ("name", "recipe", "options"),
    [
        *((name, "induction/recall", {"examples": 9}) for name in ("probe", "lens", "paths", "induction")),
        *((name, "regression/linear", {"examples": 9}) for name in ("gradient", "algorithm")),
        ("copying", "algebra/copying", {"examples": 9}),
        ("closure", "algebra/copying", {"examples": 9, "steps": 1}),
        ("loops", "puzzles/sudoku", {"examples": 9, "loops": 2}),
        ("extract", "completion/centralized", {"examples": 9}),
    ],
)
def test_an_analysis_says_how_many_examples_it_is_over(name, recipe, options):
    report = shipped_analyses()[name](icl_lightning.load_run(f"pretrained:{recipe}"), **options)
    assert report.table().examples.unique().tolist() == [9]


def test_the_tools_see_the_model_that_evaluation_sees(run):
    batch = next(run.setup().batches())
    scored = icl_lightning.predict(run.model, batch)[batch.scored]
    found = icl_lightning.capture(run.model, batch)
    for outputs in (found["output"], icl_lightning.patch(run.model, batch, {"0.state": found["0.state"]})):
        torch.testing.assert_close(outputs[batch.scored], scored)
    effects = icl_lightning.indirect_effects(run.model, batch._replace(seed=1), batch)
    assert max(float(effect.abs().max()) for effect in effects.values()) < 1e-6


def test_an_example_past_the_end_is_named():
    task = icl_lightning.ModularAdditionTask(modulus=5)
    run = fit({"data": task, "model": "Transformer", "trainer": {"max_steps": 1}})
    with pytest.raises(UsageError, match="--example must be between 0 and 8"):
        analyze("attention", run, example=9)


def test_the_step_that_was_typed_wins_over_an_evaluations_own(icl):
    run = fit("tiny.yaml", {"checkpoints.keep_every": 4, "evaluate.standard.step": 8}, out="run")

    def at(step):
        return list(evaluate(run.task, {"model": run.at(step).model}, examples=40))

    def own(rows):
        return [row for row in rows if row.predictor == "model"]

    assert own(run.results) == own(run.evaluate().rows) == at(8) != at(4)
    assert own(icl_lightning.evaluate_run("run", step=4).rows) == at(4)
    assert own(run.at(4).evaluate({"evaluate.standard.step": 0}).rows) == at(0)
    assert torch.equal(run.at(4).setup().model.read_out.weight, run.at(4).model.read_out.weight)
    exports = [list(icl_lightning.export_predictions(run, step=step)) for step in (None, 8, 4)]
    assert exports[0] == exports[1] != exports[2]


def test_predict_never_sees_a_true_answer():
    task = icl_lightning.CopyTask(length=6, format="next_token")
    model, batch = icl_lightning.Transformer(task.spec, layers=1, tokens="plain"), task.batch("test", 0)
    flipped = batch._replace(inputs=torch.cat([batch.inputs[:, :7], 1 - batch.inputs[:, 7:]], dim=1))
    assert torch.equal(icl_lightning.predict(model, batch), icl_lightning.predict(model, flipped))
    assert not torch.equal(model(batch), model(flipped))
