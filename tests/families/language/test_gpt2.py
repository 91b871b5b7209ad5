"""What is known of real language models. These tests download GPT-2, and are skipped where they cannot."""

import pytest

import icl_lightning as icl

pytestmark = pytest.mark.slow
GPT2 = "hf:openai-community/gpt2"


@pytest.fixture(scope="module")
def run():
    try:
        return icl.load_run(GPT2)
    except icl.UsageError as error:
        if "cannot be reached" not in str(error):
            raise
        pytest.skip(str(error))


def test_gpt2_has_the_known_induction_heads_and_needs_them(run):
    rows = icl.analyze("induction", run, examples=16).rows
    scores = {row.predictor: row.value for row in rows if (row.evaluation, row.metric) == ("scores", "induction")}
    best = sorted(scores, key=scores.get)[-5:]
    assert {name.removeprefix("head ") for name in best} == {"5.1", "5.5", "6.9", "7.2", "7.10"}
    accuracy = {row[:2]: row.value for row in rows if row.metric == "accuracy"}
    intact, without_best, without_others = (
        accuracy[key] for key in [("intact", "model"), ("induction", "best heads"), ("induction", "other heads")]
    )
    assert intact > 0.95 and intact - without_best > max(0.25, 5 * (intact - without_others))


def test_gpt2_recalls_pairs_and_sees_no_answer(run):
    task = icl.MultiQueryRecallTask(pairs=[4, 8], keys=32, values=16)
    model = run.model.for_task(task)
    icl.check_no_leak(model, task)
    assert all(row.low > 0.5 for row in icl.evaluate(task, {"gpt2": model}, examples=32))  # Chance is 0.06.
