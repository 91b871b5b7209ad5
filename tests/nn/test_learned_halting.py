"""Halting rules with parameters, and loops around any backbone."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import plain_trainer
from torch import nn
from torch.testing import assert_close

import icl_lightning as icl

TASK = icl.CopyTask(length=4, batch_size=8)
BATCH = TASK.batch("train", 0)


def looped(architecture=icl.LoopedTransformer, **settings):
    torch.manual_seed(0)
    return architecture(TASK.spec, layers=1, width=16, heads=2, tokens="plain", init_std=0.2, **settings)


def by_hand(model, index, loops):
    """One example's stop logit and mean loss after each loop, straight from the recurrence."""
    width = int((BATCH.inputs[index] != TASK.padding).sum())
    inputs, targets, scored = (field[index : index + 1, :width] for field in BATCH[:3])
    hidden = 0
    for _ in range(loops):
        hidden = model.backbone(hidden + model.read_in(inputs))
        logit = -model.halting.head(hidden[scored]).neg().exp().sum().log()
        yield logit, F.cross_entropy(model.read_out(hidden[scored]), targets[scored])


def assert_same_gradients(model, losses):
    total = sum(loss * scored.sum() for loss, scored in zip(losses, BATCH.scored, strict=True)) / BATCH.scored.sum()
    ours, expected = (torch.autograd.grad(x, list(model.parameters())) for x in (model.training_step(BATCH), total))
    assert_close(ours, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("hold", [0, 2])
def test_the_learned_stop_is_trained_to_go_on_before_the_tasks_count_and_to_stop_there(hold):
    model, totals = looped(halting=icl.LearnedHalting(weight=0.5), hold=hold), []
    for index, needed in enumerate(BATCH.loops.tolist()):
        logits, losses = map(torch.stack, zip(*by_hand(model, index, needed + hold), strict=True))
        stops = torch.eye(needed)[-1]
        stop_loss = F.binary_cross_entropy_with_logits(logits[:needed], stops, reduction="sum")
        totals.append(losses[needed - 1 :].mean() + 0.5 * stop_loss)
    assert_same_gradients(model, totals)


def test_pondering_minimises_the_expected_loss_and_the_divergence_from_a_geometric_prior():
    model, totals = looped(halting=icl.PonderHalting(weight=0.3, prior=0.2), loops=icl.ProportionalLoops(0.5)), []
    unit = math.log(TASK.spec.output_size) / 2
    for index in range(8):
        loops, reached, total = math.ceil(int((BATCH.inputs[index] != TASK.padding).sum()) / 2), 1, 0
        for loop, (logit, loss) in enumerate(by_hand(model, index, loops), start=1):
            chance, reached = reached * logit.sigmoid(), reached * (1 - logit.sigmoid())
            total = total + chance * (loss + 0.3 * unit * (chance / (0.8 ** (loop - 1) * 0.2)).log())
        totals.append(total + reached * (loss.detach() + unit + 0.3 * unit * (reached / 0.8**loops).log()))
    assert_same_gradients(model, totals)
    assert torch.equal(model.training_step(BATCH._replace(loops=None)), model.training_step(BATCH))


def test_an_example_stops_at_its_first_positive_logit_and_is_told_nothing():
    model = looped(halting=icl.LearnedHalting(cap=6))
    logits = torch.tensor([[logit.item() for logit, _ in by_hand(model, index, 6)] for index in range(8)])
    shift = logits[:, 1:].mean()
    model.halting.head.bias.data -= shift
    expected = [next((loop for loop, logit in enumerate(each, 1) if logit > shift), 6) for each in logits]
    model(BATCH._replace(loops=None, targets=BATCH.targets.flip(0), scored=~BATCH.scored))
    assert model.measurements["loops"].tolist() == expected and len(set(expected)) > 1


def test_a_rule_is_trained_by_adam_and_can_be_swapped_but_not_for_an_untrained_one():
    rule = icl.LearnedHalting()
    model, before = looped(halting=rule), rule.head.weight.clone()
    plain_trainer(max_steps=2).fit(model, TASK)
    assert not torch.equal(rule.head.weight, before) and "halting.head.weight" in model.state_dict()
    assert all(matrix is not rule.head.weight for matrix in model.hidden_matrices())
    assert looped(halting=rule).halting.head is not rule.head is model.halting.head
    for other in (icl.FixedHalting(3), rule):
        model.halting = other
        assert model.halting is other
    model.halting = icl.LearnedHalting()
    with pytest.raises(icl.UsageError, match="has no weights"):
        model(BATCH)


@pytest.mark.parametrize("held", [nn.Linear(16, 1), [nn.Parameter(torch.ones(1))], {"probe": nn.Linear(16, 1)}])
def test_parameters_in_a_rule_that_nothing_trains_are_refused(held):
    rule = icl.FixedHalting(2)
    rule.held = held
    with pytest.raises(icl.UsageError, match="Subclass TrainableHalting"):
        looped(halting=rule).training_loss(BATCH, 0)
    rule.held = nn.Linear(16, 1).requires_grad_(False)
    assert looped(halting=rule).training_loss(BATCH, 0).isfinite()


def test_any_rule_can_be_an_oracle():
    class OneMore(icl.FixedHalting):
        def max_loops(self, positions, needed):
            return needed + 1

    model = looped(halting=OneMore(1))
    model(BATCH)
    assert torch.equal(model.measurements["loops"], BATCH.loops + 1)


def test_training_goes_through_a_subclasss_outputs_and_its_own_step_gets_the_whole_loss():
    class Biased(icl.LoopedTransformer):
        def __init__(self, spec, **kwargs):
            super().__init__(spec, **kwargs)
            self.bias = nn.Parameter(torch.zeros(spec.output_size))

        def outputs(self, hidden):
            return super().outputs(hidden) + self.bias

    class OwnStep(Biased):
        def training_step(self, batch, batch_idx):
            return self.training_loss(batch, self.global_step)

    models = [looped(each, halting=icl.LearnedHalting(), loops=icl.TaskLoops(extra=2)) for each in (Biased, OwnStep)]
    for model in models:
        plain_trainer(max_steps=3).fit(model, TASK)
    assert models[0].bias.all()
    assert_close(*(model.state_dict() for model in models), atol=0, rtol=0)


def test_an_override_that_training_would_skip_is_refused():
    class OwnForward(icl.LoopedTransformer):
        def forward(self, batch):
            return 2 * super().forward(batch)

    class OwnLoss(icl.LoopedTransformer):
        def training_loss(self, batch, step):
            return 2 * super().training_loss(batch, step)

    assert_close(looped(OwnForward)(BATCH), 2 * looped()(BATCH))
    with pytest.raises(icl.UsageError, match="OwnForward overrides forward"):
        looped(OwnForward).training_loss(BATCH, 0)
    assert_close(looped(OwnLoss).carried_loss(BATCH, 0)[0], 2 * looped().training_loss(BATCH, 0))
    with pytest.raises(icl.UsageError, match="OwnLoss overrides training_loss"):
        looped(OwnLoss, carry=icl.Carry()).carried_loss(BATCH, 0)


def test_every_weight_has_a_gradient_where_the_window_misses_the_read_in():
    model = looped(injection=False, gradient_window=1, loops=icl.FixedLoops(3))
    model.training_step(BATCH).backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []


def test_a_hugging_face_model_can_be_looped():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16, "vocab_size": 2}
    gpt2 = transformers.GPT2Model(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model = icl.LoopedModel(TASK.spec, backbone=gpt2, width=8, tokens="plain", halting=icl.LearnedHalting())
    model.training_step(BATCH).backward()
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)
    plain_trainer(max_steps=2).fit(model, TASK)
    model.halting, batch, hidden = icl.FixedHalting(3), TASK.encode("01"), 0
    for _ in range(3):
        hidden = gpt2.eval()(inputs_embeds=hidden + model.read_in(batch.inputs)).last_hidden_state
    assert_close(icl.predict(model, batch), model.read_out(hidden))
    icl.check_no_leak(model, TASK)


class Scaled(icl.Loss):
    classifies = True

    def __init__(self, factor):
        self.factor = factor

    def __call__(self, predictions, targets):
        return self.factor * F.cross_entropy(predictions.mT, targets, reduction="none")


@pytest.mark.parametrize("factor", [1e-4, 1e4])
def test_pondering_has_the_same_gradients_at_any_scale_of_loss(factor):
    def gradients(factor):
        torch.manual_seed(0)
        spec = replace(TASK.spec, loss=Scaled(factor))
        model = icl.LoopedTransformer(spec, layers=1, width=8, heads=2, halting=icl.PonderHalting())
        return torch.autograd.grad(model.training_loss(BATCH, 0) / factor, list(model.parameters()))

    assert_close(gradients(factor), gradients(1), atol=1e-6, rtol=1e-3)


@pytest.mark.slow
def test_pondering_learns_recall_whose_loss_starts_far_above_one_and_stops_by_itself():
    task = icl.MultiQueryRecallTask(pairs=[4], keys=16, values=16, format="pairs", batch_size=32)
    settings = {"tokens": "plain", "positions": icl.NoPositions(), "loops": icl.FixedLoops(3)}
    torch.manual_seed(0)
    model = icl.LoopedTransformer(task.spec, layers=1, width=32, halting=icl.PonderHalting(cap=20), **settings)
    plain_trainer(max_steps=300).fit(model, task)
    rows = {row.metric: row.value for row in icl.evaluate(task, {"model": model}, examples=256)}
    assert rows["accuracy"] > 0.9 and rows["loops"] <= 3
