"""A member is reused only if a fresh run would give the same numbers, and nothing good is overwritten."""

import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT, assert_same_weights, snapshot

from icl_lightning import RunFailed, UsageError, compare, fit, reproduce, sweep
from icl_lightning.run.folder import RunFolder
from icl_lightning.run.sweeps import member

SHORT = {"trainer.max_steps": 2, "model.layers": 1, "data.validation_examples": 4}
FIRST = Path("sweep/members/seed=0")
TASK = """
from icl_lightning import FunctionTask

class Scaled(FunctionTask):
    def __init__(self, path: str = "", **arguments):
        super().__init__(**arguments)
        self.path = path

    def sample(self, count, rng, stage):
        from scale import SCALE

        batch = super().sample(count, rng, stage)
        return batch._replace(targets=batch.targets * SCALE * float(open(self.path).read()))
"""
OWN_TASK = {"data": {"class_path": "mine.Scaled", "dims": 3, "points": 7, "path": "factor.txt"}, **SHORT}


@pytest.fixture
def started(icl, monkeypatch):
    """The names of the jobs that have run. They run in this process, which is quicker."""
    names = []

    def run_here(jobs, slots):
        for job in jobs:
            names.append(job.name)
            try:
                fit(job.recipe, job.overrides, resume=job.folder, allow=job.allow)
                yield job, 0
            except (RunFailed, UsageError):
                yield job, 1

    monkeypatch.setattr("icl_lightning.run.sweeps.sweep.run_jobs", run_here)
    monkeypatch.setattr("icl_lightning.run.results.usual_figures", lambda *_: [])  # Slower than these runs.
    return names


@pytest.fixture
def own_task(monkeypatch, tmp_path):
    """A module in the working folder, which imports another from the path and reads a file."""
    Path("mine.py").write_text(TASK)
    Path("factor.txt").write_text("1")
    Path("site").mkdir()
    Path("site/scale.py").write_text("SCALE = 1")
    monkeypatch.syspath_prepend(tmp_path / "site")
    for name in ("mine", "scale"):
        monkeypatch.delitem(sys.modules, name, raising=False)


def one_seed(overrides=SHORT, **options):
    return sweep("tiny.yaml", {"seed": [0]}, overrides, out="sweep", **options)


def contents(folder):
    return {path.relative_to(folder): content for path, (content, _) in snapshot(folder).items()}


@pytest.mark.parametrize("change", [{"trainer.precision": "64-true"}, {"trainer.max_steps": 4}])
def test_after_a_change_a_member_equals_a_fresh_run_and_the_old_one_is_kept(started, change):
    old, run, table = one_seed(), contents(FIRST), Path("sweep/results.csv").read_text()
    new = one_seed(SHORT | change)
    assert new.rows == fit("tiny.yaml", SHORT | change, out="fresh").results != old.rows
    assert contents("sweep/superseded/seed=0") == run
    assert Path("sweep/superseded/tables/results.csv").read_text() == table


def test_what_cannot_change_a_result_costs_no_run(started):
    Path("unused.py").write_text("")
    one_seed(allow=["unused"])
    Path("unused.py").write_text("# An edit.")
    harmless = {"description": "Mine", "trainer.log_every_n_steps": 1, "trainer.precision": 32, "expect": []}
    one_seed(SHORT | harmless | {"model.mixer": "softmax"}, allow=["unused"])
    assert len(started) == 1 and not Path("sweep/superseded").exists()
    with pytest.raises(UsageError, match=r"another experiment: model\.width"):
        one_seed(SHORT | {"model.width": 8})


def test_an_edit_of_any_file_that_a_member_read_starts_it_afresh(started, own_task):
    errors = [one_seed(OWN_TASK, allow=["mine"]).rows[0].value]
    assert one_seed(OWN_TASK, allow=["mine"]).rows[0].value == errors[0] and len(started) == 1
    for file, text in [
        ("mine.py", TASK.replace("* S", "* 2 * S")),
        ("site/scale.py", "SCALE = 2.0"),
        ("factor.txt", "2"),
    ]:
        Path(file).write_text(text)
        del sys.modules["scale"]
        lines = []
        errors.append(one_seed(OWN_TASK, allow=["mine"], progress=lines.append).rows[0].value)
        assert f"since {Path(file).name} has changed" in lines[1]
    assert errors == sorted(set(errors)) and len(list(Path("sweep/superseded").glob("seed=0*"))) == 3


def test_an_edit_during_a_sweep_fails_the_members_that_missed_it(started, own_task):
    def edit_after_the_first(line):
        if line == "seed=0: finished":
            Path("factor.txt").write_text("2")

    with pytest.raises(RunFailed, match="1 of 2"):
        sweep("tiny.yaml", {"seed": [0, 1]}, OWN_TASK, out="sweep", allow=["mine"], progress=edit_after_the_first)
    assert {line.partition(",")[0] for line in Path("sweep/results.csv").read_text().splitlines()} == {"seed", "1"}


def test_other_first_weights_start_a_member_afresh(started, tiny_run):
    settings = {"trainer.max_steps": 1, "init_from": "start"}
    shutil.copytree(tiny_run, "start", ignore=shutil.ignore_patterns("results.csv"))
    old = one_seed(settings)
    shutil.copy("start/checkpoints/step-4.ckpt", "start/checkpoints/last.ckpt")
    assert one_seed(settings).rows != old.rows


@pytest.mark.slow
def test_a_member_that_was_extended_by_hand_is_not_reused(started):
    one_seed()
    fit(None, {"trainer.max_steps": 4}, resume=FIRST)
    reproduce("tiny.yaml", SHORT, out="runs")
    reproduce("tiny.yaml", SHORT | {"trainer.max_steps": 4}, out="runs")
    one_seed(SHORT | {"trainer.max_steps": 4})
    assert_same_weights(FIRST, "runs/tiny/members/seed=0")
    assert Path("runs/tiny/superseded/seed=0/results.csv").exists() and len(started) == 4


def test_a_machine_that_would_choose_another_precision_is_refused(started):
    Path("tiny.yaml").write_text(Path("tiny.yaml").read_text().replace(", precision: 32-true", ""))
    one_seed()
    record = RunFolder(FIRST).read_record()
    RunFolder(FIRST).update_record(training=[{**record["training"][0], "precision": "64-true"}])
    with pytest.raises(UsageError, match=r"add --trainer\.precision=64-true"):
        one_seed()
    one_seed(SHORT | {"trainer.precision": "64-true"})
    assert len(started) == 1


def test_a_command_that_fails_leaves_a_good_card_alone(started):
    def tables():
        return {path: each for path, each in snapshot("card").items() if path.suffix in (".csv", ".md", ".tex", ".png")}

    good, hot = {"good": {}}, {"hot": {"model.optimizer.adam_lr": 1e30}}
    compare(good, SHORT, recipes="tiny.yaml", out="card")
    before = tables()
    card = compare(good | hot, SHORT, recipes="tiny.yaml", out="card")
    assert before.items() < tables().items()
    assert card.path == Path("card/incomplete") and [row.status for row in card.rows[:2]] == ["ok", "diverged"]
    assert [row.higher_is_better for row in card.rows] == [False] * 4


def test_an_array_job_builds_the_recipe_of_its_own_member_alone(started, monkeypatch):
    def noting(name, overrides, allow):
        seeds.add(dict(overrides)["seed"])
        return load_recipe(name, overrides, allow)

    grid, seeds, load_recipe = {"seed": list(range(500))}, set(), member.load_recipe
    sweep("tiny.yaml", grid, SHORT, index=3)
    for module in ("member", "sweep"):
        monkeypatch.setattr(f"icl_lightning.run.sweeps.{module}.load_recipe", noting)
    results = sweep("tiny.yaml", grid, SHORT, index=7)
    assert seeds == {7} and {each["seed"] for each in results.labels} == {"3", "7"}
    with pytest.raises(UsageError, match="another experiment"):
        sweep("tiny.yaml", grid, SHORT | {"model.width": 8}, index=8)
    assert len(started) == 2


def test_a_member_from_an_earlier_release_is_kept_and_trained_again(started):
    stored = ROOT / "tests/stored/format-1"
    shutil.copytree(stored, FIRST)
    sweep(stored / "recipe.yaml", {"seed": [0]}, out="sweep")
    assert started == ["seed=0"] and RunFolder("sweep/superseded/seed=0").rows() == RunFolder(stored).rows()
