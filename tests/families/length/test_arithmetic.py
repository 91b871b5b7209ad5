"""Arithmetic against Python's integers, and the positions that read its places."""

import re
from typing import get_args

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import icl_lightning as icl
from icl_lightning.core.sampling import answer_query
from icl_lightning.families.length.arithmetic import Order

ORDERS = get_args(Order)
DECIMAL = {"base": 10, "order": "reversed_answer", "format": "next_token"}
KINDS = [(icl.AdditionTask, {}), (icl.AdditionTask, {"unequal": True, "long_carries": 0.5})]
KINDS += [(icl.MultiplicationTask, {"short": 3})]


def near_model(task, **settings):
    torch.manual_seed(0)
    settings = {"layers": 2, "width": 8, "heads": 2, "init_std": 0.3, "positions": icl.RelativePlaces()} | settings
    return (icl.LoopedTransformer if "halting" in settings else icl.Transformer)(task.spec, **settings).eval()


@pytest.mark.parametrize(("kind", "settings"), KINDS)
@pytest.mark.parametrize("order", ORDERS)
@given(st.integers(2, 36), st.integers(0, 2), st.integers(0, 99))
def test_answers_sizes_and_places_are_what_python_computes(kind, settings, order, base, pauses, step):
    task = kind(base=base, order=order, format="next_token", length=25, pauses=pauses, batch_size=6, **settings)
    batch, adds = task.batch("train", step), kind is icl.AdditionTask
    assert torch.equal(icl.ExactSolver().fit(task)(batch).argmax(dim=-1)[batch.scored], batch.targets[batch.scored])
    for row, (places, size) in enumerate(zip(task.spec.places(batch.inputs), task.example_x(batch), strict=True)):
        first, second, answer = re.fullmatch(
            r"([^_]+)[+*]([^_~]+)~*>([^_]+)_*", task.decode(batch.inputs[row])
        ).groups()
        assert task.decode(batch.targets[row][batch.scored[row]]) == f"{answer}#"
        operands, written = -1 if order == "low_first" else 1, 1 if order == "high_first" else -1
        a, b = int(first[::operands], base), int(second[::operands], base)
        assert int(answer[::written], base) == (a + b if adds else a * b)
        assert size == (max(len(first), len(second)) if adds else len(second))
        assert len(answer) == size + (1 if adds else len(first))

        expected = [place if adds else -place for place in range(len(first), 0, -1)][::operands]
        expected += [0, *range(len(second), 0, -1)[::operands], *[0] * pauses]
        expected += range(len(answer) + 1, 0, -1) if order == "high_first" else range(len(answer) + 1)
        assert places[: len(expected)].tolist() == expected


@pytest.mark.parametrize("order", ORDERS)
@given(st.lists(st.integers(0, 14), min_size=1, max_size=9))
def test_places_follow_from_the_tokens_so_far_whatever_is_written(order, written):
    task = icl.AdditionTask(**DECIMAL | {"order": order}, unequal=True)
    row = torch.cat([task.encode("123+45").inputs[:, :7], torch.tensor([written])], dim=1)
    for end in range(7, row.shape[1]):
        assert torch.equal(task.spec.places(row[:, :end]), task.spec.places(row)[:, :end])


def test_long_carries_and_unequal_operands_are_drawn_as_told():
    for share, expected in ((0, 0.1), (0.9, 0.91)):
        queries = icl.AdditionTask(base=10, long_carries=share).draw(500, 20, icl.generator(0))
        assert float((queries[:, :20] + queries[:, 21:] == 9).float().mean()) == pytest.approx(expected, abs=0.01)
    task = icl.AdditionTask(unequal=True, length=3)
    lengths = {tuple(map(len, task.decode(row).split(">")[0].split("+"))) for row in task.batch("test", 0).inputs}
    assert lengths == {(3, 3), (3, 2), (3, 1), (2, 3), (1, 3)}


def test_a_decimal_chain_has_each_columns_digit_and_carry():
    task = icl.AdditionTask(base=10, format="chain")
    assert task.decode(task.encode("158+47").inputs[0]) == "158+047>510120=0205"
    with pytest.raises(icl.UsageError, match="RelativePlaces needs a task that gives places"):
        near_model(task)(task.encode("1+1"))


def answer(task, text):
    batch = task.encode(text)
    return task.show_answer(batch, F.one_hot(batch.targets[0], len(task.vocabulary)))


@pytest.mark.parametrize("order", ORDERS)
@given(st.integers(0, 10**30), st.integers(0, 10**9), st.integers(0, 99), st.booleans(), st.sampled_from([2, 10, 16]))
def test_numbers_are_typed_and_shown_as_people_write_them(order, first, second, short, unequal, base):
    def text(number):
        return np.base_repr(number, base)

    sums = icl.AdditionTask(base=base, order=order, unequal=unequal, format="next_token")
    assert answer(sums, f"{text(first)}+{text(second)}") == text(first + second).lower()
    products = icl.MultiplicationTask(base=base, order=order, short=7)
    for typed in (f"{text(short)}*{text(first)}", f"{text(first)} * {text(short)} ="):
        assert answer(products, typed) == text(short * first).lower()


def test_digits_may_be_grouped_but_nothing_else_is_guessed_at():
    task = icl.AdditionTask(**DECIMAL)
    assert answer(task, "1,000,000 + 2_500 =") == answer(task, "1 000 000+2500>") == "1002500"
    for text in ("1,5+2", "1.5+2", "-1+2", "1+2=3", "+", "12"):
        with pytest.raises(icl.UsageError, match="Type one such as"):
            task.encode(text)
    with pytest.raises(icl.UsageError, match=r"data.short.* 2, but is 3"):
        icl.MultiplicationTask(base=10).encode("123*456")
    with pytest.raises(icl.UsageError, match="10000, but is 10001"):
        task.encode("1" * 10_001 + "+1")


@pytest.mark.parametrize("settings", [{"base": 3}, {"order": "low_first"}, {"unequal": True}, {"length": 1001}])
def test_the_rasp_adder_refuses_what_it_was_not_written_for(settings):
    with pytest.raises(icl.UsageError, match="AdditionProgram"):
        icl.AdditionProgram().fit(icl.AdditionTask(**settings))


def test_relative_places_see_what_is_near_and_a_short_factor():
    task = icl.MultiplicationTask(**DECIMAL)
    batch, places = task.encode("12*34567"), [-2, -1, 0, 5, 4, 3, 2, 1, *range(8)]
    seen = icl.capture(near_model(task), batch)["1.pattern"][0, 0] > 0
    near = [[key < 0 or abs(key - query) <= 2 for key in places] for query in places]
    assert torch.equal(seen, torch.tensor(near).tril())


@pytest.mark.parametrize(("kind", "settings"), KINDS)
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("looped", [{}, {"halting": icl.FixedHalting(2), "layers": 1}], ids=["plain", "looped"])
def test_near_keys_give_the_outputs_and_gradients_of_all_pairs_in_a_row_and_in_decoding(kind, settings, order, looped):
    task = kind(**DECIMAL | {"order": order}, length=135, pauses=1, **settings)
    model = near_model(task, mixer=icl.SoftmaxAttention(log_scaling=True), **looped).double()
    batch = task.batch("test", 0).select(slice(3))
    assert model._context(batch.inputs).near_keys is not None

    def results(outputs):
        return outputs[batch.scored], torch.autograd.grad(outputs[batch.scored].square().sum(), [*model.parameters()])

    assert_close(results(model(batch)), results(icl.patch(model, batch, {"0.pattern": lambda weights: weights})))

    decoded = icl.predict(model, batch)
    written = decoded.argmax(dim=-1).roll(1, dims=1)
    written[written == task.padding] = 0
    inputs = written.where(batch.scored & batch.scored.roll(1, dims=1), batch.inputs)
    assert_close(decoded[batch.scored], model(batch._replace(inputs=inputs))[batch.scored].float())


@pytest.mark.parametrize("order", ORDERS)
@torch.no_grad()
def test_writing_on_far_past_the_answer_still_equals_a_forward_pass(order):
    task = icl.AdditionTask(**DECIMAL | {"order": order})
    model, row = near_model(task).double(), torch.cat([task.encode("12+34").inputs, torch.randint(12, (1, 300))], dim=1)
    decoder = model.decoder()
    outputs = torch.cat([decoder.feed(part) for part in row.split([6, 1, 1, 270, 1, 30], dim=1)], dim=1)
    assert_close(outputs, model(icl.Batch(row, None, None)))


@torch.no_grad()
def test_a_query_in_pieces_is_refused_only_where_that_changes_places():
    def in_pieces(order):
        task = icl.AdditionTask(**DECIMAL | {"order": order})
        model, batch = near_model(task), task.encode("12+34")
        decoder = model.decoder()
        return torch.cat([decoder.feed(token) for token in batch.inputs.split(1, dim=1)], dim=1), model(batch)

    assert_close(*in_pieces("low_first"))
    with pytest.raises(icl.UsageError, match="whole query at once"):
        in_pieces("reversed_answer")


class Written(TorchDispatchMode):
    """Counts the elements of all new tensors. A view, or a tensor that is changed in place, is none."""

    total = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        is_new = isinstance(result, torch.Tensor) and not (operation.is_view or operation._schema.is_mutable)
        self.total += result.numel() if is_new else 0
        return result


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "settings"), KINDS[1:])
def test_the_leak_check_and_decoding_take_linear_work(kind, settings):
    totals = []
    for length in (130, 390):
        task = kind(**DECIMAL, length=length, **settings)
        model, batch = near_model(task, layers=1), task.batch("test", 0).select(slice(1))
        with Written() as checking:
            icl.check_no_leak(model, task, max_positions=2)
        with Written() as decoding:
            icl.predict(model, batch)
        totals.append(torch.tensor([checking.total, decoding.total]))
    assert (totals[1] / totals[0]).max() < 3.5


def test_long_rows_go_together_only_for_models_that_hold_nothing_for_each_pair():
    task = icl.AdditionTask(**DECIMAL, length=1000)
    near, others = (
        near_model(task),
        [near_model(task, mask=icl.WindowMask(9)), near_model(task, positions=icl.T5Positions())],
    )
    assert [len(batch.inputs) for batch in task.for_model(near).held_out("test", 128)] == [87, 41]
    for other in others:
        assert len(next(task.for_model(near, other).held_out("test", 128)).inputs) == 1


@pytest.fixture(scope="module")
def adder():
    return icl.load_run("pretrained:length/decimal-addition")


@given(*[st.text("0123456789", min_size=1, max_size=40) | st.text("09", min_size=1, max_size=40)] * 2)
@example("123", "989")
@example("9" * 300, "1")
def test_the_shipped_adder_gives_pythons_sum_for_operands_of_any_lengths(adder, first, second):
    ((_, answer),) = answer_query(adder.model, adder.task, f"{first}+{second}", 1, 0, 0, None)
    assert answer == str(int(first) + int(second))


@pytest.mark.parametrize("table", [icl.AbacusPositions, icl.CoupledPositions])
@pytest.mark.parametrize("order", ORDERS)
def test_the_check_for_leaks_needs_no_more_places_than_the_task_has(table, order):
    task = icl.AdditionTask(base=4, length=8, order=order, format="next_token")
    icl.check_no_leak(icl.Transformer(task.spec, layers=1, width=8, positions=table(11)), task)
    with pytest.raises(icl.UsageError, match="mixes the examples"):
        icl.check_no_leak(icl.SequenceModel(task.spec, width=8, backbone=torch.nn.GRU(8, 8)), task)
