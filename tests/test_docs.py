"""The manual's code runs, and models really learn."""

import csv
import math
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from helpers import ROOT

import icl_lightning
from icl_lightning import list_recipes, load_run


def page_text(page):
    return (ROOT / page).read_text()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page_text(page), flags=re.DOTALL)


def commands(page):
    """The words of each command in a page's shell blocks."""
    lines = "".join(blocks(page, "bash")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def sessions(page):
    """The arguments of each `icl` command in a page's console blocks, and what the page shows it to print."""
    found = [
        re.findall(r"^\$ icl (.*)\n((?:[^$].*\n)*)", block, flags=re.MULTILINE) for block in blocks(page, "console")
    ]
    return [(shlex.split(command), shown) for block in found for command, shown in block]


@pytest.fixture
def two_steps(monkeypatch):
    """Commands train for two steps, whatever their recipes say. Their words stay as they are."""

    def shortened(function, place):
        def call(*arguments, **options):
            overrides = [*arguments[place], ("trainer.max_steps", 2)]
            return function(*arguments[:place], overrides, **options)

        return call

    for name, place_of_overrides in (("fit", 1), ("sweep", 2), ("compare", 1)):
        monkeypatch.setattr(icl_lightning, name, shortened(getattr(icl_lightning, name), place_of_overrides))


README_COMMANDS = [*commands("README.md"), *map(shlex.split, re.findall(r"`(icl [^`]+)`", page_text("README.md")))]


@pytest.mark.slow
@pytest.mark.usefixtures("two_steps")
@pytest.mark.parametrize("command", README_COMMANDS, ids=" ".join)
def test_a_command_of_the_readme_runs_as_typed(icl, command):
    if command == ["scripts/run", "pytest"]:  # It cannot run inside itself. CI starts these tests with it.
        assert "scripts/run pytest" in page_text(".ci/run").splitlines()
        return
    program, *arguments = command[1:] if command[0] == "scripts/run" else command
    shutil.copytree(ROOT / "examples", "examples")
    assert program == "icl" and icl(*arguments).out
    steps = {torch.load(path, weights_only=True)["global_step"] for path in Path().rglob("last.ckpt")}
    assert steps == ({2} if arguments[0] in ("fit", "sweep", "compare") else set())


@pytest.mark.slow
def test_the_example_task_is_learned(icl):
    icl("reproduce", ROOT / "examples/majority.yaml", "--allow=majority")


@pytest.mark.slow
def test_the_readmes_ten_lines_learn_regression(capsys):
    (code,) = blocks("README.md", "python")
    exec(code, {})
    printed = re.findall(r"^(\w+) (\d+) (\S+)$", capsys.readouterr().out, flags=re.MULTILINE)
    errors = {(predictor, int(x)): float(value) for predictor, x, value in printed}
    assert len(code.splitlines()) <= 10
    assert errors["model", 10] < 0.15  # Averaging, one gradient step, has 0.6.
    assert errors["model", 2] > 0.5  # The best possible is 0.6.


@pytest.mark.slow
def test_the_quickest_recipe_meets_its_claims(icl):
    printed = icl("fit", "--recipe=regression/linear-d5").out
    assert " ok " in printed and "MISS" not in printed


@pytest.mark.slow
def test_the_page_on_extending(icl, monkeypatch, tmp_path):
    *modules, leak_checks = blocks("docs/extending.md", "python")
    for file in (*modules, *blocks("docs/extending.md", "yaml")):
        Path(file.partition("\n")[0].removeprefix("# ")).write_text(file)
    verdicts = []
    for line in "".join(blocks("docs/extending.md", "bash")).splitlines():
        before = set(Path().rglob("results.csv"))
        verdicts += re.findall(r" (ok|MISS) ", icl(*shlex.split(line)[1:]).out)
        written = set(Path().rglob("results.csv")) - before
        values = [float(row["value"]) for path in written for row in csv.DictReader(path.read_text().splitlines())]
        assert values and all(map(math.isfinite, values)), line
    assert set(verdicts) == {"ok"}  # Only some of the recipes have bounds.
    assert load_run("runs/majority", allow=["mine"]).results[8].value >= 0.99
    example, written = sessions("docs/extending.md")
    assert [icl(*arguments).out for arguments, _ in (example, written)] == [example[1], written[1]]
    icl("sweep", "--recipe=sines.yaml", "--allow=mine", "--grid=model.mask.stride=3", "--out=sweep")
    assert load_run("sweep/members/model.mask.stride=3", allow=["mine"]).model.backbone.mask.stride == 3

    monkeypatch.delitem(sys.modules, "mine")
    monkeypatch.syspath_prepend(tmp_path)
    exec(leak_checks, {})


def test_a_class_from_an_installed_package(icl, monkeypatch, tmp_path):
    Path("site/lab").mkdir(parents=True)
    Path("site/lab/__init__.py").touch()
    Path("site/lab/masks.py").write_text(blocks("docs/extending.md", "python")[-2])
    monkeypatch.syspath_prepend(tmp_path / "site")
    icl("fit", "--recipe=tiny.yaml", "--out=run", "--allow=lab", "--model.mask=lab.masks.Strided")
    assert "--allow lab.masks" in icl("eval", "run", status=2).err
    icl("eval", "run", "--allow=lab.masks")


def test_the_page_on_looking_inside():
    found = {}
    exec(*blocks("docs/looking-inside.md", "python"), found)
    assert found["effects"].shape == (4,) and found["swapped"].shape == (16, 16)
    model, clean, answers = found["model"], found["clean"], found["clean"].targets[:, -1]

    def right(logits):
        return (logits.argmax(dim=-1) == answers).float().mean()

    # The corrupt sequences have other answers. The whole state carries the clean answer over, and four directions much.
    assert right(model(found["corrupt"])[:, -1]) < 0.2 < 0.5 < right(found["swapped"])
    assert right(found["logits"][:, -1]) == 1
    total = sum(share.view(16, -1, 16).sum(dim=1) for share in found["shares"].values())
    torch.testing.assert_close(total, model(clean)[:, -1], atol=1e-3, rtol=1e-3)
    # A head's effect is what moving it alone does to the answer's probability.
    chosen = {"0.heads": (torch.arange(4) == found["effects"].argmax()).expand(16, 4)}
    moved = icl_lightning.patch_heads(model, found["corrupt"], icl_lightning.capture(model, clean), chosen)
    rise = (moved.softmax(dim=-1) - model(found["corrupt"])[:, -1].softmax(dim=-1))[range(16), answers].mean()
    assert 0.1 < rise.item() == pytest.approx(found["effects"].max().item(), abs=1e-4)


def test_the_example_recipe(icl):
    Path("example.yaml").write_text(blocks("docs/recipes.md", "yaml")[0])
    assert " ok " in icl("fit", "--recipe=example.yaml", "--trainer.max_steps=2").out


def test_the_page_on_runs():
    found = {}
    exec(blocks("docs/runs.md", "python")[0].replace("200", "2"), found)
    assert found["run"].model.backbone.mask.size == 7 and found["narrow"].rows != found["run"].results


def test_the_page_on_studies_trains_on_its_own_file(icl):
    exec(*blocks("docs/studies.md", "python"), {})
    Path("sums.yaml").write_text(*blocks("docs/studies.md", "yaml"))
    icl("fit", "--recipe=sums.yaml", "--out=run")
    assert load_run("run").step == 2 * 1600 / 64
    _, (_, shown) = sessions("docs/studies.md")
    assert shown.splitlines()[-1] in " ".join(icl("eval", "run", "--data.path=sums.npz").out.split())


def test_the_page_on_the_api_prints_what_it_shows(capsys):
    exec(*blocks("docs/api.md", "python"), {})
    assert [capsys.readouterr().out] == blocks("docs/api.md", "text")


@pytest.mark.slow
@pytest.mark.usefixtures("two_steps")
def test_the_page_on_studies_sweeps_and_draws(icl):
    sweep, *plots = commands("docs/studies.md")[:3]
    icl(*sweep[1:], "--index=0")
    assert all(".png" in icl(*each[1:]).out for each in plots)


@pytest.mark.slow
def test_the_page_on_models_trains_huginns_form(icl):
    Path("huginn.yaml").write_text(*blocks("docs/models.md", "yaml"))
    small = ["--trainer.max_steps=2", "--data.pool=8", "--evaluate.standard.examples=4", "--compile=false"]
    icl("fit", "--recipe=huginn.yaml", "--out=run", *small)
    assert load_run("run").model.coda is not None


@pytest.mark.slow
def test_the_page_on_puzzles_solves_what_is_typed(icl):
    for command in commands("docs/puzzles.md"):
        if command[2] == "trace":
            assert "is a solution" in icl(*command[1:]).out


TOOL_PAGES = ["recipes", "runs", "models", "compare", "looking-inside", "computer"]
FAMILY_PAGES = [
    "function-classes",
    "length-generalization",
    "algebra",
    "induction",
    "matrix-completion",
    "puzzles",
    "mixers",
    "positions",
    "reasoning",
]


@pytest.mark.slow
@pytest.mark.usefixtures("two_steps")
@pytest.mark.parametrize("page", TOOL_PAGES + FAMILY_PAGES)
def test_a_page_shows_the_words_that_its_commands_print(icl, page):
    """The numbers are left out, since they differ between processors."""
    words = re.compile(r"[A-Za-z_]{2,}").findall
    assert sessions(f"docs/{page}.md")
    for arguments, shown in sessions(f"docs/{page}.md"):
        assert words(shown) and set(words(shown)) <= set(words(icl(*arguments).out)), arguments


def test_the_page_on_reasoning_writes_what_it_shows():
    exec(*blocks("docs/reasoning.md", "python"), found := {})
    assert f"Written: {found['written']}\n" in blocks("docs/reasoning.md", "console")[0]


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        (page, *link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert links
    for page, target, section in links:
        linked = page.parent / target if target else page
        assert linked.exists(), (page, target)
        if section:
            headings = re.findall(r"^#+ (.+)", linked.read_text(), flags=re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert section in anchors, (page, section)


def test_the_page_on_matrix_completion():
    exec(blocks("docs/matrix-completion.md", "python")[0], {})


def test_the_page_on_tables(icl):
    _, given, filled = re.split(r"\$ .*\n", blocks("docs/tables.md", "console")[0])
    Path("sales.csv").write_text(given)
    assert icl("complete", "sales.csv").out == filled
    exec(*blocks("docs/tables.md", "python"), found := {})
    assert found["filled"].values[3, 1] == pytest.approx(30)


def test_the_page_on_function_classes_predicts_the_rows_that_it_held_out():
    exec(*blocks("docs/function-classes.md", "python"), found := {})
    truth = found["labels"][10:]
    tolerance = 0.1 * found["labels"].std()
    assert found["labels"][:10].mean() != pytest.approx(truth[0], abs=tolerance)  # A constant would not pass.
    assert found["predicted"].flatten().tolist() == pytest.approx(truth, abs=tolerance)


@pytest.mark.slow
def test_the_page_on_function_classes_scores_every_shift(icl):
    (command,) = [each for each in commands("docs/function-classes.md") if each[1] == "eval"]
    icl(*command[1:], "--evaluate.standard.examples=8", "--out=scores")
    rows = csv.DictReader(Path("scores/results.csv").read_text().splitlines())
    assert {row["evaluation"] for row in rows} == {"standard", *icl_lightning.FunctionTask().shifts}


@pytest.mark.slow
@pytest.mark.usefixtures("two_steps")
@pytest.mark.parametrize("command", [each for each in commands("docs/function-classes.md") if each[1] == "sweep"])
def test_the_page_on_function_classes_sweeps(icl, command):
    icl(*command[1:], "--index=0", "--out=sweep")
    (member,) = Path("sweep/members").glob("*/results.csv")
    assert load_run(member.parent).step == 2


def test_a_program_is_scored_beside_a_looped_model(icl):
    small = ["--trainer.max_steps=2", "--evaluate.standard.data.test_lengths=[5]", "--evaluate.standard.examples=16"]
    unused = [
        *(f"--evaluate.{name}=null" for name in ("oracle", "confidence", "confidence_per_example")),
        "--expect=[]",
    ]
    icl("fit", "--recipe=length/copy", "--out=runs/copy", *small, *unused)
    icl(*shlex.split(blocks("docs/length-generalization.md", "bash")[-1])[1:])
    (results,) = Path("runs/copy/evaluations").glob("*/results.csv")
    assert "standard,program,exact_match,5,1.0," in results.read_text()


@pytest.mark.slow
def test_the_page_on_comparing(icl):
    Path("hybrid.yaml").write_text(blocks("docs/compare.md", "yaml")[0])
    icl(*shlex.split(blocks("docs/compare.md", "bash")[1])[1:], "--trainer.max_steps=2", "--index=2")
    rows = csv.DictReader(Path("runs/card/summary.csv").read_text().splitlines())
    statuses = {(row["variant"], row["recipe"], row["status"]) for row in rows if row["kind"] == "model"}
    assert {each for each in statuses if each[2] != "unfinished"} == {("hybrid", "induction/recall-card", "ok")}


def test_the_page_on_comparing_draws_a_table_into_its_own_axes():
    exec(blocks("docs/compare.md", "python")[-1], found := {})
    noise = [row.value for row in found["run"].results if row[:2] == ("noise", "model") and row.x > 25]
    assert found["right"].lines[0].get_ydata().tolist() == noise and len(found["left"].lines[0].get_xdata()) == 41
    assert found["figure"].get_size_inches().tolist() == [5.5, 2.2]


def test_a_recipe_stands_alone_or_over_a_base_or_is_a_named_variant_of_another():
    listed = {each.name: yaml.safe_load(each.path.read_text()).get("extends", []) for each in list_recipes()}
    assert not [name for name in listed if "/bases/" in name or "/variants/" in name]
    for name, parents in listed.items():
        if isinstance(parents, str):
            assert "/bases/" in parents or parents.endswith("-card"), name  # A card is the base for any mixer.
        elif parents:
            recipe, variant = parents
            assert not isinstance(listed[recipe], list) and "/variants/" in variant, name
