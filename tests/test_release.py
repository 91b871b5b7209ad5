"""What a release stored keeps working. In `stored/`, 0.3 wrote format 2, and 0.1 or the named release the rest."""

import shutil
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from helpers import ROOT, plain_trainer, weights

import icl_lightning
from icl_lightning import Model, evaluate, load_run, resolve_recipe
from icl_lightning.config.merge import flatten
from icl_lightning.config.migrate import FORMER, migrate_checkpoint
from icl_lightning.config.read import shipped_recipes
from icl_lightning.run.recipe import load_recipe

STORED = ROOT / "tests/stored"
RUNS = sorted(path.parent.name for path in STORED.glob("format-?-*/run.json"))
REPEATING = "format-2-repeats"  # Its repeated rows fell on both sides of the split.
LEAKING = "format-1-v0.2-halting"  # Its rule chose one loop for a whole prompt, from inputs that hold answers.


def assert_same_rows(now, then, **tolerance):
    values = {row[:4]: row.value for row in now}
    assert [values[row[:4]] for row in then] == pytest.approx([row.value for row in then], **tolerance)


@pytest.mark.parametrize("name", [name for name in RUNS if name != REPEATING])
def test_a_stored_run_and_its_checkpoint_alone_predict_as_they_did(name):
    run, then = load_run(STORED / name), torch.load(STORED / name / "predictions.pt", weights_only=True)
    batch = run.task.batch("test", 0).select(slice(2))
    torch.testing.assert_close(batch.inputs, then["inputs"])
    for model in (run.model, Model.load_from_checkpoint(STORED / name / "checkpoints/last.ckpt").eval()):
        torch.testing.assert_close(model(batch), then["predictions"], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", [name for name in RUNS if "v0.2" in name])
def test_evaluations_with_settings_that_are_now_refused_or_have_new_defaults_give_what_they_gave(name):
    run = load_run(STORED / name)
    setups = [run.setup(evaluation) for evaluation in run.recipe["evaluate"]]
    rows = [row for each in setups for row in evaluate(each.task, each.predictors, examples=4, name=each.name)]
    assert_same_rows(rows, run.results, rel=1e-4)


@pytest.mark.parametrize("name", [name for name in RUNS if name not in (LEAKING, REPEATING)])
def test_a_stored_run_continues_to_the_weights_and_results_that_the_release_reached(name, icl):
    shutil.copytree(STORED / name, "run", ignore=shutil.ignore_patterns("last.ckpt", "results.csv"))
    icl("fit", "--resume=run")
    # Another processor rounds in another way, which the optimisers' normalised steps enlarge.
    torch.testing.assert_close(weights("run"), weights(STORED / name), atol=1e-3, rtol=0)
    assert_same_rows(load_run("run").results, load_run(STORED / name).results, rel=0.02, abs=1e-3)


def test_a_stored_run_that_was_split_by_row_predicts_as_it_did_and_is_not_scored_on_what_it_trained_on():
    run, then = load_run(STORED / REPEATING), torch.load(STORED / REPEATING / "predictions.pt", weights_only=True)
    batch = run.task.examples_at(torch.arange(2))._replace(inputs=then["inputs"])
    torch.testing.assert_close(run.model(batch), then["predictions"], atol=1e-5, rtol=1e-4)
    rows = torch.randperm(60, generator=icl_lightning.generator(0, 5))[36:]  # As 0.3 chose them.
    trained = set(map(tuple, run.task.examples_at(rows).inputs.tolist()))
    later = icl_lightning.fit(STORED / REPEATING / "recipe.yaml", {"data.path": run.task.path, "init_from": run.path})
    for task in (run.setup().task, later.setup().task):
        tested = {tuple(row) for batch in task.held_out("test") for row in batch.inputs.tolist()}
        assert tested and task.left_out("test") and not tested & trained


def test_a_stored_sweep_opens_with_its_rows_and_members():
    sweep = icl_lightning.load_sweep(STORED / "sweep-v0.3")
    members = {labels["model.width"]: run for labels, run in sweep.runs()}
    assert [run.model.read_out.in_features for run in members.values()] == [4, 8]
    assert sweep.rows == [*members["4"].results, *members["8"].results]


def test_a_stored_run_that_leaked_is_not_scored_again_until_its_rule_is_mended(icl):
    assert "can see the answer" in icl("eval", STORED / LEAKING, "--out=leaking", status=2).err
    icl("eval", STORED / LEAKING, "--out=mended", "--model.halting.per=position", "--evaluate.settled=null")


def test_a_checkpoint_of_a_stock_trainer_predicts_as_it_did_and_resumes_at_its_rate():
    path = STORED / "own-trainer-v0.2/last.ckpt"
    model, task = Model.load_from_checkpoint(path), icl_lightning.FunctionTask(dims=2, points=5, batch_size=6, seed=0)
    then = torch.load(path.with_name("answers.pt"))["predictions"]
    torch.testing.assert_close(model.eval()(task.batch("test", 0).select(slice(2))), then, atol=1e-5, rtol=1e-4)
    assert model.halting.watch == "all"
    trainer = plain_trainer(max_steps=8, limit_val_batches=0)
    trainer.fit(model.train(), task, ckpt_path=path)
    assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == 8

    migrate_checkpoint(once := torch.load(path))
    migrate_checkpoint(twice := deepcopy(once))
    assert str(twice) == str(once) and once["lr_schedulers"] == [{"last_epoch": 6}]


def rules_and_lengths(text):
    """Each evaluation's own halting rule, and its longest test."""
    Path("mine.yaml").write_text(text)
    found = load_recipe("mine.yaml").evaluations.items()
    rules = {name: str(each["model"].get("halting", "own")).rpartition(".")[2] for name, each in found}
    return {name: (rules[name], each["data"]["test_lengths"][-1]) for name, each in found if "confidence" not in name}


THEN = {"learned": ("own", 200), "standard": ("OracleHalting", 100)}
NOW = {"standard": ("own", 200), "oracle": ("OracleHalting", 100)}


@pytest.mark.parametrize(
    ("text", "expected", "is_noted"),
    [
        ("format: 1\nextends: length/parity", THEN, False),
        ("extends: length/parity\nevaluate.learned.examples: 8", THEN, False),
        ("extends: parent.yaml\nexpect: [{evaluation: learned, metric: loops, at_most: 9}]", THEN, False),
        ("extends: length/unique-set", {"learned": ("own", 20), "standard": ("OracleHalting", 20)}, False),
        ("format: 1\nextends: length/parity\nmodel.halting: PonderHalting", THEN | {"standard": ("own", 100)}, False),
        ("format: 1\nextends: [length/parity, length/variants/next-token]", {"standard": ("own", 100)}, False),
        ("extends: length/parity\nmodel.width: 16", NOW, False),
        ("format: 2\nextends: length/parity\nevaluate.standard.examples: 8", NOW, False),
        ("extends: length/parity\nevaluate.standard.examples: 8", NOW, True),
    ],
)
def test_a_users_recipe_keeps_its_meaning_or_says_how_it_is_read(text, expected, is_noted, capsys):
    Path("parent.yaml").write_text("extends: length/parity")
    assert rules_and_lengths(text) == expected
    assert ("mine.yaml states no format" in capsys.readouterr().err) == is_noted


@pytest.mark.parametrize("stated", ["format: 2", "format: 3", ""])
@pytest.mark.parametrize(
    ("mixer", "updates"),
    [
        ("deltaproduct", 2),
        ("[deltaproduct, softmax]", 2),
        ("icl_lightning.DeltaProduct", 2),
        ("{class_path: icl_lightning.DeltaProduct, init_args: {updates: 3}}", 3),
        ("{class_path: DeltaProduct, updates: 3}", 3),
    ],
)
def test_deltaproduct_keeps_its_decay_in_format_2_and_a_recipe_without_a_format_is_told(stated, mixer, updates, capsys):
    name = f"mine-{abs(hash(mixer))}.yaml"  # Each file is told once.
    Path(name).write_text(f"{stated}\nextends: length/parity-card\nmodel.mixer: {mixer}")
    recipe = load_recipe(name)
    layer = recipe.model(recipe.task().spec).backbone.blocks[0].attention
    assert (layer.decay is not None, layer.updates) == (stated == "format: 2", updates)
    assert ("`format: 2` if it was written for release 0.3" in capsys.readouterr().err) == (not stated)


def test_a_removed_recipe_can_still_be_extended():
    removed = [name.removeprefix(FORMER) for name in shipped_recipes(f"{FORMER}*/*.yaml")]
    assert "regression/tree" in removed and not set(removed) & set(shipped_recipes())
    assert all(load_recipe({"extends": name}).expectations for name in removed)


@pytest.mark.parametrize(
    ("data", "changes", "training", "evaluation"),
    [
        (
            {"class_path": "AlgebraTask", "table": "a.csv", "structures": ["C3"]},
            {"table": None},
            {"structures": None},
            {"structures": ["C3"]},
        ),
        ({"class_path": "AlgebraTask", "distribution": "cancel", "mix": 0.2}, {}, {"mix": 0.7}, {"mix": 0.2}),
        ({"class_path": "BurstyTask", "distribution": "in_context", "zipf": 1}, {}, {"zipf": 0}, {"zipf": 1}),
        (
            {"class_path": "FunctionTask", "functions": "LinearClassifiers", "loss": "absolute_error"},
            {},
            {"loss": "squared_error"},
            {},
        ),
    ],
)
def test_a_tasks_ignored_setting_is_undone_and_kept_where_it_acted(data, changes, training, evaluation):
    recipe = resolve_recipe({"format": 1, "data": data, "model": "Transformer", "evaluate.other.data": changes})
    assert training.items() <= flatten(recipe["data"]).items()
    assert recipe["evaluate"]["other"]["data"] == changes | evaluation
