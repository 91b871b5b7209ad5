"""The example that trains a model on its own answers to longer queries."""

import runpy

import pytest
import torch
from helpers import ROOT

import icl_lightning as icl

EXAMPLE = runpy.run_path(str(ROOT / "examples/self_training.py"))


def test_the_shipped_adder_labels_longer_sums_with_their_answers_and_loops():
    run = icl.load_run("pretrained:length/addition")
    queries = run.task.draw(4, 25, icl.generator(0))
    own, true = EXAMPLE["label"](run.model, run.task, queries), run.task.rows(queries)
    assert torch.equal(own.inputs, true.inputs) and torch.equal(own.scored, true.scored)
    assert torch.equal(own.targets[own.scored], true.targets[true.scored]) and torch.equal(own.loops, true.loops)


@pytest.mark.parametrize("form", ["full_output", "next_token"])
def test_the_labels_owe_nothing_to_the_true_answers_or_loop_counts(form, monkeypatch):
    monkeypatch.setitem(EXAMPLE["label"].__globals__, "SURE", 0)

    class Garbled(icl.CopyTask):
        def solve(self, queries):
            return 1 - queries, 1

    task = icl.CopyTask(length=3, format=form)
    model = icl.LoopedTransformer(task.spec, width=8, positions=icl.NoPositions(), halting=icl.LearnedHalting())
    queries = task.draw(8, 6, icl.generator(0))
    labels = [EXAMPLE["label"](model, own, queries)[:4] for own in (task, Garbled(length=3, format=form))]
    assert len(labels[0][0]) == 8
    torch.testing.assert_close(*labels)
    monkeypatch.undo()
    assert len(EXAMPLE["label"](model, task, queries).inputs) == 0  # An untrained model is sure of nothing.


def test_it_writes_weights_that_have_trained_and_overwrites_none(tmp_path, capsys):
    settings = {"longest": 21, "steps": 2, "test": 5, "examples": 4, "out": tmp_path / "adder.pt"}
    EXAMPLE["main"]("pretrained:length/addition", **settings)
    assert "after: exact match 1.000 at length 5" in capsys.readouterr().out
    before, after = icl.load_run("pretrained:length/addition").model.state_dict(), torch.load(settings["out"])
    assert not torch.equal(before["read_out.weight"], after["read_out.weight"])
    with pytest.raises(icl.UsageError, match="new file"):
        EXAMPLE["main"]("pretrained:length/addition", **settings)
