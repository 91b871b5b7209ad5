"""A user's own examples: the split, the epochs, what is refused, and the metrics on a pool."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, checkpoint, plain_trainer
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import icl_lightning
from icl_lightning import DatasetTask, UsageError
from icl_lightning.core.stream import _part

RECIPE = """\
data: {class_path: DatasetTask, init_args: {path: data.npz, batch_size: 12}}
model: {class_path: Transformer, init_args: {layers: 1, width: 8, heads: 1, dropout: 0.1}}
trainer: {max_epochs: 3, accelerator: cpu, precision: 32-true, log_every_n_steps: 1}
checkpoints: {keep_every: 5}
"""
TOKENS = np.random.default_rng(0).integers(5, size=(50, 4))
VECTORS = np.random.default_rng(0).normal(size=(50, 4, 3))


def numbered(count, **settings):
    """Each example's first token is its row."""
    rows = torch.arange(count)[:, None].expand(-1, 2)
    return DatasetTask(inputs=rows, targets=rows % 3, **settings)


def whole(task):
    return task.examples_at(torch.arange(len(task.fingerprints)))


def rows_of(batches):
    return [row for batch in batches for row in batch.inputs[batch.scored.any(dim=1), 0].tolist()]


@pytest.fixture
def own_data():
    np.savez("data.npz", inputs=TOKENS, targets=TOKENS.cumsum(axis=1) % 3)
    Path("own.yaml").write_text(RECIPE)


@given(st.integers(20, 700), st.integers(1, 64), st.floats(0.1, 0.9), st.integers(1, 5))
def test_an_epoch_has_each_training_example_once_over_all_devices_and_no_held_out_one(count, size, share, parts):
    task = numbered(count, batch_size=size, held_out_share=share)
    validation, test = (rows_of(task.held_out(split, 10**6)) for split in ("validation", "test"))
    assert len(validation) + len(test) == round(share * count)
    for epoch in range(2):
        steps = range(epoch * task.steps_per_epoch, (epoch + 1) * task.steps_per_epoch)
        seen = rows_of(_part(task.batch("train", step), part, parts) for step in steps for part in range(parts))
        assert sorted(seen + validation + test) == list(range(count))
    assert sorted(rows_of(task.held_out("pool", 10**6))) == sorted(seen)


def test_the_seed_and_the_epoch_shuffle_and_eval_seed_splits():
    def first(step=0, **settings):
        return rows_of([numbered(100, batch_size=80, **settings).batch("train", step)])

    assert first() == first() and first() != first(1) != first(seed=1)
    assert set(first()) == set(first(1)) == set(first(seed=1)) != set(first(eval_seed=1))


def test_a_file_tensors_and_a_dataset_give_the_same_batches():
    inputs, targets = torch.tensor(VECTORS), torch.tensor(VECTORS[..., 0])
    np.savez_compressed("data.npz", **{"Inputs": np.asfortranarray(VECTORS.astype(">f8")), "TARGETS": targets})
    items = [{"targets": y.numpy(), "inputs": x.tolist()} for x, y in zip(inputs, targets, strict=True)]
    sources = [
        {"path": "data.npz"},
        {"dataset": TensorDataset(inputs, targets)},
        {"inputs": inputs, "targets": targets},
    ]
    for source in sources:
        task = DatasetTask(**source)
        assert_close(whole(task).inputs, inputs.float())
        assert_close(whole(task).targets, targets.float().unsqueeze(-1))
        assert (task.spec.inputs, task.spec.input_size, task.spec.loss) == ("vectors", 3, "squared_error")
    items = [{**each, "inputs": np.array(each["inputs"])} for each in items]
    assert_close(whole(DatasetTask(dataset=items)).inputs, inputs.float())


def test_one_target_for_an_example_is_the_last_positions_and_unscored_targets_may_be_anything():
    task = DatasetTask(inputs=TOKENS.astype(np.uint8), targets=TOKENS[:, 0])
    assert whole(task).scored.sum(dim=0).tolist() == [0, 0, 0, 50]
    assert task.examples.targets[:, -1].tolist() == TOKENS[:, 0].tolist()
    assert DatasetTask(inputs=VECTORS[:, 0], targets=VECTORS[:, 1, 0]).spec.max_length == 1
    scored = np.tile([0, 1, 0, 1], (50, 1))
    assert DatasetTask(inputs=TOKENS, targets=np.where(scored, 4 - TOKENS, -7), scored=scored).spec.output_size == 5


@pytest.mark.parametrize("inputs", [TOKENS, VECTORS, VECTORS[:, 0]], ids=["tokens", "vectors", "a table"])
@pytest.mark.parametrize("targets", [TOKENS[:, 0], VECTORS[:, 0, 0]], ids=["classes", "numbers"])
def test_a_column_of_targets_is_one_for_each_example(inputs, targets):
    flat, column = (whole(DatasetTask(inputs=inputs, targets=each)) for each in (targets, targets[:, None]))
    assert_close(column[:3], flat[:3])


def test_targets_are_read_as_they_were_meant():
    labels = np.where(np.arange(4) < 2, -100, TOKENS)
    marked, shifted = (
        whole(DatasetTask(inputs=TOKENS, targets=labels, targets_as=way)) for way in ("given", "next_token")
    )
    assert marked.scored[0].tolist() == [False, False, True, True] and shifted.scored[0].tolist() == [False, True, True]
    assert (
        shifted.inputs.tolist() == TOKENS[:, :3].tolist() and shifted.targets[:, 1:].tolist() == TOKENS[:, 2:].tolist()
    )
    prices = 50_000 + 999 * np.arange(50)
    assert whole(DatasetTask(inputs=TOKENS, targets=prices, targets_as="numbers")).targets[:, -1, 0].tolist() == [
        *prices
    ]
    assert DatasetTask(inputs=TOKENS, targets=prices, classes=10**5).spec.output_size == 10**5
    assert DatasetTask(inputs=9999 * TOKENS, targets=9999 * TOKENS[::-1]).spec.classifies  # As in a large vocabulary.


@given(st.lists(st.integers(0, 30), min_size=20, max_size=200), st.floats(0.2, 0.8), st.integers(0, 9))
def test_equal_inputs_fall_on_one_side(contents, share, seed):
    inputs = torch.tensor([*contents, *range(10)])[:, None].expand(-1, 2)
    task = DatasetTask(inputs=inputs, targets=torch.arange(len(inputs)) % 3, held_out_share=share, eval_seed=seed)
    sides = [rows_of(task.held_out(split)) for split in ("pool", "validation", "test")]
    assert sorted(sum(sides, [])) == sorted(inputs[:, 0].tolist())  # noqa: RUF017
    assert sum(len(set(side)) for side in sides) == len(inputs.unique())


def test_a_fingerprint_is_of_the_content_whatever_its_type_or_padding():
    def fingerprints(inputs):
        return DatasetTask(inputs=inputs, targets=np.zeros(len(inputs), int)).fingerprints.tolist()

    assert fingerprints(TOKENS) == fingerprints(np.pad(TOKENS, [(0, 0), (0, 3)]).astype(np.uint8))
    assert fingerprints(VECTORS) == fingerprints(np.asfortranarray(VECTORS).astype(">f4"))
    assert len(set(fingerprints(np.array([[0.0, 1], [-0.0, 1], [1, 0]])))) == 2
    assert len(set(fingerprints(TOKENS))) == len(np.unique(TOKENS, axis=0))


def changed(array, value):
    array = array.copy()
    array[7, 2] = value
    return array


@pytest.mark.parametrize(
    ("arrays", "settings", "cause"),
    [
        ({"inputs": changed(VECTORS, np.nan)}, {}, "inputs, row 7: nan"),
        ({"inputs": changed(VECTORS, 1e300)}, {}, r"inputs, row 7: 1e\+300 is not a finite"),
        ({"targets": changed(VECTORS, -np.inf)}, {}, "targets, row 7: -inf"),
        ({"targets": changed(TOKENS, -1)}, {}, "targets, row 7: -1 is outside the classes"),
        ({"targets": changed(TOKENS, 5)}, {"classes": 5}, "targets, row 7: 5 is outside the classes, 0 to 4"),
        ({"inputs": changed(TOKENS, 10**12)}, {}, "inputs, row 7"),
        ({"inputs": VECTORS}, {"tokens": 5}, "tokens needs whole numbers"),
        ({"targets": TOKENS[:49]}, {}, r"targets must be \(50,\) or \(50, 4\)"),
        ({"inputs": VECTORS[..., 0]}, {}, "inputs must be"),
        ({"inputs": TOKENS[:0]}, {}, "inputs must be"),
        ({"scored": TOKENS[:, :2] > 0}, {}, "scored must be"),
        ({"scored": changed(TOKENS * 0 + 1, 2)}, {}, "scored, row 7: 2"),
        ({"scored": np.arange(50)[:, None] + 0 * TOKENS != 7}, {}, "scored, row 7: no position"),
        ({"score": TOKENS}, {}, "Did you mean 'scored'"),
        ({"inputs": TOKENS.astype(str)}, {}, "inputs must be an array of real numbers"),
        ({"targets": TOKENS}, {}, "targets equals inputs.*targets_as=next_token"),
        ({"targets": np.where(TOKENS[:, :1] + [0, 0, 1, 9] > 4, -100, TOKENS)}, {}, "targets equals inputs"),
        ({"targets": 50_000 + 999 * np.arange(50)}, {}, "from 50,000 to 98,951.*targets_as=numbers"),
        ({"targets": 10**6 + np.arange(50)}, {}, "targets_as=numbers"),
        ({"targets": 1.7e9 + np.arange(50) / 4}, {}, "targets runs from .* 32 bits would merge"),
        ({"targets": 10**12 + np.arange(50)}, {"targets_as": "numbers"}, "32 bits would merge"),
        ({"inputs": VECTORS + np.array([0, 1e9, 0])}, {}, "inputs runs from .* 32 bits would merge"),
        ({"targets": VECTORS}, {"targets_as": "next_token"}, "needs whole targets"),
        ({"inputs": 0 * TOKENS}, {}, "need two"),
        ({}, {"held_out_share": 0.01}, "need two"),
        ({}, {"held_out_share": 1}, "no example to train on"),
    ],
)
def test_bad_data_is_refused_by_array_and_row(arrays, settings, cause):
    np.savez("data.npz", **{"inputs": TOKENS, "targets": 4 - TOKENS, **arrays})
    with pytest.raises(UsageError, match=cause):
        DatasetTask(path="data.npz", **settings).batch("train", 0)


def test_a_datasets_uneven_row_is_named():
    with pytest.raises(UsageError, match="inputs, row 1"):
        DatasetTask(dataset=[(torch.arange(3), 0), (torch.arange(4), 1)]).batch("train", 0)


@pytest.mark.parametrize(
    ("second", "cause"),
    [(torch.arange(3), r"row 1 must be \(inputs, targets\)"), ((torch.arange(3), 1, True), "row 1 has .* but row 0")],
)
def test_a_datasets_row_of_another_form_is_named(second, cause):
    with pytest.raises(UsageError, match=cause):
        DatasetTask(dataset=[(torch.arange(3), 0), second]).batch("train", 0)


def test_nothing_is_unpickled_and_a_broken_file_is_named(icl, own_data):
    class Trap:
        def __reduce__(self):
            return Path("sprung").touch, ()

    whole = Path("data.npz").read_bytes()
    np.savez("data.npz", inputs=np.array([Trap()], dtype=object), targets=TOKENS)
    assert "Python objects" in icl("fit", "--recipe=own.yaml", status=2).err
    for content in (pickle.dumps(Trap()), whole[:-40], b""):
        Path("data.npz").write_bytes(content)
        assert "data.npz: It is not a whole .npz" in icl("fit", "--recipe=own.yaml", status=2).err
    assert not Path("sprung").exists() and not Path("runs").exists()


def test_a_run_obeys_max_epochs_and_resumes_bit_for_bit_after_its_file_has_gone(icl, own_data):
    icl("fit", "--recipe=own.yaml", "--out=whole")
    icl("fit", "--recipe=own.yaml", "--out=cut")
    Path("data.npz").unlink()
    for name in ("results.csv", "checkpoints/last.ckpt", "checkpoints/step-10.ckpt"):
        Path("cut", name).unlink()
    icl("fit", "--resume=cut")  # From step 5, within the second epoch.
    assert_same_weights("whole", "cut")
    assert checkpoint("whole")["global_step"] == 3 * 4
    icl("fit", "--resume=cut", "--trainer.max_epochs=9", "--trainer.max_steps=14")
    assert checkpoint("cut")["global_step"] == 14


def test_a_last_batch_smaller_than_its_parts_trains_the_same_model(icl, own_data):
    settings = ["--recipe=own.yaml", "--data.batch_size=13", "--model.dropout=0"]
    icl("fit", *settings, "--out=whole")
    icl("fit", *settings, "--out=parts", "--trainer.accumulate_grad_batches=3")
    assert_same_weights("whole", "parts", tolerance=1e-5)


@pytest.mark.slow
def test_two_devices_train_the_same_model(own_data):
    settings = {"data.batch_size": 13, "model.dropout": 0}
    for devices in (1, 2):
        icl_lightning.fit("own.yaml", {**settings, "trainer.devices": devices}, out=f"on-{devices}")
    assert_same_weights("on-1", "on-2", tolerance=1e-5)


def test_a_stock_trainer_counts_the_epochs_and_resumes_within_one():
    def train(start=None, **settings):
        torch.manual_seed(0)
        task, epochs = numbered(50, batch_size=12), []
        model = icl_lightning.Transformer(task.spec, layers=1, width=8, heads=1)
        note = LambdaCallback(on_train_epoch_end=lambda trainer, _: epochs.append(trainer.global_step))
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1, enable_version_counter=False)
        plain_trainer(callbacks=[note, saver], enable_checkpointing=True, **settings).fit(model, task, ckpt_path=start)
        return model.state_dict(), epochs

    weights, epochs = train(max_epochs=3)
    assert epochs == [4, 8, 12]
    for other in ({"max_steps": 12}, {"max_epochs": 3, "max_steps": 99}):
        assert_close(train(**other)[0], weights, rtol=0, atol=0)
    for step in (5, 8):
        assert_close(train(f"saved/step={step}.ckpt", max_epochs=3)[0], weights, rtol=0, atol=0)


def test_tensors_train_from_python():
    task = DatasetTask(inputs=torch.tensor(VECTORS), targets=torch.tensor(VECTORS[..., 0]), batch_size=20)
    run = icl_lightning.fit("tiny.yaml", {"data": task, "evaluate.standard.solvers.least_squares": None, "expect": []})
    assert [row.x for row in run.results] == [0, 1, 2, 3]


def test_a_pool_is_scored_beside_fresh_examples_and_a_kept_step_beside_the_last():
    evaluations = {"seen": {"split": "pool", "track": ["error"]}, "first": {"split": "pool", "step": 0}}
    settings = {"data": {"prompt_pool": 2, "curriculum": None}, "trainer.max_steps": 160, "evaluate": evaluations}
    run = icl_lightning.fit("tiny.yaml", {**settings, "checkpoints": {"every": 160, "keep_every": 160}})
    logged, found = {name: value for name, _, value in run.curves()}, {row[0]: row.value for row in run.results[::-1]}
    assert logged["pool/error"] == pytest.approx(logged["tracked/seen/error"])
    assert 10 * logged["pool/error"] < logged["validation/error"]
    assert 10 * found["seen"] < found["first"]
    assert not [each for each in icl_lightning.fit("tiny.yaml").curves() if each.name.startswith("pool/")]


@pytest.mark.parametrize(("flag", "cause"), [("split=pool", "no pool"), ("step=3", "keeps no step 3")])
def test_an_evaluation_that_cannot_run_is_refused_before_training(icl, flag, cause):
    assert cause in icl("fit", "--recipe=tiny.yaml", f"--evaluate.standard.{flag}", status=2).err


def test_the_table_of_sums_is_whole():
    inputs, targets, *_ = icl_lightning.ModularAdditionTask(modulus=7).examples
    found = {(a, b): row[-1] for (a, b, _), row in zip(inputs.tolist(), targets.tolist(), strict=True)}
    assert found == {(a, b): (a + b) % 7 for a in range(7) for b in range(7)}
