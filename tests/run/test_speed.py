from pathlib import Path

import pytest
import torch
from helpers import ONE_THREAD, assert_same_weights, finish, how_it_ran, plain_trainer, start, weights
from looped_cases import SGD, OwnMixer
from torch._dynamo.utils import counters

from icl_lightning import FunctionTask, Transformer, fit, load_run
from icl_lightning.run import trainer as speed
from icl_lightning.run.recipe import load_recipe

CPU = torch.device("cpu")


@pytest.mark.slow
def test_compiled_training_equals_plain_within_rounding_and_resumes_exactly(icl, tiny_run):
    if not speed.compiler_works(CPU):
        pytest.skip("needs a C++ compiler")
    graphs = counters["stats"]["unique_graphs"]
    icl("fit", "--recipe=tiny.yaml", "--out=run", "--compile=true", "--checkpoints.keep_every=10")
    assert counters["stats"]["unique_graphs"] == graphs + 1  # For two layers, three stages and validation.
    assert_same_weights("run", tiny_run, tolerance=1e-4)

    unbroken = weights("run")
    for name in ("results.csv", "checkpoints/last.ckpt"):
        Path("run", name).unlink()
    finish(start("fit", "--resume=run", fresh=True))
    torch.testing.assert_close(weights("run"), unbroken, atol=0, rtol=0)


@pytest.mark.parametrize(
    "accelerator", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_compiled_looped_model_with_a_users_mixer_trains_as_the_plain_one(accelerator):
    if not speed.compiler_works(torch.device(accelerator)):
        pytest.skip("needs a C++ compiler")
    recipe = {
        "data": {"class_path": "ParityTask", "init_args": {"length": 6, "batch_size": 12, "validation_examples": 4}},
        "model": {"class_path": "LoopedTransformer", "init_args": {"layers": 1, "width": 16, "heads": 2}},
        "trainer": {"max_steps": 4, "accelerator": accelerator, "precision": "32-true"},
        "evaluate": {"standard": {"examples": 4}},
    }
    settings = {"model.mixer": OwnMixer(), "model.heads": 1, "model.optimizer": SGD()}
    fit(recipe, settings, out="plain")
    torch.compiler.reset()
    graphs = counters["stats"]["unique_graphs"]
    fit(recipe, settings | {"compile": True}, out="compiled")
    assert 1 <= counters["stats"]["unique_graphs"] - graphs <= 3  # Not one for each number of running examples.
    assert_same_weights("compiled", "plain", tolerance=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "device", "dynamic"),
    [
        ("regression/linear-paper", "cpu", False),
        ("regression/looped-paper", "cpu", False),
        ("length/parity-paper", "cpu", True),
        ("length/parity-paper", "meta", False),  # Like a GPU, it takes the looped step that has fixed shapes.
    ],
)
def test_a_step_runs_compiled_blocks_whose_shapes_vary_only_if_they_were_compiled_so(
    monkeypatch, name, device, dynamic
):
    graphs = []

    def backend(graph, inputs):
        graphs.append(any(isinstance(each, torch.SymInt) for each in inputs))
        return lambda *values: calls.append(graph) or graph(*values)

    calls, compile_in_place = [], torch.nn.Module.compile
    monkeypatch.setattr(
        torch.nn.Module, "compile", lambda *given, **options: compile_in_place(*given, backend=backend, **options)
    )
    small = {"model.layers": 2, "model.width": 8, "model.heads": 2, "data.batch_size": 6, "data.curriculum": None}
    recipe = load_recipe(name, small | ({"data.length": 5} if "parity" in name else {"data.points": 3}))
    task, trainer = recipe.task(), plain_trainer(max_steps=1)
    model, batch = recipe.model(task.spec).to(device), task.batch("train", 0, device)
    torch.compiler.reset()
    compiler = speed.Compiler(task)
    compiler.on_train_start(trainer, model)
    compiler.on_train_batch_start(trainer, model, batch, 0)
    model.training_loss(batch, 0)
    assert set(graphs) == {dynamic} and len(graphs) <= 3 and len(calls) >= 2

    calls.clear()
    compiler.on_validation_start(trainer, model)
    model.training_loss(batch, 0)
    compiler.teardown()
    assert not calls


@pytest.mark.slow
def test_without_a_compiler_training_says_so_once_and_goes_on(tiny_run, tmp_path):
    missing = {**ONE_THREAD, "CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    output = finish(start("fit", "--recipe=tiny.yaml", "--out=run", "--compile=true", env=missing, fresh=True))
    assert output.count("torch.compile does not work here") == 1 and "Traceback" not in output
    assert_same_weights("run", tiny_run)


@pytest.mark.parametrize(("name", "compiles"), [("regression/linear", False), ("regression/linear-paper", True)])
def test_only_long_runs_compile(name, compiles):
    recipe = load_recipe(name)
    task = recipe.task()
    assert speed.repays_compiling(recipe.model(task.spec), task, recipe.max_steps, CPU) == compiles


@pytest.mark.parametrize(("flags", "precision"), [("avx2 avx512f", "32-true"), ("avx2 amx_bf16", "bf16-mixed")])
def test_precision_follows_the_processor(icl, monkeypatch, tiny_run, flags, precision):
    Path("cpuinfo").write_text(f"flags : {flags}\n")
    monkeypatch.setattr("icl_lightning.core.hardware.Path", lambda _: Path("cpuinfo"))
    icl("fit", "--recipe=tiny.yaml", "--out=run", "--trainer.precision=null")
    assert how_it_ran("run")["precision"] == precision
    found, plain = ([row.value for row in load_run(run).results] for run in ("run", tiny_run))
    assert found == pytest.approx(plain, rel=0.02)


@pytest.mark.parametrize("mixer", ["softmax", "linear"])
def test_in_bfloat16_predictions_stay_float32_and_close(mixer):
    torch.manual_seed(0)
    task = FunctionTask()
    model, batch = Transformer(task.spec, mixer=mixer), task.batch("train", 0).select(slice(4))
    with torch.autocast("cpu"):
        fast = model(batch)
    torch.testing.assert_close(fast, model(batch), atol=0.03, rtol=0)
    assert not torch.equal(fast, fast.bfloat16().float())
