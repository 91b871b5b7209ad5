"""`hf:NAME` as a run and as a solver, and what is never loaded."""

import json
import shutil
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
import yaml
from huggingface_hub import errors
from language_models import Reference

import icl_lightning
from icl_lightning.families.language import hub
from icl_lightning.report.results_file import read_results

COMMIT = "0123456789" * 4
FEW = "--evaluate.standard.examples=8"


def values(folder, predictor):
    return {row[:1] + row[2:4]: row.value for row in read_results(Path(folder, "results.csv")) if row[1] == predictor}


@pytest.fixture
def fetched(monkeypatch, tiny, tmp_path):
    """A hub that has the tiny model as lab/tiny.v1, and the list of what was asked of it."""
    asked, snapshot = [], shutil.copytree(tiny()[3:], tmp_path / "cache" / COMMIT)

    def download(repository, *_, revision=None, **__):
        asked.append((repository, revision))
        if repository != "lab/tiny.v1":
            raise errors.LocalEntryNotFoundError("There is no network.")
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *a, **k: download(*a, **k) / "config.json")
    hub._with_commit.cache_clear()
    hub._loaded.clear()
    return asked


def test_a_language_model_is_scored_as_a_run_and_as_a_solver_alike_and_drawn_beside_ours(icl, tiny, tiny_run):
    printed = icl("eval", tiny(), "--recipe=tiny.yaml", FEW, "--out=theirs").out
    icl("eval", tiny_run, f"--evaluate.standard.solvers.lm={tiny()}", FEW, "--out=ours")
    assert "over 8 examples" in printed and "claim" not in printed
    task = icl_lightning.FunctionTask(dims=3, points=7)
    rows = icl_lightning.evaluate(task, {"lm": icl_lightning.LanguageModel(tiny()).fit(task)}, examples=8)
    assert values("theirs", "model") == values("ours", "lm") == {row[:1] + row[2:4]: row.value for row in rows}
    assert len(rows) == 7 and values("theirs", "least_squares") == values("ours", "least_squares")
    assert "standard-error.png" in icl("plot", tiny_run, "theirs").out
    assert len(icl("export", "predictions", tiny(), "--recipe=tiny.yaml").out.splitlines()) == 1 + 40 * 7


def test_a_language_model_follows_changes_to_the_task_and_to_its_shots(icl, tiny):
    icl("eval", tiny(), "--recipe=tiny.yaml", FEW, "--data.dims=2", "--evaluate.standard.shifts=[weights_thrice]")
    (folder,) = Path("runs").glob("hf-*/evaluations/*")
    found = values(folder, "model")
    assert found["weights_thrice", "error", 6] == pytest.approx(found["standard", "error", 6], rel=1e-4)
    icl("eval", tiny(), "--recipe=tiny.yaml", FEW, "--data.dims=2", "--model.shots=1", "--out=shots")
    assert values("shots", "model")["standard", "error", 6] != found["standard", "error", 6]


def test_evaluations_that_only_vary_the_recipes_model_are_left_out(tiny):
    run = icl_lightning.load_run(tiny(), recipe="length/copy")
    assert len(icl_lightning.resolve_recipe("length/copy")["evaluate"]) > 1 == len(run.recipe["evaluate"])
    rows = run.evaluate({"data.length": 3, "data.test_lengths": [4], "evaluate.standard.examples": 4}).rows
    assert {(row.metric, row.x) for row in rows if row.predictor == "model"} == {("exact_match", 4), ("answer", 4)}


@pytest.mark.parametrize("analysis", [["lens"], ["paths"], ["probe"], ["attention"]], ids=lambda words: words[0])
def test_the_analyses_take_a_language_model(icl, tiny, analysis):
    Path("facts.yaml").write_text("extends: algebra/copying\ndata: {facts: 3, symbols: 6, structures: [C5]}")
    few = [] if analysis == ["attention"] else ["--examples=8"]
    icl("analyze", *analysis, tiny(), "--recipe=facts.yaml", *few, "--out=found")
    assert values("found", "model") or values("found", "head 1.3")


def test_without_a_recipe_the_task_is_repeated_words_unless_their_tokens_are_too_many(icl, tiny):
    assert isinstance(icl_lightning.load_run(tiny()).task, icl_lightning.RepeatedTokensTask)
    assert "over 8 examples" in icl("eval", tiny(), FEW, "--data.length=3", "--data.symbols=9").out
    assert "past the limit of 8,192" in icl("analyze", "induction", tiny(), "--examples=2", status=2).err


def test_the_revision_is_recorded_and_used_again(icl, fetched, tiny_run):
    icl("eval", "hf:lab/tiny.v1", "--recipe=tiny.yaml", FEW, "--out=run")
    icl("eval", tiny_run, "--evaluate.standard.solvers.least_squares=hf:lab/tiny.v1@main", FEW, "--out=solver")
    as_run, as_solver = (yaml.safe_load(Path(folder, "recipe.yaml").read_text()) for folder in ("run", "solver"))
    for described in (as_run["model"], as_solver["evaluate"]["standard"]["solvers"]["least_squares"]):
        assert described["init_args"]["name"] == f"hf:lab/tiny.v1@{COMMIT}"
    fetched.clear()
    hub._loaded.clear()
    icl("eval", "run", "--allow=hf:lab/tiny.v1", "--out=again")
    assert set(fetched) == {("lab/tiny.v1", COMMIT)} and values("again", "model") == values("run", "model")


@pytest.mark.parametrize("solver", ["hf:lab/tiny.v1", "{class_path: LanguageModel, name: 'hf:lab/tiny.v1'}"])
def test_someones_recipe_or_run_loads_no_model_that_the_user_has_not_named(icl, fetched, solver):
    Path("theirs.yaml").write_text(f"extends: tiny.yaml\nevaluate: {{standard: {{solvers: {{lm: {solver}}}}}}}")
    Path("variant.yaml").write_text(f"model: {solver}")
    for command in (["fit"], ["fit", "--allow=hf:lab/other"], ["example"], ["compare", "variant.yaml"]):
        recipe = "tiny.yaml" if command[0] == "compare" else "theirs.yaml"
        assert "--allow hf:lab/tiny.v1" in icl(*command, f"--recipe={recipe}", status=2).err
    assert not fetched
    small = ["--trainer.max_steps=1", "--data.validation_examples=2", FEW]
    icl("fit", "--recipe=theirs.yaml", "--allow=hf:lab/tiny.v1", "--out=run", *small)
    assert len(values("run", "lm")) == 7
    fetched.clear()
    assert "--allow hf:lab/tiny.v1" in icl("eval", "run", status=2).err and not fetched


def test_someones_checkpoint_loads_no_model_either(fetched, tiny_run):
    checkpoint = torch.load(tiny_run / "checkpoints/last.ckpt")
    checkpoint["icl_model"] = {"class_path": "icl_lightning.LanguageModel", "init_args": {"name": "hf:lab/tiny.v1"}}
    torch.save(checkpoint, "theirs.ckpt")
    with pytest.raises(icl_lightning.UsageError, match="would be downloaded"):
        icl_lightning.Model.load_from_checkpoint("theirs.ckpt")
    with pytest.raises(icl_lightning.UsageError, match="is named as hf:NAME"):
        icl_lightning.LanguageModel("lab/tiny.v1")
    assert not fetched


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_models_own_code_and_pickled_weights_are_never_loaded(icl, tiny):
    shutil.copytree(tiny()[3:], "theirs")
    Path("theirs/own.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w').close()")
    edit_config("theirs", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    edit_config("theirs", attn_implementation="lab/kernel")
    assert icl_lightning.LanguageModel("hf:theirs").pretrained.network.config.model_type == "gpt2"
    hub._loaded.clear()
    edit_config("theirs", model_type="own")
    assert "needs code of its own" in icl("eval", "hf:theirs", status=2).err and not Path("ran").exists()

    shutil.copytree(tiny()[3:], "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    weights = Reference(tiny()).network.state_dict()
    torch.save(weights, "pickled/pytorch_model.bin")
    assert "no weights as safetensors" in icl("eval", "hf:pickled", status=2).err
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "pytorch_model.bin")}
    Path("pickled/model.safetensors.index.json").write_text(json.dumps(index))
    assert "no weights as safetensors" in icl("eval", "hf:pickled", status=2).err


def test_each_mistake_gets_one_plain_line(icl, tiny, fetched, tiny_run, monkeypatch):
    shutil.copytree(tiny()[3:], "deeper")
    edit_config("deeper", n_layer=3)
    shutil.copytree(tiny()[3:], "mute", ignore=shutil.ignore_patterns("tokenizer*"))
    for arguments, cause in [
        (["eval", "hf:lab/other"], "not in the cache, and the Hugging Face hub cannot be reached"),
        (["eval", "hf:deeper"], "has no weights for transformer.h.2"),
        (["eval", "hf:mute"], "tokenizer"),
        (["eval", tiny(), "--recipe=tiny.yaml", "--data.points=200"], "reads at most 512"),
        (["eval", tiny(), "--recipe=completion/centralized"], "CompletionTask has no form as text"),
        (["eval", tiny(), "--step=3"], "has no checkpoint"),
        (["eval", tiny_run, "--recipe=tiny.yaml"], "has a recipe of its own"),
        (["fit", "--recipe=tiny.yaml", f"--model={tiny()}"], "cannot be trained"),
        (["analyze", "gradient", tiny(), "--recipe=tiny.yaml", "--examples=2"], "no gradient"),
    ]:
        (line,) = icl(*arguments, status=2).err.splitlines()
        assert cause in line
    assert not Path("runs").exists()

    def refuse(*_, **__):
        raise errors.RepositoryNotFoundError.__new__(errors.RepositoryNotFoundError)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    assert "neither a folder nor a model" in icl("eval", "hf:lab/missing", status=2).err
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'icl-lightning[language]'" in icl("eval", "hf:lab/missing", status=2).err
