"""Probes, the logit lens and path patching, on a planted induction circuit and on the hand-wired computer."""

import pytest
import torch
import torch.nn.functional as F
from helpers import run_of
from sklearn.linear_model import LinearRegression, LogisticRegression
from torch.testing import assert_close

import icl_lightning as icl
from icl_lightning.families.computer.layers import SCRATCHPAD
from icl_lightning.interpret import analyses
from icl_lightning.report.results_file import read_results

SIZE = 8
TOKEN, PLACE, PREVIOUS, LOGITS = (slice(SIZE * part, SIZE * (part + 1)) for part in range(4))


class Induction(icl.Task):
    """Seven different tokens, and then one of the first six again. The answer is the token that followed it."""

    spec = icl.Spec(inputs="tokens", input_size=SIZE, output_size=SIZE, loss="cross_entropy", max_length=SIZE)

    def sample(self, count, rng, stage):
        tokens = torch.rand(count, SIZE, generator=rng).argsort()
        asked = torch.randint(1, SIZE - 2, (count, 1), generator=rng)
        tokens[:, -1:] = tokens.gather(1, asked)
        scored = (torch.arange(SIZE) == SIZE - 1).expand(count, -1)
        return icl.Batch(tokens, tokens.gather(1, asked + 1).expand(-1, SIZE), scored)


@pytest.fixture
def planted():
    """Head 0.1 writes the previous token. Head 1.0 matches it to the query, and copies. The others write nothing."""
    settings = {"layers": 2, "width": 32, "heads": 2, "mlp_ratio": 0, "norm": "none", "tokens": "plain"}
    model, eye = icl.Transformer(Induction.spec, **settings).requires_grad_(False), torch.eye(SIZE)
    for parameter in model.parameters():
        parameter.zero_()
    (places,) = model.backbone.positions.parameters()
    model.read_in.linear.weight[TOKEN] = places[:, PLACE] = model.read_out.weight[:, LOGITS] = eye
    for layer, head, asks, offers, writes, gain in [
        (0, 1, PLACE, PLACE, PREVIOUS, 1),
        (1, 0, TOKEN, PREVIOUS, LOGITS, 12),
    ]:
        attention = model.backbone.blocks[layer].attention
        query, key, value = attention.query_key_value.weight.view(3, 2, 16, 32)[:, head]
        query[:SIZE, asks], key[:SIZE, offers] = 12 * eye, 12 * (eye.roll(1, dims=0) if layer == 0 else eye)
        value[:SIZE, TOKEN] = eye
        attention.out.weight[writes, 16 * head : 16 * head + SIZE] = gain * eye
    return model


def values(report, predictor="model"):
    return [row.value for row in report.rows if row.predictor == predictor]


def test_a_probe_finds_each_fact_after_the_layer_that_writes_it(planted, rng):
    batch = Induction().sample(800, rng, {})
    previous = icl.probe(planted, batch, batch.inputs.roll(1, dims=1), ["0.input", "0.state"])
    assert previous["0.state"].score == 1 and max(previous["0.input"].score, previous["0.state"].control) < 0.25
    report = analyses.probe(run_of(planted, Induction()), examples=800)
    assert values(report)[1] == 1 and max(values(report)[0], *values(report, "control")) < 0.4


def test_the_lens_shows_the_answer_after_the_copying_layer(planted):
    batch = Induction().batch("test", 0)
    seen = icl.logit_lens(planted, batch)
    assert not seen["0.state"].any()
    assert_close(seen["1.state"][:, -1], 12 * F.one_hot(batch.targets[:, -1], SIZE).float())
    before, after = values(analyses.lens(run_of(planted, Induction())))
    assert before < 0.25 and after == 1


def test_path_patching_finds_that_the_first_head_acts_through_the_seconds_keys_alone(planted):
    clean, corrupt = (Induction().batch("test", index) for index in range(2))

    def effects(receiver, head=None):
        found = icl.path_effects(planted, clean, corrupt, receiver, head=head)
        return torch.cat([each.mean(dim=0) for each in found.values()]).tolist()

    nothing, most = pytest.approx(0, abs=1e-6), pytest.approx(0.9, abs=0.1)
    assert effects("1.keys") == effects("1.keys", head=0) == [nothing, most]
    assert effects("1.queries") == effects("1.values") == effects("1.keys", head=1) == [nothing, nothing]
    assert effects("output") == [nothing, nothing, most, nothing]  # Head 0.1 matters, but not by a direct path.
    assert values(analyses.paths(run_of(planted, Induction()), receiver="1.keys"), "head 0.1") == [most]
    for receiver, head, cause in [("1.state", 0, "with a head"), ("*.keys", None, "one act"), ("1.keys", 2, "head")]:
        with pytest.raises(icl.UsageError, match=cause):
            effects(receiver, head)


def test_a_probe_reads_the_computers_next_address_only_after_the_step(rng):
    """The first instruction jumps to a random address, which is then in the scratchpad."""
    machine, states = icl.SubleqMachine(memory=16), []
    machine.register_forward_hook(lambda _, before, after: states.extend([before[0].clone(), after.clone()]))
    addresses = torch.randint(4, 12, (96, 1), generator=rng)
    machine.run([[3, 3, int(each), 0] for each in addresses], max_steps=1)
    before, after = (icl.linear_probe(each[:, machine.columns[SCRATCHPAD]], addresses) for each in states)
    assert after.score == 1 and max(before.score, after.control) < 0.4


@pytest.mark.parametrize("has_classes", [True, False])
def test_a_probe_scores_as_scikit_learn_does(has_classes, rng):
    features = torch.randn(400, 1, 6, generator=rng)
    labels = features[..., :3] + torch.randn(400, 1, 3, generator=rng)
    labels = labels.argmax(dim=-1) if has_classes else labels[..., 0]
    fitted = torch.randperm(400, generator=icl.generator(0)) < 300
    theirs = LogisticRegression(C=100) if has_classes else LinearRegression()
    expected = theirs.fit(features[fitted, 0], labels[fitted, 0]).score(features[~fitted, 0], labels[~fitted, 0])
    assert icl.linear_probe(features, labels).score == pytest.approx(expected, abs=0.011 if has_classes else 1e-3)


def test_a_probe_reads_examples_that_come_sorted_by_their_labels(rng):
    labels = torch.arange(4).repeat_interleave(20)[:, None]
    assert icl.linear_probe(F.one_hot(labels) + 0.01 * torch.randn(80, 1, 4, generator=rng), labels).score == 1


def test_the_control_keeps_what_the_position_gives_away():
    places = torch.arange(4).expand(40, -1)
    assert icl.linear_probe(F.one_hot(places).float(), places) == (1, 1)


@pytest.mark.parametrize("parts", [{}, {"prelude": 1, "coda": 1}, {"injection": icl.NestedInjection(inner=1)}])
def test_the_lens_of_a_loop_is_the_model_stopped_there(parts):
    task, loops = Induction(batch_size=4), {"loops": icl.FixedLoops(3), "halting": icl.FixedHalting(3)}
    model, batch = icl.LoopedTransformer(task.spec, layers=2, width=8, **loops, **parts), task.batch("train", 0)
    seen = icl.logit_lens(model, batch)
    layers = [name for name in seen if name.endswith(".state")]
    assert_close(seen[layers[-1]], seen["loop 3"])
    for loop in (1, 2, 3):
        model.halting = icl.FixedHalting(loop)
        assert_close(seen[f"loop {loop}"], icl.predict(model, batch))
        if "coda" not in parts:  # It is among the layers only once, after the last loop.
            assert any(torch.allclose(seen[name], seen[f"loop {loop}"], atol=1e-5) for name in layers)
    assert len(layers) == parts.get("prelude", 0) + (12 if "injection" in parts else 6) + parts.get("coda", 0)


def test_any_analysis_runs_over_the_kept_steps(tiny_run, tmp_path):
    run = icl.load_run(tiny_run)
    assert run.steps == [0, 4, 8, 12] and run.at(4).step == 4

    def norm(run):
        return [icl.Row("weights", "model", "norm", None, float(run.model.read_out.weight.detach().norm()))]

    report = icl.analyze(norm, run, step="all", out="norms")
    expected = [norm(icl.load_run(tiny_run, step=step))[0].value for step in run.steps]
    (figure,) = report.figures.values()
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[*each] for each in zip(run.steps, expected, strict=True)]
    written = read_results(tmp_path / "norms/results.csv")
    assert [row.coordinates for row in written] == [{"step": str(step)} for step in run.steps]


@pytest.mark.parametrize("analysis", [["probe", "--of=latents", "--examples=16"], ["lens"], ["paths"]])
def test_the_commands_follow_a_run(icl, tiny_run, tmp_path, analysis):
    assert "At step 12, the last of 4" in icl("analyze", *analysis, tiny_run, "--step=all", "--out=found").out
    assert len(list(tmp_path.glob("found/figures/*-by-step.png"))) == 1
    assert "keeps only" in icl("analyze", *analysis, "pretrained:regression/linear", "--step=all", status=2).err
