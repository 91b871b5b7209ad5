"""Chains and answers, against Python's own strings, integers and permutations."""

from functools import reduce
from itertools import accumulate, pairwise
from operator import xor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import icl_lightning as icl

NUMERALS = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"


def hops(query):
    letters, steps = query[1:], []
    place = len(letters) - 1
    assert all(first != second for first, second in pairwise(letters))
    for _ in range(NUMERALS.index(query[0])):
        place = letters.rindex(letters[place], 0, place) + 1
        steps.append(NUMERALS[place] + letters[place])
    return steps, letters[place]


def pointers(query):
    after = dict(zip(query[:-2:2].lower(), query[1:-2:2], strict=True))
    cycle = list(accumulate(after, lambda node, _: after[node], initial=query[-1]))[1:]
    assert sorted(cycle) == sorted(after)
    steps = cycle[: int(query[-2])]
    return steps, steps[-1]


def products_in_c5(query):
    steps = [str(total % 5) for total in accumulate(map(int, query.rstrip(".")))]
    return steps, steps[-1]


def parity(query):
    return [str(bit) for bit in accumulate(map(int, query), xor)], str(query.count("1") % 2)


def addition(query):
    (first, second), carry, steps = query.split("+"), 0, []
    for bits in zip(first[::-1], second[::-1], strict=True):
        carry, bit = divmod(carry + sum(map(int, bits)), 2)
        steps.append(f"{bit}{carry}")
    return steps, f"{int(first, 2) + int(second, 2):0{len(first) + 1}b}"


TASKS = {
    hops: lambda **settings: icl.HopsTask(letters=24, **settings),
    pointers: lambda **settings: icl.PointersTask(nodes=9, **settings),
    products_in_c5: lambda **settings: icl.ProductsTask(group="C5", slots=8, **settings),
    parity: icl.ParityTask,
    addition: icl.AdditionTask,
}


@pytest.mark.parametrize("truth", TASKS)
@given(seed=st.integers(0, 99), step=st.integers(0, 30))
def test_every_format_holds_the_same_problems_with_the_true_steps_and_answer(truth, seed, step):
    queries = set()
    for format, replaced in {"full_output": 0, "next_token": 0, "chain": 0, "staged": step // 3}.items():
        stages = {"stage_steps": 3} if format == "staged" else {}
        task = TASKS[truth](length=8, format=format, seed=seed, batch_size=4, **stages)
        batch = task.batch("train", step)
        rows = [task.decode(row).rstrip("_").split(">") for row in batch.inputs]
        queries.add(tuple(prompt.rstrip("~") for prompt, _ in rows))
        for (prompt, read), targets, scored, x in zip(
            rows, batch.targets, batch.scored, task.example_x(batch), strict=True
        ):
            steps, answer = truth(prompt.rstrip("~"))
            text = "".join(steps[replaced:]) + "=" + answer if task.has_chain else answer
            assert task.decode(targets[scored]) == text + "#"
            assert read == ("#" * len(text) if format == "full_output" else text)
            assert (prompt.count("~"), x) == (min(replaced, len(steps)), len(steps))
    assert len(queries) == 1


@pytest.mark.parametrize("truth", TASKS)
@pytest.mark.parametrize("format", ["full_output", "next_token", "chain", "staged"])
def test_the_exact_solver_is_always_right_and_a_drawn_query_can_be_typed(truth, format):
    task = TASKS[truth](length=8, test_lengths=[1, 8], format=format)
    rows = icl.evaluate(task, {"exact": icl.ExactSolver().fit(task)}, examples=16)
    assert [(row.x, row.value) for row in rows] == [(1, 1), (8, 1)] * 2
    batch = task.batch("test", 0).select(slice(1))
    prompt = task.decode(batch.inputs[0]).partition(">")[0]
    assert prompt.count("~") == 8 * (format == "staged")
    torch.testing.assert_close(task.encode(prompt.rstrip("~"))[:4], batch[:4])
    task.encode(task.example)


@pytest.mark.parametrize("truth", [hops, pointers, products_in_c5])
def test_a_model_has_room_for_the_rows_of_every_stage(truth):
    task = TASKS[truth](length=3, format="staged", stage_steps=1)
    assert max(task.batch("train", stage).inputs.shape[1] for stage in range(5)) == task.spec.max_length


def test_products_in_s3_are_those_of_a_group_that_does_not_commute():
    task = icl.ProductsTask(format="next_token")

    def product(*elements):
        batch = task.encode("".join(elements))
        return task.decode(batch.targets[batch.scored])[0]

    table = {(a, b): product(a, b) for a in "012345" for b in "012345"}
    assert sum(table[a, b] == table[b, a] for a, b in table) == 18  # Its 3 conjugacy classes, times its 6 elements.
    assert all(table[table[a, b], c] == table[a, table[b, c]] for a, b in table for c in "012345")
    assert product(*"5310422") == reduce(lambda *pair: table[pair], "5310422")


@pytest.mark.parametrize(
    ("written", "exact", "answer"),
    [
        ("100=0#", 1, 1),
        ("111=0#", 0, 1),
        ("=0#=1#", 0, 1),
        ("=1=0#1", 0, 1),
        ("100=1#", 0, 0),
        ("10=00#", 0, 0),
        ("0#####", 0, 0),
        ("10#=0#", 0, 0),
    ],
)
def test_a_wrong_chain_with_the_right_answer_counts_for_answer_alone(written, exact, answer):
    task = icl.ParityTask(format="chain")
    tokens = torch.tensor([[task.vocabulary.index(symbol) for symbol in "=0#" + written]])
    scores = task.score(F.one_hot(tokens, task.spec.output_size).float(), task.encode("110"))
    assert {name: score.values.item() for name, score in scores.items()} == {"exact_match": exact, "answer": answer}


@pytest.mark.parametrize(
    ("task", "queries"),
    [
        (icl.HopsTask(letters=6, length=2), ["bacbdc", "0bacbdc", "2bacbd", "2baccdc", "1abcabd", "5bacbdc"]),
        (icl.PointersTask(nodes=3, length=2), ["BcAbCa", "BcAbCa0a", "BcAbBa2a", "BcAbCa2A", "BcAb2a", "BcAbCa4a"]),
        (icl.ProductsTask(slots=3, length=2), ["", "...", "1.2", "16", "1234"]),
    ],
)
def test_what_is_no_query_is_refused(task, queries):
    for query in queries:
        with pytest.raises(icl.UsageError, match=r"not a query|number of elements"):
            task.encode(query)
