"""Tasks as text, and the command that prints an example."""

import pytest
import torch

import icl_lightning
from icl_lightning.config.read import shipped_recipes
from icl_lightning.families.induction.common import words
from icl_lightning.families.language.text import has_text
from icl_lightning.run.recipe import load_recipe


def shown(task, index=0):
    """The words of the text, and those of the answers."""
    text, answers = icl_lightning.show_example(task, index).split("\n\n")
    return text.replace(",", " ").split(), answers.partition(":")[2].split()


def test_regression_is_written_in_standard_deviations_with_each_label_after_its_point():
    task = icl_lightning.FunctionTask(dims=4, points=2, input_scale=3, weight_scale=2)  # Labels spread by 12.
    inputs = torch.tensor([[3.0, -3, 0, 99, 0], [0.3, 6, -99, 0, -6]])
    assert task.as_text(inputs) == [" 60 40 50 90 =", " 45\n 51 70 10 50 ="]
    assert task.answer_texts()[" 45"] == pytest.approx(-6)


@pytest.mark.parametrize("index", [0, 200])
def test_the_text_of_a_task_holds_what_its_answers_follow_from(index):
    text, answers = shown(icl_lightning.MultiQueryRecallTask(pairs=[3, 5]), index)
    assert answers == [dict(zip(text[:6:2], text[1:6:2], strict=True))[key] for key in text[6:]]
    text, answers = shown(icl_lightning.AlgebraTask(distribution="copy", facts=9), index)
    assert " ".join(text[-3:] + answers) in " ".join(text[:-3])
    text, answers = shown(icl_lightning.ModularArithmeticTask(modulus=7, test_length=9), index)
    assert int(answers[-1]) == eval("".join(text[1:])) % 7
    (a, _, b, _), (answer,) = shown(icl_lightning.ModularAdditionTask(), index)
    assert int(answer) == (int(a) + int(b)) % 47
    text, answers = shown(icl_lightning.CopyTask(format="next_token"), index)
    assert text[:-1] == answers[:-1] and (text[-1], answers[-1]) == (">", "#")
    text, answers = shown(icl_lightning.RepeatedTokensTask(length=4), index)
    assert answers == text[1:4] and text[4:] == text[:3]
    text, (answer,) = shown(icl_lightning.BurstyTask(dims=8, noise=0), index)
    assert " ".join([*text[-9:], answer]) in " ".join(text[:-9])


@pytest.mark.parametrize("count", [240, 241, 16385])
def test_words_differ_and_none_starts_another(count):
    assert len(set(words(count))) == count and len(set(map(len, words(count)))) == 1


def test_every_symbol_of_the_largest_algebra_has_a_name_of_its_own():
    assert len(set(icl_lightning.AlgebraTask(symbols=64).answer_texts())) == 64


@pytest.mark.parametrize("family", ["regression", "algebra", "induction", "length", "reasoning"])
def test_the_tasks_of_these_families_have_a_form_as_text(family):
    kinds = {
        kind
        for name in icl_lightning.__all__
        if isinstance(kind := getattr(icl_lightning, name), type) and f".{family}." in kind.__module__
        if issubclass(kind, icl_lightning.Task) and not kind.__abstractmethods__
    }
    assert kinds and all(has_text(kind()) for kind in kinds)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in shipped_recipes() if name != "puzzles/sudoku-paper"])
def test_every_recipe_has_an_example(name):
    assert all(icl_lightning.show_example(load_recipe(name).task()).split("\n\n"))


def test_the_command_prints_an_example(icl):
    printed = icl("example", "--recipe=regression/linear", "--data.dims=2", "--data.points=3", "--index=1").out
    task = icl_lightning.FunctionTask(dims=2, points=3)
    assert printed.startswith("".join(task.as_text(task.batch("test", 0).inputs[1])) + "\n\nThe 3 scored answers")
    assert "Scored targets" in icl("example", "--recipe=completion/centralized").out
    assert "index must be" in icl("example", "--recipe=tiny.yaml", "--index=-1", status=2).err
