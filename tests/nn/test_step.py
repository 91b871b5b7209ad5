"""A training step is a function of the weights, the batch and the step: in any loop, compiled, and on any device."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from helpers import plain_trainer, public_subclasses, weights
from looped_cases import CASES
from torch import nn
from torch.testing import assert_close

import icl_lightning as icl
from icl_lightning.nn import sequence
from icl_lightning.nn.loop import unroll

SMALL = {"layers": 1, "width": 8, "heads": 2}
COPY = icl.CopyTask(length=4, batch_size=6)
REGRESSION = icl.FunctionTask(dims=2, points=4, batch_size=6)
KINDS = {
    "plain": (icl.Transformer, {}),
    "looped": (icl.LoopedTransformer, {"loops": icl.RampedLoops(1, 4, 1, 2), "halting": icl.FixedHalting(4)}),
    "pondering": (icl.LoopedTransformer, {"loops": icl.RandomLoops(1, 4), "halting": icl.PonderHalting(cap=4)}),
}


def small(architecture=icl.LoopedTransformer, task=COPY, seed=0, **settings):
    torch.manual_seed(seed)
    return architecture(task.spec, **{**SMALL, **deepcopy(settings)})


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_plain_loop_a_stock_trainer_and_fit_reach_the_same_weights(kind):
    (architecture, settings), steps = KINDS[kind], 6
    task = icl.CopyTask(length=4, batch_size=6, validation_examples=4, seed=3)

    model = small(architecture, seed=3, **settings)
    optimizer, scheduler = model.build_optimizer(steps)
    for step in range(steps):
        model.training_loss(task.batch("train", step), step).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    stock = small(architecture, seed=3, **settings)
    plain_trainer(max_steps=steps).fit(stock, task)
    recipe = {
        "seed": 3,
        "data": {"class_path": "CopyTask", "length": 4, "batch_size": 6, "validation_examples": 4},
        "model": {"class_path": architecture.__name__, **SMALL, **settings},
        "trainer": {"max_steps": steps, "accelerator": "cpu", "precision": "32-true", "log_every_n_steps": 2},
        "evaluate": {"standard": {"examples": 4}},
    }
    run = icl.fit(recipe)
    assert_close(stock.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert_close(weights(run), model.state_dict(), atol=0, rtol=0)
    first = small(architecture, seed=3, **settings).state_dict()
    assert not any(torch.equal(first[name], each) for name, each in model.state_dict().items())
    logged = {each.name for each in run.curves()}
    assert "train/accuracy" in logged and ("train/loss_by_loop/01" in logged) == (kind != "plain")


@pytest.mark.parametrize("kind", KINDS)
def test_the_loss_leaves_nothing_on_the_module_and_ignores_earlier_calls(kind):
    model, batch = small(KINDS[kind][0], **KINDS[kind][1]), COPY.batch("train", 0)
    before = [dict(vars(module)) for module in model.modules()]
    first = model.training_loss(batch, 3)
    for module, attributes in zip(model.modules(), before, strict=True):
        assert vars(module).keys() == attributes.keys()
        assert all(vars(module)[name] is value for name, value in attributes.items())
    model(batch), model.training_loss(COPY.batch("train", 1), 5)
    assert torch.equal(model.training_loss(batch, 3), first)


def test_the_loss_by_loop_is_that_of_the_predictions_after_so_many_loops():
    model, batch = small(loops=icl.FixedLoops(3)).eval(), COPY.batch("train", 0)
    metrics = model.training_metrics(batch, 0)
    for loop in (1, 2, 3):
        model.halting = icl.FixedHalting(loop)
        logits, targets = model(batch)[batch.scored], batch.targets[batch.scored]
        assert metrics[f"loss_by_loop/0{loop}"] == pytest.approx(nn.functional.cross_entropy(logits, targets).item())
    assert metrics["accuracy"] == pytest.approx((logits.argmax(dim=-1) == targets).float().mean().item())


@pytest.mark.parametrize("schedule", [icl.RandomLoops(1, 50), icl.TaskLoops(extra=50), icl.TaskLoops(astray=1)])
def test_random_loop_counts_differ_between_steps_and_between_seeds(schedule):
    def counts(seed):
        batch = icl.CopyTask(seed=seed).batch("train", 0)._replace(loops=torch.tensor([20]))
        return tuple(int(schedule.counts(batch, step)) for step in range(8))

    assert counts(0) == counts(0) and len({counts(seed) for seed in range(4)}) == 4 and len(set(counts(1))) > 3


@pytest.mark.parametrize("name", ["plain", "learned stop", "ponder", "random loops", "hold", "gradient window"])
def test_training_on_a_prediction_is_refused(name):
    model, batch = small(**CASES[name]), COPY.batch("train", 0)
    with pytest.raises(icl.UsageError, match="training_loss"):
        model.loss(model(batch), batch).backward()
    model.eval()(batch).sum().backward()  # As an analysis does.


@pytest.mark.parametrize("settings", [{}, {"loops": icl.FixedLoops(3), "halting": icl.FixedHalting(3)}])
def test_a_prediction_after_the_same_loops_has_the_gradients_of_training(settings):
    model, batch = small(**settings).eval(), COPY.batch("train", 0)
    predicted, trained = model.loss(model(batch), batch), model.training_loss(batch, 0)
    assert_close(gradients(model, predicted), gradients(model, trained))


@pytest.mark.parametrize("name", ["plain", "learned stop", "ponder"])
def test_terms_added_in_loss_and_in_extra_loss_count_once(name):
    class Penalised(icl.LoopedTransformer):
        def loss(self, predictions, batch):
            return super().loss(predictions, batch) + 10

        def extra_loss(self, batch):
            return 100.0

    settings, batch = {**CASES[name], "hold": 0}, COPY.batch("train", 0)
    added = small(Penalised, **settings).training_loss(batch, 0) - small(**settings).training_loss(batch, 0)
    assert added.item() == pytest.approx(110)


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        *(pytest.param(COPY, settings, id=name) for name, settings in CASES.items()),
        pytest.param(REGRESSION, {**KINDS["pondering"][1], "tokens": "interleaved"}, id="a stop for each position"),
    ],
)
def test_fixed_shapes_and_the_growing_batch_give_the_same_loss_and_gradients(task, settings, monkeypatch):
    model, found, sizes = small(task=task, **settings), [], set()
    for fixed in (False, True):
        for module in (unroll, sequence):
            monkeypatch.setattr(module, "avoids_waiting", lambda _, fixed=fixed: fixed)
        if fixed:
            model.backbone.register_forward_pre_hook(lambda _, inputs: sizes.add(len(inputs[0])))
        losses, carried = [], None
        for step in range(3):
            loss, carried = model.carried_loss(task.batch("train", step), step, carried)
            losses.append(loss)
        found.append((losses, gradients(model, sum(losses))))
    assert_close(*found, atol=1e-5, rtol=1e-4)
    assert sizes == {task.batch_size}


def test_counts_past_a_schedules_bound_never_pass_for_a_loss(monkeypatch):
    class Doubled(icl.TaskLoops):
        def counts(self, batch, step):
            return 2 * batch.loops

    batch, expected = COPY.batch("train", 0), small(loops=Doubled()).training_loss(COPY.batch("train", 0), 0)
    monkeypatch.setattr(unroll, "avoids_waiting", lambda _: True)
    assert_close(small(loops=Doubled()).training_loss(batch, 0), expected)
    stale = batch._replace(loops=2 * batch.loops)
    assert small().training_loss(stale, 0).isnan()
    assert_close(small().training_loss(stale.to("cpu"), 0), expected)


def trainable_models():
    """Every shipped model, mixer, schedule and trained halting rule, each with its task."""
    completion, backbone = icl.CompletionTask(batch_size=2), {"backbone": nn.Linear(8, 8), "width": 8}
    found = {
        "SequenceModel": (COPY, lambda: icl.SequenceModel(COPY.spec, **deepcopy(backbone))),
        "LoopedModel": (COPY, lambda: icl.LoopedModel(COPY.spec, **deepcopy(backbone))),
        "Transformer": (COPY, lambda: small(icl.Transformer, positions=icl.RotaryPositions(), convolution=2)),
        "LoopedTransformer": (COPY, lambda: small(**CASES["learned stop in a window"])),
        "FeatureTransformer": (REGRESSION, lambda: small(icl.FeatureTransformer, REGRESSION)),
        "CompletionTransformer": (completion, lambda: icl.CompletionTransformer(completion.spec)),
        "ponder by position": (REGRESSION, lambda: small(task=REGRESSION, **KINDS["pondering"][1])),
    }
    # A LatentTransformer reads where the pauses are, to cut its rows there.
    assert {each.__name__ for each in public_subclasses(icl.Model)} - {"LatentTransformer"} <= found.keys()
    for name in ("ponder", "extra and astray", "ponder with one loop", "hold", "joined", "progressive", "carried"):
        found[name] = COPY, lambda name=name: small(**CASES[name])
    for mixer in public_subclasses(icl.Mixer):
        task = icl.SudokuTask(format="candidates", pool=1, batch_size=1) if mixer is icl.SudokuSums else COPY
        found[mixer.__name__] = task, partial(small, icl.Transformer, task, mixer=mixer(), heads=4)
    sums = icl.AdditionTask(length=3, batch_size=4, unequal=True)
    for positions in public_subclasses(icl.Positions):
        if positions is not icl.RandomizedPositions:
            found[positions.__name__] = sums, partial(small, icl.Transformer, sums, positions=positions())
    mazes = icl.MazeTask(size=4, pool=2, batch_size=2)
    found["GridMask"] = mazes, lambda: small(icl.Transformer, mazes, mask=icl.GridMask(), heads=4)
    return [pytest.param(*each, id=name) for name, each in found.items()]


@pytest.mark.parametrize(("task", "build"), trainable_models())
def test_the_loss_and_its_backward_pass_read_no_value(task, build):
    model, batch = build().to("meta"), task.batch("train", 1, "meta")
    _, carried = model.carried_loss(batch, 0)
    model.carried_loss(batch, 1, carried)[0].backward()
    assert all(each.grad.is_meta for each in model.parameters())


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers lack parts of Python that the step uses")
@pytest.mark.parametrize(("task", "build"), trainable_models())
def test_the_loss_compiles_without_a_break(task, build):
    torch.compiler.reset()
    model, batch = build(), task.batch("train", 1)
    compiled = torch.compile(model.carried_loss, fullgraph=True, backend="eager")
    _, carried = model.carried_loss(batch, 0)
    with torch.random.fork_rng():  # Abacus and coupling draw offsets, which must be the same in both passes.
        ours, _ = compiled(batch, 1, carried)
    plain, _ = model.carried_loss(batch, 1, carried)
    assert_close((ours, gradients(model, ours)), (plain, gradients(model, plain)), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers lack parts of Python that the step uses")
def test_one_graph_serves_every_step_of_a_random_schedule():
    torch.compiler.reset()
    model, batch = small(task=REGRESSION, **KINDS["pondering"][1]), REGRESSION.batch("train", 0)
    compiled = torch.compile(model.training_loss, fullgraph=True, backend="aot_eager")
    compiled(batch, 2), compiled(batch, 3)  # The second call tells the compiler that the step varies.
    with torch.compiler.set_stance("fail_on_recompile"):
        for step in range(4, 12):
            assert_close(compiled(batch, step), model.training_loss(batch, step))


@pytest.mark.parametrize(("task", "build"), trainable_models())
def test_a_model_says_that_it_takes_a_batch(task, build):
    with pytest.raises(icl.UsageError, match="takes a Batch, not a Tensor"):
        build()(task.batch("train", 0).inputs)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers lack parts of Python that the step uses")
def test_a_compiled_step_runs_the_loops_of_a_carried_example_that_is_longer_than_any_new_one():
    torch.compiler.reset()
    model, first = small(carry=icl.Carry(steps=9, exploration=0.5)), COPY.batch("train", 0)
    short = icl.CopyTask(length=1, batch_size=6).batch("train", 0)
    compiled = torch.compile(model.carried_loss, fullgraph=True, backend="aot_eager")
    _, carried = model.carried_loss(first, 0)
    assert short.most_loops < first.most_loops
    for step in range(1, 6):
        with torch.compiler.set_stance("fail_on_recompile" if step > 3 else "default"):
            ours, after = compiled(short, step, carried)
        assert_close(ours, model.carried_loss(short, step, carried)[0])
        carried = after
