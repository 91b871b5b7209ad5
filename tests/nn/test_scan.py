"""The chunked recurrence against its plain loop, and the published layers against `transformers`."""

import pytest
import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import icl_lightning as icl
from icl_lightning.nn.context import Context
from icl_lightning.nn.mixers import DeltaNet, DeltaProduct, GatedDeltaNet, GatedDeltaProduct, Mamba2, as_mixer
from icl_lightning.nn.scan import CHUNK, scan

PUBLISHED = ["mamba2", "deltanet", "gated-deltanet", "deltaproduct", "gated-deltaproduct"]
SCANNED = ["linear", "delta", "recurrent", *PUBLISHED]
SHAPE = icl.MixerShape(width=8, heads=2, length=9)
CAUSAL = Context(icl.CausalMask())


def plain_loop(query, key, value, erase, log_decay):
    """The specification."""
    state, outputs = value.new_zeros(*value.shape[:2], value.shape[-1], key.shape[-1]), []
    for q, k, v, b, log_a in zip(*(part.unbind(2) for part in (query, key, value, erase, log_decay)), strict=True):
        state = log_a.exp().unsqueeze(-1) * state
        update = v - b * (state @ k.unsqueeze(-1)).squeeze(-1)
        state = state + update.unsqueeze(-1) * k.unsqueeze(-2)
        outputs.append((state @ q.unsqueeze(-1)).squeeze(-1))
    return torch.stack(outputs, dim=2)


@pytest.mark.parametrize("tokens", [1, 7, 3 * CHUNK, 3 * CHUNK + 5])
@pytest.mark.parametrize("erases", [False, True])
@pytest.mark.parametrize("rates", [None, [0.1, 1.0], [1e-7], [1e4, 1e-3, 1e-3, 1e-3]])
def test_the_scan_equals_the_loop_in_outputs_and_gradients(tokens, erases, rates, rng):
    query, key, value = (torch.randn(2, 2, tokens, size, generator=rng) for size in (4, 4, 3))
    erase = 2 * erases * torch.rand(2, 2, tokens, 1, generator=rng)
    choices = torch.tensor(rates or [0.0])
    log_decay = -choices[torch.randint(len(choices), erase.shape, generator=rng)]
    parts = [part.requires_grad_() for part in (query, F.normalize(key, dim=-1), value, erase, log_decay)]
    used = parts[:3] + parts[3:4] * erases + parts[4:] * bool(rates)
    ours = scan(*parts[:3], erase if erases else None, log_decay if rates else None)
    truth = plain_loop(*(part.double() for part in parts)).float()
    weights = torch.randn(ours.shape, generator=rng)
    for found, wanted in zip(
        *((each, *torch.autograd.grad(each, used, weights)) for each in (ours, truth)), strict=True
    ):
        assert_close(found, wanted, rtol=0, atol=1e-5 * max(1, wanted.abs().max().item()))


def randomised(mixer, rng):
    torch.manual_seed(0)  # Or the first weights would depend on the tests that ran before.
    layer = as_mixer(mixer).build(SHAPE)
    for parameter in layer.parameters():
        parameter.data += 0.2 * torch.randn(parameter.shape, generator=rng)
    return layer


def copy_convolution(theirs, taps):
    theirs.weight.data = rearrange(taps.data, "tap 1 channel -> channel 1 tap")


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [5, 150])
def test_mamba2_equals_that_of_transformers(tokens, rng):
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

    ours = randomised(Mamba2(state_size=6), rng)
    theirs = Mamba2Mixer(Mamba2Config(hidden_size=8, num_heads=2, head_dim=8, state_size=6, n_groups=1), 0)

    def reordered(rows, dim=0):
        return torch.cat(rows.split([6, 6, 16], dim)[::-1], dim)

    rows = [ours.gate.weight, reordered(ours.query_key_value.weight), ours.decay.project.weight]
    theirs.in_proj.weight.data, theirs.conv1d.bias.data = torch.cat(rows), reordered(ours.convolution.bias)
    copy_convolution(theirs.conv1d, reordered(ours.convolution.taps, -1))
    theirs.A_log, theirs.dt_bias, theirs.D = ours.decay.A_log, ours.decay.dt_bias, ours.D
    theirs.norm.weight, theirs.out_proj = ours.norm.weight, ours.out
    hidden = torch.randn(3, tokens, 8, generator=rng)
    assert_close(ours(hidden, CAUSAL), theirs(hidden), atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [5, 150])
def test_gated_deltanet_equals_that_of_transformers(tokens, rng):
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextConfig, Qwen3NextGatedDeltaNet

    ours = randomised(GatedDeltaNet(), rng)
    sizes = {f"linear_{name}": 4 for name in ("key_head_dim", "value_head_dim")}
    sizes |= {f"linear_num_{name}_heads": 2 for name in ("key", "value")}
    theirs = Qwen3NextGatedDeltaNet(Qwen3NextConfig(hidden_size=8, rms_norm_eps=1e-5, **sizes), 0)

    def by_head(*layers, parts):
        rows = torch.cat([layer.weight for layer in layers])
        return rearrange(rows, "(part head channel) width -> (head part channel) width", part=parts, head=2)

    theirs.in_proj_qkvz.weight.data = by_head(ours.query_key_value, ours.gate, parts=4)
    theirs.in_proj_ba.weight.data = by_head(ours.step_size, ours.decay.project, parts=2)
    copy_convolution(theirs.conv1d, ours.convolution.taps)
    theirs.A_log, theirs.dt_bias = ours.decay.A_log, ours.decay.dt_bias
    theirs.norm.weight, theirs.out_proj = ours.norm.weight, ours.out
    hidden = torch.randn(3, tokens, 8, generator=rng)
    assert_close(ours(hidden, CAUSAL), theirs(hidden), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("mixer", "updates", "largest", "gated"),
    [
        (DeltaNet(), 1, 1, False),
        (DeltaNet(negative_eigenvalues=True), 1, 2, False),
        (DeltaProduct(updates=3), 3, 2, False),
        (GatedDeltaProduct(updates=3), 3, 2, True),
    ],
)
def test_the_delta_layers_equal_their_papers_updates(mixer, updates, largest, gated, rng):
    layer, hidden = randomised(mixer, rng).double(), torch.randn(3, 25, 8, generator=rng).double()
    blended = layer.convolution(layer.query_key_value(hidden), CAUSAL)
    queries, *parts = F.silu(blended).split([8, 8 * updates, 8 * updates], -1)
    parts.append(largest * layer.step_size(hidden).sigmoid())
    keys, values, steps = (rearrange(part, "e t (h u c) -> t u e h c", h=2, u=updates) for part in parts)
    state, outputs = hidden.new_zeros(3, 2, 4, 4), []
    for token in range(25):
        if gated:
            decay = layer.decay
            dt = F.softplus(decay.project(hidden[:, token]) + decay.dt_bias)
            state = (-decay.A_log.exp() * dt).exp()[..., None, None] * state
        for key, value, step in zip(F.normalize(keys[token], dim=-1), values[token], steps[token], strict=True):
            error = value - einsum(state, key, "e h v k, e h k -> e h v")
            state = state + einsum(step * error, key, "e h v, e h k -> e h v k")
        query = F.normalize(queries[:, token].unflatten(-1, (2, 4)), dim=-1) / 2
        outputs.append(layer.norm(einsum(state, query, "e h v k, e h k -> e h v")).flatten(1))
    gate = F.silu(layer.gate(hidden)) if gated else 1
    assert_close(layer(hidden, CAUSAL), layer.out(gate * torch.stack(outputs, dim=1)), atol=2e-3, rtol=0)


@pytest.mark.parametrize("mixer", ["linear", "delta"])
def test_our_layers_give_in_chunks_what_they_give_for_all_pairs(mixer, rng):
    layer, hidden = randomised(mixer, rng).double(), torch.randn(2, 301, 8, generator=rng).double()
    visible = Context(icl.CausalMask(), present := torch.rand(2, 301, generator=rng) > 0.2)
    assert_close(layer(hidden, visible)[present], layer(hidden, visible.pairs(hidden))[present], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("mixer", PUBLISHED)
def test_padding_changes_neither_outputs_nor_gradients(mixer, rng):
    layer, hidden = randomised(mixer, rng).double(), torch.randn(1, 90, 8, generator=rng).double().requires_grad_()
    visible = Context(icl.CausalMask(), (torch.arange(90) >= 40).unsqueeze(0))
    alone = layer(hidden[:, 40:], CAUSAL)
    for allowed in (visible, visible.pairs(hidden)):
        padded = layer(hidden, allowed)[:, 40:]
        assert_close(padded, alone)
        assert_close(*(torch.autograd.grad(each.square().sum(), hidden, retain_graph=True) for each in (padded, alone)))


@pytest.mark.parametrize("mixer", SCANNED)
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_bfloat16_stays_finite_and_close(mixer, weights, rng):
    layer, hidden = randomised(mixer, rng), 10 * torch.randn(1, 260, 8, generator=rng)
    exact = layer(hidden, CAUSAL)
    with torch.autocast("cpu", torch.bfloat16, enabled=weights == torch.float32):
        rounded = layer.to(weights)(hidden.to(weights), CAUSAL)
    assert (rounded - exact).norm() < 0.1 * exact.norm()
    assert all(each.isfinite().all() for each in torch.autograd.grad(rounded.sum(), list(layer.parameters())))


class Elements(TorchDispatchMode):
    """Counts the elements of all results, which bounds both time and memory."""

    total = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.total += result.numel() if isinstance(result, torch.Tensor) else 0
        return result


@pytest.mark.parametrize("mixer", SCANNED)
def test_a_whole_models_work_is_linear_in_the_length(mixer):
    task, totals = icl.FunctionTask(dims=2, points=3), []
    model = icl.Transformer(task.spec, layers=1, width=8, heads=2, mixer=mixer, positions=icl.NoPositions())
    for tokens in (320, 640):
        with Elements() as elements:
            model(icl.Batch(torch.ones(1, tokens, 3), None, None)).sum().backward()
        totals.append(elements.total)
    assert totals[1] < 2.02 * totals[0]


@pytest.mark.parametrize("mixer", ["softmax", "lstm", *SCANNED])
def test_every_layer_runs_on_the_meta_device(mixer):
    layer, tokens = as_mixer(mixer).build(SHAPE).to("meta"), 3 if mixer == "lstm" else 260
    hidden = torch.empty(2, tokens, 8, device="meta", requires_grad=True)
    layer(hidden, Context(icl.CausalMask(), hidden[..., 0] > 0)).sum().backward()
    assert hidden.grad.shape == hidden.shape


@pytest.mark.slow
@pytest.mark.parametrize("mixer", ["softmax", "lstm", *SCANNED])
def test_every_mixer_compiles_to_one_graph(mixer, rng):
    torch.compiler.reset()
    stack = icl.Transformer(icl.CopyTask().spec, layers=1, width=8, mixer=mixer, positions=icl.NoPositions()).backbone
    hidden = torch.randn(2, 5 if mixer in ("lstm", "softmax") else 260 if mixer in ("linear", "delta") else 70, 8)
    present = torch.rand(hidden.shape[:2], generator=rng) > 0.2
    assert_close(torch.compile(stack, fullgraph=True, backend="aot_eager")(hidden, present), stack(hidden, present))
