"""Feeding a model a few positions at a time gives what its forward pass gives each row alone."""

from typing import get_args

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from looped_cases import OwnMixer
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import icl_lightning as icl
from icl_lightning.nn.cache import Memory
from icl_lightning.nn.mixers import MixerName
from icl_lightning.nn.sequence import CachedDecoder

PADDING = 6
SPEC = icl.Spec(
    inputs="tokens",
    input_size=7,
    output_size=7,
    loss="cross_entropy",
    max_length=120,
    answer_token=5,
    padding_token=PADDING,
    autoregressive=True,
)
MIXERS = get_args(MixerName)
FIXED = {"halting": icl.FixedHalting(3)}
LOOPS = torch.tensor([3, 1, 2])


def build(spec=SPEC, **settings):
    torch.manual_seed(0)
    kind = icl.LoopedTransformer if "halting" in settings else icl.Transformer
    return kind(spec, **{"layers": 2, "width": 16, "init_std": 0.3} | settings).double().eval()


def prompts_of(lengths):
    """Each ends in the answer token."""
    return [F.pad(torch.randint(5, (n - 1,), generator=icl.generator(n)), (0, 1), value=5) for n in lengths]


def left_padded(prompts):
    return nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_value=PADDING, padding_side="left")


def alone(model, row, loops=None):
    return model(icl.Batch(row[None], None, torch.ones(1, len(row), dtype=torch.bool), loops))[0]


@torch.no_grad()
def assert_decodes(model, lengths=(5, 1, 3), chunks=(1, 1, 3, 1), is_cached=True):
    decoder, rows = model.decoder(LOOPS), prompts_of(lengths)
    assert isinstance(decoder, CachedDecoder) == is_cached
    outputs, news = decoder.feed(left_padded(rows)), lengths
    for chunk in (*chunks, 0):
        for index, (row, new) in enumerate(zip(rows, news, strict=True)):
            assert_close(outputs[index, -new:], alone(model, row, LOOPS[index, None])[-new:], atol=1e-6, rtol=1e-6)
        if chunk:
            tokens, news = torch.randint(5, (3, chunk)), [chunk] * 3
            outputs, rows = decoder.feed(tokens), [torch.cat(parts) for parts in zip(rows, tokens, strict=True)]


@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize("lengths", [(4, 4, 4), (5, 1, 3), (100, 70, 2)])
def test_every_mixer_caches(mixer, lengths):
    assert_decodes(build(mixer=mixer, convolution=3), lengths)


@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize("halting", [icl.FixedHalting(3), icl.OracleHalting()], ids=["fixed", "oracle"])
def test_every_mixer_caches_in_each_loop_and_in_the_prelude_and_coda(mixer, halting):
    assert_decodes(build(mixer=mixer, halting=halting, layers=1, prelude=1, coda=1, convolution=2))


@pytest.mark.parametrize(
    "settings",
    [
        {"mixer": ["softmax", "linear", "delta"], "layers": 3, "positions": icl.RotaryPositions(), "gated": True},
        {"mixer": ["softmax", "linear", "delta", "mamba2"], "layers": 4, "mask": icl.WindowMask(3)},
        {"mixer": icl.SoftmaxAttention(log_scaling=True, qk_norm=True, jitter=2), "tokens": "plain"},
        {"mixer": "deltaproduct", "convolution": 0, "positions": icl.NoPositions()},
        {"convolution": 1, "norm": "scale-free", "gated_mlp": True, "soft_signs": True},
        {"post_norm": True, "norm": "rms", "bias": True, "dropout": 0.5},
        {**FIXED, "injection": False, "checkpointing": True},
        {**FIXED, "injection": icl.JoinedInjection(start="learned"), "positions": icl.RotaryPositions()},
        {"halting": icl.OracleHalting(), "injection": icl.NestedInjection(inner=2), "coda": 1},
    ],
)
@pytest.mark.parametrize("lengths", [(4, 4, 4), (5, 1, 3)])
def test_the_other_settings_cache(settings, lengths):
    assert_decodes(build(**settings), lengths)


@given(st.sampled_from(MIXERS), st.tuples(*[st.integers(1, 9)] * 3), st.lists(st.integers(1, 4), max_size=3))
def test_any_prompts_and_chunks_do(mixer, lengths, chunks):
    assert_decodes(build(mixer=mixer, layers=1, convolution=4), lengths, chunks)


class Reversed(icl.Positions):
    def rotate(self, heads):
        return heads * torch.arange(heads.shape[2], 0, -1)[:, None].sqrt()


class Summed(icl.AddedInjection):
    def forward(self, backbone, embedded, *state):
        return backbone(state[0] + embedded.cumsum(dim=1))


@pytest.mark.parametrize(
    "settings",
    [
        {"mixer": OwnMixer()},
        {"mask": icl.FullMask()},
        {"mask": icl.PrefixMask(4)},
        {"mixer": icl.DeltaRule(product_mask=icl.WindowMask(2))},
        {**FIXED, "injection": Summed()},
        {"halting": icl.ConvergenceHalting(tolerance=0.3)},
        {"halting": icl.ConfidenceHalting(per="example")},
        {"halting": icl.LearnedHalting(per="position", cap=4)},
    ],
)
def test_what_a_cache_could_get_wrong_is_recomputed(settings):
    assert_decodes(build(**settings), is_cached=False)


def test_so_are_a_users_positions_forward_and_backbone_and_a_state_with_noise():
    class Doubled(icl.Transformer):
        def forward(self, batch):
            return 2 * super().forward(batch)

    assert_decodes(build(positions=Reversed()), lengths=(4, 4, 4), is_cached=False)
    assert_decodes(Doubled(SPEC, layers=1, width=8).double(), is_cached=False)
    lstm = icl.SequenceModel(SPEC, backbone=nn.LSTM(8, 8, batch_first=True), width=8)
    assert_decodes(lstm.double(), is_cached=False)
    for injection in (icl.AddedInjection(noise=0.1), icl.AddedInjection(start="random")):
        assert not isinstance(build(**FIXED, injection=injection).decoder(), CachedDecoder)


@pytest.mark.parametrize("tokens", ["plain", "paired", "interleaved"])
@torch.no_grad()
def test_a_regression_prompt_can_be_fed_point_by_point(tokens):
    task = icl.FunctionTask(dims=2, points=6)
    model, batch = build(task.spec, tokens=tokens).float(), task.batch("test", 0).select(slice(3))
    for decoder in (model.decoder(), icl.Model.decoder(model)):
        outputs = [decoder.feed(part) for part in batch.inputs.split([2, 1, 3], dim=1)]
        assert_close(torch.cat(outputs, dim=1), model(batch), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mixer", [*MIXERS, OwnMixer()])
@torch.no_grad()
def test_rows_can_be_repeated_and_dropped_and_then_go_their_own_ways(mixer):
    model, prompts = build(mixer=mixer, halting=icl.OracleHalting(), coda=1, convolution=2), prompts_of([5, 1, 3])
    decoder, kept, tokens = model.decoder(LOOPS), torch.tensor([2, 2, 1, 2]), torch.arange(8).view(4, 2) % 5
    decoder.feed(left_padded(prompts))
    decoder.select(kept)
    outputs = torch.cat([decoder.feed(token) for token in tokens.split(1, dim=1)], dim=1)
    for output, index, written in zip(outputs, kept, tokens, strict=True):
        assert_close(output, alone(model, torch.cat([prompts[index], written]), LOOPS[index, None])[-2:])


@pytest.mark.parametrize("mixer", MIXERS)
@torch.no_grad()
def test_padding_that_is_fed_later_is_hidden_as_in_a_forward_pass(mixer):
    model, row = build(mixer=mixer, convolution=2), torch.tensor([1, 2, PADDING, 3, PADDING, PADDING, 4])
    decoder = model.decoder()
    outputs = torch.cat([decoder.feed(token[None]) for token in row.split(1)], dim=1)
    assert_close(outputs[0, row != PADDING], alone(model, row)[row != PADDING])


@pytest.mark.parametrize("mixer", ["softmax", "lstm", "gated-deltanet"])
def test_a_state_that_is_fed_back_gives_the_outputs_and_gradients_of_a_plain_loop(mixer):
    model, prompt = build(mixer=mixer, convolution=2), prompts_of([4])[0][None]
    decoder, embedded = model.decoder(), model.read_in(prompt)
    decoder.feed(prompt)
    for _ in range(3):
        ours = decoder.feed(prompt[:, :1], embedded=decoder.hidden[:, -1:])
        embedded = torch.cat([embedded, model.backbone(embedded)[:, -1:]], dim=1)
    plain = model.read_out(model.backbone(embedded)[:, -1:])
    assert_close(ours, plain)
    assert_close(*(torch.autograd.grad(found.square().sum(), list(model.parameters())) for found in (ours, plain)))


@torch.no_grad()
def test_writing_past_the_learned_positions_is_refused():
    decoder = build(positions=icl.LearnedPositions(4)).decoder()
    decoder.feed(left_padded(prompts_of([4, 2])))
    with pytest.raises(icl.UsageError, match=r"has 5 tokens, .* stop at 4"):
        decoder.feed(torch.zeros(2, 1, dtype=torch.long))


class Written(TorchDispatchMode):
    """Counts the elements of all new tensors. A view is none."""

    total = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.total += result.numel() if isinstance(result, torch.Tensor) and not operation.is_view else 0
        return result


@torch.no_grad()
def test_a_growing_memory_copies_each_token_a_few_times():
    memory, tokens = Memory(), torch.arange(1000.0).view(1, -1)
    with Written() as written:
        *_, whole = (memory.extend(token, axis=1) for token in tokens.split(1, dim=1))
    assert torch.equal(whole, tokens) and written.total < 5 * 1000


@pytest.mark.parametrize("mixer", MIXERS[1:])
@torch.no_grad()
def test_a_recurrent_mixers_token_costs_the_same_after_any_prompt(mixer):
    model, totals = build(mixer=mixer), []
    for length in (10, 100):
        decoder = model.decoder()
        decoder.feed(left_padded(prompts_of([length, 3])))
        with Written() as written:
            decoder.feed(torch.zeros(2, 1, dtype=torch.long))
        totals.append(written.total)
    assert totals[0] == totals[1]
