import csv
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import assert_same_weights, python, snapshot
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from icl_lightning import load_run


def table(text):
    return list(csv.DictReader(text.splitlines()))


@pytest.mark.parametrize("arguments", [["--help"], ["fit", "--help"], ["recipes"], ["recipes", "regression/linear"]])
def test_help_and_listing_do_not_import_torch(arguments):
    output = python("-X", "importtime", "-m", "icl_lightning.cli", *arguments)
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines() if line.startswith("import time")}
    assert "typer" in imported and not imported & {"torch", "lightning", "numpy", "matplotlib", "pandas"}


def test_a_run_prints_its_claims_and_its_stored_recipe_repeats_it(icl, tiny_run):
    result = icl("fit", "--recipe", tiny_run / "recipe.yaml", "--out=my run")
    assert "at most 100" in result.out and "least_squares" in result.out and "12/12" in result.err
    assert "The results of standard are over 40 examples.\n" in result.out
    assert "tensorboard --logdir 'my run/tensorboard'" in result.out
    assert Path("my run/results.csv").read_text().startswith("evaluation,predictor,metric,x,value,low,high\n")
    assert_same_weights("my run", tiny_run)


def test_runs_get_new_folders_and_seeds_change_the_model_but_not_the_prompts(icl):
    for seed in (0, 1):
        icl("fit", "--recipe=tiny.yaml", f"--seed={seed}")
    first, second = load_run("runs/tiny").results, load_run("runs/tiny-2").results
    assert first[:7] != second[:7] and first[7:] == second[7:]
    icl("plot", "runs/tiny", "runs/tiny-2", "--out=both")
    assert {path.name for path in Path("both").iterdir()} == {"standard-error.png", "standard-error.pdf"}
    assert "already holds figures" in icl("plot", "runs/tiny", "--out=both", status=2).err


def test_print_config_resolves_and_writes_nothing(icl):
    printed = icl("fit", "--recipe=tiny.yaml", "--model.optimizer.lr=1e-3", "--print-config").out
    assert "lr: 0.001" in printed and "class_path: icl_lightning.CausalMask" in printed
    assert [path.name for path in Path().iterdir()] == ["tiny.yaml"]


def test_tensorboard_shows_the_run(tiny_run):
    events = EventAccumulator(str(tiny_run / "tensorboard")).Reload()
    assert {"train/loss", "train/rate", "train/examples_per_second", "validation/error"} < set(events.Tags()["scalars"])
    assert [event.value for event in events.Scalars("curriculum/dims")] == [1, 1, 2, 2, 3, 3]
    assert events.Tags()["images"] == ["curves/error"]
    assert b"model.optimizer.lr" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]


def test_another_logger_works_beside_tensorboard(icl):
    icl("fit", "--recipe=tiny.yaml", "--out=run", "--trainer.logger=CSVLogger", "--trainer.logger.save_dir=logs")
    theirs = [
        float(row["train/loss"]) for row in table(next(Path("logs").rglob("*.csv")).read_text()) if row["train/loss"]
    ]
    ours = [float(row["value"]) for row in table(icl("export", "curves", "run").out) if row["name"] == "train/loss"]
    assert len(ours) == 6 and theirs == pytest.approx(ours)


def test_eval_repeats_or_changes_the_evaluation_and_overwrites_nothing(icl, tiny_run):
    before = snapshot(shutil.copytree(tiny_run, "run"))
    icl("eval", "run")
    icl("eval", "run", "--step=4")
    icl("eval", "run", "--evaluate.short.data.points=3", "--evaluate.short.model.mask=CausalMask", "--out=short")
    icl("eval", "run", "--model.mask=WindowMask", "--model.mask.size=1", "--out=blind")
    results = Path("run/results.csv").read_text()
    assert Path("run/evaluations/step-12/results.csv").read_text() == results
    assert results not in [Path(folder, "results.csv").read_text() for folder in ("run/evaluations/step-4", "blind")]
    assert [row["x"] for row in table(Path("short/results.csv").read_text()) if row["evaluation"] == "short"] == [
        "0",
        "1",
        "2",
    ]
    assert before.items() <= snapshot("run").items()
    for flag, cause in [("--data.dims=4", "input_size"), ("--model.width=8", "do not fit"), ("--seed=2", "eval_seed")]:
        assert cause in icl("eval", "run", flag, status=2).err


def test_analyze_opens_any_kept_step(icl, tiny_run):
    for step in (0, 12):
        icl("analyze", "gradient", tiny_run, f"--step={step}", f"--out={step}", "--examples=8")
    first, last = (table(Path(step, "results.csv").read_text()) for step in ("0", "12"))
    assert [row["x"] for row in last] == list("123456" * 2) and first != last


def test_exported_predictions_give_the_reported_error(icl, tiny_run):
    icl("export", "predictions", tiny_run, "--out=predictions.csv")
    last = [row for row in table(Path("predictions.csv").read_text()) if row["position"] == "6"]
    assert [int(row["example"]) for row in last] == list(range(40))
    error = sum((float(row["model"]) - float(row["target"])) ** 2 for row in last) / 40 / 3
    assert error == pytest.approx(load_run(tiny_run).results[6].value)
    assert "exists already" in icl("export", "curves", tiny_run, "--out=predictions.csv", status=2).err
    Path("link.csv").symlink_to("nowhere")
    assert "exists already" in icl("export", "curves", tiny_run, "--out=link.csv", status=2).err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--recipe=regression/liner", "Did you mean 'regression/linear'?"),
        ("--sed=1", "Did you mean 'seed'?"),
        ("--model.layer=1", "Unknown key 'model.layer'. Did you mean 'layers'?"),
        ("--model.optimizer.LR=1", "Unknown key 'model.optimizer.LR'. Did you mean 'lr'?"),
        ("--trainer.max-steps=1", "Did you mean 'max_steps'?"),
        ("--checkpoints.evry=1", "Did you mean 'every'?"),
        ("--evaluate.standard.exampels=1", "Did you mean 'examples'?"),
        ("--evaluate.other.data.point=1", "Did you mean 'points'?"),
        ("--expect='[{metric: error, at_mots: 1}]'", "Did you mean 'at_most'?"),
        ("--expect='[{metric: eror, at_most: 1}]'", "Did you mean 'error'?"),
        ("--model.mask=windowmask", "Did you mean 'WindowMask'?"),
        ("--model=icl_lightning.Transfomer", "Did you mean 'Transformer'?"),
        ("--model.mask=FullMask.", "Did you mean 'FullMask'?"),
        ("--model.mask=Zzz", "no class 'Zzz'. Name a class of icl_lightning"),
        ("--model.mask=WindowMask", "model.mask needs a value for: size"),
        ("--model.mask=icl_lightning.Muon", "subclass of Mask"),
        ("--model.layers=two", "model.layers must be a whole number, but is two"),
        ("--model.layers=null", "model.layers must be a whole number"),
        ("--model.tokens=pared", "one of 'plain', 'paired', 'interleaved'"),
        ("--data.curriculum.every=x", "data.curriculum.every must be a whole number"),
        ("--data.curriculum.start.dim=1 --data.curriculum.increment.dim=1", "Did you mean 'dims'?"),
        ("--model.heads=3", "3 does not divide 16"),
        ("--model.layers=1e9", "between 1 and 1024"),
        ("--model.optimizer.lr=-1", "lr must be at least 0"),
        ("--model.optimizer.lr=nan", "lr must be"),
        ("--seed=-1", "seed must be between"),
        ("--seed", "lacks its value"),
        ("seed=1", "Unexpected argument"),
        ("--model.mask=FullMask", "can see the answer"),
        ("--evaluate.long.data.points=9", "learned positions stop at 7"),
        ("--evaluate.wide.data.dims=9", "input_size"),
        ("--evaluate.a/b.examples=9", "the name 'a/b'"),
        ("--model=SequenceModel --model.width=4 --model.backbone=torch.nn.Flatten", "do not work together"),
        ("--trainer.max_steps=0", "trainer.max_steps must be between"),
        ("--trainer.max_steps=1.5", "trainer.max_steps must be a whole number"),
        ("--trainer.strategy=dpp", "dpp"),
        ("--trainer.strategy=ddp_spawn", "Use ddp or fsdp"),
        ("--trainer.accumulate_grad_batches=13", "too few for 13 parts"),
        ("--trainer.val_check_interval=0.5", "optimiser steps"),
        ("--init_from=nowhere", "nowhere does not exist"),
        ("--allow=nowhere", "no nowhere.py"),
        ("--out=tiny.yaml/run", "Cannot write"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(icl, arguments, cause):
    message = icl("fit", "--recipe=tiny.yaml", *shlex.split(arguments), status=2).err
    assert cause in message and message.count("\n") == 1
    assert [path.name for path in Path().iterdir()] == ["tiny.yaml"]


def test_an_out_that_holds_a_run_is_left_alone(icl, tiny_run):
    before = snapshot(tiny_run)
    assert "already holds a run" in icl("fit", "--recipe=tiny.yaml", "--out", tiny_run, status=2).err
    assert "already holds a run" in icl("eval", tiny_run, "--out", tiny_run, status=2).err
    assert f"give {tiny_run / 'recipe.yaml'}" in icl("fit", "--recipe", tiny_run, status=2).err
    assert snapshot(tiny_run) == before


@pytest.mark.parametrize("command", ["eval", "plot", "fit --resume", "export curves", "export predictions"])
def test_a_folder_that_is_no_run_is_named(icl, command):
    assert "nowhere" in icl(*command.split(), "nowhere", status=2).err
    assert not Path("nowhere").exists()


@pytest.mark.parametrize(
    ("child", "origin"),
    [
        ("model: {heads: 3}", "model.width is inherited from tiny.yaml"),
        ("model: {layers: two}", None),
        (
            "data: {class_path: CopyTask, length: 3}",
            "evaluate.standard.solvers.least_squares is inherited from tiny.yaml",
        ),
        ("model: {tokens: plain}\nextends: parent.yaml", "model.layer is inherited from parent.yaml"),
    ],
)
def test_an_error_about_an_inherited_key_names_its_file(icl, child, origin):
    Path("parent.yaml").write_text("extends: tiny.yaml\nmodel: {layer: 1}")
    Path("child.yaml").write_text(child if "extends" in child else f"extends: tiny.yaml\n{child}")
    message = icl("fit", "--recipe=child.yaml", status=2).err
    assert origin in message if origin else "inherited" not in message


@pytest.mark.filterwarnings("error:Glyph")
def test_a_users_text_stays_text(icl):
    Path("text.yaml").write_text(
        "extends: tiny.yaml\ntrainer: {max_steps: 1}\n"
        "evaluate: {长度 2: {examples: 2, solvers: {least squares: LeastSquares, 最小二乘 ($x$): LeastSquares}}}\n"
        'expect: [{metric: error, x: 6, at_most: 100, source: "\\e]0;title\\a\\e[2J[bold]"}]\n',
        encoding="utf-8",
    )
    printed = icl("fit", "--recipe=text.yaml", "--out=run").out
    assert "\x1b" not in printed and r"\x1b]0;title\x07\x1b[2J[bold]" in printed
    assert {"least squares", "最小二乘 ($x$)"} < {row.predictor for row in load_run("run").results}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--recipe=length/copy", "--model.help"], ["--model.hold", "keeps its answer", "type: int, default: 4"]),
        (["--recipe=regression/linear", "--data.help"], ["--data.noise", "--data.batch_size", "SkewedInputs"]),
        (["--recipe=regression/linear", "--model.optimizer.help"], ["--model.optimizer.momentum", "default: 0.95"]),
        (["--recipe=regression/linear", "--model.mixer=mamba2", "--model.mixer.help"], ["--model.mixer.expand"]),
        (["--model.mask.help=WindowMask"], ["--model.mask.size", "required"]),
        (["--trainer.help", "--evaluate.help"], ["--trainer.max_steps", "--evaluate.NAME.examples"]),
    ],
)
def test_settings_explain_themselves(icl, flags, words):
    printed = " ".join(icl("fit", *flags).out.split())
    assert [word for word in words if word not in printed] == [] and "--model.spec" not in printed
    assert not Path("runs").exists()


def test_help_leaves_out_the_subclasses_of_torchs_own_types(icl):
    printed = icl("fit", "--data.help=DatasetTask").out
    assert "--data.targets_as" in printed and "RampCurriculum" in printed and "torch.utils" not in printed


def test_help_for_a_part_that_is_not_there_says_what_to_give(icl):
    assert (
        "--data.curriculum.help=CLASS"
        in icl("fit", "--recipe=regression/linear", "--data.curriculum.help", status=2).err
    )


def test_recipes_lead_with_a_few_and_show_the_rest_on_request(icl):
    few, every = icl("recipes").out, icl("recipes", "--all").out
    assert few.split().index("regression/linear") < few.split().index("algebra/groups")
    for name in ("regression/linear-paper", "length/parity-next-token"):
        assert name in every.split() and name not in few.split()
