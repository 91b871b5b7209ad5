import json
import shutil

import pytest
import torch
from helpers import Echo, checkpoint

from icl_lightning import (
    FixedHalting,
    FunctionTask,
    LoopedTransformer,
    LoopSchedule,
    ParityTask,
    RampCurriculum,
    RampedLoops,
    Transformer,
    fit,
    load_run,
)
from icl_lightning.run.cost import inference_flops, training_flops, training_record

WIDTH = 8
SIZES = {"layers": 1, "width": WIDTH, "heads": 2, "mlp_ratio": 0, "tokens": "plain"}


def by_hand(tokens, mixer="softmax", loops=1):
    """For one example with 3 features and one output. A product costs twice as much again in the backward pass."""
    projection, pairs = 2 * tokens * WIDTH**2, 2 * tokens**2 * WIDTH
    mixing = {
        "softmax": 3 * (4 * projection + 2 * pairs),
        "linear": 3 * (4 * projection + 2 * pairs),
        # One more product and the step sizes; the solve is half a product, and its gradient a solve and a product.
        "delta": 3 * (4 * projection + 3 * pairs + 2 * tokens * WIDTH * 2) + 2 * pairs,
        # Four gates read the input and the state. The first state needs no gradient.
        "lstm": 3 * 9 * projection - 8 * WIDTH**2,
    }[mixer]
    return 2 * (2 * tokens * 3 * WIDTH) + loops * mixing + 3 * (2 * tokens * WIDTH)


@pytest.mark.parametrize(
    ("mixer", "tokens"), [("softmax", 6), ("softmax", 300), ("linear", 6), ("delta", 6), ("lstm", 6)]
)
def test_flops_are_those_counted_by_hand_even_where_kernels_are_fused(mixer, tokens):
    task = FunctionTask(dims=2, points=tokens, batch_size=3 if tokens > 6 else 70)
    sizes = SIZES | {"heads": 1} if mixer == "lstm" else SIZES
    counted = training_flops(Transformer(task.spec, mixer=mixer, **sizes), task, steps=2)
    assert counted == 2 * task.batch_size * by_hand(tokens, mixer)


def test_flops_follow_the_curriculum_and_the_loops():
    class Growing(LoopSchedule):
        def counts(self, batch, step):
            return 1 + step // 25

    task = FunctionTask(dims=2, points=9, batch_size=2, curriculum=RampCurriculum({"points": 2}, {"points": 1}, 8))
    model = LoopedTransformer(task.spec, loops=Growing(), halting=FixedHalting(1), **SIZES)
    exact = sum(2 * by_hand(min(9, 2 + step // 8), loops=1 + step // 25) for step in range(100))
    assert training_flops(model, task, steps=100) == pytest.approx(exact, rel=0.03)


@pytest.mark.parametrize("loops", [1, 3])
@pytest.mark.parametrize(
    ("format", "prompt", "written"), [("full_output", 7, 0), ("next_token", 6, 1), ("chain", 6, 7)]
)
def test_an_answer_costs_its_prompt_and_then_one_token_at_a_time(format, prompt, written, loops):
    task = ParityTask(length=5, format=format)
    model = LoopedTransformer(task.spec, halting=FixedHalting(loops), **SIZES)
    tokens, pairs = prompt + written, prompt**2 + sum(range(prompt + 1, prompt + written + 1))
    blocks = loops * (4 * 2 * tokens * WIDTH**2 + 2 * 2 * pairs * WIDTH)
    # A new token is read in beside the one before it. An answer that is filled in is read out after every loop.
    ends = tokens + written + tokens * (1 if written else loops)
    assert inference_flops(model, task) == blocks + ends * 2 * WIDTH * len(task.vocabulary)


def test_a_model_that_cannot_be_counted_loses_only_its_flops(capsys):
    class NeedsTrainer(Transformer):
        def training_step(self, batch, batch_idx=0):
            return super().training_step(batch) / self.trainer.max_steps

    record = training_record(NeedsTrainer(Echo().spec, **SIZES), Echo(), {"global_step": 3})
    assert record["flops"] is None and record["seconds"] is None and record["validation_loss"] > 0
    assert "could not be counted" in capsys.readouterr().err


def test_a_run_records_its_cost_and_time_adds_up_over_resumes(tiny_run):
    record = json.loads((tiny_run / "run.json").read_text())
    run = load_run(tiny_run)
    assert record["parameters"] == sum(each.numel() for each in checkpoint(tiny_run)["state_dict"].values())
    assert record["flops"] > record["inference_flops"] > 0 and record["seconds"] > 0
    batches = list(run.task.held_out("validation", 129))
    errors = torch.cat([(run.model(batch) - batch.targets).square().flatten() for batch in batches])
    assert record["validation_loss"] == pytest.approx(errors.mean().item(), rel=1e-5)

    shutil.copytree(tiny_run, "run")
    torch.save({**checkpoint("run"), "training_seconds": [1000.0, 2000.0]}, "run/checkpoints/last.ckpt")
    longer = json.loads((fit(resume="run", overrides={"trainer.max_steps": 13}).path / "run.json").read_text())
    assert 1000 < longer["seconds"] < 2000 < longer["cpu_seconds"]


def test_a_training_step_of_ones_own_is_counted_at_each_steps_loops():
    class OwnStep(LoopedTransformer):
        def training_step(self, batch, batch_idx):
            return self.training_loss(batch, self.global_step)

    task = FunctionTask(dims=2, points=4, batch_size=2)
    model = OwnStep(task.spec, loops=RampedLoops(1, 3, every=1), halting=FixedHalting(1), **SIZES)
    assert training_flops(model, task, steps=2) == 2 * (by_hand(4) + by_hand(4, loops=3))
    assert model.global_step == 0
