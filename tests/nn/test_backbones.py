"""Recurrences, hybrids, and the transformer that shares its weights over coordinates."""

import pytest
import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from torch.testing import assert_close

import icl_lightning as icl
from icl_lightning.nn.blocks import MLP
from icl_lightning.nn.context import Context
from icl_lightning.nn.read_in import ReadIn
from icl_lightning.nn.recurrences import ShortConvolution

TASK = icl.FunctionTask(dims=3, points=6)
CAUSAL = Context(icl.CausalMask())
MODELS = {
    "lstm": lambda: icl.Transformer(TASK.spec, layers=1, width=8, mixer="lstm"),
    "recurrent": lambda: icl.Transformer(TASK.spec, layers=1, width=8, heads=2, mixer="recurrent"),
    "hybrid": lambda: icl.Transformer(TASK.spec, layers=3, width=8, heads=2, mixer=["recurrent", "softmax"]),
    "gates": lambda: icl.Transformer(TASK.spec, layers=1, width=8, heads=2, gated_mlp=True, soft_signs=True),
    "convolution": lambda: icl.Transformer(TASK.spec, layers=1, width=8, heads=2, convolution=3),
    "features": lambda: icl.FeatureTransformer(TASK.spec, layers=2, width=8),
    "delta features": lambda: icl.FeatureTransformer(TASK.spec, layers=2, width=8, mixer="delta"),
    "softmax features": lambda: icl.FeatureTransformer(TASK.spec, layers=2, width=8, mixer="softmax"),
    "label waves": lambda: icl.FeatureTransformer(TASK.spec, layers=2, width=8, label_frequencies=3, mimetic_init=True),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_prediction_depends_on_the_labels_before_it_and_on_no_other(name):
    model, batch = MODELS[name](), TASK.batch("test", 0).select(slice(1))
    jacobian = torch.autograd.functional.jacobian(lambda x: model(batch._replace(inputs=x))[0, :, 0], batch.inputs)
    assert torch.equal(jacobian[:, 0, 1:, -1] != 0, torch.ones(6, 5, dtype=torch.bool).tril(-1))


def test_a_list_of_mixers_repeats_over_the_layers():
    kinds = [type(block.attention).__name__ for block in MODELS["hybrid"]().backbone.blocks]
    assert kinds == ["GatedRecurrenceLayer", "SoftmaxAttentionLayer", "GatedRecurrenceLayer"]


def test_the_gated_recurrence_equals_its_state_update_token_by_token(rng):
    layer = icl.GatedRecurrence().build(icl.MixerShape(width=8, heads=2, bias=True, length=3))
    hidden = 3 * torch.randn(4, 7, 8, generator=rng)
    queries, keys, values = rearrange(layer.query_key_value(hidden), "e t (part h c) -> part t e h c", part=3, h=2)
    gates = torch.sigmoid(torch.tensor(3.0).log() - layer.forget(hidden)).transpose(0, 1)
    state, outputs = torch.zeros(4, 2, 4, 4), []
    for query, key, value, gate in zip(queries, keys, values, gates, strict=True):
        state = gate[..., None, None] * state + einsum(key, value, "e h k, e h v -> e h k v")
        outputs.append(einsum(query, state, "e h k, e h k v -> e h v").flatten(1) / 3)
    assert_close(layer(hidden, CAUSAL), layer.out(torch.stack(outputs, dim=1)), atol=1e-4, rtol=1e-4)


def test_the_short_convolution_equals_torchs_depthwise_one(rng):
    layer, hidden = ShortConvolution(8, 3), torch.randn(4, 7, 8, generator=rng)
    expected = F.conv1d(F.pad(hidden.mT, (2, 0)), rearrange(layer.taps, "tap 1 width -> width 1 tap"), groups=8)
    assert_close(layer(hidden, CAUSAL), expected.mT)


def test_a_gated_mlp_can_square_its_input(rng):
    mlp, x = MLP(1, 2, bias=False, gated=True), torch.randn(9, 1, generator=rng)
    mlp.up.weight.data = mlp.gate.weight.data = torch.tensor([[1.0], [-1.0]])
    mlp.out.weight.data = torch.ones(1, 2)
    assert_close(mlp(x), x.square())  # gelu(x) - gelu(-x) = x


def test_steep_soft_signs_are_signs():
    read_in, inputs = ReadIn(TASK.spec, 8, "plain", soft_signs=True), TASK.batch("test", 0).inputs
    read_in.sharpness.data.fill_(3)
    assert_close(read_in(inputs), read_in.linear(torch.cat([inputs, inputs.sign()], dim=-1)))


@pytest.mark.parametrize("name", ["features", "softmax features", "label waves"])
def test_renaming_the_coordinates_changes_no_prediction_of_the_feature_transformer(name):
    model, batch = MODELS[name](), TASK.batch("test", 0)
    assert_close(model(batch._replace(inputs=batch.inputs[..., [2, 0, 1, 3]])), model(batch))
    assert not torch.allclose(model(batch._replace(inputs=batch.inputs[..., [3, 1, 2, 0]])), model(batch))


def test_the_waves_of_two_labels_overlap_by_the_dirichlet_kernel_of_their_difference(rng):
    waves = icl.FeatureTransformer(TASK.spec, width=16, label_frequencies=8).label_waves.double()
    waves.linear.weight.data = torch.eye(16).double()
    first, second = torch.randn(2, 50, 1, generator=rng).double()
    gap = (first - second).squeeze(-1)
    assert_close((waves(first) * waves(second)).sum(dim=-1), (17 * gap).sin() / gap.sin() / 2 - 0.5)


def test_mimetic_keys_start_as_the_queries_and_then_learn_apart(rng):
    model = MODELS["label waves"]()
    hidden = torch.randn(2, 5, 3, 8, generator=rng)

    def alike():
        return [torch.allclose(*block.attention.split_heads(hidden)[:2]) for block in model.backbone.blocks]

    assert alike() == [True, True]
    model(TASK.batch("test", 0)).square().mean().backward()
    torch.optim.Adam(model.parameters(), lr=0.1).step()
    assert alike() == [False, False]


@pytest.mark.parametrize("frequencies", [-1, 10**9])
def test_an_impossible_number_of_label_frequencies_is_refused(frequencies):
    with pytest.raises(icl.UsageError, match="label_frequencies"):
        icl.FeatureTransformer(TASK.spec, label_frequencies=frequencies)
