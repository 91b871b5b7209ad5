"""Nothing that a model has trained on is scored as held out, and a file that is given for testing is scored whole."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SUDOKU, plain_trainer
from lightning.pytorch.callbacks import ModelCheckpoint

import icl_lightning
from icl_lightning import DatasetTask, UsageError, fit
from icl_lightning.families.puzzles import sudoku_search as search

MODEL = {"class_path": "Transformer", "init_args": {"layers": 1, "width": 4, "heads": 1, "tokens": "plain"}}
TRAINER = {"max_steps": 2, "precision": "32-true", "enable_progress_bar": False, "logger": False}


def save(name, numbers):
    """Each example spells its number in three digits."""
    numbers = np.array(numbers)
    np.savez(name, inputs=numbers[:, None] // [256, 16, 1] % 16, targets=numbers % 3)
    return name


def recipe(task="DatasetTask", **data):
    return {"data": {"class_path": task, "init_args": data}, "model": MODEL, "trainer": TRAINER}


def numbers(task, split="test"):
    return {number for batch in task.held_out(split) for number in (batch.inputs @ torch.tensor([256, 16, 1])).tolist()}


def scored(run, changes):
    """The numbers that an evaluation shows to a solver, and the count that it states."""
    seen = set()

    class Noting(icl_lightning.Solver):
        def __call__(self, batch):
            seen.update((batch.inputs @ torch.tensor([256, 16, 1])).tolist())
            return torch.zeros(*batch.scored.shape, 3)

    results = run.evaluate({**changes, "evaluate.standard.solvers.noting": Noting()})
    return seen, results.rows.counts["standard"]


@pytest.fixture(autouse=True)
def drafts(icl):
    pass


@pytest.fixture
def first():
    return fit(recipe(path=save("a.npz", range(100))), out="first")


def test_another_file_is_scored_whole_but_for_what_was_trained_on(first):
    trained = numbers(first.task, "pool")
    assert len(trained) == 80 and first.results.counts == {"standard": (15, 0)}
    changes = {"data.path": save("b.npz", range(1500, -1, -1))}
    for run in (first, icl_lightning.load_run("first")):
        assert scored(run, changes) == (set(range(1501)) - trained, (1421, 80))
    assert scored(first, {**changes, "evaluate.standard.examples": 50})[1] == (50, 80)
    assert sum(scored(first, {**changes, "data.held_out_share": 0.2})[1]) == 225
    assert scored(first, {"evaluate.standard.split": "pool"}) == (trained, (80, 0))
    assert scored(first, {"data.path": save("small.npz", [0x100, 0x102])})[1] == (2, 0)
    with pytest.raises(UsageError, match="has trained on all 80 test examples"):
        first.evaluate({"data.path": save("c.npz", sorted(trained))})


def test_the_analysis_of_loops_scores_a_file_whole_however_long_that_takes(monkeypatch):
    looped = {"model": "LoopedTransformer", "model.width": 4, "model.heads": 1}
    looped |= {"model.loops": icl_lightning.FixedLoops(2), "model.halting": icl_lightning.FixedHalting(2)}
    run = fit(recipe(path=save("a.npz", range(100))), looped)
    monkeypatch.setattr("icl_lightning.interpret.analyses._POSITIONS_TIMES_LOOPS", 12)
    assert set(icl_lightning.analyze("loops", run, loops=2).table().examples) == {15}


def test_the_command_says_how_many_were_scored_and_left_out(first, icl):
    printed = icl("eval", "first", "--data.held_out_share=1").out
    assert "20 examples" in printed and "80 were left out" in printed


def test_first_weights_and_a_resume_on_another_file_remember(first):
    trained = numbers(first.task, "pool")
    for source in ("first", "first/checkpoints/last.ckpt"):
        second = fit(recipe(path="a.npz", eval_seed=1, held_out_share=0.8), {"init_from": source})
        both = trained | numbers(second.task, "pool")
        assert not numbers(second.setup().task) & both and not numbers(second.task, "validation") & both
        assert scored(second, {"data.path": "a.npz"})[0] == set(range(100)) - both
    resumed = fit(None, {"data.path": save("b.npz", range(50, 250)), "trainer.max_steps": 4}, resume="first")
    both = trained | numbers(resumed.task, "pool")
    assert scored(resumed, {"data.path": save("c.npz", range(250))})[0] == set(range(250)) - both


def test_a_run_with_nothing_left_to_validate_on_is_refused_before_it_trains(first):
    with pytest.raises(UsageError, match="has trained on all"):
        fit(recipe(path=save("b.npz", sorted(numbers(first.task, "pool")))), {"init_from": "first"}, out="second")
    assert not Path("second").exists()


def test_a_model_of_a_stock_trainer_remembers_too():
    task = DatasetTask(path=save("a.npz", range(100)))
    model = icl_lightning.Transformer(task.spec, **MODEL["init_args"])
    saver = ModelCheckpoint("saved", "model")
    plain_trainer(max_steps=1, callbacks=[saver], enable_checkpointing=True).fit(model, task)
    everything = DatasetTask(path="a.npz", held_out_share=1)
    for trained in (model, icl_lightning.Model.load_from_checkpoint("saved/model.ckpt")):
        assert icl_lightning.evaluate(everything, {"model": trained}).counts == {"standard": (20, 80)}
        assert sum(map(len, plain_trainer().predict(trained, everything))) == 20


def test_an_evaluations_own_file_is_whole_and_its_export_names_the_files_rows():
    order = np.random.default_rng(0).permutation(1400)
    evaluate = {"other": {"data": {"path": save("b.npz", order)}}}
    run = fit({**recipe(path=save("a.npz", range(100))), "evaluate": evaluate})
    lines = list(csv.DictReader(icl_lightning.export_predictions(run, evaluation="other")))
    assert run.results.counts == {"other": (1320, 80)} and len(lines) == 1320
    assert {order[int(line["example"])] for line in lines} == set(range(1400)) - numbers(run.task, "pool")
    assert all(order[int(line["example"])] % 3 == int(line["target"]) for line in lines)


def save_puzzles(name, puzzles):
    Path(name).write_text("".join("".join(map(str, puzzle)) + "\n" for puzzle in puzzles.tolist()))
    return name


def test_a_sudoku_of_training_is_left_out_under_any_symmetry(rng):
    settings = {"batch_size": 2, "validation_examples": 2}
    generated = fit(recipe("SudokuTask", pool=2, **settings), {"evaluate.standard.examples": 2})
    pool, other = generated.task.training_puzzles()[:, :1].long(), generated.task.encode(SUDOKU).inputs
    from_file = fit(
        recipe("SudokuTask", train_puzzles=save_puzzles("train.txt", pool[:, 0]), **settings),
        {"evaluate.standard.examples": 2},
    )
    tests = save_puzzles("test.txt", torch.cat([search.shuffled(pool, rng)[:, 0], other, other, other]))
    for run in (generated, from_file):
        assert run.evaluate({"data.test_puzzles": tests}).rows.counts == {"standard": (3, 2)}


@pytest.mark.parametrize(("typed", "expected"), [({}, None), ({"evaluate.standard.examples": 1000}, 1000)])
def test_a_recipes_number_of_examples_does_not_cut_a_file_short(typed, expected):
    resolved = icl_lightning.resolve_recipe("puzzles/sudoku", {"data.test_puzzles": "mine.txt", **typed})
    assert resolved["evaluate"]["standard"]["examples"] == expected
    assert icl_lightning.resolve_recipe(resolved) == resolved
