import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import icl_lightning as icl
from icl_lightning.nn.loop.predicting import Loop

TASK = icl.CopyTask(length=4, batch_size=8)
BATCH = TASK.batch("train", 0)
RULES = [
    icl.ConfidenceHalting(),
    icl.ConfidenceHalting(per="example", cap=6),
    icl.FixedHalting(3),
    icl.ConvergenceHalting(tolerance=0.2),
]


def looped(spec=TASK.spec, **settings):
    torch.manual_seed(0)
    defaults = {"layers": 1, "width": 16, "heads": 2, "tokens": "plain", "convolution": 2, "init_std": 0.2}
    return icl.LoopedTransformer(spec, **{**defaults, **settings}).double()


def alone(index):
    """One example, without its padding."""
    example, width = BATCH.select(slice(index, index + 1)), int((BATCH.inputs[index] != TASK.padding).sum())
    return icl.Batch(*(field[:, :width] for field in example[:3]), example.loops)


def by_hand(model, example, loops, injection=True, window=math.inf):
    """The logits after each loop, straight from the recurrence."""
    embedded = model.read_in(example.inputs)
    hidden, logits = 0 if injection else embedded, []
    for loop in range(loops):
        hidden = model.backbone(hidden + embedded if injection else hidden)
        hidden = hidden.detach() if loop < loops - window else hidden
        logits.append(model.read_out(hidden))
    return logits


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"injection": False},
        {"checkpointing": True},
        {"gradient_window": 2},
        {"gradient_window": 4},
        {"gradient_window": 3, "loss_window": 2},
    ],
)
def test_a_batch_of_mixed_lengths_gives_the_logits_and_gradient_of_its_examples_alone(settings):
    model, total = looped(**settings), 0
    logits, last = model(BATCH), settings.get("loss_window", 1)
    assert len(BATCH.loops.unique()) > 2
    for index in range(8):
        example = alone(index)
        recurrence = settings.get("injection", True), settings.get("gradient_window", math.inf)
        expected = by_hand(model, example, int(example.loops), *recurrence)
        assert_close(logits[index, : example.inputs.shape[1]], expected[-1][0])
        for each in expected[-last:]:
            total += torch.nn.functional.cross_entropy(
                each[example.scored], example.targets[example.scored], reduction="sum"
            )
    loss = model.training_step(BATCH)
    assert_close(gradients(model, loss), gradients(model, total / BATCH.scored.sum() / last), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("run", [lambda model: model(BATCH), lambda model: model.training_step(BATCH)])
def test_an_example_costs_its_own_loops_and_no_more(run):
    model, sizes = looped(), []
    model.backbone.register_forward_hook(lambda _, __, hidden: sizes.append(len(hidden)))
    run(model)
    assert sum(sizes) == BATCH.loops.sum()


@pytest.mark.parametrize("rule", RULES)
def test_no_rule_but_the_oracle_is_moved_by_targets_or_loop_counts(rule):
    noise = BATCH._replace(targets=BATCH.targets.flip(0), scored=~BATCH.scored, loops=BATCH.loops + 1)
    assert torch.equal(looped(halting=rule)(BATCH), looped(halting=rule)(noise))
    assert not torch.equal(looped()(BATCH), looped()(noise))


def test_confidence_stops_where_the_models_own_decoding_has_the_least_cross_entropy():
    model, doubts = looped(), []
    for example in map(alone, range(8)):
        each_loop = [logits[example.scored] for logits in by_hand(model, example, 6)]
        doubts.append([torch.nn.functional.cross_entropy(each, each.argmax(dim=-1)).item() for each in each_loop])
    doubts, loop = torch.tensor(doubts, dtype=torch.float64), model.loop(BATCH.inputs)
    assert torch.equal(loop.run(icl.ConfidenceHalting(per="example", cap=6)).loops, doubts.argmin(dim=-1) + 1)
    by_length = [doubts[n == BATCH.loops].mean(dim=0).argmin() + 1 for n in BATCH.loops]
    assert loop.run(icl.ConfidenceHalting(cap=6)).loops.tolist() == by_length


def test_convergence_ties_and_caps_on_a_loop_with_a_closed_form():
    # h -> 1 + (h - 1) / 2 from 1 + gap moves by gap / 2^t in loop t.
    gaps, everywhere = torch.tensor([0.0, 1, 8, 1e9]), torch.ones(4, 2, dtype=torch.bool)
    start = 1 + gaps.reshape(4, 1, 1).repeat(1, 2, 2)
    loop = Loop(lambda hidden, _: (1 + hidden) / 2, lambda hidden, _: 0 * hidden, start, *[everywhere] * 3)
    halted = loop.run(icl.ConvergenceHalting(tolerance=0.01, cap=20))
    assert halted.loops.tolist() == [1, 7, 10, 20]
    assert_close(halted.hidden[:, 0, 0], 1 + gaps / 2**halted.loops)
    assert loop.run(icl.ConvergenceHalting(tolerance=0, cap_per_position=2.5)).loops.tolist() == [1, 5, 5, 5]
    assert loop.run(icl.ConfidenceHalting(cap=9)).loops.tolist() == [1] * 4


@pytest.mark.parametrize("tokens", [[1e9, 8], [1e9, 1e9, 8]], ids=["plain", "interleaved"])
def test_convergence_can_watch_the_answer_alone(tokens):
    start, present = 1 + torch.tensor(tokens).reshape(1, -1, 1), torch.ones(1, 2, dtype=torch.bool)
    answer = torch.tensor([[False, True]])
    loop = Loop(lambda hidden, _: (1 + hidden) / 2, lambda hidden, _: 0 * hidden, start, present, present, answer)
    stops = [int(loop.run(icl.ConvergenceHalting(watch=watch, cap=20)).loops) for watch in ("all", "answer")]
    assert stops == [20, 10]
    with pytest.raises(icl.UsageError, match="Choose from: all, answer"):
        icl.ConvergenceHalting(watch="query")


def test_schedules_give_their_counts_as_functions_of_the_step():
    assert [icl.RampedLoops(3, 8, every=10).counts(BATCH, step) for step in (0, 9, 10, 25, 99)] == [3, 3, 5, 7, 8]
    drawn = [[icl.RandomLoops(2, 4).counts(BATCH, step) for step in range(40)] for _ in range(2)]
    assert drawn[0] == drawn[1] and set(drawn[0]) == {2, 3, 4}
    assert {int((icl.TaskLoops(2).counts(BATCH, step) - BATCH.loops).unique()) for step in range(40)} == {0, 1, 2}


def test_a_looped_model_is_causal_and_has_the_parameters_of_one_loop():
    task = icl.FunctionTask(dims=3, points=6)
    settings = {"layers": 2, "width": 16, "heads": 2, "convolution": 3}
    model = icl.LoopedTransformer(task.spec, loops=icl.FixedLoops(50), halting=icl.FixedHalting(4), **settings)
    icl.check_no_leak(model, task)
    assert model.state_dict().keys() == icl.Transformer(task.spec, **settings).state_dict().keys()


def test_any_model_can_be_asked_for_a_number_of_loops_and_for_each_loops_outputs():
    model, example = looped(halting=icl.ConvergenceHalting(tolerance=0)), alone(0)
    expected = by_hand(model, example, 3)
    for other in (model.with_loops(3), model.with_loops(3, at_most=True)):
        assert_close(list(other.outputs_by_loop(example)), expected)
        assert_close(other(example), expected[-1])
        assert other.read_out.weight is model.read_out.weight
    assert model.halting.cap is None and model.with_loops(2).with_loops(9, at_most=True).halting.cap == 2
    *_, last = looped().outputs_by_loop(BATCH)  # These examples stop at different loops.
    assert_close(last, looped()(BATCH))
    plain = icl.Transformer(TASK.spec, layers=1, width=8)
    assert plain.with_loops(3) is plain and not list(plain.outputs_by_loop(BATCH))


def test_confidence_tells_loops_apart_whose_probabilities_round_to_one():
    outputs, everywhere = torch.tensor([[[20.0, 0, 0]], [[0, 60.0, 0]]]), torch.ones(2, 1, dtype=torch.bool)
    doubt = icl.ConfidenceHalting(per="example").doubt(icl.LoopState(1, *[everywhere] * 3, *[outputs] * 3))
    assert doubt.tolist() == pytest.approx([2 * math.exp(-20), 2 * math.exp(-60)], rel=1e-5, abs=0)


class NoDoubles(TorchDispatchMode):
    """Apple's GPUs have no float64."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        assert getattr(result, "dtype", None) != torch.float64, operation
        return result


@pytest.mark.parametrize("rule", [*RULES, icl.OracleHalting(), icl.CorrectnessHalting(cap=3, per="position")])
def test_training_and_predicting_need_no_float64(rule):
    model = icl.LoopedTransformer(TASK.spec, layers=1, width=8, halting=rule, carry=icl.Carry())
    with NoDoubles():
        model.carried_loss(BATCH, 0)[0].backward()
        assert icl.predict(model, BATCH).isfinite().all()
        icl.check_no_leak(model, TASK)


def test_models_that_share_a_rule_do_not_share_its_mode():
    first, second = looped(), looped()
    first.eval()
    assert all(module.training for module in second.modules())
