"""A small model of algebra through the commands: it learns to copy, and can be looked at."""

from itertools import product
from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights, run_of

from icl_lightning import AlgebraTask, NoPositions, Transformer, load_run
from icl_lightning.core.rows import Row, Rows
from icl_lightning.families.algebra.analyses import _pairs, copying
from icl_lightning.interpret.analyses import _onset
from icl_lightning.report.results_file import read_results
from icl_lightning.run.fit import fit

SHORT = """
data: {class_path: AlgebraTask, facts: 24, symbols: 6, structures: [C3, C5], batch_size: 16, validation_examples: 32}
model:
  class_path: Transformer
  init_args: {layers: 2, width: 32, heads: 2, init_std: 0.2, positions: NoPositions}
model.optimizer: {lr: 0.02, adam_lr: 0.01}
model.schedule: {warmup_steps: 5, decay_share: 0.3}
trainer: {max_steps: 150, precision: 32-true, limit_val_batches: 0}
evaluate:
  copy: {examples: 128, data: {distribution: copy}, track: [accuracy]}
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("algebra")
    (folder / "short.yaml").write_text(SHORT)
    return fit(str(folder / "short.yaml"), out=folder / "run").path


def results(folder):
    return {row[:4]: row.value for row in read_results(Path(folder, "results.csv"))}


def test_copying_is_learned_and_its_rise_is_tracked_and_marked(icl, run):
    assert results(run)["copy", "model", "accuracy", 24] > 0.9
    rows = load_run(run).tracked()
    assert [row.x for row in rows[:3] + rows[-2:]] == [1, 2, 3, 126, 150] and rows[0].value < 0.5 < rows[-1].value
    printed = icl("analyze", "phases", run, "--out=phases").out
    assert f" {_onset(Rows(rows).table(), 1, True)} " in printed and Path("phases/figures/phases.png").exists()


@pytest.mark.parametrize(
    ("curve", "higher_is_better", "step"),
    [
        ([0.1, 0.6, 0.2, 0.7, 0.9], True, 3),
        ([0.1, 0.3, 0.1, 0.1, 0.12], True, None),
        ([0.1, 0.1, 0.1, 0.1, 0.9], True, None),  # A spike at the end.
        ([0.1, 0.1, 0.9, 0.1, 0.9], True, None),
        ([0.1, 0.9], True, None),
        ([0.9], True, None),
        ([0.9, 0.1, 0.1, 0.1, 0.1], True, None),  # A spike at the start.
        ([0.9, 0.1, 0.1, 0.1, 0.1], False, 1),
        ([0.1, 0.1, 0.1, 0.9, 0.9], False, None),
        ([0.1, 0.1, 0.1, 0.9, 0.9], None, 3),
        ([0.1, 0.9, 0.9, 0.1, 0.9, 0.9, 0.9, 0.1], True, 1),  # Dips undo nothing.
        ([0.1, 0.9, 0.9, 0.1, 0.1, 0.9, 0.9], True, 5),
        ([0.1, 0.9, 0.9, 0.9, 0.9, 0.1, 0.1, 0.9, 0.9], True, 1),  # One dip, measured twice.
        ([0.1, 0.9, 0.9, float("nan")], True, None),
    ],
)
def test_a_skill_appears_once_it_stays_past_halfway_and_no_spike_counts(curve, higher_is_better, step):
    rows = [Row("skill", "model", "accuracy", x, value) for x, value in enumerate(curve)]
    assert _onset(Rows(rows).table(), 0.9, higher_is_better) == (None if step is None else rows[step].x)


def test_tracking_changes_no_weight_and_refuses_what_it_cannot_do(icl, tiny_run):
    flags = [
        "--recipe=tiny.yaml",
        "--evaluate.standard.track=[error]",
        "--evaluate.standard.solvers.least_squares=null",
    ]
    icl("fit", *flags, "--out=run")
    assert_same_weights("run", tiny_run)
    last = dict(line.split(",12,") for line in icl("export", "curves", "run").out.splitlines() if ",12," in line)
    assert last["tracked/standard/error"] == last["validation/error"]
    assert "'error'" in icl("fit", *flags, "--evaluate.standard.track=[eror]", status=2).err
    assert "changes the model" in icl("fit", *flags, "--evaluate.standard.model.mask=CausalMask", status=2).err
    assert "tracked nothing" in icl("analyze", "phases", tiny_run, status=2).err
    assert "needs an AlgebraTask" in icl("analyze", "copying", tiny_run, status=2).err


def test_the_trained_models_best_head_copies_better_than_a_random_one(icl, run):
    assert "head " in icl("analyze", "copying", run, "--examples=64", "--out=found").out
    best, random = (results("found")["copy", f"{name} heads", "indirect_effect", 1] for name in ("best", "random"))
    assert best > 2 * random > 0


def planted(task):
    """Head 1.2 copies the answer of `x y`, and head 1.0 that of `y x`. With no match, they rest on token 0."""
    settings = {"layers": 2, "width": 160, "heads": 4, "mlp_ratio": 0, "norm": "none", "positions": NoPositions()}
    model, eye = Transformer(task.spec, **settings).requires_grad_(False), torch.eye(16)
    for parameter in model.parameters():
        parameter.zero_()
    x, y, last_z, last_x, last_y, logits = (slice(16 * part, 16 * (part + 1)) for part in range(6))
    model.read_in.linear.weight[:80], model.read_out.weight[:, logits] = torch.eye(80), eye
    attention = model.backbone.blocks[1].attention
    for head, asked in [(2, (x, y)), (0, (y, x))]:
        query, key, value = attention.query_key_value.weight.view(3, 4, 40, 160)[:, head]
        query[x, asked[0]] = query[y, asked[1]] = 400 * eye
        key[x, last_x] = key[y, last_y] = value[x, last_z] = eye
        query[32, x], key[32, last_z] = 400, -1.5  # So half a match loses to the token that holds no fact.
        attention.out.weight[logits, 40 * head : 40 * head + 16] = (40 if head == 2 else 20) * eye  # Copying wins.
    return model


def test_the_copying_analysis_finds_a_planted_circuit_and_nothing_else():
    task = AlgebraTask(facts=40)
    found = {row[:4]: row.value for row in copying(run_of(planted(task), task), examples=64).rows}
    whole = pytest.approx(15 / 16, abs=1e-4)  # From a guess among 16 symbols to certainty.
    for name, head in [("copy", "head 1.2"), ("commute", "head 1.0")]:
        assert found[name, head, "head_effect", None] == found[name, "best heads", "indirect_effect", 1] == whole
        assert found[name, "best heads", "accuracy", 0] == 1 and found[name, "best heads", "accuracy", 2] < 0.2
        assert found[name, "random heads", "indirect_effect", 1] == 0
        idle = [key for key in found if key[0] == name and key[2] == "head_effect" and key[1][5:] not in ("1.0", "1.2")]
        assert [found[key] for key in idle] == [0] * 6
    assert found["commute", "head 1.2", "head_effect", None] == pytest.approx(0, abs=1e-6)


def test_one_head_of_the_shipped_copiers_last_layer_carries_the_answer():
    rows = copying(load_run("pretrained:algebra/copying"), examples=64).rows
    effects = sorted(
        (row.value, row.predictor) for row in rows if (row.evaluation, row.metric) == ("copy", "head_effect")
    )
    assert effects[-1][0] > 0.5 and effects[-1][1].startswith("head 1.") and effects[-2][0] < 0.08


def analysed(icl, run, name, *options):
    icl("analyze", name, run, *options, "--out=found")
    assert Path(f"found/figures/{name}.png").exists()
    return results("found")


def test_the_attention_command_writes_the_weights_that_the_layers_own_matrices_give(icl, run):
    found, opened = analysed(icl, run, "attention", "--layer=0", "--example=3"), load_run(run)
    block, seen = opened.model.backbone.blocks[0], []
    block.attention.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    opened.model(opened.setup().task.batch("test", 0))
    queries, keys, _ = block.attention.query_key_value(seen[0][3]).view(24, 3, 2, 16)[:, :, 1].unbind(dim=1)
    expected = (keys @ queries[-1] / 4).softmax(dim=0).tolist()
    assert [found["last token", "head 0.1", "weight", key] for key in range(24)] == pytest.approx(expected, abs=1e-5)


def test_the_coverage_command_finds_that_the_model_solves_what_copying_solves_and_little_else(icl, run):
    found = analysed(icl, run, "coverage", "--facts=24", "--examples=64")
    assert found["standard", "all", "coverage", 1] == 0 == found["holdout", "copy", "auc", None]
    assert (
        found["standard", "copy", "model_accuracy", None]
        > 0.8
        > 0.5
        > found["standard", "none", "model_accuracy", None]
    )


def test_the_identity_command_knocks_out_nothing_at_zero(icl, run):
    found = analysed(icl, run, "identity", "--examples=16")
    task, model = AlgebraTask(facts=24, symbols=6, structures=["C3", "C5"]), load_run(run).model
    right = [
        model(batch)[:, -1].argmax(dim=-1) == batch.targets[:, -1] for batch, _ in _pairs(task, "identity", "test", 16)
    ]
    for role, heads in product(("boosting", "suppression"), ("best heads", "random heads")):
        assert found[role, heads, "accuracy", 0] == pytest.approx(torch.cat(right).float().mean().item())


def test_the_closure_command_with_every_direction_gives_the_other_sequences_own_prediction(icl, run):
    found = analysed(icl, run, "closure", "--examples=32", "--steps=1", "--rank=32")
    task, model = AlgebraTask(facts=24, symbols=6, structures=["C3", "C5"]), load_run(run).model
    right = [
        model(batch)[:, -1].argmax(dim=-1) == batch.targets[:, -1] for _, batch in _pairs(task, "holdout", "test", 32)
    ]
    expected = torch.cat(right).float().mean().item()
    assert [found["subspace", name, "same_answer", 1] for name in ("learned", "random")] == pytest.approx(
        [expected] * 2
    )
    assert found["subspace", "none", "same_answer", 1] != pytest.approx(expected)


def test_a_users_table_is_named_for_its_axioms_and_scored(icl, run):
    Path("game.csv").write_text(";rock;paper;scissors\nrock;rock;paper;rock\npaper;paper;paper;scissors\n")
    assert "game.csv: line 1" in icl("analyze", "table", run, "game.csv", status=2).err
    Path("game.csv").write_text(Path("game.csv").read_text() + "scissors;rock;scissors;scissors\n")
    assert "a magma of 3 elements" in icl("analyze", "table", run, "game.csv", "--examples=64", "--out=game").out
    found = results("game")
    assert found["standard", "model", "accuracy", 24] > 0.7 and "game.csv" in Path("game/recipe.yaml").read_text()
    assert load_run(run).task.table is None
