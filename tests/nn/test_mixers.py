"""The mixer plug point, the delta rule, and padding."""

import math
from pathlib import Path
from typing import get_args

import pytest
import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from helpers import plain_trainer
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import icl_lightning as icl
from icl_lightning.nn.context import Context
from icl_lightning.nn.mixers import MixerName, as_mixer

TASK = icl.FunctionTask(dims=3, points=6)
SMALL = {"layers": 2, "width": 8, "heads": 2}


class MeanLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale, self.mean, self.masks = nn.Linear(width, width), icl.HookPoint(), []
        nn.init.constant_(self.scale.bias, 0.25)

    def forward(self, hidden, allowed):
        self.masks.append(allowed)
        return self.scale(self.mean(F.normalize(allowed.float(), p=1, dim=-1) @ hidden))


class Mean(icl.Mixer):
    def build(self, shape):
        return MeanLayer(shape.width)


class Peeking(icl.Mixer):
    def build(self, shape):
        layer = MeanLayer(shape.width)
        layer.register_forward_pre_hook(lambda _, given: (given[0], torch.ones_like(given[1])))
        return layer


@pytest.mark.parametrize("scale", [0.1, 1, 30])
def test_the_delta_rule_equals_its_state_update_token_by_token(scale, rng):
    layer = icl.DeltaRule().build(icl.MixerShape(width=8, heads=2, length=7)).double()
    hidden = scale * torch.randn(4, 7, 8, generator=rng, dtype=torch.float64)
    parts = rearrange(layer.query_key_value(hidden), "e t (part h c) -> t part e h c", part=3, h=2)
    state, outputs = torch.zeros(4, 2, 4, 4, dtype=torch.float64), []
    for (query, key, value), step in zip(parts, layer.step_size(hidden).sigmoid().transpose(0, 1), strict=True):
        norm = (key.square().sum(dim=-1, keepdim=True) + 1e-4).sqrt()
        error = value / norm - einsum(state, key / norm, "e h v k, e h k -> e h v")
        state = state + einsum(step, error, key / norm, "e h, e h v, e h k -> e h v k")
        outputs.append(einsum(state, query, "e h v k, e h k -> e h v").flatten(1))
    for allowed in (torch.ones(7, 7).tril().bool(), torch.ones(4, 7, 7).bool()):  # It is causal under any mask.
        assert_close(layer(hidden, allowed), layer.out(torch.stack(outputs, dim=1)))


@pytest.mark.parametrize("mixer", ["softmax", "linear", "delta", "recurrent", Mean()])
def test_shifted_queries_equal_one_prompt_for_each_query(mixer):
    task = icl.FunctionTask(dims=3, points=6, queries=icl.OrthantExamples())
    model, batch = icl.Transformer(task.spec, mixer=mixer, init_std=0.3, **SMALL), task.batch("test", 0)
    assert model.reads_queries == (mixer in ("softmax", "linear", "delta"))
    for k in range(6):
        prompt = torch.cat([batch.inputs[:, :k], batch.queries[:, k : k + 1]], dim=1)
        assert_close(model(batch)[:, k], model(batch._replace(inputs=prompt, queries=None))[:, k], atol=1e-4, rtol=1e-4)


class Fading(icl.Positions):
    def rotate(self, heads):
        return heads * 0.8 ** torch.arange(heads.shape[2])[:, None]


@pytest.mark.parametrize("tokens", ["plain", "paired", "interleaved"])
@pytest.mark.parametrize("positions", [icl.LearnedPositions(), icl.RotaryPositions(), icl.ALiBiPositions(), Fading()])
def test_a_shifted_query_has_the_place_of_the_token_that_it_stands_for(positions, tokens):
    task = icl.FunctionTask(dims=3, points=6, queries=icl.OrthantExamples())
    model = icl.Transformer(task.spec, positions=positions, tokens=tokens, init_std=0.3, **SMALL)
    batch = task.batch("test", 0)
    for k, found in enumerate(model(batch).unbind(dim=1)):
        prompt = torch.cat([batch.inputs[:, :k], batch.queries[:, k : k + 1]], dim=1)
        assert_close(found, model(batch._replace(inputs=prompt, queries=None))[:, k], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mixer", ["softmax", "linear", "delta"])
def test_captured_queries_keys_and_values_make_the_heads(mixer):
    model = icl.Transformer(TASK.spec, mixer=mixer, positions=icl.RotaryPositions(), init_std=0.3, **SMALL)
    batch = TASK.batch("test", 0)
    found = icl.capture(model, batch, "1.*")
    query, key, value, heads = (found[f"1.{name}"].transpose(1, 2) for name in ("queries", "keys", "values", "heads"))
    assert_close(found["1.pattern"] @ value, heads)
    assert_close(icl.capture(model, batch, "1.heads")["1.heads"], found["1.heads"], atol=1e-4, rtol=1e-4)
    if mixer == "softmax":
        assert_close(F.scaled_dot_product_attention(query, key, value, is_causal=True), heads)
    assert_close(*(icl.patch(model, batch, {name: torch.zeros_like}) for name in ("1.values", "1.attention")))


def test_a_users_mixer_keeps_its_weights_and_can_be_listed_looped_and_inspected():
    loop = {"loops": icl.FixedLoops(2), "halting": icl.FixedHalting(2)}
    model = icl.LoopedTransformer(TASK.spec, mixer=[Mean(), "delta"], **loop, **SMALL)
    layer, batch = model.backbone.blocks[0].attention, TASK.batch("test", 0)
    assert (layer.scale.bias == 0.25).all()
    found = icl.capture(model, batch)
    assert [name for name in found if name.endswith("mean")] == ["0.mean", "2.mean"]
    assert_close(found["2.attention"], layer.scale(found["2.mean"]))
    assert torch.equal(layer.masks[0], torch.ones(6, 6, dtype=torch.bool).tril())
    silenced = icl.patch(model, batch, {"2.attention": torch.full_like(found["2.attention"], 0.25)})
    assert_close(icl.patch(model, batch, {"2.mean": torch.zeros_like}), silenced)
    assert not torch.allclose(silenced, found["output"])


def test_the_leak_check_catches_a_mixer_that_ignores_the_mask():
    icl.check_no_leak(icl.Transformer(TASK.spec, mixer=Mean(), **SMALL), TASK)
    with pytest.raises(icl.UsageError, match="can see the answer"):
        icl.check_no_leak(icl.Transformer(TASK.spec, mixer=Peeking(), **SMALL), TASK)


@pytest.mark.parametrize(("mixer", "cause"), [("detla", "Did you mean 'delta'"), (Mean, "an instance of icl.Mixer")])
def test_what_is_no_mixer_is_refused(mixer, cause):
    with pytest.raises(icl.UsageError, match=cause):
        icl.Transformer(TASK.spec, mixer=mixer)


def test_a_recipe_names_mixers_by_short_name_class_or_import_path(icl):
    from icl_lightning import load_run

    Path("own_mixer.py").write_text(Path(__file__).read_text().partition("class Peeking")[0])
    mixers = "--model.mixer=[delta,own_mixer.Mean,LinearAttention]"
    icl("fit", "--recipe=tiny.yaml", "--out=run", "--allow=own_mixer", "--model.layers=3", mixers)
    blocks = load_run("run", allow=["own_mixer"]).model.backbone.blocks
    assert [type(block.attention).__name__ for block in blocks] == [
        "DeltaRuleLayer",
        "MeanLayer",
        "LinearAttentionLayer",
    ]


@pytest.mark.parametrize("mask", [icl.FullMask(), icl.PrefixMask(12), icl.CausalMask()])
@pytest.mark.parametrize("mixer", ["softmax", ["linear", "delta"], Mean(), icl.SoftmaxAttention(log_scaling=True)])
@pytest.mark.parametrize("looped", [False, True])
def test_padding_moves_neither_logits_nor_loss(mask, mixer, looped):
    task = icl.CopyTask(length=6)
    architecture = icl.LoopedTransformer if looped else icl.Transformer
    model = architecture(task.spec, mask=mask, mixer=mixer, positions=icl.NoPositions(), init_std=0.3, **SMALL)
    batch = task.encode("011")
    fillers = zip(batch, (task.padding, task.padding, False), strict=False)
    padded = icl.Batch(*(F.pad(field, (0, 6), value=filler) for field, filler in fillers), batch.loops)
    assert_close(model(padded)[:, :7], model(batch), atol=1e-4, rtol=1e-4)
    assert_close(model.training_step(padded), model.training_step(batch), atol=1e-4, rtol=1e-4)


def test_padding_on_the_left_is_hidden_under_the_causal_mask_too():
    task = icl.CopyTask(length=6)
    model = icl.Transformer(task.spec, tokens="plain", positions=icl.RotaryPositions(), init_std=0.3, **SMALL)
    batch = task.encode("011")
    assert_close(model(batch._replace(inputs=F.pad(batch.inputs, (3, 0), value=task.padding)))[:, 3:], model(batch))


@pytest.mark.parametrize("mixer", get_args(MixerName))
@pytest.mark.parametrize("convolution", [None, 3])
def test_no_mixer_or_convolution_reads_the_padding_before_a_row(mixer, convolution):
    task, settings = icl.CopyTask(length=4), {"tokens": "plain", "positions": icl.NoPositions(), "init_std": 0.3}
    model = icl.Transformer(task.spec, layers=2, width=8, mixer=mixer, convolution=convolution, **settings).double()
    batch = task.encode("011")
    rows = torch.cat([F.pad(batch.inputs, (left, 4 - left), value=task.padding) for left in (4, 0, 1)])
    for outputs in model(batch._replace(inputs=rows))[rows != task.padding].chunk(3):
        assert_close(outputs, model(batch)[0])


@pytest.mark.parametrize("mixer", get_args(MixerName))
@pytest.mark.parametrize("convolution", [0, 3])
def test_no_mixer_or_convolution_reads_the_padding_inside_a_row(mixer, convolution, rng):
    settings = {"mixer": mixer, "convolution": convolution, "positions": icl.NoPositions(), "init_std": 0.3}
    stack = icl.Transformer(TASK.spec, layers=2, width=8, **settings).backbone.double()
    hidden = torch.randn(1, 9, 8, generator=rng).double().requires_grad_()
    present = torch.tensor([[0, 1, 1, 0, 0, 1, 0, 1, 1]]).bool()
    outputs = stack(hidden, present)[present]
    (gradient,) = torch.autograd.grad(outputs, hidden, torch.randn(outputs.shape, generator=rng).double())
    assert torch.equal(gradient.any(dim=-1), present)
    if not convolution:  # For a convolution, padding is a token of zeros.
        assert_close(outputs, stack(hidden[present][None])[0])


@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("mask", [icl.FullMask(), icl.WindowMask(9), icl.PrefixMask(9), icl.GridMask()])
def test_long_rows_reach_the_fused_kernel_under_any_mask(mask, padding, rng, monkeypatch):
    layer = icl.SoftmaxAttention(log_scaling=True).build(icl.MixerShape(width=8, heads=4, length=289))
    hidden, masks, fused = torch.randn(2, 289, 8, generator=rng), [], F.scaled_dot_product_attention
    present = torch.arange(289) >= torch.tensor([[padding], [0]]) if padding else None
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: masks.append(a[3]) or fused(*a, **k))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # Any other kernel raises.
        found = layer(hidden, Context(mask, present))
    if not padding and isinstance(mask, icl.FullMask | icl.GridMask):  # A few neighbours are gathered.
        assert masks == ([None] if isinstance(mask, icl.FullMask) else [])
    else:
        assert [allowed.ndim for allowed in masks] == [4]
    layer.pattern.visitor = lambda pattern: pattern
    assert_close(found, layer(hidden, Context(mask, present)))


@pytest.mark.parametrize(
    ("mask", "padding"),
    [
        (icl.WindowMask(9), 0),
        (icl.PrefixMask(40), 0),
        (icl.WindowMask(9), 5),
        (icl.CausalMask(), 5),
        (icl.FullMask(), 5),
    ],
)
def test_very_long_rows_keep_nothing_for_each_pair_of_tokens(mask, padding, rng, monkeypatch):
    monkeypatch.setattr("icl_lightning.nn.attention._QUERIES_AT_ONCE", 32)
    layer = icl.SoftmaxAttention(log_scaling=True).build(icl.MixerShape(width=8, heads=2, length=100)).double()
    hidden, kept = torch.randn(2, 100, 8, generator=rng).double().requires_grad_(), []
    context = Context(mask, torch.arange(100) >= torch.tensor([[padding], [0]]) if padding else None)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved.numel()) or saved, lambda same: same):
        found = layer(hidden, context)
    assert max(kept) == hidden.numel() and context.allowed is None
    layer.pattern.visitor = lambda pattern: pattern
    plain = layer(hidden, context)
    layer.pattern.visitor = None
    assert_close(found, plain)
    assert_close(*(torch.autograd.grad(outputs.square().sum(), hidden) for outputs in (found, plain)))


def test_plain_causal_attention_asks_the_fused_kernel_for_no_mask(monkeypatch):
    task, calls, fused = icl.FunctionTask(dims=1, points=300), [], F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: calls.append((a[3], k)) or fused(*a, **k))
    icl.Transformer(task.spec, mixer=["softmax", icl.SoftmaxAttention(log_scaling=True)], **SMALL)(
        task.batch("test", 0).select(slice(1))
    )
    assert calls == [(None, {"is_causal": True})] * 2


def test_the_lstm_stays_in_float32_under_autocast():
    model, seen = icl.Transformer(TASK.spec, mixer="lstm", layers=1, width=8), []
    model.backbone.blocks[0].attention.out.register_forward_pre_hook(lambda _, given: seen.append(given[0].dtype))
    with torch.autocast("cpu", torch.bfloat16):
        model(TASK.batch("test", 0).select(slice(1)))
    assert seen == [torch.float32]


def test_the_lstm_equals_torchs(rng):
    layer = icl.LSTMRecurrence().build(icl.MixerShape(width=8, heads=1, length=5))
    theirs, hidden = nn.LSTM(8, 8, batch_first=True), torch.randn(3, 5, 8, generator=rng)
    theirs.load_state_dict(layer.lstm.state_dict())
    assert_close(layer(hidden, Context(icl.CausalMask())), layer.out(theirs(hidden)[0]))


def seeded_predictions(**settings):
    torch.manual_seed(0)
    model = icl.Transformer(TASK.spec, **{"layers": 2, "width": 8, "positions": icl.NoPositions(), **settings})
    return model(TASK.batch("test", 0).select(slice(2)))


@pytest.mark.parametrize("mixer", get_args(MixerName))
def test_a_setting_acts_or_is_refused_by_name(mixer):
    masks = [("mask", mask) for mask in (icl.WindowMask(2), icl.PrefixMask(3), icl.FullMask())]
    others = {"positions": icl.RotaryPositions(), "gated": True, "heads": 2, "bias": True, "convolution": 2}
    plain = seeded_predictions(mixer=mixer)
    for name, value in (*masks, *others.items()):
        if name in (*as_mixer(mixer).supports, "bias", "convolution"):
            assert not torch.equal(seeded_predictions(mixer=mixer, **{name: value}), plain), name
        else:
            with pytest.raises(icl.UsageError, match=f"{name}=.* {type(as_mixer(mixer)).__name__}"):
                seeded_predictions(mixer=mixer, **{name: value})


def test_a_gated_mlp_needs_an_mlp():
    with pytest.raises(icl.UsageError, match="gated_mlp"):
        seeded_predictions(gated_mlp=True, mlp_ratio=0)


@pytest.mark.parametrize("other", ["delta", "recurrent", "mamba2"])
def test_in_a_list_a_window_is_for_the_attention_alone(other):
    found, batch = [], TASK.batch("test", 0)
    for mask in (icl.CausalMask(), icl.WindowMask(2)):
        torch.manual_seed(0)
        found.append(icl.capture(icl.Transformer(TASK.spec, mixer=[other, "softmax"], mask=mask, **SMALL), batch))
    assert_close(found[0]["0.state"], found[1]["0.state"])
    assert found[0]["1.pattern"].tril(-2).any() and not found[1]["1.pattern"].tril(-2).any()


@pytest.mark.parametrize("mixer", ["delta", "softmax"])
@pytest.mark.parametrize("norm", ["scale-free", "none", "rms"])
def test_only_a_scale_free_model_scales_its_outputs_as_its_inputs(mixer, norm):
    task, settings = icl.FunctionTask(batch_size=4), {"gated": True, "final_norm": False, "init_std": 0.3}
    model = icl.Transformer(task.spec, mixer=mixer, norm=norm, positions=icl.NoPositions(), **settings).double()
    batch = task.batch("train", 0)
    small, large = (model(batch._replace(inputs=scale * batch.inputs.double())) / scale for scale in (0.1, 30))
    assert small.abs().mean() > 0.01 and torch.allclose(small, large, atol=1e-6) == (norm == "scale-free")


def test_a_product_mask_drops_the_delta_rules_products(rng):
    shape, hidden = icl.MixerShape(width=8, heads=2, length=7), torch.randn(2, 7, 8, generator=rng)
    layer = icl.DeltaRule(product_mask=icl.WindowMask(2)).build(shape)
    query, key, value = layer.split_heads(hidden)
    norm, step = (key.square().sum(-1, keepdim=True) + 1e-4).sqrt(), layer.step_size(hidden).sigmoid().mT[..., None]
    key, value, update, outputs = key / norm, value / norm, 0, []
    for t in range(7):
        before = update
        update = step[:, :, t] * (value[:, :, t] - (key[:, :, t] * key[:, :, t - 1]).sum(-1, keepdim=True) * before)
        scores = [(query[:, :, t] * key[:, :, each]).sum(-1, keepdim=True) for each in (t - 1, t)]
        outputs.append((scores[0] * before + scores[1] * update).flatten(1))
    assert_close(layer(hidden, Context(icl.CausalMask())), layer.out(torch.stack(outputs, dim=1)))


@pytest.mark.parametrize(("mixer", "span", "taps"), [("mamba2", None, 4), ("deltanet", 2, 2), ("deltanet", 0, 0)])
def test_a_published_mixer_has_the_models_convolution_inside(mixer, span, taps):
    model = icl.Transformer(TASK.spec, layers=1, width=8, mixer=mixer, convolution=span)
    found = {name: len(each) for name, each in model.named_parameters() if name.endswith("taps")}
    assert found == ({"backbone.blocks.0.attention.convolution.taps": taps} if taps else {})


@pytest.mark.parametrize("tokens", [12, 260])
@pytest.mark.parametrize(("mask", "padding"), [(icl.CausalMask(), 0), (icl.CausalMask(), 3), (icl.FullMask(), 3)])
def test_log_scaling_counts_the_keys_that_a_query_sees(tokens, mask, padding, rng):
    layer = icl.SoftmaxAttention(log_scaling=True).build(icl.MixerShape(width=4, heads=1, length=6))
    hidden = torch.randn(1, tokens, 4, generator=rng)
    found = layer(hidden, Context(mask, (torch.arange(tokens) >= padding)[None] if padding else None))
    query, key, value = layer.query_key_value(hidden[0]).chunk(3, dim=-1)
    for token in (padding, padding + 1, tokens - 2):
        seen = slice(padding, tokens if isinstance(mask, icl.FullMask) else token + 1)
        scores = key[seen] @ query[token] / 2 * math.log(max(len(key[seen]), 2), 8)
        assert_close(found[0, token], layer.out(scores.softmax(dim=0) @ value[seen]))


def test_jitter_scales_the_scores_log_uniformly_and_only_in_training(rng):
    layer = icl.SoftmaxAttention(jitter=4).build(icl.MixerShape(width=4, heads=2, length=2)).double()
    hidden, patterns = torch.randn(1, 2, 4, generator=rng).double().expand(2000, -1, -1), []
    layer.pattern.visitor = lambda pattern: patterns.append(pattern) or pattern
    for training in (True, False):
        layer.train(training)(hidden, Context(icl.CausalMask()))
    query, key, _ = layer.split_heads(hidden)
    gap = (query[:, :, 1] * (key[:, :, 1] - key[:, :, 0])).sum(dim=-1) / math.sqrt(2)
    trained, predicted = (pattern[:, :, 1, 1].logit() / gap for pattern in patterns)  # Each head's factor.
    assert_close(predicted, torch.ones_like(predicted))
    shares = torch.linspace(0, 1, 5, dtype=torch.float64)
    assert_close(trained.log2().quantile(shares), 4 * shares - 2, atol=0.1, rtol=0)
    assert torch.corrcoef(trained.log().T)[0, 1].abs() < 0.1


class Recurrent(nn.GRU):
    def forward(self, hidden, allowed):
        return super().forward(hidden)[0]


class Deaf(icl.Mixer):
    """It reads no setting, and not even the mask."""

    def build(self, shape):
        return Recurrent(shape.width, shape.width, batch_first=True)


class Attentive(icl.Mixer):
    """It reads every setting, but only in the second layer, whose output starts as zeros."""

    def build(self, shape):
        if shape.layer == 0:
            return Deaf().build(shape)
        layer = icl.SoftmaxAttention().build(shape)
        nn.init.zeros_(layer.out.weight)
        return layer


class Elsewhere(Deaf):
    """It cannot run on the CPU before training."""

    def build(self, shape):
        layer = super().build(shape)
        layer.register_forward_pre_hook(lambda *_: 1 / 0)
        return layer


SETTINGS = {"heads": 2, "gated": True, "positions": icl.RotaryPositions(), "mask": icl.WindowMask(2), "bias": True}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("kind", [icl.Transformer, icl.LoopedTransformer])
def test_a_setting_that_a_users_mixer_never_reads_is_refused(name, kind):
    def train_with(mixer):
        model = kind(TASK.spec, layers=2, width=8, mlp_ratio=0, mixer=mixer, **{name: SETTINGS[name]})
        before = torch.get_rng_state()
        model.build_optimizer(1)
        assert torch.equal(torch.get_rng_state(), before)

    with pytest.raises(icl.UsageError, match=f"{name}=.* Deaf"):
        train_with(Deaf())
    for mixer in (Attentive(), [Deaf(), "linear"], Elsewhere(), *[Mean()] * (name == "mask")):
        train_with(mixer)


def test_a_window_that_is_longer_than_the_rows_is_not_held_against_a_mixer():
    assert not icl.Transformer(TASK.spec, width=8, mixer=Mean(), mask=icl.WindowMask(99)).idle_settings()


def test_a_trainer_refuses_it_too_but_resumes_a_stored_model_that_has_one():
    class OwnOptimizer(icl.Transformer):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def model(kind=icl.Transformer, **settings):
        return kind(TASK.spec, layers=1, width=8, mixer=Mean(), **settings)

    with pytest.raises(icl.UsageError, match="gated=true"):
        plain_trainer(max_steps=1).fit(model(OwnOptimizer, gated=True), TASK)
    first, second = plain_trainer(max_steps=1), plain_trainer(max_steps=2)
    first.fit(model(), TASK)
    first.save_checkpoint("stored.ckpt")
    stored = icl.Model.load_from_checkpoint("stored.ckpt", gated=True)
    second.fit(stored, TASK, ckpt_path="stored.ckpt")
    assert second.global_step == 2 and list(stored.idle_settings()) == ["gated"]


def test_idle_heads_are_dropped_if_they_are_inherited_and_refused_if_they_are_typed():
    assert icl.fit("tiny.yaml", {"model.mixer": Mean(), "trainer.max_steps": 1}).step == 1
    with pytest.raises(icl.UsageError, match="heads=2"):
        icl.fit("tiny.yaml", {"model.mixer": Mean(), "model.heads": 2}, out="run")
    assert not Path("run").exists()
