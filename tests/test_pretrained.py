"""The shipped weights: what they do on fresh examples, and that they stand wherever a run folder does."""

import re
import runpy
import shutil
from collections import defaultdict
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
from helpers import ROOT, weights

import icl_lightning
from icl_lightning import LengthTask, evaluate, list_recipes, load_run, resolve_recipe
from icl_lightning.run import pretrained
from icl_lightning.run.results import judge

NAMES = [each.name for each in list_recipes() if each.pretrained]
LINEAR = "pretrained:regression/linear"


def files():
    return {path: path.read_bytes() for path in pretrained.ROOT.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def package_unchanged():
    before = files()
    yield
    assert files() == before


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_meets_its_recipes_bounds_on_fresh_examples(name):
    run = load_run(f"pretrained:{name}", overrides={"data.eval_seed": 2718})
    claims = defaultdict(list)
    for verdict in run.verdicts:
        claims[verdict.expected.evaluation].append(verdict.expected)
    assert claims and all(verdict.holds for verdict in run.verdicts)
    for evaluation, expected in claims.items():
        setup = run.setup(evaluation)
        if isinstance(setup.task, LengthTask):  # Only the claimed lengths, to be quick.
            setup.task.test_lengths = [each.x for each in expected]
        # Squared errors have long tails, and an accuracy near chance is noisy, so they need more examples.
        examples = 128 if all(each.at_least and each.at_least >= 0.9 for each in expected) else 512
        rows = evaluate(setup.task, {"model": setup.model}, examples=examples, name=evaluation)
        assert setup.task.eval_seed == 2718
        assert [verdict for verdict in judge(expected, rows) if not verdict.holds] == []


@pytest.mark.parametrize("name", NAMES)
def test_it_is_the_whole_run_of_todays_recipe_on_its_own_seed(name):
    run, recipe = load_run(f"pretrained:{name}"), resolve_recipe(name)
    checkpoint = torch.load(run.path / "checkpoints/last.ckpt", weights_only=True)
    assert run.recipe == recipe, "Run scripts/retrain.py"
    trained = resolve_recipe(checkpoint["icl"]["recipe"])
    assert [key for key in ("seed", "data", "model", "trainer", "init_from") if trained[key] != recipe[key]] == []
    assert run.step == recipe["trainer"]["max_steps"] == max(step for _, step, _ in run.curves())
    assert "optimizer_states" not in checkpoint


def test_they_are_small_and_listed(icl):
    assert sum(map(len, files().values())) <= 8 * 10**6
    marked = [line.split()[0] for line in icl("recipes").out.splitlines() if line.rstrip().endswith(" yes")]
    assert sorted(marked) == NAMES == pretrained.pretrained_names() and len(NAMES) >= 6


def test_results_go_to_the_current_folder(icl):
    printed = icl("eval", LINEAR, "--evaluate.standard.examples=8").out
    icl("analyze", "gradient", LINEAR, "--examples=8")
    icl("plot", LINEAR)
    own = Path("runs/pretrained-regression-linear")
    assert f"{own}/evaluations/step-1100" in printed
    assert len(list(own.glob("evaluations/*/results.csv"))) == 2 and (own / "figures/standard-error.png").exists()
    assert "train/loss,1100," in icl("export", "curves", LINEAR).out
    assert next(icl_lightning.export_predictions(LINEAR)).startswith("example,")
    run = load_run(LINEAR)
    assert LINEAR in repr(run) and icl_lightning.plot(run)[0].is_relative_to(own)


def test_training_starts_from_them(icl):
    still = ["--trainer.max_steps=1", "--model.optimizer={lr: 0, adam_lr: 0}", "--evaluate.standard.examples=8"]
    icl("fit", "--recipe=regression/linear", f"--init_from={LINEAR}", "--out=run", *still)
    torch.testing.assert_close(weights("run"), load_run(LINEAR).model.state_dict())
    assert load_run("run").recipe["init_from"] == LINEAR


@pytest.mark.parametrize(
    "arguments",
    [
        ["fit", f"--resume={LINEAR}", "--trainer.max_steps=1501"],
        ["fit", "--recipe=tiny.yaml", f"--out={LINEAR}"],
        ["fit", "--recipe=tiny.yaml", f"--out={pretrained.ROOT}/regression/linear/new"],
        ["eval", LINEAR, f"--out={LINEAR}"],
        ["plot", LINEAR, f"--out={LINEAR}"],
        ["export", "curves", LINEAR, f"--out={LINEAR}"],
        ["sweep", "--recipe=tiny.yaml", "--grid=seed=1", f"--out={LINEAR}"],
    ],
)
def test_nothing_is_written_into_the_package(icl, arguments):
    assert "part of the package" in icl(*arguments, status=2).err


def test_names_as_people_type_them(icl, tiny_run):
    assert load_run("Pretrained:Regression/Linear/").path == load_run(LINEAR).path
    assert "'regression/linear'?" in icl("eval", "pretrained:regression/liner", status=2).err
    for name in ("", "../run", "regression/linear-paper"):
        assert "comes with weights" in icl("analyze", "phases", f"pretrained:{name}", status=2).err
    shutil.copytree(tiny_run, LINEAR)
    assert load_run(LINEAR).step == 12


def test_the_adder_stops_by_itself_on_the_sum(icl):
    printed = icl("analyze", "trace", "pretrained:length/addition", "10110111+01101101").out
    assert re.search(rf"{0b10110111 + 0b01101101:09b}# .* own stop", printed)


def test_every_figure_of_the_docs_can_be_redrawn():
    script = runpy.run_path(str(ROOT / "scripts/redraw.py"))
    pages = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    kept = {path.stem for path in ROOT.glob("docs/figures/*")}
    assert {*script["QUICK"], *script["TRAINED"]} == kept == set(re.findall(r'[("](?:docs/)?figures/(.+?)\.png', pages))


@pytest.mark.slow
def test_the_scripts_redraw_and_repack(tmp_path):
    runpy.run_path(str(ROOT / "scripts/redraw.py"))["main"](["linear", "punchcard"], out=Path("drawn"))
    assert sorted(path.name for path in Path("drawn").iterdir()) == ["linear.png", "punchcard.png"]
    run = icl_lightning.fit("tiny.yaml")
    runpy.run_path(str(ROOT / "scripts/retrain.py"))["pack"](run, "tiny.yaml", tmp_path / "packed")
    packed = load_run("packed")
    torch.testing.assert_close(packed.model.state_dict(), run.model.state_dict())
    assert (packed.recipe, packed.curves(), packed.verdicts) == (run.recipe, run.curves(), run.verdicts)


@pytest.mark.slow
def test_the_tutorial_shows_what_it_says():
    notebook = nbformat.read(ROOT / "docs/tutorial.ipynb", as_version=4)
    checks = """
assert max(errors.values()) < 0.05
assert checked[head] == min(checked) < 0.3 and max(checked) > 0.9
assert answer == f"{first + second:025b}#"
assert mine.verdicts[0].measured < 0.3  # One gradient step has 0.56.
few, *_, many = [row.value for row in study.rows if row[:4] == ("standard", "model", "error", 12)]
assert few > 2 * many
"""
    assert all(cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    assert (ROOT / "docs/tutorial.ipynb").stat().st_size < 300_000
    notebook.cells.append(nbformat.v4.new_code_cell(checks))
    nbclient.execute(notebook, cwd=".")
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in each for each in shown) == 3
