from types import SimpleNamespace

import pytest
import torch
from helpers import run_of
from hypothesis import given
from hypothesis import strategies as st

import icl_lightning as icl
from icl_lightning.core.setup import Setup
from icl_lightning.families.induction.analyses import _role_keys, induction

SIZE = 9  # Symbols, positions, and the channels of a head.
TOKEN, POSITION, PREVIOUS, ANSWER = (slice(SIZE * part, SIZE * (part + 1)) for part in range(4))


def circuit(model, task, examples):
    return induction(run_of(model, task), examples=examples)


@torch.no_grad()
def wired(task, induction_heads):
    """Head 0.1 is a previous-token head. The heads that are not set attend uniformly, and write nothing."""
    model = icl.Transformer(task.spec, layers=2, width=4 * SIZE, heads=4, mlp_ratio=0, norm="none", tokens="plain")
    for parameter in model.parameters():
        parameter.zero_()
    eye = torch.eye(SIZE)

    def wire(layer, head, query, keys, output):
        attention, own = model.backbone.blocks[layer].attention, slice(SIZE * head, SIZE * (head + 1))
        to_query, to_key, to_value = (part[own] for part in attention.query_key_value.weight.chunk(3))
        to_query[:, query], to_value[:, TOKEN], attention.out.weight[output, own] = 100 * eye, eye, eye
        for source, matrix in keys:
            to_key[:, source] = matrix

    model.read_in.linear.weight[TOKEN] = eye
    model.backbone.positions.table.weight[:, POSITION] = eye
    wire(0, 1, POSITION, [(POSITION, torch.ones(SIZE - 1).diag(-1))], PREVIOUS)
    for head in induction_heads:  # The first token can attend only to itself, so a key must also differ from the query.
        wire(1, head, TOKEN, [(PREVIOUS, eye), (TOKEN, -eye)], ANSWER)
    model.read_out.weight[:, ANSWER] = eye[4:8]
    return model


@pytest.mark.parametrize("induction_heads", [[2], [0, 3], [0, 1, 2, 3]])
def test_a_circuit_that_is_wired_by_hand_is_found_and_confirmed(induction_heads):
    task = icl.MultiQueryRecallTask(pairs=3, keys=4, values=4)
    rows = circuit(wired(task, induction_heads), task, 256).rows
    scores = {(row.predictor, row.metric): row.value for row in rows if row.evaluation == "scores"}
    # The values are tokens 1, 3 and 5, and the queries 6, 7 and 8.
    for role, uniform in (("previous_token", (1 / 2 + 1 / 4 + 1 / 6) / 3), ("induction", (1 / 7 + 1 / 8 + 1 / 9) / 3)):
        assert [scores["uniform", role], scores["head 0.0", role]] == pytest.approx([uniform] * 2)
    assert {names: value for names, value in scores.items() if value > 0.7} == pytest.approx(
        {("head 0.1", "previous_token"): 1} | {(f"head 1.{head}", "induction"): 1 for head in induction_heads}
    )
    count = len(induction_heads)
    assert {(row.evaluation, row.predictor, row.x): row.value for row in rows if row.metric == "accuracy"} == {
        ("intact", "model", 0): 1,
        ("previous_token", "best heads", 1): pytest.approx(0.45, abs=0.2),
        ("previous_token", "other heads", 1): 1,
        ("induction", "best heads", count): pytest.approx(0.25, abs=0.06),
        ("induction", "other heads", min(count, 3)): 1,
    }


@given(st.integers(0, 100), st.sampled_from([1, 2]))
def test_an_induction_head_would_read_the_labels_of_the_querys_class(step, stride):
    task = icl.BurstyTask(classes=4, labels=2, items=5, bursty_share=0.5, batch_size=1)
    batch = task.batch("train", step)
    keys, _ = _role_keys(None, task, batch, 5 * stride + 1)
    *classes, query = batch.latents[0].tolist()
    labels = [stride * item + 1 for item, each in enumerate(classes) if each == query]
    assert keys["induction"][0].nonzero().tolist() == [[5 * stride, label] for label in labels]
    assert keys["previous_token"][0].nonzero().tolist() == [[label, label - 1] for label in labels]


@pytest.mark.parametrize(
    ("mixer", "layers"),
    [("linear", "01"), ("delta", "01"), (["recurrent", "softmax"], "1"), (["softmax", "lstm"], "0")],
)
def test_every_layer_with_attention_weights_is_scored(mixer, layers):
    task = icl.MultiQueryRecallTask(pairs=[1, 3])
    model = icl.Transformer(task.spec, layers=2, width=8, heads=2, mixer=mixer)
    scores = [row for row in circuit(model, task, 8).rows if row.evaluation == "scores"]
    assert {row.predictor for row in scores} == {
        "uniform",
        *(f"head {each}.{head}" for each in layers for head in "01"),
    }
    assert all(0 <= row.value <= 1 for row in scores)


def test_a_lone_head_has_no_control():
    task = icl.MarkovTask(length=8)
    report = circuit(icl.Transformer(task.spec, layers=1, width=8, heads=1), task, 8)
    assert "none is left for a control" in report.printed[-1]
    assert "other heads" not in {row.predictor for row in report.rows}


@pytest.mark.parametrize(
    ("task", "mixer", "message"),
    [
        (icl.MultiQueryRecallTask(format="pairs"), "softmax", "MultiQueryRecallTask has vectors"),
        (icl.MarkovTask(length=1), "softmax", "No scored token repeats"),
        (icl.MarkovTask(length=4), "recurrent", "no activation '.*pattern'"),
    ],
)
def test_what_cannot_have_an_induction_head_is_refused(task, mixer, message):
    with pytest.raises(icl.UsageError, match=message):
        circuit(icl.Transformer(task.spec, layers=1, width=8, heads=2, mixer=mixer), task, 4)


@pytest.mark.slow
def test_the_recall_recipe_forms_a_circuit():
    rows = icl.analyze("induction", icl.fit("induction/recall", out="run")).rows
    for role in ("previous_token", "induction"):
        accuracy = {row.predictor: row.value for row in rows if row.evaluation == role}
        assert max(row.value for row in rows if row.metric == role) > 0.9
        assert accuracy["best heads"] < 0.5 and accuracy["other heads"] > 0.9


def test_long_rows_get_fewer_examples_unless_more_are_asked_for(monkeypatch):
    monkeypatch.setattr("icl_lightning.families.induction.analyses._USUAL_WEIGHTS", 10 * 8**2)
    task = icl.MarkovTask(length=8)
    model = icl.Transformer(task.spec, layers=1, width=8, heads=2)
    assert [set(circuit(model, task, asked).table().examples) for asked in (None, 20)] == [{10}, {20}]


def test_a_test_file_is_ablated_on_whole_however_long_its_rows(monkeypatch):
    monkeypatch.setattr("icl_lightning.families.induction.analyses._USUAL_WEIGHTS", 10 * 8**2)
    tokens = torch.randint(4, (200, 9), generator=icl.generator(0))
    task = icl.DatasetTask(inputs=tokens[:, :-1], targets=tokens[:, 1:], held_out_share=1)
    model = icl.Transformer(task.spec, layers=1, width=8, heads=2)
    run = SimpleNamespace(setup=lambda _: Setup(task, model, {}, examples=None))
    assert set(induction(run).table().query("metric == 'accuracy'").examples) == {200}
