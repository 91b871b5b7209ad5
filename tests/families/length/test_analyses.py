"""A looped model through the commands: it learns, generalises in length, and can be looked at loop by loop."""

from pathlib import Path

import pytest
from helpers import assert_same_weights, finish, start

from icl_lightning import load_run
from icl_lightning.report.results_file import read_results
from icl_lightning.run.fit import fit

SHORT = """
extends: length/parity
data: {length: 6}
trainer: {max_steps: 250}
evaluate:
  standard: {examples: 256, data: {test_lengths: [6, 8]}}
  oracle: null
  confidence: null
  confidence_per_example: null
expect: []
"""


@pytest.fixture(scope="module")
def parity_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parity")
    (folder / "short.yaml").write_text(SHORT)
    return fit(str(folder / "short.yaml"), out=folder / "run").path


def test_parity_is_learned_on_6_bits_and_beats_a_coin_on_8(parity_run):
    exact = {row.x: row.value for row in load_run(parity_run).results if row.metric == "exact_match"}
    assert exact[6] > 0.95 and exact[8] > 0.7


def test_the_halting_rule_changes_after_training(icl, parity_run):
    icl("eval", parity_run, "--out=early", "--model.halting=FixedHalting", "--model.halting.loops=1")
    found = {(row.metric, row.x): row.value for row in read_results(Path("early/results.csv"))}
    assert max(found["exact_match", 6], found["exact_match", 8]) < 0.75 and found["loops", 6] == found["loops", 8] == 1


def test_the_answer_is_wrong_after_one_loop_and_right_at_the_oracles_stop(icl, parity_run):
    icl("analyze", "loops", parity_run, "--out=loops")
    rows = {(row.coordinates["loop"], *row[1:4]): row.value for row in read_results(Path("loops/results.csv"))}
    assert rows["", "oracle", "stop", 6] == 6
    assert rows["1", "model", "exact_match", 6] < 0.75 < 0.95 < rows["6", "model", "exact_match", 6]
    assert {path.name for path in Path("loops/figures").glob("*.png")} == {
        "loops-answer.png",
        "loops-doubt.png",
        "loops-exact_match.png",
    }


def test_many_loops_over_long_rows_get_fewer_examples_unless_more_are_asked_for(icl, parity_run, monkeypatch):
    assert "256 examples" in icl("analyze", "loops", parity_run, "--loops=2").out
    monkeypatch.setattr("icl_lightning.interpret.analyses._POSITIONS_TIMES_LOOPS", 400)
    assert "20 examples" in icl("analyze", "loops", parity_run, "--loops=2").out  # Rows have up to 10 positions.
    assert "30 examples" in icl("analyze", "loops", parity_run, "--loops=2", "--examples=30").out


def test_a_typed_query_is_traced(icl, parity_run, tiny_run):
    printed = icl("analyze", "trace", parity_run, "101 100").out
    assert "The right answer is 1#" in printed
    assert [line.split()[:2] for line in printed.splitlines() if "oracle stop" in line] == [["6", "1#"]]
    assert "Type one such as 1011" in icl("analyze", "trace", parity_run, "102", status=2).err
    assert "length task" in icl("analyze", "trace", tiny_run, "1", status=2).err
    assert "LoopedTransformer" in icl("analyze", "loops", tiny_run, status=2).err


@pytest.mark.slow
def test_sharded_ranks_that_loop_unequally_train_the_same_model_as_one(icl):
    Path("short.yaml").write_text(SHORT)
    line = [
        "fit",
        "--recipe=short.yaml",
        "--trainer.max_steps=6",
        "--data.curriculum=null",
    ]
    icl(*line, "--out=alone", "--trainer.accelerator=cpu")
    finish(start(*line, "--out=two", "--trainer.accelerator=cpu", "--trainer.devices=2", "--trainer.strategy=fsdp"))
    assert_same_weights("two", "alone", 2e-4)
