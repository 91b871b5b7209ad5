"""Latent steps are what Coconut's plain loop gives, at the cost of one pass."""

from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from looped_cases import OwnMixer
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import icl_lightning as icl

TASK = icl.ProductsTask(length=5, slots=5, format="staged", stage_steps=1, batch_size=6)


def build(kind=icl.LatentTransformer, **settings):
    torch.manual_seed(0)
    usual = {"layers": 2, "width": 16, "init_std": 0.3, "tokens": "plain", "convolution": 2}
    return kind(TASK.spec, **usual | {"positions": icl.LearnedPositions(32)} | settings).double()


def plain_loop(model, row):
    """One row with no padding, no cache, and a whole pass for each pause."""
    read = list(model.read_in(row[None])[0])
    for place in range(1, len(row)):
        if row[place] == TASK.pause:
            read[place] = model.backbone(torch.stack(read[:place])[None])[0, -1]
    return model.read_out(model.backbone(torch.stack(read)[None])[0])


@pytest.mark.parametrize("stage", [0, 2, 5])
@pytest.mark.parametrize(
    "settings",
    [{}, {"positions": icl.RotaryPositions()}, {"positions": icl.T5Positions()}, {"mixer": ["gated-deltanet", "lstm"]}],
)
def test_outputs_and_gradients_are_those_of_the_plain_loop(stage, settings):
    model, batch = build(**settings), TASK.batch("train", stage)
    pauses = (batch.inputs == TASK.pause).sum(dim=1)
    assert torch.equal(pauses, batch.loops.clamp(max=stage))
    rows = [(row[row != TASK.padding], scored) for row, scored in zip(batch.inputs, batch.scored, strict=True)]
    plain = torch.cat([plain_loop(model, row)[scored[: len(row)]] for row, scored in rows])
    assert_close(model(batch)[batch.scored], plain, atol=1e-6, rtol=1e-6)
    losses = model.training_loss(batch, stage), torch.nn.functional.cross_entropy(plain, batch.targets[batch.scored])
    assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses), atol=1e-5, rtol=1e-5)
    # An ordinary model with these weights differs wherever there is a pause.
    agrees = torch.allclose(build(icl.Transformer, **settings)(batch)[batch.scored], plain, atol=1e-6)
    assert agrees == (stage == 0)


@given(st.lists(st.lists(st.sampled_from([0, 1, TASK.pause]), min_size=1, max_size=9), min_size=1, max_size=4))
@torch.no_grad()
def test_it_writes_what_the_plain_loop_writes_after_any_prompts(prompts):
    model = build()
    model.read_out.bias[TASK.padding] = -100
    model.read_out.bias[TASK.pause] += 1  # So that it also writes some.
    for prompt, written in zip(prompts, icl.generate(model, prompts, max_tokens=5), strict=True):
        plain = plain_loop(model, torch.tensor(prompt + written))
        assert written == plain[len(prompt) - 1 : -1].argmax(dim=-1).tolist()


def test_an_answer_costs_what_it_does_with_pauses():
    def flops(model):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            icl.predict(model, TASK.batch("test", 0))
        return counter.get_total_flops()

    assert flops(build()) == pytest.approx(flops(build(icl.Transformer)), rel=0.02)


def test_it_cannot_see_the_answer():
    icl.check_no_leak(build().float(), TASK)


@pytest.mark.parametrize("settings", [{"mixer": OwnMixer()}, {"mask": icl.FullMask()}, {"tokens": "paired"}])
def test_parts_without_a_cache_are_refused(settings):
    with pytest.raises(icl.UsageError, match="have a cache"):
        build(**settings)


def test_so_are_a_task_without_pauses_and_a_look_at_named_activations():
    with pytest.raises(icl.UsageError, match="pause tokens"):
        icl.LatentTransformer(icl.FunctionTask().spec)
    with pytest.raises(icl.UsageError, match="a pass for each pause"):
        icl.capture(build(), TASK.batch("test", 0))


@pytest.mark.slow
def test_any_task_with_a_chain_can_be_compared_in_stages():
    staged = {"data": {"format": "staged", "stage_steps": 1}, "model": {"class_path": "LatentTransformer"}}
    recipe = {
        "data": {"class_path": "ParityTask", "init_args": {"length": 3, "format": "chain"}},
        "model": {"class_path": "Transformer", "init_args": {"layers": 1, "width": 8, "tokens": "plain"}},
        "trainer": {"max_steps": 2},
        "evaluate": {"standard": {"examples": 4}},
    }
    Path("parity.yaml").write_text(yaml.safe_dump(recipe))
    Path("suite.yaml").write_text(yaml.safe_dump({"recipes": ["parity.yaml"], "variants": {"latent": staged}}))
    icl.compare(suite="suite.yaml", out="card")
    (member,) = Path("card/parity/members").iterdir()
    run = icl.load_run(member)
    assert isinstance(run.model, icl.LatentTransformer) and run.task.stage_steps == 1 and run.results
