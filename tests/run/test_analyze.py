"""The plug point for analyses, as a user meets it."""

import json
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT

from icl_lightning import Means, Report, Row, UsageError, analyze, load_run
from icl_lightning.report.results_file import read_results
from icl_lightning.run.analyze import shipped_analyses
from icl_lightning.run.folder import RunFolder

MINE = '''
from __future__ import annotations

from icl_lightning import Row


def scaled(run: NotImported, word, *, factor: float = 2.0, twice=False):
    """Scale the step.

    Args:
        factor: What to multiply by.
    """
    return [Row("mine", word, "step", None, run.step * factor * (1 + twice))]


def odd(run, *, things: list[list[int]] = []): ...
def clash(run, *, step: int = 1): ...
'''


@pytest.fixture
def run(tiny_run, monkeypatch):
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    return Path(shutil.copytree(tiny_run, "run"))


def values(folder):
    return {row[:4]: row.value for row in read_results(Path(folder, "results.csv"))}


def test_the_manuals_analysis_gets_a_folder_a_table_and_a_figure(icl, run):
    section = (ROOT / "docs/extending.md").read_text().partition("## An analysis")[2]
    Path("mine.py").write_text(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1])
    printed = icl("analyze", "mine.ablate", run, "--examples=8").out
    opened, folder = load_run(run), run / "evaluations/step-12"
    batch = opened.task.batch("test", 0).select(slice(8))
    found = values(folder)
    error = (opened.model(batch) - batch.targets)[:, 6].square().mean().item()
    assert found["ablation", "whole", "error", 6] == pytest.approx(error / 3, rel=1e-4)
    opened.model.backbone.blocks[1].attention.out.weight.data.zero_()
    error = (opened.model(batch) - batch.targets)[:, 6].square().mean().item()
    assert found["ablation", "without 1.attention", "error", 6] == pytest.approx(error / 3, rel=1e-4)
    assert f"{error / 3:.3g}" in printed and (folder / "figures/ablation-error.png").exists()
    assert json.loads((folder / "run.json").read_text())["options"] == {"examples": 8}


def test_options_and_help_come_from_the_function(icl, run):
    Path("mine.py").write_text(MINE)
    shown = icl("analyze", "mine.scaled", "--help").out
    assert all(part in shown for part in ("Scale the step.", "What to multiply by.", "2.0", "--twice", "--step"))
    icl("analyze", "mine.scaled", run, "hi", "--factor=0.5", "--twice", "--step=4", "--out=found", "--allow=mine")
    assert values("found") == {("mine", "hi", "step", None): 4}
    for name, cause in [
        ("mine.scale", "Did you mean 'scaled'"),
        ("mine.odd", "cannot be typed as an option"),
        ("mine.clash", "has --step already"),
        ("yours.scaled", "yours.py"),
        ("./mine.py", "module.function"),
        ("gradients", "Did you mean 'gradient'"),
    ]:
        assert cause in icl("analyze", name, run, status=2).err


def test_a_file_that_came_with_a_run_runs_only_if_allowed(icl, run, monkeypatch):
    mark = Path("ran").absolute()
    (run / "mine.py").write_text(f"{MINE}\nopen({str(mark)!r}, 'w').close()")
    assert "--allow mine" in icl("analyze", "mine.scaled", run, "hi", status=2).err
    with monkeypatch.context() as inside:
        inside.chdir(run)
        assert "--allow mine" in icl("analyze", "mine.scaled", ".", "hi", status=2).err
    with pytest.raises(UsageError, match="--allow mine"):
        analyze("mine.scaled", run, word="hi")
    assert not mark.exists()
    icl("analyze", "mine.scaled", "--allow", "mine", run, "hi")
    assert mark.exists()


def test_from_python_a_function_meets_an_open_run(run):
    def steps(run, *, plus=0):
        return Report([Row("mine", "model", "step", torch.tensor(1), torch.tensor(run.step + plus))], figures={})

    report = analyze(steps, load_run(run, step=8), plus=1)
    assert report.path == run / "evaluations/step-8" and values(report.path) == {("mine", "model", "step", 1): 9}
    for call, cause in [
        (lambda: analyze(steps, run, out=report.path), "already holds"),
        (lambda: analyze(steps, run, minus=1), "minus"),
        (lambda: analyze(steps), "needs a run"),
        (lambda: analyze(lambda run: None, run), "must return"),
        (lambda: analyze(lambda run: [("a", "b", "c", 1, 2.0)], run), "must return"),
        (lambda: analyze(lambda run: [Row("a", "b", "c", 0.5, 2.0)], run), "whole number"),
        (lambda: analyze(lambda run: [Row("a", "b", "c", 1, torch.ones(2))], run), "one number"),
    ]:
        with pytest.raises(UsageError, match=cause):
            call()
    assert analyze(lambda run: Report(printed=["hi"]), run).path is None
    assert [path.name for path in (run / "evaluations").iterdir()] == ["step-8"]


COUNTED = """
from icl_lightning import Row
from icl_lightning.core.rows import Count, Rows

def counted(run):
    counts = {"a": Count(1200), "b": Count(7, 3), "c": Count(1200)}
    return Rows([Row(name, "model", "step", None, run.step) for name in counts], counts)
"""


@pytest.mark.parametrize("step", ["12", "all"])
def test_an_analysis_says_and_stores_how_many_examples_it_is_over(icl, run, step):
    Path("mine.py").write_text(COUNTED)
    printed = icl("analyze", "mine.counted", run, f"--step={step}", "--out=found").out
    assert "The results of a, c are over 1,200 examples.\n" in printed
    assert "b are over 7 examples. Another 3 were left out, because the model has trained on them." in printed
    assert RunFolder("found").rows().counts == {"a": (1200, 0), "b": (7, 3), "c": (1200, 0)}


def test_our_analyses_are_listed_without_importing_torch():
    code = "import sys; from icl_lightning.cli.main import app; app(['analyze', '--help'], standalone_mode=False)"
    shown = subprocess.check_output([sys.executable, "-c", f"{code}; print('torch' in sys.modules)"], text=True)
    assert "Every head's attention map" in shown and " eagle " in shown and shown.endswith("False\n")


def test_results_of_an_analysis_that_named_its_places_in_words_still_plot(icl):
    Path("old").mkdir()
    Path("old/run.json").write_text('{"format": 2, "axis": "loop", "analysis": "loops"}')
    rows = ["at 6,model,doubt,1,0.5,nan,nan", "at 6,model,doubt,2,0.1,nan,nan", "copy,head 0.1,effect,,0.9,0.8,1.0"]
    Path("old/results.csv").write_text("\n".join([",".join(Row._fields), *rows]))
    icl("plot", "old")
    assert {path.name for path in Path("old/figures").glob("*.png")} == {"at_6-doubt.png", "copy-effect.png"}


def test_the_help_lists_exactly_the_analyses_that_there_are(icl):
    assert set(re.findall(r"(?m)^    (\w+)  ", icl("analyze", "--help").out)) == set(shipped_analyses())


def test_the_toolboxes_can_be_imported_first():
    subprocess.check_call([sys.executable, "-c", "from icl_lightning import files, figures"])


def test_means_are_those_of_the_statistics_module(rng):
    means, numbers, xs = Means(), torch.randn(40, generator=rng), torch.arange(40) // 10 * 3
    for part in torch.arange(40).split(7):
        means.add("e", "p", "m", numbers[part], xs[part])
    means.add("e", "p", "m", torch.tensor([True, False]))
    *rows, lone = means.rows()
    assert [row.x for row in rows] == [0, 3, 6, 9] and (lone.x, lone.value) == (None, 0.5)
    for row, own in zip(rows, numbers.view(4, 10).tolist(), strict=True):
        assert row.value == pytest.approx(statistics.mean(own))
        assert row.high - row.value == pytest.approx(1.6449 * statistics.stdev(own) / 10**0.5, rel=1e-4)
    for x in (-1, 0.5, 10**7):
        with pytest.raises(UsageError, match="whole numbers"):
            means.add("e", "p", "m", numbers, x)
