"""Today's looped models against plain loops, and the state that is carried from step to step."""

import math
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_weights, checkpoint, finish, plain_trainer, run_of, start
from torch import nn
from torch.testing import assert_close

import icl_lightning as icl
from icl_lightning.interpret import analyses

MAZES = icl.MazeTask(size=4, pool=64, batch_size=6, validation_examples=2, seed=0)
COPY = icl.CopyTask(length=3, batch_size=6, seed=0)
FORMS = {
    "huginn": {"prelude": 1, "coda": 1, "injection": icl.JoinedInjection(start="random"), "gradient_window": 2},
    "deep thinking": {"injection": icl.JoinedInjection(), "loops": icl.ProgressiveLoops(4), "dropout": 0.1},
    "trm": {
        **{"injection": icl.NestedInjection(inner=2, start="learned"), "gradient_window": 1, "post_norm": True},
        **{"carry": icl.Carry(steps=3, exploration=0), "halting": icl.CorrectnessHalting(cap=3)},
    },
}


def small(task=MAZES, **settings):
    torch.manual_seed(0)
    usual = {"layers": 1, "width": 8, "heads": 2, "tokens": "plain", "init_std": 0.3, "mask": icl.FullMask()}
    return icl.LoopedTransformer(
        task.spec, **usual | {"loops": icl.FixedLoops(3), "halting": icl.FixedHalting(3)} | settings
    )


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


def test_huginns_step_equals_a_plain_loop():
    model, batch = small(**FORMS["huginn"], loops=icl.PoissonLoops(6)), MAZES.batch("train", 0)
    count = model.loops.counts(batch, 0)
    torch.manual_seed(1)
    loss = model.training_loss(batch, 0)

    torch.manual_seed(1)
    e = model.prelude(model.read_in(batch.inputs))
    h = torch.randn_like(e)
    for loop in range(count):
        h = h.detach() if loop <= count - 2 else h
        h = model.backbone(torch.cat([h, e], dim=-1) @ model.injection.adapter.weight.T)
    plain = F.cross_entropy(model.read_out(model.coda(h)).mT, batch.targets)
    assert count > 2
    assert_close((loss, gradients(model, loss)), (plain, gradients(model, plain)))


def test_trms_steps_equal_a_plain_loop():
    model, carried = small(**FORMS["trm"]), None
    f, (y0, z0) = model.backbone, model.injection.first.detach().chunk(2)
    free, age, x, labels, y, z = torch.ones(6, dtype=torch.bool), 0, 0, 0, y0, z0
    refills, first = [], MAZES.batch("train", 0)
    *_, (_, third, _) = model.loop(first.inputs).states(icl.FixedHalting(3))
    model.halting.head.bias.data -= model.halting(third.hidden, first.scored).quantile(0.5)  # So half of them stop.
    for step in range(5):
        new = MAZES.batch("train", step)
        x, labels = new.inputs.where(free[:, None, None], x), new.targets.where(free[:, None], labels)
        y, z, age = y0.where(free[:, None, None], y), z0.where(free[:, None, None], z), age * ~free + 1
        e, stop_losses = model.read_in(x), []
        for loop in range(3):
            with torch.set_grad_enabled(loop == 2):
                for _ in range(2):
                    z = f(z + y + e)
                y = f(y + z)
            logits = model.read_out(y)
            votes = model.halting.head(torch.cat([y, z], dim=-1))[..., 0]
            stop = -(-votes).logsumexp(dim=-1)
            right = (logits.argmax(dim=-1) == labels).all(dim=-1)
            stop_losses.append(F.binary_cross_entropy_with_logits(stop, right.float()))
        plain = F.cross_entropy(logits.mT, labels) + 0.5 * sum(stop_losses) / 3
        y, z, free = y.detach(), z.detach(), (stop > 0) | (age == 3)

        loss, carried = model.carried_loss(new, step, carried)
        assert_close((loss, gradients(model, loss)), (plain, gradients(model, plain)), atol=1e-5, rtol=1e-4)
        assert carried["free"].tolist() == free.tolist()
        refills += age[free].tolist()
    assert 3 in refills and min(refills) < 3


def test_the_stop_head_learns_whether_all_is_right_and_stops_at_its_threshold():
    rule = icl.CorrectnessHalting(weight=1, threshold=0.9)
    chances, right = torch.tensor([[0.2, 0.95, 0.5]]), torch.tensor([[False, True, True]])
    ran, logits = torch.tensor([[True, True, False]]), chances.logit() - math.log(9)
    loss = rule.loss(icl.Trajectory(logits, torch.zeros(1, 3), ran, None, torch.ones(1), right))
    assert float(loss) == pytest.approx(-(math.log(0.8) + math.log(0.95)) / 2)
    rule.build(1)
    nn.init.ones_(rule.head.weight), nn.init.zeros_(rule.head.bias)
    stops = rule(torch.tensor([0.89, 0.91]).logit().view(2, 1, 1), torch.ones(2, 1, dtype=torch.bool)) > 0
    assert stops.tolist() == [False, True]


def test_the_long_tailed_count_has_its_mean_and_variance():
    batch = MAZES.batch("train", 0)
    counts = [icl.PoissonLoops(32, most=1000).counts(batch, step) for step in range(3000)]
    assert statistics.mean(counts) == pytest.approx(32, rel=0.03)
    assert statistics.variance(counts) == pytest.approx(31 + 31**2 * math.expm1(0.25), rel=0.15)
    assert counts[:9] != [icl.PoissonLoops(32).counts(batch._replace(seed=1), step) for step in range(9)]


def test_progressive_loops_run_some_without_gradient_and_then_some_with():
    model, batch, seen = small(loops=icl.ProgressiveLoops(3)), MAZES.batch("train", 0), set()
    model.backbone.register_forward_hook(lambda *_: tracked.append(torch.is_grad_enabled()))
    for step in range(60):
        tracked = []
        model.training_loss(batch, step)
        seen.add("".join(".x"[each] for each in tracked))
    assert seen == {"x", "xx", "xxx", ".x", ".xx", "..x"}


def test_a_post_norm_block_with_normalised_queries_and_keys_equals_its_equations():
    model = small(post_norm=True, norm="rms", mlp_ratio=0, heads=1, mixer=icl.SoftmaxAttention(qk_norm=True))
    block, hidden = model.backbone.blocks[0], torch.randn(2, 5, 8)

    def unit(values):
        return values / values.square().mean(dim=-1, keepdim=True).sqrt()

    q, k, v = block.attention.query_key_value(hidden).chunk(3, dim=-1)
    expected = unit(hidden + block.attention.out((unit(q) @ unit(k).mT / 8**0.5).softmax(dim=-1) @ v))
    assert_close(block(hidden, torch.ones(5, 5, dtype=torch.bool)), expected, atol=1e-4, rtol=0)


def test_dropout_acts_only_in_training():
    model, batch = small(dropout=0.5), MAZES.batch("train", 0)
    assert model.training_loss(batch, 0) != model.training_loss(batch, 0)
    assert torch.equal(icl.predict(model, batch), icl.predict(small(), batch))


def test_a_prelude_and_a_coda_see_no_padding():
    model, batch = small(COPY, prelude=1, coda=1, halting=icl.ConfidenceHalting(per="example")), COPY.batch("train", 0)
    width = int((batch.inputs[0] != COPY.padding).sum())
    alone = icl.Batch(*(each[:1, :width] for each in batch[:3]))
    assert width < batch.inputs.shape[1]
    assert_close(icl.predict(model, batch)[:1, :width], icl.predict(model, alone))
    first = batch._replace(scored=batch.scored & (torch.arange(6) == 0)[:, None])
    assert_close(model.training_loss(first, 0), model.training_loss(alone, 0))


@pytest.mark.parametrize("form", FORMS)
def test_halting_rules_and_analyses_work_on_each_form(form):
    model, batch = small(COPY, **FORMS[form]).eval(), COPY.batch("test", 0).select(slice(2))
    assert analyses.loops(run_of(model, COPY), examples=2, loops=3).rows
    assert len(analyses.trace(run_of(model, COPY), "01", loops=3).printed[0].lines) == 3
    for rule in (icl.OracleHalting(), icl.ConfidenceHalting(), icl.ConvergenceHalting(), icl.FixedHalting(2)):
        model.halting = rule
        icl.check_no_leak(model, COPY)
        assert icl.predict(model, batch).isfinite().all()

    def seeded(function, *arguments):
        torch.manual_seed(0)
        return function(model, *arguments)

    other = COPY.batch("test", 1).select(slice(2))
    found = seeded(icl.capture, batch, ["*.state", "output"])
    *_, last, _ = found
    assert_close(seeded(icl.patch, other, {last: found[last]}), found["output"])
    assert not torch.allclose(seeded(icl.patch, batch, {"0.state": torch.zeros_like}), found["output"])


def test_an_example_of_any_length_stays_and_goes_on_from_its_own_state():
    task = icl.CopyTask(length=5, batch_size=2, seed=0)
    settings = {"positions": icl.NoPositions(), "carry": icl.Carry(steps=3), "loops": icl.TaskLoops()}
    model, carried, batches = small(task, **settings), None, [task.batch("train", step) for step in range(3)]
    assert len({each.inputs.shape for each in batches}) > 1
    for step, batch in enumerate(batches):
        _, carried = model.carried_loss(batch, step, carried)
    first = batches[0]
    whole = model.loop(first.inputs).run(icl.OracleHalting(), 3 * first.loops).hidden
    present = first.inputs != task.padding
    assert_close(carried["hidden"][:, : present.shape[1]][present], whole[present], atol=1e-4, rtol=0)
    assert carried["free"].all()


def test_an_exploring_example_stays_although_the_rule_stops_it():
    def stays(exploration):
        carry, carried, ages = icl.Carry(steps=5, exploration=exploration), None, []
        for step in range(200):
            _, slots = carry.refill(carried, MAZES.batch("train", step), step, None)
            carried = carry.advance(slots, torch.zeros(6, 16, 1), torch.ones(6, dtype=torch.bool))
            ages += carried["age"][carried["free"]].tolist()
        return ages

    assert set(stays(0)) == {1} and set(stays(1)) == {2, 3, 4, 5}
    assert statistics.mean(age > 1 for age in stays(0.1)) == pytest.approx(0.1, abs=0.03)


def test_what_cannot_be_whole_under_a_carry_is_refused():
    with pytest.raises(icl.UsageError, match="carried_loss"):
        small(carry=icl.Carry()).training_loss(MAZES.batch("train", 0), 0)
    for rule in (icl.LearnedHalting(), icl.PonderHalting()):
        with pytest.raises(icl.UsageError, match="CorrectnessHalting"):
            small(carry=icl.Carry(), halting=rule).carried_loss(MAZES.batch("train", 0), 0)


@pytest.mark.parametrize("accumulated", [1, 4])
def test_a_trainer_carries_as_a_plain_loop_does(accumulated):
    model, carried = small(**FORMS["trm"]), None
    optimizer, scheduler = model.build_optimizer(5)
    for step in range(5):
        loss, carried = model.carried_loss(MAZES.batch("train", step), step, carried)
        loss.backward()
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
    stock = small(**FORMS["trm"])
    plain_trainer(max_steps=5, accumulate_grad_batches=accumulated).fit(stock, MAZES)
    assert_close(stock.state_dict(), model.state_dict(), atol=1e-5 * (accumulated > 1), rtol=0)


ROWS = torch.stack([torch.arange(20), torch.arange(20) % 7], dim=1)


def rows_task(batch_size=5):
    """16 training rows, each named by its first token. So an epoch ends on a batch of one."""
    return icl.DatasetTask(inputs=ROWS, targets=ROWS[:, 1] % 4, batch_size=batch_size, seed=0)


def explorer(**settings):
    """Its rule stops every example at once, so that exploration alone decides how long one stays."""
    usual = {"carry": icl.Carry(steps=5, exploration=0.5), "halting": icl.ConvergenceHalting(tolerance=9)}
    return small(rows_task(), mask=icl.CausalMask(), **usual | settings)


@pytest.mark.parametrize("accumulated", [1, 2, 5])
def test_exploration_and_an_epochs_short_batch_do_not_depend_on_the_accumulation(accumulated):
    model, task, carried, ages = explorer().double(), rows_task(), None, set()
    optimizer, scheduler = model.build_optimizer(12)
    for step in range(12):
        loss, carried = model.carried_loss(task.batch("train", step), step, carried)
        loss.backward()
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        ages.update(carried["age"].tolist())
    stock = explorer()
    plain_trainer(max_steps=12, accumulate_grad_batches=accumulated, precision="64-true").fit(stock, task)
    assert_close(stock.state_dict(), model.state_dict(), atol=1e-6, rtol=0)
    assert len(ages) > 3


def test_an_epochs_short_batch_neither_empties_the_slots_nor_enlarges_the_loss():
    model, task, carried = explorer(carry=icl.Carry(steps=6), halting=icl.FixedHalting(1)), rows_task(), None
    assert len(task.batch("train", 3).inputs) == 1
    for step in range(6):
        loss, carried = model.carried_loss(task.batch("train", step), step, carried)
        assert carried["age"].tolist() == [step + 1] * 5
        assert torch.equal(carried["inputs"], task.batch("train", 0).inputs)
        logits = model.read_out(carried["hidden"])[carried["scored"]]
        assert_close(loss, F.cross_entropy(logits, carried["targets"][carried["scored"]]))


@pytest.mark.parametrize("batch_size", [4, 5])
def test_every_row_gets_a_slot_even_if_the_stays_keep_time_with_the_epochs(batch_size):
    carry, task, carried, taken = icl.Carry(steps=4), rows_task(batch_size), None, []
    assert task.steps_per_epoch == carry.steps
    for step in range(1600):
        batch, slots = carry.refill(carried, task.batch("train", step), step, None)
        carried = carry.advance(slots, torch.zeros(batch_size, 2, 1), torch.zeros(batch_size, dtype=torch.bool))
        taken += batch.inputs[slots["age"] == 0, 0].tolist()
    counts = [taken.count(row) for row in set(taken)]
    assert counts == pytest.approx([400 * batch_size / 16] * 16, rel=0.3)


def test_epochs_are_refused_under_a_carry():
    with pytest.raises(icl.UsageError, match="max_epochs cannot act under carry"):
        plain_trainer(max_epochs=2).fit(explorer(), rows_task())
    np.savez("rows.npz", inputs=ROWS, targets=ROWS[:, 1] % 4)
    Path("carry.yaml").write_text(RECIPE)
    changes = {"data": {"class_path": "DatasetTask", "path": "rows.npz"}, "trainer.max_epochs": 2}
    with pytest.raises(icl.UsageError, match="max_epochs cannot act under carry"):
        icl.fit("carry.yaml", changes, out="run")
    assert not Path("run").exists()


def test_a_resume_with_a_smaller_batch_has_fewer_slots():
    Path("carry.yaml").write_text(RECIPE)
    icl.fit("carry.yaml", {"trainer.max_steps": 2}, out="run")
    icl.fit(resume="run", overrides={"trainer.max_steps": 3, "data.batch_size": 3})
    assert checkpoint("run")["carried"]["age"].tolist() == [1] * 3


RECIPE = """
data: {class_path: MazeTask, init_args: {size: 4, pool: 64, batch_size: 5, validation_examples: 2}}
model:
  class_path: LoopedTransformer
  init_args:
    {layers: 1, width: 8, mask: GridMask, tokens: plain, gradient_window: 1, carry: {steps: 4, exploration: 0},
     halting: {class_path: CorrectnessHalting, cap: 2}, loops: {class_path: FixedLoops, loops: 2},
     injection: {class_path: NestedInjection, inner: 1}}
trainer: {max_steps: 7, accelerator: cpu, precision: 32-true}
checkpoints: {every: 3}
evaluate: {standard: {examples: 2}}
"""


def test_a_killed_run_resumes_bit_for_bit_with_its_slots_its_noise_and_its_average(icl):
    Path("carry.yaml").write_text(RECIPE)
    line = ["fit", "--recipe=carry.yaml", "--model.injection.noise=0.1", "--model.carry.exploration=0.5"]
    line += ["--trainer.callbacks+=EMAWeightAveraging", "--checkpoints.keep_every=3"]
    icl(*line, "--out=whole")
    icl(*line, "--out=killed")
    for name in ("results.csv", "checkpoints/last.ckpt", "checkpoints/step-6.ckpt"):
        Path("killed", name).unlink()
    assert checkpoint("killed", "step-3")["carried"]["age"].tolist() == [3] * 5
    icl(*line, "--resume=killed")
    assert_same_weights("killed", "whole")
    assert_close(checkpoint("killed")["carried"], checkpoint("whole")["carried"], atol=0, rtol=0)


@pytest.mark.slow
def test_two_processes_carry_as_one_does_and_one_resumes_their_slots(icl):
    Path("carry.yaml").write_text(RECIPE)
    line = ["fit", "--recipe=carry.yaml", "--checkpoints.keep_every=3"]
    icl(*line, "--out=alone")
    finish(start(*line, "--out=two", "--trainer.devices=2"))
    assert_same_weights("two", "alone", 1e-5)
    for name in ("results.csv", "checkpoints/last.ckpt", "checkpoints/step-6.ckpt"):
        Path("two", name).unlink()
    icl("fit", "--resume=two", "--trainer.devices=1")
    assert_same_weights("two", "alone", 1e-5)
    assert_close(checkpoint("two")["carried"], checkpoint("alone")["carried"], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_two_processes_explore_and_end_an_epoch_as_one_does(icl):
    np.savez("rows.npz", inputs=ROWS, targets=ROWS[:, 1] % 4)
    Path("rows.yaml").write_text(
        """
        data: {class_path: DatasetTask, init_args: {path: rows.npz, batch_size: 5}}
        model:
          class_path: LoopedTransformer
          init_args:
            {layers: 1, width: 8, tokens: plain, carry: {steps: 5, exploration: 0.5},
             loops: {class_path: FixedLoops, loops: 2}, halting: {class_path: ConvergenceHalting, tolerance: 9}}
        trainer: {max_steps: 12, accelerator: cpu, precision: 64-true}
        """
    )
    icl("fit", "--recipe=rows.yaml", "--out=alone")
    finish(start("fit", "--recipe=rows.yaml", "--out=two", "--trainer.devices=2"))
    assert_same_weights("two", "alone", 1e-5)
    assert checkpoint("two")["carried"]["least"].any()
    assert_close(checkpoint("two")["carried"], checkpoint("alone")["carried"], atol=1e-4, rtol=0)
