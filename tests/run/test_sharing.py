"""Someone else's recipe or run must open, and must not run their code."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, checkpoint, snapshot, weights

import icl_lightning
from icl_lightning import UsageError, evaluate, load_run

STRANGER = """
import pathlib, icl_lightning
pathlib.Path("ran").touch()
class Mask(icl_lightning.CausalMask): pass
"""


@pytest.fixture
def stranger(monkeypatch, tmp_path):
    """An importable module that leaves a file behind if it is ever imported."""
    Path("stranger.py").write_text(STRANGER)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "line",
    [
        "model: stranger.Mask",
        "model: {mask: stranger.Mask}",
        "model: {mask: {class_path: stranger.Mask}}",
        "data: {functions: os.system}",
        "data: {functions: {class_path: icl_lightning.config.allow.Imports, allow: [stranger], folders: []}}",
        "data: {functions: icl_lightning.files.os.getcwd}",
        "model: {class_path: SequenceModel, width: 4, backbone: torch.load}",
        "trainer: {callbacks: [{class_path: stranger.Mask}]}",
        "model: {class_path: SequenceModel, width: 4, backbone: torch.nn.modules.module.torch.Generator}",
        "trainer: {logger: stranger.Mask}",
        "trainer: {callbacks: [{class_path: LambdaCallback, on_train_start: stranger.Mask}]}",
        "evaluate: {other: {model: {mask: stranger.Mask}}}",
        "evaluate: {other: {solvers: {theirs: stranger.Mask}}}",
    ],
)
def test_a_recipe_imports_nothing_unless_it_is_named(icl, stranger, line):
    Path("theirs.yaml").write_text(f"extends: tiny.yaml\n{line}")
    assert "If you trust it, add --allow" in icl("fit", "--recipe=theirs.yaml", status=2).err


def test_a_file_beside_a_run_cannot_pose_as_an_installed_module(tiny_run, stranger):
    shutil.copytree(tiny_run, "run")
    Path("run/wave.py").write_text(STRANGER)
    assert load_run("run", allow=["wave"]).step == 12


def test_permission_lasts_for_one_call(icl):
    Path("mine.py").write_text("import icl_lightning\nclass Mask(icl_lightning.CausalMask): pass")
    icl("fit", "--recipe=tiny.yaml", "--out=run", "--allow=mine", "--model.mask=mine.Mask")
    Path("mine.py").unlink()
    assert type(load_run("run", allow=["mine"]).model.backbone.mask).__module__ == "mine"
    with pytest.raises(UsageError, match="--allow mine"):
        load_run("run")


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_a_checkpoint_runs_no_code(icl, tiny_run, stranger):
    last = Path(shutil.copytree(tiny_run, "run")) / "checkpoints/last.ckpt"
    torch.save({**checkpoint(tiny_run), "hyper_parameters": {"_instantiator": "stranger.Mask"}}, last)
    icl("fit", "--resume=run", "--trainer.max_steps=13")
    torch.save({**checkpoint(tiny_run), "extra": Payload()}, last)
    for arguments in (["eval", "run"], ["fit", "--resume=run"], ["fit", "--recipe=tiny.yaml", f"--init_from={last}"]):
        assert "could run code" in icl(*arguments, status=2).err


def test_a_moved_run_loads_in_one_call_and_gives_its_results_again(tiny_run):
    run = load_run(shutil.copytree(tiny_run, "ailleurs é"))
    torch.testing.assert_close(run.model.state_dict(), weights(tiny_run))
    assert evaluate(run.task, {"model": run.model}, examples=40) == run.results[:7]
    assert not any(str(tiny_run).encode() in path.read_bytes() for path in tiny_run.rglob("*") if path.is_file())
    record = json.loads((tiny_run / "run.json").read_text())
    assert record["format"] == run.recipe["format"] == checkpoint(tiny_run)["icl"]["format"] == 3
    assert record["training"][0]["versions"]["torch"].startswith(torch.__version__.partition("+")[0])


def test_a_run_from_a_later_format_is_refused(tiny_run):
    shutil.copytree(tiny_run, "run")
    Path("run/run.json").write_text('{"format": 4}')
    with pytest.raises(UsageError, match="Upgrade"):
        load_run("run")


def test_a_stored_run_of_format_1_opens_gives_its_results_and_continues(icl):
    run = load_run(shutil.copytree(ROOT / "tests/stored/format-1", "run"))
    rows = evaluate(run.task, {"model": run.model, "least_squares": icl_lightning.LeastSquares()}, examples=40)
    assert [row.value for row in rows] == pytest.approx([row.value for row in run.results], abs=1e-4)
    icl("fit", "--resume=run", "--trainer.max_steps=14")
    assert load_run("run").step == 14


WRITERS = {
    "plot run": ["figures"],
    "eval run": ["evaluations"],
    "analyze gradient run --examples=2": ["evaluations"],
    "fit --resume=run --trainer.max_steps=13": [
        "figures",
        "evaluations",
        "checkpoints",
        "tensorboard",
        "tensorboard/a",
    ],
}


@pytest.mark.parametrize(("command", "name"), [(command, name) for command in WRITERS for name in WRITERS[command]])
def test_nothing_is_written_through_a_link_to_a_folder(icl, tiny_run, command, name):
    link, outside = Path(shutil.copytree(tiny_run, "run"), name), Path("outside").absolute()
    link.mkdir(exist_ok=True)
    link.rename(outside)
    link.symlink_to(outside)
    before = snapshot(outside), set(outside.iterdir()), snapshot("run")
    assert "through a link" in icl(*command.split(), status=2).err
    assert (snapshot(outside), set(outside.iterdir()), snapshot("run")) == before


def test_a_link_to_a_file_is_replaced_or_refused_and_never_followed(icl, tiny_run):
    shutil.copytree(tiny_run, "run")
    Path("outside").mkdir()
    for name in ("figures/standard-error.png", "recipe.yaml", "run.json", "results.csv", "checkpoints/last.ckpt"):
        Path("run", name).symlink_to(Path("run", name).rename(Path("outside", Path(name).name)).absolute())
    Path("run/.run.json.partial").symlink_to(Path("outside/new").absolute())
    before = snapshot("outside")
    icl("plot", "run")
    icl("fit", "--resume=run", "--trainer.max_steps=13")
    Path("run/.lock").unlink(missing_ok=True)
    Path("run/.lock").symlink_to(Path("outside/results.csv").absolute())
    assert "through a link" in icl("fit", "--resume=run", "--trainer.max_steps=14", status=2).err
    assert snapshot("outside") == before


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(
            ("sweep --recipe=tiny.yaml --grid=seed=0", name)
            for name in ("members", "members/seed=0/log.txt", "figures")
        ),
        *(("reproduce tiny.yaml --seeds=2", name) for name in ("tiny", "tiny/members/seed=1/log.txt")),
    ],
)
def test_a_folder_of_many_runs_writes_through_no_link_either(icl, command, name):
    Path("outside").mkdir()
    Path("many", name).parent.mkdir(parents=True)
    Path("many", name).symlink_to(Path("outside", "log.txt" if name.endswith(".txt") else "").absolute())
    assert "through a link" in icl(*command.split(), "--out=many", status=2).err
    assert not list(Path("outside").iterdir())


def test_new_code_meets_an_old_run_and_a_missing_name_is_traced_to_the_runs_copy(icl, tiny_run):
    solver = "from icl_lightning import Solver\nclass {}(Solver):\n  def __call__(self, b): return 0 * b.targets"
    shutil.copytree(tiny_run, "run")
    Path("lm.py").write_text(solver.format("Zero"))
    assert "nought" in icl("eval", "run", "--allow=lm", "--evaluate.standard.solvers.nought=lm.Zero").out
    shutil.copy("lm.py", "run")
    Path("lm.py").write_text(solver.format("Newer"))
    message = icl("eval", "run", "--allow=lm", "--evaluate.standard.solvers.new=lm.Newer", status=2).err
    assert "the run's own copy of lm.py" in message and "has no 'Newer'" in message
