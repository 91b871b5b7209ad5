"""A looped model through the commands: it learns, generalises in length, and can be looked at loop by loop."""

from pathlib import Path

import pytest
from helpers import assert_same_weights, finish, start

from icl_lightning import load_run
from icl_lightning.analysis.results import read_results
from icl_lightning.runs.fitting import fit

SHORT = """
extends: length/parity
data: {length: 6}
trainer: {max_steps: 250}
evaluate:
  standard: {examples: 256, data: {test_lengths: [6, 12]}}
  confidence: {examples: 128, data: {test_lengths: [12]}}
  confidence_per_example: null
expect: []
"""


@pytest.fixture(scope="module")
def parity_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parity")
    (folder / "short.yaml").write_text(SHORT)
    return fit(str(folder / "short.yaml"), out=folder / "run").folder.path


def test_parity_learned_on_6_bits_holds_on_12_under_the_oracle_and_confidence(parity_run):
    at_12 = {row.evaluation: row.value for row in load_run(parity_run).results if row.x == 12}
    assert at_12["standard"] > 0.95 and at_12["confidence"] > 0.95


def test_the_halting_rule_changes_after_training(icl, parity_run):
    icl("eval", parity_run, "--out=early", "--model.halting=FixedHalting", "--model.halting.loops=2")
    assert "standard,model,exact_match,12,0." in Path("early/results.csv").read_text()


def test_the_answer_is_wrong_before_the_last_bit_arrives_and_right_at_the_oracles_stop(icl, parity_run):
    icl("analyze", "loops", parity_run, "--out=loops")
    rows = {row[:4]: row.value for _, row in read_results(Path("loops/results.csv"))}
    assert rows["at 12", "oracle", "stop", None] == 12
    assert rows["at 12", "model", "exact_match", 2] < 0.7 < 0.95 < rows["at 12", "model", "exact_match", 12]
    assert {path.name for path in Path("loops/figures").glob("*.png")} == {"loops-doubt.png", "loops-exact_match.png"}


def test_a_typed_query_is_traced(icl, parity_run, tiny_run):
    printed = icl("analyze", "trace", parity_run, "1011 0110").out
    assert "The right answer is 1#" in printed
    assert [line.split()[:2] for line in printed.splitlines() if "oracle stop" in line] == [["8", "1#"]]
    assert "Type one such as 1011" in icl("analyze", "trace", parity_run, "102", status=2).err
    assert "length task" in icl("analyze", "trace", tiny_run, "1", status=2).err
    assert "LoopedTransformer" in icl("analyze", "loops", tiny_run, status=2).err


def test_sharded_ranks_that_loop_unequally_train_the_same_model_as_one(icl):
    Path("short.yaml").write_text(SHORT)
    line = [
        "fit",
        "--recipe=short.yaml",
        "--trainer.max_steps=6",
        "--data.curriculum=null",
        "--evaluate.confidence=null",
    ]
    icl(*line, "--out=alone", "--trainer.accelerator=cpu")
    finish(start(*line, "--out=two", "--trainer.accelerator=cpu", "--trainer.devices=2", "--trainer.strategy=fsdp"))
    assert_same_weights("two", "alone", 2e-4)
