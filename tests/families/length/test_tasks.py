import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import icl_lightning as icl
from icl_lightning import rasp
from icl_lightning.core.evaluation import predict


def add(query):
    first, second = query.split("+")
    return f"{int(first, 2) + int(second, 2):0{len(first) + 1}b}"


def multiply(query):
    first, second = query.split("*")
    return f"{int(first, 2) * int(second, 2):0{len(query) - 1}b}"[::-1]


ANSWERS = {
    icl.ParityTask: lambda query: str(query.count("1") % 2),
    icl.CopyTask: lambda query: query,
    icl.AdditionTask: add,
    icl.BinarySumTask: lambda query: f"{query.count('1'):b}".lstrip("0")[::-1],
    icl.MultiplicationTask: multiply,
    icl.UniqueSetTask: lambda query: "".join(dict.fromkeys(query)),
    icl.RecallTask: lambda query: dict(zip(query[:-1:2], query[1::2], strict=True))[query[-1]],
}
PROGRAMS = {icl.ParityTask: icl.ParityProgram, icl.CopyTask: icl.CopyProgram, icl.AdditionTask: icl.AdditionProgram}


@pytest.mark.parametrize(
    ("kind", "inputs", "targets", "loops"),
    [
        (icl.ParityTask, "1011>#", "____1#", 4),
        (icl.CopyTask, "011>###", "___011#", 3),
        (icl.AdditionTask, "11+01>###", "_____100#", 3),
        (icl.BinarySumTask, "1010>###", "____01##", 4),
        (icl.MultiplicationTask, "11*110>#####", "______01001#", 6),
        (icl.UniqueSetTask, "cacb>####", "____cab##", 4),
        (icl.RecallTask, "a3c7b1c>#", "_______7#", 3),
    ],
)
def test_the_worked_examples_hold_to_the_token(kind, inputs, targets, loops):
    task = kind()
    batch = task.encode(f" {inputs.rstrip('#')} ")
    assert (task.decode(batch.inputs[0]), task.decode(batch.targets[0]), int(batch.loops)) == (inputs, targets, loops)
    assert batch.scored[0].tolist() == [symbol != "_" for symbol in targets]


@given(
    st.sampled_from(list(ANSWERS)),
    st.sampled_from(["full_output", "next_token"]),
    st.integers(0, 2),
    st.integers(0, 99),
)
@pytest.mark.parametrize("length", [3, 50])
def test_every_target_is_what_python_computes(length, kind, format, pauses, step):
    task = kind(length=length, format=format, pauses=pauses, batch_size=16)
    batch = task.batch("train", step)
    for inputs, targets, scored in zip(batch.inputs, batch.targets, batch.scored, strict=True):
        query, written = task.decode(inputs).rstrip("_").split("~" * pauses + ">")
        expected = ANSWERS[kind](query)
        if format == "full_output":
            assert set(written) == {"#"} and task.decode(targets[scored]) == expected.ljust(len(written) + 1, "#")
        else:
            assert written.rstrip("#") == expected and task.decode(targets[scored]) == f"{expected}#"


@pytest.mark.parametrize("kind", ANSWERS)
@pytest.mark.parametrize("format", ["full_output", "next_token"])
def test_tests_cover_their_lengths_with_one_width_for_each_and_one_wrong_token_fails(kind, format):
    task = kind(length=4, test_lengths=[2, 9], format=format, pauses=1)
    assert all((batch.inputs != task.padding).all() for batch in task.held_out("test", 256))

    def right_but_for_the_last(batch):
        tokens = batch.targets.clone()
        tokens[::4][torch.arange(32), batch.scored[::4].cumsum(dim=-1).argmax(dim=-1)] = 0
        return torch.nn.functional.one_hot(tokens, task.spec.output_size).float()

    scores = [task.score(right_but_for_the_last(batch), batch)["exact_match"] for batch in task.held_out("test", 256)]
    assert [(score.values.mean(), score.x.unique().tolist()) for score in scores] == [(0.75, [9]), (0.75, [2])]


def test_training_lengths_follow_the_curriculum_and_multiplication_has_both_widths():
    curriculum = icl.RampCurriculum({"length": 2}, {"length": 1}, every=10)
    task = icl.ParityTask(length=5, curriculum=curriculum)
    assert [task.batch("train", step).loops.unique().tolist() for step in (0, 10, 99)] == [
        [1, 2],
        [1, 2, 3],
        [1, 2, 3, 4, 5],
    ]
    assert len(icl.ParityTask(lengths_per_batch=1).batch("train", 0).loops.unique()) == 1
    assert icl.MultiplicationTask(length=1).batch("train", 0).loops.unique().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (icl.ParityTask, "102"),
        (icl.CopyTask, ""),
        (icl.AdditionTask, "1+1+1"),
        (icl.AdditionTask, "11+"),
        (icl.AdditionTask, "12+1"),
        (icl.MultiplicationTask, "*11"),
        (icl.RecallTask, "a1b2c"),
        (icl.RecallTask, "a1a2a"),
    ],
)
def test_text_that_is_no_query_is_refused_with_an_example(kind, text):
    with pytest.raises(icl.UsageError, match="Type one such as"):
        kind().encode(text)


@pytest.mark.parametrize(
    ("vary_density", "shares"), [(False, [1 / 8, 3 / 8, 3 / 8, 1 / 8]), (True, [1 / 4, 1 / 4, 1 / 4, 1 / 4])]
)
def test_a_varied_density_makes_every_count_as_likely_in_training_alone(vary_density, shares):
    task = icl.BinarySumTask(length=3, batch_size=30_000, vary_density=vary_density)
    batch = task.batch("train", 0)
    counts = batch.inputs[batch.loops == 3, :3].sum(dim=-1)
    assert (counts.bincount() / len(counts)).tolist() == pytest.approx(shares, abs=0.02)
    own, fair = (next(iter(each.held_out("test", 64))) for each in (task, icl.BinarySumTask(length=3)))
    assert own.inputs.equal(fair.inputs)


def test_next_token_answers_are_decoded_greedily_and_never_read():
    task = icl.CopyTask(length=4, format="next_token")
    torch.manual_seed(0)
    model, batch = icl.Transformer(task.spec, layers=1, init_std=1), task.batch("train", 0).select(slice(None, None, 8))
    noise = batch._replace(targets=batch.targets.flip(0), loops=batch.loops.flip(0))
    decoded = predict(model, noise, task.spec).argmax(dim=-1)
    for inputs, n, tokens in zip(batch.inputs, batch.loops, decoded, strict=True):
        row = inputs[: n + 1]
        for _ in range(n + 1):
            row = torch.cat([row, model(icl.Batch(row[None], None, None))[0, -1:].argmax(dim=-1)])
        assert tokens[n : 2 * n + 1].tolist() == row[n + 1 :].tolist()
    assert (decoded != model(batch).argmax(dim=-1))[batch.scored].any()  # So teacher forcing would have shown.


@given(st.lists(st.tuples(*[st.integers(-3, 3)] * 3), min_size=1, max_size=8), st.sampled_from([torch.eq, torch.lt]))
def test_attend_equals_a_loop_over_earlier_positions(triples, predicate):
    keys, queries, values = torch.tensor(triples).T
    reductions = {"mean": lambda each: sum(each) // len(each), "max": max, "min": min}
    selections = [[int(values[j]) for j in range(i + 1) if predicate(keys[j], queries[i])] for i in range(len(keys))]
    for name, reduce in reductions.items():
        expected = [reduce(selected) if selected else 7 for selected in selections]
        assert rasp.attend(keys, queries, values, predicate, name, default=7).tolist() == expected
    assert rasp.attend(keys, queries, values, predicate, "count").tolist() == list(map(len, selections))
    assert rasp.shift(values).tolist() == [0, *values.tolist()[:-1]]
    assert rasp.count(values > 0).tolist() == list(itertools.accumulate(int(value > 0) for value in values))


@pytest.mark.parametrize("kind", PROGRAMS)
def test_programs_are_exact_on_all_short_inputs_and_at_length_200(kind, rng):
    task = kind(length=4)
    program, operands = PROGRAMS[kind]().fit(task), 2 if kind is icl.AdditionTask else 1
    numbers = (["".join(bits) for bits in itertools.product("01", repeat=n)] for n in range(1, 5))
    groups = [["+".join(each) for each in itertools.product(own, repeat=operands)] for own in numbers]
    longest_carry = "+".join(["1" * 200, "0" * 199 + "1"][:operands])
    for queries in [*groups, [longest_carry, task.decode(task.draw(1, 200, rng)[0])]]:
        batch = task.rows(torch.tensor([[task.symbols.index(symbol) for symbol in query] for query in queries]))
        outputs = program(batch._replace(targets=None)).argmax(dim=-1)
        decoded = [task.decode(row[scored]) for row, scored in zip(outputs, batch.scored, strict=True)]
        assert decoded == [f"{ANSWERS[kind](query)}#" for query in queries]


@pytest.mark.parametrize("kind", [icl.CopyTask, icl.AdditionTask])
def test_programs_need_their_exact_loop_count_and_never_look_ahead(kind):
    task = kind(length=5)
    program, batch = PROGRAMS[kind]().fit(task), task.batch("train", 0)

    def exact(extra):
        return task.score(program(batch._replace(loops=batch.loops + extra)), batch)["exact_match"].values.mean()

    assert exact(0) == 1 and exact(-1) < 0.5 and exact(1) < 0.5
    shortened = batch._replace(inputs=batch.inputs[:, :-3])
    assert torch.equal(program(shortened), program(batch)[:, :-3])


def test_a_users_chain_with_two_tokens_a_step_has_room_in_every_stage():
    class Echo(icl.ParityTask):
        def chain(self, queries):
            return torch.stack([queries, queries], dim=-1)

    task = Echo(length=4, format="staged", stage_steps=1)
    widths = [task.batch("train", step).inputs.shape[1] for step in range(5)]
    assert widths == [15, 14, 13, 12, 11] and task.spec.max_length == 15
