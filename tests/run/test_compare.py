import csv
import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Echo, assert_same_weights, snapshot
from matplotlib.figure import Figure

import icl_lightning
from icl_lightning import FunctionTask, ParityTask, Row
from icl_lightning.config.read import shipped_recipes
from icl_lightning.report.figures import save_figure
from icl_lightning.report.summary import Summary
from icl_lightning.report.summary_rows import Outcome, summarize
from icl_lightning.run.recipe import load_recipe
from icl_lightning.run.sweeps.compare import Chance, at_best_rates

MINE = """
import torch
from icl_lightning import Mixer

class Backwards(torch.nn.Module):
    def forward(self, hidden, allowed):
        return hidden.flip(1)

class Peek(Mixer):
    def build(self, shape):
        return Backwards()
"""
COMPARE = ["compare", "--recipe=tiny.yaml", "--out=card"]
SUITE = [name for name in shipped_recipes() if name.endswith("-card")]


def summary(folder="card"):
    return {row["variant"]: row for row in csv.DictReader(Path(folder, "summary.csv").read_text().splitlines())}


@pytest.mark.slow
def test_a_card_shows_a_leak_and_a_divergence_beside_a_variant_that_learns(icl, tiny_run):
    Path("mine.py").write_text(MINE)
    Path("hot.yaml").write_text("model: {optimizer: {adam_lr: 1e30}}")
    command = [*COMPARE, "mine.Peek", "hot.yaml", "softmax", "--allow=mine"]
    printed = icl(*command, status=1).out
    rows = summary()
    assert {name: row["status"] for name, row in rows.items() if row["kind"] == "model"} == {
        "mine.Peek": "leaks",
        "hot": "diverged",
        "softmax": "ok",
    }
    assert list(rows)[3:] == ["least_squares", "chance"] and rows["hot"]["mean"] == ""
    run = Path("card/tiny/members/seed=0,variant=softmax")
    assert_same_weights(run, tiny_run)
    record, (last,) = (
        json.loads((run / "run.json").read_text()),
        [row for row in icl_lightning.load_run(tiny_run).results if (row.predictor, row.x) == ("model", 6)],
    )
    assert [float(rows["softmax"][key]) for key in ("mean", "parameters", "flops")] == [
        last.value,
        record["parameters"],
        record["flops"],
    ]
    for text in (printed, Path("card/summary.md").read_text(), Path("card/summary.tex").read_text()):
        assert f"{last.value:.3g}" in text and "leaks" in text and "diverged" in text

    before = snapshot(run)
    assert "0 of 1 members left" in icl(*command, "--index=2").out
    assert snapshot(run) == before and summary() == rows
    assert "holds" in icl("fit", "--recipe=tiny.yaml", "--out=card", status=2).err


@pytest.mark.slow
def test_the_learning_rate_is_chosen_on_validation():
    card = icl_lightning.compare({"thin": {"model.layers": 1}}, recipes="tiny.yaml", lr=[1e-6, 0.02, 1e30], out="card")
    records = {path.parent.name: json.loads(path.read_text()) for path in Path("card").glob("*/members/*/run.json")}
    best = min(
        (name for name in records if "flops" in records[name]), key=lambda name: records[name]["validation_loss"]
    )
    assert f"lr={card.rows[0].lr}," in best
    assert card.rows[0].status == "ok" and len(card.failed) == 1


def test_a_rate_at_which_a_seed_diverges_loses_to_one_at_which_none_does():
    def runs(rate, *losses):
        labels = {"variant": "a", "lr": rate}
        return [
            Outcome(labels, "ok", (), {"validation_loss": loss}) if loss else Outcome(labels, "diverged")
            for loss in losses
        ]

    rates = [runs("1", None, None), runs("2", 0.1, None), runs("3", 0.5, 0.9), runs("4", 0.6, 0.7)]
    for count, best in enumerate(rates, start=1):
        assert at_best_rates([run for rate in rates[:count] for run in rate]) == best


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["sofmax"], "Did you mean 'softmax'"),
        (["delta", "Delta"], "Two variants"),
        (["mine.Mamba"], "--allow mine"),
        (["longer.yaml"], "same examples and steps"),
        (["typo.yaml"], "Did you mean 'layers'"),
        (["absent.yaml"], "absent.yaml"),
        (["delta", "--lr=fast"], "takes numbers"),
        (["delta", "--seeds=2", "--index=2"], "between 0 and 1"),
        (["delta", "linear", "--seeds=9000"], "10000"),
        (["delta", "--recipe=tiny.yaml"], "share the folder"),
    ],
)
def test_a_bad_comparison_is_refused_before_anything_is_written(icl, arguments, cause):
    Path("longer.yaml").write_text("trainer: {max_steps: 99}")
    Path("typo.yaml").write_text("model: {layer: 1}")
    assert cause in icl(*COMPARE, *arguments, status=2).err
    assert not Path("card").exists()


def test_a_users_own_summary_is_not_overwritten(icl):
    Path("card").mkdir()
    Path("card/summary.md").write_text("Notes")
    assert "summary.md" in icl(*COMPARE, "delta", status=2).err
    assert Path("card/summary.md").read_text() == "Notes"


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (FunctionTask(), 1),
        (Echo(), 1 / 5),
        (ParityTask(test_lengths=[3, 8]), 1 / 2),
        (ParityTask(test_lengths=[3, 8], format="next_token"), 1 / 2),
    ],
)
def test_chance_is_what_a_blind_guess_scores(task, expected):
    values = [row.value for row in icl_lightning.evaluate(task, {"chance": Chance(task, 2560)}, examples=2560)]
    assert sum(values) / len(values) == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("format", ["full_output", "next_token"])
def test_chance_learns_what_a_position_always_holds(format):
    """A copy ends in a token that does not depend on the input, so chance is right on half of the copies of one bit."""
    task = icl_lightning.CopyTask(test_lengths=[1, 2], format=format)
    rows = icl_lightning.evaluate(task, {"chance": Chance(task, 512)}, examples=512)
    assert [row.value for row in rows if row.metric == "exact_match"] == pytest.approx([1 / 2, 1 / 4], abs=0.06)


def test_on_a_file_chance_and_the_variants_are_scored_on_the_same_unseen_rows(icl):
    inputs = np.arange(200).reshape(200, 1) // [100, 10, 1] % 10
    np.savez("train.npz", inputs=inputs[:100], targets=np.arange(100) % 2)
    np.savez("test.npz", inputs=inputs[::2], targets=np.arange(100) % 4 == 0)
    Path("own.yaml").write_text(
        "data: {class_path: DatasetTask, init_args: {path: train.npz}}\ntrainer: {max_steps: 1}\n"
        "model: {class_path: Transformer, init_args: {layers: 1, tokens: plain}}\n"
        "evaluate: {standard: null, other: {data: {path: test.npz}}}"
    )
    trained = icl_lightning.DatasetTask(path="train.npz").rows["train"]
    seen = int((trained % 2 == 0).sum())
    printed = icl("compare", "softmax", "--recipe=own.yaml", "--out=card", "--data.tokens=10").out
    assert [(row["examples"], row["left_out"]) for row in summary().values()] == [(str(100 - seen), str(seen))] * 2
    assert f"own (other) are over {100 - seen} examples. Another {seen} were left out" in printed


def card_of(values, metric="error", higher_is_better=False):
    def outcome(name, seed, value):
        rows = [
            Row("standard", *each)
            for each in [("model", metric, 3, value), ("a", metric, 3, 0.2), ("b", metric, 3, 0.7)]
        ]
        return Outcome({"variant": name, "seed": str(seed)}, "ok", rows, {"parameters": 10, "seconds": seed})

    outcomes = [outcome(name, *each) for name, own in values.items() for each in enumerate(own)]
    table = summarize(outcomes, [], [Row("standard", "chance", metric, 3, 0.5)])
    return Summary(Path(), table.assign(recipe="r", axis="examples", higher_is_better=higher_is_better))


@pytest.mark.parametrize(
    ("metric", "higher", "best", "label"),
    [
        ("perplexity", False, [0.2], "perplexity ↓"),
        ("loss_avoided", True, [0.7], "loss avoided ↑"),
        ("error", None, [], "error"),
    ],
)
def test_the_figure_marks_chance_and_the_best_solver(metric, higher, best, label):
    card = card_of({"fine": [0.3, 0.4, 0.8], "wild": [0.3, math.inf]}, metric, higher)
    assert card.rows[0][3:10] == (pytest.approx(0.5), 0.3, 0.8, 3, 10, None, 1)
    (panel,) = card.plot().axes
    bars, dots = panel.collections
    assert bars.get_segments()[0].tolist() == [[0.3, 0], [0.8, 0]]
    assert dots.get_offsets().compressed().tolist() == pytest.approx([0.5, 0])
    assert [list(line.get_xdata()) for line in panel.lines] == [[x, x] for x in [*best, 0.5]]
    assert panel.get_xlabel() == label
    assert [text.get_text() for text in panel.texts] == ["diverged: 1 of 2"]


def test_a_card_goes_into_the_users_own_axes_and_is_a_table():
    card, figure = card_of({"one": [0.3, 0.5], "two": [0.1, 0.2]}), Figure(figsize=(2, 2))
    assert card.plot(ax=figure.subplots()) is figure and figure.get_size_inches().tolist() == [2, 2]
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["one", "two"]
    card.save()
    pd.testing.assert_frame_equal(
        card.table().dropna(axis=1), pd.read_csv("summary.csv").dropna(axis=1), check_dtype=False
    )


def test_a_variants_name_stays_text():
    card = card_of({"=a|<b>_$\\bad{$ 5%\n": [0.3]})
    card.save()
    save_figure(card.plot(), Path(), "card")
    assert "'=a|" in Path("summary.csv").read_text()
    assert r"| =a\|\<b\>\_\$\\bad{\$ 5% | 0.3 |" in Path("summary.md").read_text()
    assert r"=a\textbar{}\textless{}b\textgreater{}\_\$\textbackslash{}bad\{\$ 5\% & 0.3 &" in card.latex()


def test_a_sweeps_solver_has_a_row_for_each_task_that_it_meets():
    outcomes = [
        Outcome(
            {"data.dims": dims}, "ok", [Row("standard", name, "error", x, x) for name in ("model", "s") for x in xs]
        )
        for dims, xs in [("2", [1, 4]), ("3", [1, 6])]
    ]
    assert [(row.variant, row.x, row.mean) for row in summarize(outcomes, []).itertuples()] == [
        ("dims = 2", 4, 4),
        ("s", 4, 4),
        ("dims = 3", 6, 6),
        ("s", 6, 6),
    ]


@pytest.mark.parametrize("name", SUITE)
def test_in_the_suite_only_the_mixer_passes_information_between_tokens(name):
    recipe = load_recipe(name)
    task = recipe.task()
    model, batch = recipe.model(task.spec), task.batch("train", recipe.max_steps - 1)
    own = 2 if model.read_in.layout == "paired" else 1  # A paired token is made of one example and the next query.
    earlier, last = batch.inputs[:, :-own], batch.inputs[:, -own:]
    altered = batch._replace(inputs=torch.cat([earlier.roll(1, dims=0), last], dim=1))
    assert not torch.allclose(model(batch)[:, -1], model(altered)[:, -1])
    for block in model.backbone.blocks:
        torch.nn.init.zeros_(block.attention.out.weight)
    torch.testing.assert_close(model(batch)[:, -1], model(altered)[:, -1])


@pytest.mark.slow
def test_the_suite_shows_recall_outgrowing_a_state_and_linear_attention_diverging_under_skew():
    card = icl_lightning.compare(["softmax", "linear"], recipes=["induction/recall-card", "regression/linear-card"])
    means = {(row.variant, row.evaluation, row.x): row.mean for row in card.rows}
    assert means["linear", "standard", 4] > 0.95 and means["softmax", "standard", 64] > 0.95
    assert means["linear", "standard", 64] < 0.8
    assert means["linear", "standard", 16] < 0.1 and means["softmax", "skewed", 16] < 0.3
    assert means["linear", "skewed", 16] > 1  # Worse than predicting zero.


def test_plot_takes_labels(icl, tiny_run, monkeypatch):
    drawn = []
    monkeypatch.setattr("icl_lightning.run.results.save_figure", lambda figure, *_: drawn.append(figure))
    icl("plot", tiny_run, tiny_run, "--label=ours", "--label=theirs", "--out=both")
    assert [text.get_text() for text in drawn[0].legends[0].texts][:3] == ["ours", "theirs", "least squares"]
    assert "one label for each" in icl("plot", tiny_run, tiny_run, "--label=ours", status=2).err
