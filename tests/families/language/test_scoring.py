"""A language model's predictions, against a pass of `transformers` for each prompt and each answer."""

import pytest
import torch
from language_models import CONFIGS, Reference
from torch.testing import assert_close

import icl_lightning as icl
from icl_lightning.families.language import reading, writing

TASKS = {
    "regression": icl.FunctionTask(dims=2, points=3),
    "classifiers": icl.FunctionTask(dims=2, points=3, functions=icl.LinearClassifiers()),
    "algebra": icl.AlgebraTask(symbols=6, structures=["C5"], facts=4),
    "algebra as tokens": icl.AlgebraTask(symbols=6, structures=["C5"], facts=2, format="tokens"),
    "recall": icl.MultiQueryRecallTask(pairs=[3, 1, 2], keys=4, values=3),
    "recall of pairs": icl.MultiQueryRecallTask(pairs=[1, 2], keys=4, values=3, format="pairs"),
    "markov": icl.MarkovTask(length=4),
    "bursty": icl.BurstyTask(dims=3, labels=3, items=2),
    "repeats": icl.RepeatedTokensTask(length=3, symbols=5),
    "arithmetic": icl.ModularArithmeticTask(length=1, test_length=3, modulus=11),
    "grokking": icl.ModularAdditionTask(modulus=11),
}


def first(task, examples=3):
    return task.batch("test", 0).select(slice(examples))


def assert_predicts_as_the_reference(name, task):
    model, reference, batch = icl.LanguageModel(name, shots=0).fit(task), Reference(name), first(task)
    predictions, answers = icl.predict(model, batch), task.answer_texts()
    for row, position in batch.scored.nonzero().tolist():
        inputs = batch.inputs[row, : position + 1].clone()
        if batch.queries is not None:
            inputs[-1] = batch.queries[row, position]
        expected, found = reference.chances("".join(task.as_text(inputs)), answers), predictions[row, position]
        if task.spec.classifies:
            assert_close(found.softmax(dim=0), expected, atol=1e-4, rtol=1e-3)
        else:
            assert_close(found[0], expected @ torch.tensor([*answers.values()]), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("task", TASKS)
def test_each_task_is_answered_from_the_text_before_each_position(tiny, task):
    assert_predicts_as_the_reference(tiny(), TASKS[task])


@pytest.mark.parametrize("merges_words", [False, True])
@pytest.mark.parametrize("kind", CONFIGS)
def test_an_answer_counts_by_all_its_tokens_even_where_they_merge_with_the_prompt(tiny, kind, merges_words):
    name, task = tiny(kind, merges_words), TASKS["regression"]
    prompt, tokens = "".join(task.as_text(first(task).inputs[0])), Reference(name).tokens
    texts = [tokens(prompt + answer).tolist() for answer in task.answer_texts()]
    assert len(set(map(len, texts))) > 1
    assert any(text[: len(tokens(prompt))] != tokens(prompt).tolist() for text in texts) == merges_words
    assert_predicts_as_the_reference(name, task)
    assert_predicts_as_the_reference(name, TASKS["recall"])


def test_shifted_queries_follow_the_examples_before_them(tiny):
    assert_predicts_as_the_reference(tiny(), icl.FunctionTask(dims=2, points=4, queries=icl.OrthantExamples()))


def test_a_spread_is_that_of_the_answers(tiny):
    task = icl.FunctionTask(dims=2, points=3, loss=icl.GaussianLoss())
    batch, answers = first(task), task.answer_texts()
    chances = Reference(tiny()).chances("".join(task.as_text(batch.inputs[0])), answers)
    values, (mean, log_variance) = torch.tensor([*answers.values()]), icl.LanguageModel(tiny()).fit(task)(batch)[0, -1]
    assert_close(log_variance.exp() + mean**2, chances @ values**2, atol=1e-3, rtol=1e-3)


def count_tokens(model):
    """The tokens in each pass that the network will run."""
    passes = []
    embedding = model.pretrained.network.get_input_embeddings()
    return passes, embedding.register_forward_pre_hook(lambda _, given: passes.append(given[0].numel()))


def test_all_positions_come_from_one_pass_and_its_size_changes_nothing(tiny, monkeypatch):
    task = icl.AlgebraTask(symbols=6, structures=["C5"], facts=40)
    model, batch = icl.LanguageModel(tiny()).fit(task), first(task)
    passes, hook = count_tokens(model)
    with hook:
        whole = icl.predict(model, batch)
    assert passes == [3 * (1 + 5 * 40 - 2)]
    monkeypatch.setattr(reading, "_TOKENS_AT_ONCE", 1)
    assert_close(icl.predict(model, batch), whole, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kept", [2**28, 0])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gptj"])
@pytest.mark.parametrize("format", ["full_output", "next_token"])
def test_an_answer_is_written_from_its_own_words_after_solved_examples(tiny, monkeypatch, format, kind, kept):
    monkeypatch.setattr(writing, "_KEPT_NUMBERS", kept)
    monkeypatch.setattr(writing, "_EXAMPLES_IN_A_TREE", 2)
    task = icl.CopyTask(length=4, format=format, batch_size=5)
    model, reference, batch = (
        icl.LanguageModel(tiny(kind), shots=3).fit(task),
        Reference(tiny(kind)),
        task.batch("train", 0),
    )
    logits, texts = icl.predict(model, batch), [f" {symbol}" for symbol in task.vocabulary]
    assert len(batch.scored.sum(dim=1).unique()) > 1
    for row, inputs in enumerate(batch.inputs.tolist()):
        question = "".join(texts[token] for token in inputs[: inputs.index(task.start) + 1])
        shots = [(asked, answer) for asked, answer in model.prompts.shots if asked != question]
        assert all(answer == asked.removesuffix(" >") + " #" for asked, answer in shots)
        prompt = "".join(f"{asked}{answer}\n" for asked, answer in shots) + question
        for found in logits[row, batch.scored[row]]:
            assert_close(found.softmax(dim=0), reference.chances(prompt, texts), atol=1e-4, rtol=1e-3)
            prompt += texts[0 if found.argmax() == task.padding else found.argmax()]


def test_writing_runs_each_token_once_and_the_solved_examples_once_for_many(tiny):
    task = icl.CopyTask(length=3, test_lengths=[8], format="next_token")
    model = icl.LanguageModel(tiny()).fit(task)
    opening = len(Reference(tiny()).tokens(model.prompts.opening(first(task).inputs[0])))
    passes, hook = count_tokens(model)
    with hook:
        icl.predict(model, first(task, 16))
    assert opening < sum(passes) <= opening + 16 * 2 * 18


def test_a_solved_example_never_holds_the_answer_that_is_asked_for(tiny):
    task = icl.ParityTask(length=1, format="next_token")
    prompts = icl.LanguageModel(tiny()).fit(task).prompts
    assert {question for question, _ in prompts.shots} == {" 0 >", " 1 >"}
    assert " 1 >" not in prompts.opening(task.encode("1").inputs[0]) != ""


@pytest.mark.parametrize("name", ["algebra", "markov"])
def test_the_leak_check_passes_a_language_model_unless_its_text_looks_ahead(tiny, name, monkeypatch):
    task = TASKS[name]
    model, honest = icl.LanguageModel(tiny()).fit(task), task.as_text
    icl.check_no_leak(model, task)
    monkeypatch.setattr(task, "as_text", lambda inputs: honest(inputs.roll(-1, dims=0)))
    with pytest.raises(icl.UsageError, match="can see the answer"):
        icl.check_no_leak(model, task)


def test_the_leak_check_lets_pass_the_rounding_that_a_predictor_declares():
    task = icl.MarkovTask(length=4)

    def rounds_by_later_inputs(batch):
        return 1e-5 * batch.inputs[:, -1:, None].expand(-1, 4, 3)

    with pytest.raises(icl.UsageError, match="can see the answer"):
        icl.check_no_leak(rounds_by_later_inputs, task)
    rounds_by_later_inputs.rounding = icl.LanguageModel.rounding
    icl.check_no_leak(rounds_by_later_inputs, task)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"answer_texts": lambda: [" q", " qq", " z"]}, "start with all those of ' q'"),
        ({"answer_texts": lambda: [" a", " b"]}, "each of 3 classes"),
        ({"as_text": lambda inputs: " a b c d"}, "each of the 4 positions"),
        ({"as_text": lambda inputs: [" a" * 200] * 4}, r"A prompt has 80\d tokens, but hf:\S+ reads at most 512\.$"),
    ],
)
def test_text_that_cannot_be_scored_is_refused(tiny, changes, cause):
    task = icl.MarkovTask(length=4)
    vars(task).update(changes)
    with pytest.raises(icl.UsageError, match=cause):
        icl.predict(icl.LanguageModel(tiny()).fit(task), first(task))
