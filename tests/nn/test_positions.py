"""Each method against an independent form of it, and then with every other part of a model."""

import math
import re
from pathlib import Path
from typing import get_args

import pytest
import torch
from helpers import ROOT, public_subclasses, weights
from looped_cases import OwnMixer
from torch import nn
from torch.testing import assert_close

import icl_lightning as icl
from icl_lightning.nn import Context, Layer
from icl_lightning.nn.mixers import MixerName
from icl_lightning.nn.sequence import CachedDecoder
from icl_lightning.nn.support import open_zero_weights

TASK = icl.AdditionTask(base=10, order="reversed_answer", format="next_token", length=4, unequal=True, batch_size=6)
BIASES = [icl.ALiBiPositions(), icl.T5Positions(4, 9), icl.FIREPositions(3), icl.RelativePlaces()]
TABLES = [icl.LearnedPositions(), icl.AbacusPositions(), icl.CoupledPositions()]
RANDOMIZED = [icl.RandomizedPositions(inner, 64, 20) for inner in (icl.RotaryPositions(), TABLES[0], *BIASES[:3])]
METHODS = [icl.NoPositions(), icl.RotaryPositions(), *TABLES, *BIASES, *RANDOMIZED]
MODELS = {
    "plain": {},
    "scaled, in a window": {"mixer": icl.SoftmaxAttention(log_scaling=True), "mask": icl.WindowMask(5)},
    "hybrid": {"mixer": ["linear", "softmax"], "convolution": 2},
    "fixed loops": {"halting": icl.FixedHalting(2), "prelude": 1, "coda": 1},
    "oracle": {"halting": icl.OracleHalting(), "layers": 1},
    "learned stop": {"halting": icl.LearnedHalting(cap=3), "layers": 1},
}


def name(positions):
    return type(positions).__name__ + (f" {name(positions.positions)}" if hasattr(positions, "positions") else "")


every_method = pytest.mark.parametrize("positions", METHODS, ids=name)


def build(positions, task=TASK, **settings):
    torch.manual_seed(0)
    kind = icl.LoopedTransformer if "halting" in settings else icl.Transformer
    settings = {"layers": 2, "width": 8, "heads": 2, "init_std": 0.3} | settings
    return open_zero_weights(kind(task.spec, positions=positions, **settings)).double().eval()


def pairs(tokens):
    return torch.arange(tokens)[:, None], torch.arange(tokens)


def test_every_shipped_method_is_tried():
    assert {type(positions) for positions in METHODS} | {icl.Positions} == set(public_subclasses(icl.Positions))


@pytest.mark.parametrize("heads", [1, 3, 4, 6, 8, 12])
def test_alibi_gives_the_weights_of_bloom(heads):
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    model, batch = build(icl.ALiBiPositions(), width=24, heads=heads), TASK.encode("1234+5678")
    found = icl.capture(model, batch, ["0.queries", "0.keys", "0.pattern"])
    scores = torch.einsum("eqhc,ekhc->ehqk", found["0.queries"], found["0.keys"]) / math.sqrt(24 // heads)
    scores += build_alibi_tensor(torch.ones_like(batch.inputs), heads, torch.float64)
    later = torch.ones_like(scores, dtype=torch.bool).triu(1)
    assert_close(found["0.pattern"], scores.masked_fill(later, -torch.inf).softmax(dim=-1), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(("buckets", "max_distance"), [(32, 128), (4, 9), (7, 50)])
@pytest.mark.parametrize("is_decoder", [True, False])
def test_t5_gives_the_bias_of_transformers(buckets, max_distance, is_decoder):
    from transformers.models.t5.modeling_t5 import T5Attention, T5Config

    sizes = {"relative_attention_num_buckets": buckets * (2 - is_decoder), "num_heads": 3, "d_model": 6, "d_kv": 2}
    config = T5Config(relative_attention_max_distance=max_distance, is_decoder=is_decoder, **sizes)
    theirs = T5Attention(config, has_relative_attention_bias=True, layer_idx=0)
    ours = icl.T5Positions(buckets, max_distance).score_bias(3)
    weights = theirs.relative_attention_bias.weight.data
    ours.table.weight.data[: len(weights)] = weights
    found, expected = ours(*pairs(200)).movedim(-1, 0), theirs.compute_bias(200, 200)[0]
    assert torch.equal(found.tril(), expected.tril()) if is_decoder else torch.equal(found, expected)


def test_fire_feeds_its_mlp_the_published_share():
    bias, seen = icl.FIREPositions(threshold=5).score_bias(2), []
    bias.mlp.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][..., 0]))
    bias(*pairs(12)).sum().backward()
    shares = [[math.log(0.1 * abs(i - j) + 1) / math.log(0.1 * max(5, i) + 1) for j in range(12)] for i in range(12)]
    assert_close(seen[0], torch.tensor(shares))
    assert bias.logarithms.grad.all()


def places(positions, batch, training):
    indices = torch.arange(batch.inputs.shape[1])[None]
    return positions.place_tokens(Context(icl.CausalMask(), None, batch.inputs, indices), TASK.spec, training)


def test_randomized_places_are_sorted_and_uniform_samples_of_the_range():
    torch.manual_seed(0)
    batch = TASK.encode("1+2")
    drawn = torch.cat([places(icl.RandomizedPositions(length=12, tokens=6), batch, True) for _ in range(1000)])
    assert (drawn.diff(dim=1) > 0).all()
    assert (drawn.flatten().bincount() / 1000).tolist() == pytest.approx([0.5] * 12, abs=0.06)
    drawn = torch.cat([places(icl.RandomizedPositions(length=24, tokens=12), batch, True) for _ in range(1000)])
    assert (drawn.diff(dim=1) > 0).all() and drawn.unique().tolist() == list(range(24))


def test_a_prediction_under_randomized_positions_follows_the_batchs_seed():
    model, batch = build(RANDOMIZED[0]), TASK.encode("12+34")
    first, again, other = (icl.predict(model, batch._replace(seed=seed)) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.allclose(first, other)
    with pytest.raises(icl.UsageError, match=r"RandomizedPositions.tokens.* 20, but is 21"):
        icl.predict(model, TASK.encode("123456+123456"))


def test_abacus_moves_a_batchs_digits_together_and_coupling_moves_each_example_whole():
    torch.manual_seed(0)
    batch = TASK.encode("47+85").select(torch.tensor([0, 0]))
    own = torch.tensor([2, 1, 0, 2, 1, 0, 1, 2, 3]).expand(2, -1)
    abacus, coupled = icl.AbacusPositions(7), icl.CoupledPositions(7)
    assert torch.equal(places(abacus, batch, False), own) and torch.equal(places(coupled, batch, False), own)

    def offsets(positions):
        return {tuple((places(positions, batch, True) - own).flatten().tolist()) for _ in range(200)}

    assert offsets(abacus) == {(k, k, 0, k, k, 0, k, k, k) * 2 for k in range(4)}
    assert offsets(coupled) == {(first,) * 9 + (second,) * 9 for first in range(4) for second in range(4)}


@every_method
@pytest.mark.parametrize("settings", MODELS.values(), ids=MODELS)
@torch.no_grad()
def test_decoding_gives_each_row_its_own_forward_pass(positions, settings):
    model, examples = build(positions, **settings), [TASK.encode(text) for text in ("1+2", "345+6", "78+901")]
    starts = [int(example.scored[0].int().argmax()) + 1 for example in examples]
    prompts = [example.inputs[0, :start] for example, start in zip(examples, starts, strict=True)]
    decoder = model.decoder(torch.cat([example.loops for example in examples]))
    assert isinstance(decoder, CachedDecoder) != isinstance(settings.get("halting"), icl.LearnedHalting)

    decoder.feed(nn.utils.rnn.pad_sequence(prompts, True, TASK.padding, "left"))
    decoder.select(kept := torch.tensor([2, 0, 1, 0]))
    written = torch.randint(10, (4, 3))
    outputs = torch.cat([decoder.feed(part) for part in written.split([1, 2], dim=1)], dim=1)
    for output, index, tokens in zip(outputs, kept, written, strict=True):
        row = torch.cat([prompts[index], tokens])[None]
        alone = model(icl.Batch(row, None, torch.ones_like(row, dtype=torch.bool), examples[index].loops))
        assert_close(output[-2:], alone[0, -2:], atol=1e-6, rtol=1e-6)


@every_method
@pytest.mark.parametrize("model", ["plain", "fixed loops"])
def test_watching_changes_nothing_and_a_patch_carries_the_answer_over(positions, model):
    model, clean, corrupt = build(positions, **MODELS[model]), TASK.encode("12+34"), TASK.encode("56+78")
    found = icl.capture(model, clean)
    assert_close(found["output"], icl.patch(model, clean, {}))
    assert_close(found["0.pattern"].sum(dim=-1), torch.ones(1, 2, 9, dtype=torch.float64))
    assert_close(icl.patch(model, corrupt, {"0.state": found["0.state"]}), found["output"])
    assert not torch.allclose(icl.patch(model, clean, {"1.pattern": torch.zeros_like}), found["output"])


@every_method
def test_all_loops_of_a_step_share_their_places_and_every_weight_is_trained(positions):
    found = []
    for checkpointing in (False, True):
        model = build(positions, halting=icl.OracleHalting(), layers=1, coda=1, checkpointing=checkpointing).train()
        loss = model.training_loss(TASK.batch("train", 0), 0)
        found.append(torch.autograd.grad(loss, list(model.parameters())))
    assert_close(*found)
    assert all(gradient.isfinite().all() and gradient.any() for gradient in found[0])


@every_method
def test_no_method_sees_the_answer_and_each_is_stored_whole(positions):
    model, batch = build(positions).float(), TASK.batch("train", 0)
    icl.check_no_leak(model, TASK)
    checkpoint = {"state_dict": model.state_dict(), "global_step": 0}
    model.on_save_checkpoint(checkpoint)
    torch.save(checkpoint, "model.ckpt")
    loaded = icl.Model.load_from_checkpoint("model.ckpt")
    assert loaded.spec == TASK.spec and torch.equal(icl.predict(loaded, batch), icl.predict(model, batch))


@every_method
def test_the_fused_kernel_agrees_with_plain_products_in_training_too(positions, monkeypatch):
    def gradients():
        model = build(positions, mask=icl.FullMask()).train()
        return torch.autograd.grad(model.training_loss(TASK.batch("train", 0), 0), list(model.parameters()))

    plain = gradients()
    monkeypatch.setattr("icl_lightning.nn.attention._EXPLICIT_TOKENS", 0)
    assert_close(gradients(), plain, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("positions", METHODS[1:], ids=name)
def test_on_each_mixer_a_method_acts_or_is_refused(positions):
    acting = {"softmax"} | ({"linear", "delta"} if "rotate" in positions.overridden else set())
    for mixer in (*get_args(MixerName), OwnMixer()):
        if mixer in acting or "embedding" in positions.overridden:
            model, plain = (build(given, mixer=mixer, heads=1) for given in (positions, icl.NoPositions()))
            plain.load_state_dict(model.state_dict(), strict=False)
            assert not torch.allclose(model(TASK.encode("12+34")), plain(TASK.encode("12+34")))
        else:
            with pytest.raises(icl.UsageError, match=f"positions={type(positions).__name__} is not supported"):
                build(positions, mixer=mixer, heads=1).check_settings()


@pytest.mark.parametrize("positions", [*BIASES[:3], *RANDOMIZED], ids=name)
@pytest.mark.parametrize("tokens", ["paired", "interleaved"])
def test_a_shifted_query_is_predicted_as_in_a_prompt_that_ends_with_it(positions, tokens):
    task = icl.FunctionTask(dims=2, points=4, queries=icl.OrthogonalQueries())
    model, batch = build(positions, task, tokens=tokens).float(), task.batch("test", 0).select(slice(2))
    prompt = torch.cat([batch.inputs[:, :-1], batch.queries[:, -1:]], dim=1)
    assert_close(model(batch)[:, -1], model(batch._replace(inputs=prompt, queries=None))[:, -1])


def test_a_bias_acts_under_a_neighbour_mask():
    task = icl.MazeTask(size=4, pool=2, batch_size=2)
    model, batch = build(icl.T5Positions(), task, mask=icl.GridMask(), heads=4).float(), task.batch("train", 0)
    assert_close(model(batch), icl.capture(model, batch)["output"])


@pytest.mark.parametrize("positions", METHODS[1:], ids=name)
def test_latent_steps_train_as_they_predict_or_are_refused(positions):
    task = icl.AdditionTask(length=2, order="low_first", format="next_token", pauses=2, batch_size=4)
    model, batch = icl.LatentTransformer(task.spec, layers=1, width=8, positions=positions), task.batch("train", 0)
    if isinstance(positions, icl.RandomizedPositions | icl.AbacusPositions | icl.CoupledPositions):
        with pytest.raises(icl.UsageError, match="cannot train with a cache"):
            model(batch)
    else:
        assert_close(model(batch), model.eval()(batch))


class Legacy(icl.Positions):
    def rotate(self, heads):
        return heads * torch.arange(1, heads.shape[2] + 1)[:, None]


@pytest.mark.parametrize("inner", [icl.NoPositions(), icl.AbacusPositions(), icl.RandomizedPositions(), Legacy()])
def test_only_what_counts_tokens_can_be_randomized(inner):
    with pytest.raises(icl.UsageError, match="cannot be randomized"):
        icl.RandomizedPositions(inner)


def test_a_users_own_see_tokens_and_places_and_a_bias_keeps_the_cache():
    class Marks(Layer):
        def forward(self, hidden, context):
            return hidden + (context.tokens == 3)[..., None] * context.places[..., None] * torch.arange(8)

    class Doubled(icl.Positions):
        def place_tokens(self, context, spec, training):
            return 2 * spec.places(context.tokens)

        def embedding(self, length, width):
            return Marks()

    class Previous(nn.Module):
        def forward(self, query, key):
            return torch.where(key == query - 1, 0, -torch.inf)[..., None]

    class OnlyPrevious(icl.Positions):
        def score_bias(self, heads):
            return Previous()

    batch = TASK.encode("30+3")
    own, plain = (icl.capture(build(given), batch)["0.input"] for given in (Doubled(), icl.NoPositions()))
    assert (own - plain)[0, :, 1].tolist() == pytest.approx([4, 0, 0, 2, 0, 2, 4, 0])
    assert not isinstance(build(Doubled()).decoder(), CachedDecoder)
    model = build(OnlyPrevious())
    assert torch.equal(icl.capture(model, batch)["1.pattern"][0, 1], torch.ones(7).double().diag(-1))
    assert isinstance(model.decoder(), CachedDecoder)
    assert_close(model.decoder().feed(batch.inputs), model(batch))


def test_a_bias_for_every_pair_has_a_limit():
    with pytest.raises(icl.UsageError, match="8192, but is 8193"):
        build(icl.FIREPositions()).decoder().feed(torch.zeros(1, 8193, dtype=torch.long))


@pytest.mark.slow
def test_the_manuals_own_method_trains(icl):
    page = (ROOT / "docs/positions.md").read_text()
    (source,) = re.findall(r"```python\n(# falling.py\n.*?)```", page, flags=re.DOTALL)
    Path("falling.py").write_text(source)
    icl(*re.findall(r"icl (fit .*falling.*)", page)[0].split(), "--out=run")
    assert not torch.allclose(
        weights("run")["backbone.blocks.0.attention.score_bias.log_rates"], torch.tensor([-2.0, 1])
    )


@pytest.mark.parametrize("positions", BIASES, ids=name)
def test_a_bias_keeps_the_weights_that_it_was_built_with(positions):
    small, large = (build(positions, init_std=std).backbone.blocks[0].attention.score_bias for std in (0.01, 1))
    assert_close(small.state_dict(), large.state_dict())
