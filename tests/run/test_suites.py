"""Comparisons whose variants come from a suite and differ in format, and what a card says of the training length."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import icl_lightning
from icl_lightning import HopsTask, Row, load_run
from icl_lightning.report.summary import Summary
from icl_lightning.report.summary_rows import Outcome, summarize
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.sweeps import compare as comparing

PARITY = """
data: {class_path: ParityTask, init_args: {length: 3, test_lengths: [2, 3, 6], format: next_token, batch_size: 8}}
model: {class_path: Transformer, init_args: {layers: 1, width: 8, heads: 2, tokens: plain}}
trainer: {max_steps: 4, precision: 32-true}
evaluate: {standard: {examples: 48}}
expect: [{metric: answer, x: 6, at_least: 0.9}]
"""
SUITE = """
recipes: [parity.yaml]
variants:
  direct:
  chain: {data: {format: chain}}
  looped:
    model:
      class_path: LoopedTransformer
      loops: {class_path: FixedLoops, init_args: {loops: 3}}
      halting: {class_path: FixedHalting, init_args: {loops: 3}}
"""


@pytest.fixture(autouse=True)
def suite():
    Path("own").mkdir()
    Path("own/parity.yaml").write_text(PARITY)
    Path("own/ways.yaml").write_text(SUITE)


def member(variant):
    return load_run(f"runs/ways/parity/members/seed=0,variant={variant}")


@pytest.mark.slow
def test_a_suite_trains_its_variants_on_the_same_problems_and_draws_them_along_the_lengths(icl, monkeypatch):
    drawn = {}
    monkeypatch.setattr(comparing, "save_figure", lambda figure, _, name: drawn.update({name: figure}))
    printed = icl("compare", "--suite=own/ways.yaml", "--model.width=12").out
    runs = {name: member(name) for name in ("direct", "chain", "looped")}
    assert [run.task.format for run in runs.values()] == ["next_token", "chain", "next_token"]
    assert isinstance(runs["looped"].model, icl_lightning.LoopedTransformer)
    assert [(run.model.read_out.in_features, len(run.model.backbone.blocks)) for run in runs.values()] == [(12, 1)] * 3
    for split in ("train", "test"):
        direct, chain = ([*run.task.queries(run.task.batch(split, 3))] for run in (runs["direct"], runs["chain"]))
        torch.testing.assert_close(direct, chain)

    assert "input length: 3 (as in training)" in printed and "not learned: 1 of 1" in printed
    (panel,) = drawn["parity"].axes
    for line, run in zip(panel.lines, runs.values(), strict=False):
        assert line.get_xydata().tolist() == [[row.x, row.value] for row in run.results if row.metric == "answer"]
    assert [text.get_text() for text in drawn["parity"].legends[0].texts][:3] == [f"{n} (not learned)" for n in runs]


@pytest.mark.parametrize(
    ("variants", "expected"),
    [([], ["direct", "chain", "looped"]), (["delta"], ["direct", "chain", "looped", "delta"]), (["chain"], ["chain"])],
)
def test_variants_are_added_to_a_suite_or_chosen_from_it(variants, expected, monkeypatch):
    def stop(sweeps, *_):
        raise StopIteration([member.labels["variant"] for member in sweeps[0].members])

    monkeypatch.setattr(comparing, "run_sweeps", stop)
    with pytest.raises(StopIteration) as stopped:
        icl_lightning.compare(variants, suite="own/ways.yaml")
    assert stopped.value.value == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (SUITE.replace("format: chain", "length: 2"), "sets 'data.length'"),
        (SUITE.replace("format: chain", "format_seed: 2"), "sets 'data.format_seed'"),
        (SUITE.replace("{format: chain}", "CopyTask"), "sets 'data'"),
        (SUITE.replace("format: chain", "format: chains"), "chain on"),
        (SUITE.replace("parity.yaml", "absent.yaml"), "absent.yaml"),
        (SUITE.replace("variants", "variant"), "two keys"),
        (SUITE + "seeds: 3", "two keys"),
        ("recipes: parity.yaml\nvariants: {}", "two keys"),
        ("recipes: [parity.yaml]\nvariants: {}", "Name a variant"),
    ],
)
def test_a_bad_suite_is_refused_before_anything_is_written(icl, text, cause):
    Path("own/bad.yaml").write_text(text)
    assert cause in icl("compare", "--suite=own/bad.yaml", status=2).err
    assert "no suite or file 'absent'" in icl("compare", "--suite=absent", status=2).err
    assert not Path("runs").exists()


def test_a_card_shows_the_longest_tested_length_of_training_and_counts_the_seeds_that_miss_it():
    def outcome(name, seed, at_eight):
        values = {4: 1.0, 8: at_eight, 20: 0.0}
        rows = [Row("standard", "model", metric, *point) for metric in ("answer", "loss") for point in values.items()]
        return Outcome({"variant": name, "seed": str(seed)}, "ok", rows)

    scores = {"good": [0.9, 0.9], "mixed": [1.0, 0.8], "bad": [0.1, 0.1]}
    outcomes = [outcome(name, *seed) for name, own in scores.items() for seed in enumerate(own)]
    table = summarize(outcomes, [], trained_to=10, rising=["answer"])
    card = Summary(Path(), table.assign(recipe="r", axis="length", higher_is_better=None))
    assert [(row.x, row.mean, row.seeds, row.unlearned) for row in card.rows if row.metric == "answer"] == [
        *[(8, 0.9, 2, 0), (8, 0.9, 2, 1), (8, 0.1, 2, 2)],
        *[(20, 0, 2, 0), (20, 0, 2, 1), (20, 0, 2, 2)],
    ]
    assert {(row.status, row.unlearned) for row in card.rows if row.metric == "loss"} == {("ok", None)}
    marks = ["not learned: 1 of 2", "not learned: 2 of 2"]
    assert [[text.get_text() for text in panel.texts] for panel in card.plot().axes] == [marks, [], marks, []]


def test_chance_writes_a_chain_of_the_right_length_where_all_queries_have_one_width():
    task = HopsTask(letters=12, test_lengths=[1, 3], format="chain")
    rows = icl_lightning.evaluate(task, {"chance": comparing.Chance(task, 512)}, examples=1024)
    assert [row.value for row in rows if row.metric == "answer"] == pytest.approx([1 / 4, 1 / 4], abs=0.06)


def test_typed_settings_reach_the_runs_of_reproduce(icl):
    icl("reproduce", "own/parity.yaml", "--out=again", "--model.width=12", status=1)
    assert load_run("again/parity/members/seed=0").model.read_out.in_features == 12


@pytest.mark.slow
def test_variants_get_equal_flops_and_are_drawn_against_their_costs(icl, monkeypatch):
    growth = {"start": {"length": 1}, "increment": {"length": 1}, "every": 9}
    ramp = f"--data.curriculum={ {'class_path': 'RampCurriculum', 'init_args': growth} }"
    icl("compare", "--suite=own/ways.yaml", "--equal=flops", "--seeds=2", "--trainer.max_steps=20", ramp)
    card = pd.read_csv("runs/ways/summary.csv").query("kind == 'model' and x == 6").set_index("variant")
    steps = {name: member(name).step for name in card.index}
    assert 20 == min(steps.values()) == steps["looped"] < steps["chain"] < steps["direct"]
    assert card.flops.tolist() == pytest.approx([card.flops["looped"]] * 3, rel=0.05)

    drawn = {}
    monkeypatch.setattr("icl_lightning.run.results.save_figure", lambda figure, _, name: drawn.update({name: figure}))
    for cost in ("flops", "inference_flops", "parameters"):
        icl("plot", "runs/ways", f"--x={cost}")
        points = [line.get_xydata().tolist() for line in drawn[f"standard-answer-by-{cost}"].axes[0].lines]
        assert points == [[pytest.approx(point)] for point in card[[cost, "mean"]].values.tolist()]


def test_runs_are_drawn_against_a_cost_and_those_with_one_label_are_one_point(icl, tiny_run, monkeypatch):
    for name, cost in {"a": 100, "b": 300, "c": 5000, "old": None}.items():
        RunFolder(shutil.copytree(tiny_run, name)).update_record(inference_flops=cost)
    drawn = []
    monkeypatch.setattr("icl_lightning.run.results.save_figure", lambda figure, *_: drawn.append(figure))
    icl("plot", *"abc", "--label=small", "--label=small", "--label=large", "--x=inference_flops", "--at=3")
    (error,) = [row.value for row in load_run(tiny_run).results if (row.predictor, row.x) == ("model", 3)]
    assert [line.get_xydata().tolist() for line in drawn[0].axes[0].lines[:2]] == [[[200, error]], [[5000, error]]]
    assert "old/run.json does not give" in icl("plot", "a", "old", "--x=inference_flops", status=2).err
