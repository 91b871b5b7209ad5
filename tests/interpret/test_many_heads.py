"""Many heads in one pass, and a few examples at a time, give what a plain loop over the heads gives."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import icl_lightning as icl
from icl_lightning.interpret import activations, probes

TASK = icl.AlgebraTask(symbols=6, structures=["C3", "C5"], facts=7, batch_size=5)
CLEAN, CORRUPT = TASK.batch("train", 0), TASK.batch("train", 1)
SIZES = {"width": 16, "heads": 8, "init_std": 0.4}
LOOPS = {**SIZES, "layers": 1, "loops": icl.FixedLoops(3), "halting": icl.FixedHalting(3)}
PLAIN = {"tokens": "plain", "positions": icl.NoPositions()}
# Each with whether its tokens are independent of their place and of each other, once attention is frozen.
MODELS = {
    "learned positions": (lambda: icl.Transformer(TASK.spec, layers=3, **SIZES), True),
    "interleaved": (lambda: icl.Transformer(TASK.spec, layers=3, tokens="interleaved", **SIZES), True),
    "convolution": (lambda: icl.Transformer(TASK.spec, layers=3, convolution=2, **SIZES), False),
    "looped": (lambda: icl.LoopedTransformer(TASK.spec, **LOOPS, **PLAIN, post_norm=True), True),
    "looped with positions": (lambda: icl.LoopedTransformer(TASK.spec, **LOOPS), False),
    "noisy": (lambda: icl.LoopedTransformer(TASK.spec, **LOOPS, **PLAIN, injection=icl.AddedInjection(noise=1)), False),
}
HEADS = [(layer, head) for layer in range(3) for head in range(8)]


def chance(model, batch, changes, position):
    return icl.patch(model, batch, changes)[:, position].softmax(dim=-1)[range(5), CLEAN.targets[:, position]].detach()


def count_positions(model):
    """The length of each batch that the model will be run on."""
    lengths = []
    model.register_forward_pre_hook(lambda _, arguments: lengths.append(arguments[0].inputs.shape[1]))
    return lengths


@pytest.mark.parametrize("name", MODELS)
def test_indirect_effects_are_those_of_one_head_at_a_time(name):
    model = MODELS[name][0]()
    source, own, expected = icl.capture(model, CLEAN), icl.capture(model, CORRUPT), []
    token = 4 * model.read_in.stride
    for layer, head in HEADS:
        moved = own[f"{layer}.heads"].clone()
        moved[:, token, head] = source[f"{layer}.heads"][:, token, head]
        expected.append(chance(model, CORRUPT, {f"{layer}.heads": moved}, 4) - chance(model, CORRUPT, {}, 4))
    passes = count_positions(model)
    found = torch.cat(list(icl.indirect_effects(model, CLEAN, CORRUPT, position=4).values()), dim=1)
    assert_close(found, torch.stack(expected, dim=1))
    assert found.abs().max() > 0.01 and (len(passes) < len(HEADS)) == (name != "noisy")


@pytest.mark.parametrize("receiver", ["output", "2.keys"])
@pytest.mark.parametrize("name", MODELS)
def test_path_effects_are_those_of_one_head_at_a_time(name, receiver):
    build, is_tokenwise = MODELS[name]
    model = build()
    own, source, expected = icl.capture(model, CLEAN), icl.capture(model, CORRUPT), []
    for layer, head in HEADS[: 24 if receiver == "output" else 16]:
        sent, arrived = own[f"{layer}.heads"].clone(), torch.empty_like(own[receiver])
        sent[..., head, :] = source[f"{layer}.heads"][..., head, :]
        frozen = {f"{other}.attention": own[f"{other}.attention"] for other in range(3) if other != layer}
        icl.patch(model, CLEAN, {**frozen, f"{layer}.heads": sent, receiver: arrived.copy_})
        expected.append(chance(model, CLEAN, {}, 4) - chance(model, CLEAN, {receiver: arrived}, 4))
    lengths = count_positions(model)
    found = torch.cat(list(icl.path_effects(model, CLEAN, CORRUPT, receiver, position=4).values()), dim=1)
    assert_close(found, torch.stack(expected, dim=1))
    assert found.abs().max() > 1e-3 and (lengths[-1] == 1) == (is_tokenwise and receiver == "output")


def test_the_size_of_a_pass_changes_no_result(monkeypatch):
    model, batch = MODELS["looped"][0](), TASK.batch("test", 0).select(slice(16))

    def results():
        yield icl.indirect_effects(model, CLEAN, CORRUPT)
        yield icl.path_effects(model, CLEAN, CORRUPT, "output")
        yield icl.logit_lens(model, CLEAN)
        yield icl.probe(model, batch, batch.inputs)

    whole, sizes = list(results()), []
    monkeypatch.setattr(activations, "_NUMBERS_AT_ONCE", 4000)
    model.register_forward_pre_hook(lambda _, arguments: sizes.append(arguments[0].inputs.shape[:2].numel()))
    assert_close(list(results()), whole, atol=1e-3, rtol=1e-3)
    assert max(sizes) <= 2 * 7


def test_a_probe_of_too_many_numbers_reads_some_positions_with_their_own_labels(monkeypatch):
    model, batch, shapes = MODELS["looped"][0](), TASK.batch("test", 0), []
    labels = icl.capture(model, batch)["1.state"]
    monkeypatch.setattr(probes, "_KEPT_NUMBERS", 2 * 128 * 16 * 3)
    fit = probes.linear_probe
    monkeypatch.setattr(probes, "linear_probe", lambda *given: shapes.append(given[0].shape) or fit(*given))
    assert icl.probe(model, batch, labels)["1.state"].score > 0.999 and shapes == [(128, 3, 16)] * 3


class Layer(nn.Module):
    """Each of two heads takes the mean of the tokens so far."""

    def __init__(self):
        super().__init__()
        self.values, self.heads, self.state = nn.Linear(8, 8), icl.HookPoint(), icl.HookPoint()

    def forward(self, hidden):
        means = self.values(hidden).cumsum(dim=1) / torch.arange(1, 1 + hidden.shape[1])[:, None]
        return self.state(hidden + self.heads(means.unflatten(-1, (2, 4))).flatten(-2).tanh())


class Own(icl.Model):
    def __init__(self, spec, layers):
        super().__init__(spec)
        self.read_in, self.read_out = nn.Linear(spec.input_size, 8), nn.Linear(8, spec.output_size)
        self.embedded, self.layers = icl.HookPoint(), nn.Sequential(*layers)

    def forward(self, batch):
        return self.read_out(self.layers(self.embedded(self.read_in(batch.inputs))))


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_users_own_model_is_seen_through_its_hook_points(is_shared):
    model = Own(TASK.spec, [Layer()] * 2 if is_shared else [Layer(), Layer()])
    found = icl.capture(model, CLEAN)
    assert list(found) == ["0.embedded", "0.heads", "0.state", "1.heads", "1.state", "output"]
    assert_close(found["0.state"], model.layers[0](model.read_in(CLEAN.inputs)))
    assert_close(icl.patch(model, CORRUPT, {"0.state": found["0.state"]}), model(CLEAN))
    assert_close(icl.logit_lens(model, CLEAN)["0.state"], model.read_out(found["0.state"]))
    assert all(effects.shape == (5, 2) for effects in icl.indirect_effects(model, CLEAN, CORRUPT).values())
    batch = TASK.batch("test", 0)
    assert icl.probe(model, batch, model(batch).detach())["1.state"].score > 0.999


def test_hook_points_in_a_users_backbone_are_seen():
    model = icl.SequenceModel(TASK.spec, backbone=nn.Sequential(Layer(), Layer()), width=8)
    assert_close(model.read_out(icl.capture(model, CLEAN)["1.state"]), model(CLEAN))
