"""The tools for looking inside, on a model whose circuit is known and on every kind of model."""

import pytest
import torch
import torch.nn.functional as F
from helpers import run_of
from torch import nn
from torch.testing import assert_close

import icl_lightning as icl
from icl_lightning import UsageError, capture, indirect_effects, learn_subspace, logit_attribution, patch, swap_subspace
from icl_lightning.families.algebra import analyses
from icl_lightning.families.algebra.facts import read_facts
from icl_lightning.interpret import analyses as any_family

SMALL = {"symbols": 6, "structures": ["C3", "C5"], "facts": 12}
# Six channels each. The first five are a paired token's features.
X, Y, LAST_Z, LAST_X, LAST_Y, LOGITS, UNREAD, MEMBERS = (slice(6 * part, 6 * part + 6) for part in range(8))


@pytest.fixture
def wired():
    """Head 0.0 adds 1 to both query symbols. Head 0.1 copies, and head 1.0 commutes. Head 1.1 is loud but unread."""
    settings = {"layers": 2, "width": 48, "heads": 2, "mlp_ratio": 0, "norm": "none", "positions": icl.NoPositions()}
    model, eye = icl.Transformer(icl.AlgebraTask(**SMALL).spec, **settings).requires_grad_(False), torch.eye(6)
    for parameter in model.parameters():
        parameter.zero_()
    model.read_in.linear.weight[:30] = torch.eye(30)
    model.read_out.weight[:, LOGITS] = eye
    for layer, head, keys, values, target, gain in [
        (0, 0, (X, Y), (X, Y), LOGITS, 1),
        (0, 1, (LAST_X, LAST_Y), (LAST_Z,), LOGITS, 12),
        (1, 0, (LAST_Y, LAST_X), (LAST_Z,), LOGITS, 6),
        (1, 1, (LAST_X, LAST_Y), (LAST_Z,), UNREAD, 50),
    ]:
        attention = model.backbone.blocks[layer].attention
        query, key, value = attention.query_key_value.weight.view(3, 2, 24, 48)[:, head]
        query[:6, X] = query[6:12, Y] = key[:6, keys[0]] = key[6:12, keys[1]] = 12 * eye
        for each in values:
            value[:6, each] = eye
        attention.out.weight[target, 24 * head : 24 * head + 6] = gain * eye
    return model


def pair(distribution):
    return next(analyses._pairs(icl.AlgebraTask(**SMALL), distribution, "test", 32))


def table(rows):
    return {(row.evaluation, row.predictor, row.metric, row.x): row.value for row in rows}


def test_the_copying_heads_map_points_at_the_earlier_facts(wired):
    batch, _ = pair("copy")
    cells = read_facts(batch.inputs)[0][..., :2]
    follows_a_match = F.pad((cells == cells[:, -1:]).all(dim=-1), (1, -1)).float()
    assert_close(capture(wired, batch)["0.pattern"][:, 1, -1], F.normalize(follows_a_match, p=1))


def test_attribution_finds_what_each_wired_head_writes(wired):
    batch, _ = pair("copy")
    shares = logit_attribution(wired, batch)
    assert_close(shares["0.heads"][:, 0], batch.inputs[:, -1, X] + batch.inputs[:, -1, Y])
    assert_close(shares["0.heads"][:, 1], 12 * F.one_hot(batch.targets[:, -1], 6).float())
    assert not shares["1.heads"][:, 1].any() and shares["rest"].abs().max() < 1e-5


def test_an_indirect_effect_is_the_change_that_the_wiring_predicts(wired):
    clean, corrupt = pair("copy")
    answers = F.one_hot(clean.targets[:, -1], 6)
    logits = wired(corrupt)[:, -1]
    moved = logits - 12 * capture(wired, corrupt)["0.heads"][:, -1, 1, :6] + 12 * answers
    effects = indirect_effects(wired, clean, corrupt)
    assert_close(effects["0.heads"][:, 1], ((moved.softmax(-1) - logits.softmax(-1)) * answers).sum(dim=-1))
    assert not effects["1.heads"][:, 1].any()


def test_the_copying_experiment_finds_the_wired_heads_and_its_control_does_not(wired):
    found = table(analyses.copying(run_of(wired, icl.AlgebraTask(**SMALL)), examples=64).rows)
    for name, head in (("copy", "head 0.1"), ("commute", "head 1.0")):
        assert max((value, key[1]) for key, value in found.items() if key[::2] == (name, "head_effect"))[1] == head
    assert found["copy", "best heads", "indirect_effect", 1] > 0.8 and found["copy", "best heads", "accuracy", 1] < 0.6
    assert found["copy", "random heads", "indirect_effect", 2] < 0.05
    assert found["copy", "random heads", "accuracy", 2] == 1


def test_the_identity_experiment_finds_the_head_that_boosts_and_then_suppresses(wired):
    for block in wired.backbone.blocks:
        block.attention.out.weight[LOGITS, 24:] = 0
    wired.backbone.blocks[1].attention.out.weight.zero_()
    for sign, role, expected in ((1, "boosting", 2 / 3), (-1, "suppression", 2 / 3)):
        wired.backbone.blocks[0].attention.out.weight.mul_(sign)
        found = table(analyses.identity(run_of(wired, icl.AlgebraTask(**SMALL)), examples=32).rows)
        heads = [value for key, value in found.items() if key[::2] == (role, "head_logit")]
        assert heads == pytest.approx([expected, 0, 0, 0], abs=1e-4)


def test_the_identity_solver_follows_a_planted_fact_about_the_query_and_no_other():
    tally, task = icl.Means(), icl.AlgebraTask(facts=12, distribution="holdout")
    analyses._plant_identities(icl.SymbolicSolver(["identity"]), task, 128, tally)
    found = table(tally.rows())
    assert found["planted", "query symbol", "follows", 1] == 1
    assert max(found["planted", "query symbol", "follows", 0], found["planted", "other symbol", "follows", 4]) < 0.15


def test_the_learned_subspace_is_the_wired_one_and_a_random_one_does_little(wired):
    wired.backbone.blocks[1].attention.out.weight.zero_()
    task = icl.AlgebraTask(**SMALL, distribution="copy", batch_size=32)
    pairs = [(task.batch("train", 2 * step), task.batch("train", 2 * step + 1)) for step in range(12)]
    learned, random = (learn_subspace(wired, "0.state", pairs[1:] * n, 6, lr=lr) for n, lr in ((6, 0.05), (1, 0)))
    assert_close(learned.T @ learned, torch.eye(6))
    assert learned[LOGITS].square().sum() > 4 > 1.5 > random[LOGITS].square().sum()
    base, source = pairs[0]
    follows = [swap_subspace(wired, "0.state", base, source, each).argmax(dim=-1) for each in (learned, random)]
    assert torch.equal(follows[0], source.targets[:, -1]) and torch.equal(follows[1], base.targets[:, -1])


def test_the_closure_experiment_finds_a_wired_set_of_members(wired):
    """One head looks at the facts that start with x, and gathers their y."""
    for block in wired.backbone.blocks:
        block.attention.out.weight.zero_()
    attention = wired.backbone.blocks[0].attention
    query, _, value = attention.query_key_value.weight.view(3, 2, 24, 48)[:, 1]
    query[6:12], value[:6] = 0, torch.eye(48)[LAST_Y]
    attention.out.weight[MEMBERS, 24:30] = wired.read_out.weight[:, MEMBERS] = 5 * torch.eye(6)
    task = icl.AlgebraTask(symbols=6, structures=["C3"], mix=0, facts=30)
    found = table(analyses.closure(run_of(wired, task), examples=64, steps=30).rows)
    learned, random, none = (found["subspace", name, "closure", 0] for name in ("learned", "random", "none"))
    assert learned > 0.9 and max(random, none) < 0.75


LOOPS = {"loops": icl.FixedLoops(2), "halting": icl.FixedHalting(2), "layers": 1, "width": 16}
MODELS = {
    "gated": lambda spec: icl.Transformer(spec, layers=2, width=16, gated=True, tokens="interleaved"),
    "linear": lambda spec: icl.Transformer(spec, layers=2, width=16, mixer="linear", norm="soft", convolution=2),
    "recurrent": lambda spec: icl.Transformer(spec, layers=2, width=16, mixer=["lstm", "recurrent"], norm="rms"),
    "published": lambda spec: icl.Transformer(spec, layers=2, width=16, mixer=["deltaproduct", "mamba2"], init_std=0.3),
    "features": lambda spec: icl.FeatureTransformer(spec, layers=2, mixer="softmax"),
    "completion": lambda spec: icl.CompletionTransformer(spec, layers=2, machines=2, init_std=0.3),
    "looped": lambda spec: icl.LoopedTransformer(spec, **LOOPS),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_model_can_be_captured_patched_and_attributed(name):
    torch.manual_seed(0)
    task = icl.FunctionTask(dims=3, points=5, batch_size=4)
    if name == "completion":
        task = icl.CompletionTask(rows=4, columns=4, hidden_columns=1, rank=2, batch_size=4)
    model, clean, corrupt = MODELS[name](task.spec), task.batch("train", 0), task.batch("train", 1)
    found = capture(model, clean)
    assert (
        ("1.pattern" in found) == (name not in ("recurrent", "published")) and "2.state" not in found and model.training
    )
    assert_close(found["output"], model(clean))
    assert_close(patch(model, clean, found), found["output"])
    assert_close(patch(model, corrupt, {"1.state": found["1.state"]}), found["output"])
    for each in found:
        assert not torch.allclose(patch(model, clean, {each: torch.zeros_like}), found["output"]), each

    assert not any(each.any() for each in indirect_effects(model, clean, clean).values())
    assert all(each.all() for each in indirect_effects(model, clean, corrupt, position=2).values())
    whole = torch.eye(found["1.state"][0, 0].numel())
    assert_close(swap_subspace(model, "1.state", corrupt, clean, whole, position=2), found["output"][:, 2])
    assert logit_attribution(model, clean)["0.heads"].shape == (4, found["0.heads"].shape[-2], 1)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_attribution_passes_through_the_norm_of_each_later_loop():
    torch.manual_seed(0)
    task = icl.AlgebraTask(**SMALL, batch_size=4)
    model, batch = icl.LoopedTransformer(task.spec, **LOOPS), task.batch("train", 0)
    nn.init.normal_(model.backbone.norm.weight)
    found = capture(model, batch)
    written = found["0.heads"][:, -1, 1] @ model.backbone.blocks[0].attention.out.weight[:, 4:8].T
    for state in ("0.state", "1.state"):
        scale = (found[state][:, -1].var(dim=-1, correction=0, keepdim=True) + 1e-5).sqrt()
        written = (written - written.mean(dim=-1, keepdim=True)) / scale * model.backbone.norm.weight
    assert_close(logit_attribution(model, batch)["0.heads"][:, 1], written @ model.read_out.weight.T)


@pytest.mark.parametrize("final_norm", [True, False])
@pytest.mark.parametrize("norm", ["layer", "rms", "soft", "scale-free", "none"])
def test_what_no_head_or_mlp_explains_is_the_embedding_under_every_norm(norm, final_norm):
    torch.manual_seed(0)
    task = icl.AlgebraTask(**SMALL, batch_size=4)
    model = icl.Transformer(task.spec, layers=2, width=16, norm=norm, final_norm=final_norm, init_std=0.3)
    found = capture(model, batch := task.batch("train", 0))
    first, last = found["0.input"][:, -1], found["1.state"][:, -1]
    if final_norm and norm == "layer":
        first, last = (each - each.mean(dim=-1, keepdim=True) for each in (first, last))
    if final_norm and norm != "none":
        first = first / (last.square().mean(dim=-1, keepdim=True) + (norm == "soft")).sqrt()
    assert_close(logit_attribution(model, batch)["rest"], model.read_out(first), rtol=1e-3, atol=1e-4)


def test_maps_of_long_inputs_are_those_of_the_fused_kernel():
    task = icl.AlgebraTask(facts=60, format="tokens", batch_size=1)
    model, batch = icl.Transformer(task.spec, layers=1, width=16), task.batch("train", 0)
    found = capture(model, batch, ["0.pattern", "output"])
    assert found["0.pattern"].shape == (1, 4, 299, 299) and model.backbone.blocks[0].attention.pattern.visitor is None
    assert_close(found["output"], model(batch))


def test_a_module_without_a_spec_can_have_a_subspace_learned():
    class Second(nn.Module):
        """It predicts the second feature, which so is the one direction that carries the answer."""

        def __init__(self):
            super().__init__()
            self.state = icl.HookPoint()

        def forward(self, batch):
            return self.state(batch.inputs)[..., 1:2]

    inputs = torch.randn(2, 64, 1, 3, generator=icl.generator(0))
    base, source = (icl.Batch(part, part[..., 1:2], torch.ones(64, 1, dtype=torch.bool)) for part in inputs)
    basis = learn_subspace(Second(), "0.state", [(base, source)] * 200, rank=1)
    assert_close(basis.abs(), torch.tensor([[0.0], [1], [0]]), atol=0.02, rtol=0)


def test_of_too_many_attention_maps_a_few_layers_are_drawn_from_the_first_to_the_last(monkeypatch):
    monkeypatch.setattr(any_family, "MAX_MAPS", 10)
    task = icl.FunctionTask(dims=1, points=2)
    run = run_of(icl.Transformer(task.spec, layers=15, width=4, heads=1), task)
    report = any_family.attention(run)
    assert report.table().layer.unique().tolist() == [0, 2, 4, 6, 8, 10, 12, 14]
    assert report.printed == ["These are 8 of 15 layers. Choose others with --layer."]
    with pytest.raises(UsageError, match="number of maps must be between 1 and 10, but is 11"):
        any_family.attention(run, layer=list(range(11)))


def test_layers_with_many_heads_are_drawn_in_as_many_as_fit(monkeypatch):
    monkeypatch.setattr(any_family, "MAX_MAPS", 10)
    task = icl.FunctionTask(dims=1, points=2)
    report = any_family.attention(run_of(icl.Transformer(task.spec, layers=5, width=4, heads=4), task))
    assert report.table().layer.unique().tolist() == [0, 4]
    with pytest.raises(UsageError, match="number of maps must be between 1 and 10, but is 12"):
        any_family.attention(run_of(icl.Transformer(task.spec, layers=2, width=12, heads=12), task))


def test_mistakes_are_named(wired):
    batch, lengths = pair("copy")[0], icl.ParityTask(length=5)
    for call, cause in [
        (lambda: capture(wired, batch, "1.head"), "'1.heads'"),
        (
            lambda: capture(wired, batch, "*.mlp"),
            "are: input, queries, keys, values, heads, attention, state, output.$",
        ),
        (lambda: patch(wired, batch, {"2.state": torch.zeros_like}), "no activation '2.state'"),
        (lambda: patch(wired, batch, {"0.state": torch.zeros(3)}), "must have shape"),
        (lambda: indirect_effects(wired, batch, batch.select(slice(2))), "one shape"),
        (lambda: logit_attribution(wired, batch, position=12), "position"),
        (lambda: learn_subspace(wired, "0.pattern", [(batch, batch)], 2), "such as 0.state"),
        (lambda: capture(icl.SequenceModel(wired.spec, backbone=nn.Identity(), width=4), batch), "no named"),
        (lambda: capture(icl.LoopedTransformer(lengths.spec, layers=1), lengths.batch("train", 0)), "different loops"),
    ]:
        with pytest.raises(UsageError, match=cause):
            call()
