"""The checks and the advice that short errors are made of."""

import pytest

import icl_lightning as icl

SPEC = icl.CopyTask(length=3).spec


def test_advice_names_the_nearest_choice_or_as_many_as_can_be_read():
    names = [f"{layer}.state" for layer in range(5000)]
    assert icl.suggest("12.STATE", names) == "Did you mean '12.state'?"
    assert icl.suggest("x", ["b", "a"]) == "Choose from: a, b."
    assert icl.suggest("x", names).startswith("Choose from: 0.state, 1.state, ")
    assert len(icl.suggest("x", names)) < 500


@pytest.mark.parametrize(
    "make",
    [
        lambda: icl.ConvergenceHalting(watch=None),
        lambda: icl.ConfidenceHalting(per=None),
        lambda: icl.AddedInjection(start=None),
        lambda: icl.RateSchedule(decay=None),
        lambda: icl.Transformer(SPEC, norm=None),
    ],
)
def test_none_is_refused_where_it_is_no_choice(make):
    with pytest.raises(icl.UsageError, match=r"Unknown \w+ 'None'"):
        make()


def test_only_the_errors_that_are_named_become_mistakes_of_the_user():
    with pytest.raises(icl.UsageError, match=r"^here: ValueError: invalid literal"), icl.blaming("here", ValueError):
        int("x")
    with pytest.raises(KeyError), icl.blaming("here", ValueError):
        {}["x"]
