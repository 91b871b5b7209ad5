from collections import Counter
from itertools import permutations, product

import pytest
import torch

from icl_lightning import AlgebraTask, RampCurriculum, UsageError
from icl_lightning.families.algebra.facts import read_facts
from icl_lightning.families.algebra.sampling import DISTRIBUTIONS
from icl_lightning.families.algebra.structures import kind, named_tables


def sequences(batch):
    """Each example's facts as tuples, and its world as a dictionary."""
    facts = read_facts(batch.inputs)[0]
    facts[:, -1, 2] = batch.targets[:, -1]
    for sequence, cells in zip(facts.tolist(), batch.latents.tolist(), strict=True):
        yield list(map(tuple, sequence)), {divmod(cell, 16): z for cell, z in enumerate(cells) if z >= 0}


def parts(world):
    return {frozenset(y for a, y in world if a == x) for x, _ in world}


def axioms(table):
    every = range(len(table))
    associative = all(table[table[a][b]][c] == table[a][table[b][c]] for a, b, c in product(every, repeat=3))
    return associative, all(len(set(line)) == len(table) for line in (*table, *zip(*table, strict=True)))


@pytest.mark.parametrize(
    ("name", "orders", "commutes"),
    [
        ("C8", {1: 1, 2: 1, 4: 2, 8: 4}, True),
        ("c4 x C2", {1: 1, 2: 3, 4: 4}, True),
        ("C2xC2xC2", {1: 1, 2: 7}, True),
        ("D4", {1: 1, 2: 5, 4: 2}, False),
        ("Q8", {1: 1, 2: 1, 4: 6}, False),
        ("D2", {1: 1, 2: 3}, True),
        ("D5", {1: 1, 2: 5, 5: 4}, False),
    ],
)
def test_groups_have_the_textbooks_orders_of_elements(name, orders, commutes):
    (table,) = named_tables(name)

    def order(x, power):
        return 1 if power == 0 else 1 + order(x, int(table[power, x]))

    assert axioms(table.tolist()) == (True, True) and torch.equal(table, table.T) == commutes
    assert Counter(order(x, x) for x in range(len(table))) == orders


@pytest.mark.parametrize(
    ("name", "expected"), [("semigroup", (True, False)), ("quasigroup", (False, True)), ("magma", (False, False))]
)
@pytest.mark.parametrize("order", [3, 8])
def test_random_tables_meet_their_own_axioms_and_no_others(name, order, expected):
    tables = named_tables(f"{name}{order}")
    assert {axioms(table) for table in tables.tolist()} == {expected} and len(tables.unique(dim=0)) > 5
    assert kind(tables[0]) == name


@pytest.mark.parametrize("format", ["facts", "tokens"])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_every_fact_is_true_and_a_distribution_shows_the_cells_that_it_should(distribution, format):
    batch = AlgebraTask(facts=30, distribution=distribution, format=format, batch_size=32).batch("train", 0)
    assert batch.scored.all() if distribution in ("standard", "unrepeated") else batch.scored.sum() == 32
    for facts, world in sequences(batch):
        *before, (x, y, _) = facts
        cells = {fact[:2] for fact in before}
        assert all(world[a, b] == c for a, b, c in facts)
        if distribution in ("holdout", "identity", "associate", "associate_paper"):
            assert not cells & {(x, y), (y, x)}
        if distribution == "unrepeated":
            assert len({fact[:2] for fact in facts[: len(world)]}) == min(30, len(world))
        if distribution == "cancel":
            assert cells == {(a, b) for a, b in world if (a == x) != (b == y)} and len(parts(world)) == 1
        if distribution.startswith("associate"):
            assert len(cells) <= 3 and len(parts(world)) == 1


def test_a_world_is_renamed_copies_of_its_structure():
    (table,) = named_tables("D2").tolist()
    for _, world in sequences(AlgebraTask(structures=["D2"], mix=1, batch_size=8).batch("train", 0)):
        assert len(parts(world)) == 4 and len(world) == 4 * 16
        for part in parts(world):
            cells = list(product(range(4), repeat=2))
            assert any(all(world[n[a], n[b]] == n[table[a][b]] for a, b in cells) for n in permutations(part))


def test_structures_join_with_probability_mix_and_facts_weigh_them_by_their_cells():
    task = AlgebraTask(facts=10, structures=["C3", "C5"], mix=0.6, batch_size=1500)
    drawn = [(facts, parts(world)) for facts, world in sequences(task.batch("train", 0))]
    counts = Counter(len(each) for _, each in drawn)
    assert [counts[1] / 1500, counts[2] / 1500] == pytest.approx([0.4, 0.24], abs=0.035)
    mixed = [(facts, max(each, key=len)) for facts, each in drawn if sorted(map(len, each)) == [3, 5]]
    in_larger = [x in larger for facts, larger in mixed for x, _, _ in facts]
    assert sum(in_larger) / len(in_larger) == pytest.approx(25 / 34, abs=0.035)


def test_tokens_are_the_papers_five_for_a_fact_and_hold_the_same_facts():
    tokens, facts = (AlgebraTask(facts=3, format=format) for format in ("tokens", "facts"))
    (sequence, _), *_ = sequences(facts.batch("test", 0))
    written, batch = [token for x, y, z in sequence for token in (16, x, y, 17, z)], tokens.batch("test", 0)
    assert (batch.inputs[0].tolist(), batch.targets[0].tolist()) == (written[:-1], written[1:])
    assert tokens.spec.input_size == 19
    always_zero = tokens.score(torch.zeros(128, 14, 19), batch)
    assert always_zero["accuracy"].values.tolist() == (batch.targets[:, [3, 8, 13]] == 0).flatten().tolist()
    assert always_zero["accuracy"].x[:3].tolist() == [1, 2, 3] and not always_zero["structure"].values.any()
    expected = [(x, 0) in world for facts, world in sequences(batch) for x, _, _ in facts]
    assert always_zero["closure"].values.tolist() == expected


def test_the_mixture_the_curriculum_and_never_identity_touch_training_alone():
    curriculum = RampCurriculum({"facts": 5, "order": 4}, {"facts": 0, "order": 0}, 1)
    task = AlgebraTask(facts=9, mixture={"holdout": 0.3}, never_identity=0, curriculum=curriculum, batch_size=4)
    batches = [task.batch("train", step) for step in range(150)]
    assert sum(not batch.scored.all() for batch in batches) / 150 == pytest.approx(0.3, abs=0.1)
    drawn = [each for batch in batches for each in sequences(batch)]
    assert {(len(facts), len(part)) for facts, world in drawn for part in parts(world)} == {(5, 3), (5, 4)}
    assert {x for _, world in drawn for (x, y), z in world.items() if x == y == z} == set(range(1, 16))
    test = task.batch("test", 0)
    assert torch.equal(test.inputs, AlgebraTask(facts=9).batch("test", 0).inputs) and (test.latents[:, 0] == 0).any()


@pytest.mark.parametrize("distribution", ["standard", "unrepeated"])
@pytest.mark.parametrize(("cells", "distinct"), [(1, 1), (4, 4), (9, 9), (100, 9)])
def test_a_curriculum_draws_true_facts_from_only_so_many_cells(distribution, cells, distinct):
    settings = {"facts": 150, "structures": ["C3"], "mix": 0, "distribution": distribution}
    task = AlgebraTask(**settings, curriculum=RampCurriculum({"cells": cells}, {"cells": 0}, 1), batch_size=8)
    for facts, world in sequences(task.batch("train", 0)):
        assert len(set(facts)) == distinct and len(world) == 9 and all(world[x, y] == z for x, y, z in facts)
    assert torch.equal(task.batch("test", 0).inputs, AlgebraTask(**settings).batch("test", 0).inputs)


def test_fewer_cells_are_refused_where_the_distribution_chooses_them():
    with pytest.raises(UsageError, match="cannot lower cells"):
        AlgebraTask(distribution="cancel", curriculum=RampCurriculum({"cells": 4}, {"cells": 1}, 1)).batch("train", 0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"structures": ["S4"]}, "Unknown structure"),
        ({"structures": ["C17"]}, "17 elements, but there are 16 symbols"),
        ({"structures": ["C9999xC9999"]}, "2 to 64"),
        ({"structures": ["magma99"]}, "3 to 16"),
        ({"structures": []}, "number of structures"),
        ({"distribution": "hold-out"}, "'holdout'"),
        ({"mixture": {"copy": 0.6, "cancel": 0.6}}, "sum"),
        ({"distribution": "associate", "facts": 1, "symbols": 4, "structures": ["C3"]}, "Show more facts"),
        ({"distribution": "associate_paper", "facts": 3}, "at least 4"),
        ({"distribution": "associate_paper", "structures": ["C2"]}, "no query that a chain"),
        ({"table": "absent.csv"}, "no such file"),
    ],
)
def test_mistakes_are_named(arguments, cause):
    with pytest.raises(UsageError, match=cause):
        AlgebraTask(**arguments).batch("test", 0)
