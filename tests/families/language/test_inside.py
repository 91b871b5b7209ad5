"""Our tools inside GPT-2, GPT-NeoX and Llama, against what `transformers` reports of itself."""

import pytest
import torch
import transformers
from helpers import run_of
from language_models import CONFIGS, Reference
from torch.testing import assert_close

import icl_lightning as icl
from icl_lightning.families.induction.analyses import induction

KINDS = ["gpt2", "gpt_neox", "llama"]
ALGEBRA = icl.AlgebraTask(symbols=6, structures=["C5"], facts=4, batch_size=3)
CLEAN, CORRUPT = ALGEBRA.batch("train", 0), ALGEBRA.batch("train", 1)
LOOSE = {"atol": 1e-4, "rtol": 1e-4}


def reported(network, **inputs):
    with torch.no_grad():
        return network(**inputs, output_hidden_states=True, output_attentions=True)


def assert_same_activations(found, theirs):
    for layer in range(2):
        assert_close(found[f"{layer}.input"], theirs.hidden_states[layer], **LOOSE)
        assert_close(found[f"{layer}.pattern"], theirs.attentions[layer], **LOOSE)
        parts = (found[f"{layer}.{name}"] for name in ("input", "attention", "mlp"))
        assert_close(found[f"{layer}.state"], sum(parts))
        queries, keys, values, heads = (
            found[f"{layer}.{name}"].transpose(1, 2) for name in ("queries", "keys", "values", "heads")
        )
        assert_close(theirs.attentions[layer] @ values, heads, **LOOSE)
        last = (queries @ keys.mT / 2)[:, :, -1].softmax(dim=-1)
        assert_close(last, theirs.attentions[layer][:, :, -1], **LOOSE)


@pytest.mark.parametrize("kind", KINDS)
def test_activations_are_the_networks_own_on_its_tokens_and_on_a_tasks_text(tiny, kind):
    model, reference = icl.LanguageModel(tiny(kind)), Reference(tiny(kind))
    tokens = torch.stack([reference.tokens("".join(ALGEBRA.as_text(inputs))) for inputs in CLEAN.inputs])
    theirs, plain = reported(reference.network, input_ids=tokens), icl.Batch(tokens, tokens, tokens > -1)
    found = icl.capture(model, plain)
    assert_same_activations(found, theirs)
    assert_close(found["output"], theirs.logits, **LOOSE)
    assert_close(icl.logit_lens(model, plain)["1.state"], theirs.logits, **LOOSE)

    model.fit(ALGEBRA)
    assert_same_activations(icl.capture(model, CLEAN), theirs)
    assert_close(icl.capture(model, CLEAN, "1.input", [0, 2])["1.input"], theirs.hidden_states[1][:, [3, 13]], **LOOSE)
    assert not any(module._forward_hooks or vars(module).get("taps") for module in model.pretrained.network.modules())


@pytest.mark.parametrize("task", [ALGEBRA, icl.FunctionTask(dims=2, points=3, batch_size=3)], ids=["one", "several"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_lens_is_the_network_cut_short_whatever_the_tokens_of_an_answer(tiny, kind, task):
    model, reference, batch = icl.LanguageModel(tiny(kind)).fit(task), Reference(tiny(kind)), task.batch("train", 0)
    seen, answers = icl.logit_lens(model, batch), task.answer_texts()
    assert_close(seen["1.state"], icl.predict(model, batch), **LOOSE)
    del getattr(reference.network.base_model, "h" if kind == "gpt2" else "layers")[1]
    chances = reference.chances("".join(task.as_text(batch.inputs[1])), answers)
    if task.spec.classifies:
        assert_close(seen["0.state"][1, -1].softmax(dim=0), chances, **LOOSE)
    else:
        assert_close(seen["0.state"][1, -1, 0], chances @ torch.tensor([*answers.values()]), **LOOSE)


@pytest.mark.parametrize("kind", KINDS)
def test_patches_act_as_changes_to_the_network_do(tiny, kind):
    model, reference = icl.LanguageModel(tiny(kind)).fit(ALGEBRA), Reference(tiny(kind))
    found, own = icl.capture(model, CLEAN), icl.capture(model, CORRUPT)
    assert_close(icl.patch(model, CORRUPT, {"0.state": found["0.state"]}), found["output"], **LOOSE)
    for name in found:
        assert not torch.allclose(icl.patch(model, CLEAN, {name: torch.ones_like}), found["output"], atol=1e-3), name

    def move_head(_, arguments):  # Head 2 of layer 0, at the third fact's `=`.
        arguments[0][:, 13, 8:12] = found["0.heads"][0, 13, 2]

    def chance():
        return reference.chances("".join(ALGEBRA.as_text(CORRUPT.inputs[0, :3])), ALGEBRA.answer_texts())[target]

    target, names = CLEAN.targets[0, 2], ("attn.c_proj", "attention.dense", "self_attn.o_proj")
    before = chance()
    next(part for name, part in reference.network.named_modules() if name.endswith(names)).register_forward_pre_hook(
        move_head
    )
    assert_close(
        icl.indirect_effects(model, CLEAN, CORRUPT, 2)["0.heads"][0, 2], chance() - before, atol=1e-5, rtol=1e-3
    )

    sent = found["0.heads"].select_scatter(own["0.heads"][:, :, 2], 2, 2)
    outputs = found["output"], icl.patch(model, CLEAN, {"0.heads": sent, "1.attention": found["1.attention"]})
    before, after = (output[range(3), -1].softmax(dim=1)[range(3), CLEAN.targets[:, -1]] for output in outputs)
    assert_close(icl.path_effects(model, CLEAN, CORRUPT, "output")["0.heads"][:, 2], before - after, **LOOSE)


@pytest.mark.parametrize("kind", KINDS)
def test_what_no_head_or_mlp_explains_passes_through_the_last_norm_with_its_scale_fixed(tiny, kind):
    model = icl.LanguageModel(tiny(kind)).fit(ALGEBRA)
    found, shares = icl.capture(model, CLEAN, ["*.state", "*.mlp"], [-1]), icl.logit_attribution(model, CLEAN)
    network, added, last = model.pretrained.network, found["0.mlp"][:, 0], found["1.state"][:, 0]
    if kind != "llama":
        added, last = (part - part.mean(dim=1, keepdim=True) for part in (added, last))
    norm = getattr(network.base_model, {"gpt2": "ln_f", "gpt_neox": "final_layer_norm", "llama": "norm"}[kind])
    letters = [int(Reference(tiny(kind)).tokens(text)[1]) for text in ALGEBRA.answer_texts()]
    written = added / last.square().mean(dim=1, keepdim=True).sqrt() * norm.weight
    assert_close(shares["0.mlp"], written @ network.get_output_embeddings().weight[letters].T, atol=1e-3, rtol=1e-3)


def test_a_probe_reads_each_example_at_its_own_tokens(tiny):
    task = icl.MultiQueryRecallTask(pairs=[2, 3], keys=6, values=4)  # Its words have different numbers of tokens.
    model, reference, batch = icl.LanguageModel(tiny()).fit(task), Reference(tiny()), task.batch("test", 0)
    labels = torch.zeros(*batch.scored.shape, 16)
    for row, position in batch.scored.nonzero().tolist():
        text = "".join(task.as_text(batch.inputs[row, : position + 1]))
        tokens = [reference.tokens(text + answer) for answer in task.answer_texts()]
        shared = next(place for place in range(99) if len({int(own[place]) for own in tokens}) > 1)
        labels[row, position] = reported(reference.network, input_ids=tokens[0][None, :shared]).hidden_states[1][0, -1]
    assert icl.probe(model, batch, labels, "0.state")["0.state"].score > 0.999


def test_an_induction_score_is_the_attention_to_the_token_after_the_copy(tiny):
    task = icl.RepeatedTokensTask(length=3, symbols=3)  # These words are one token each.
    model, reference, batch = icl.LanguageModel(tiny()).fit(task), Reference(tiny()), task.batch("validation", 0)
    tokens = torch.stack([reference.tokens("".join(task.as_text(inputs))) for inputs in batch.inputs[:8]])
    expected = reported(reference.network, input_ids=tokens).attentions[1][:, 3, [4, 5], [2, 3]].mean()
    rows = induction(run_of(model, task), examples=8).rows
    assert [row.value for row in rows if row[1:3] == ("head 1.3", "induction")] == [
        pytest.approx(float(expected), abs=1e-5)
    ]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_sequence_model_around_such_a_backbone_is_seen_and_left_as_it_was(kind, attention):
    backbone = transformers.AutoModel.from_config(CONFIGS[kind](), attn_implementation=attention)
    model = icl.SequenceModel(ALGEBRA.spec, backbone=backbone, width=16).eval()
    found, before = icl.capture(model, CLEAN), model(CLEAN)
    assert_close(found["output"], before, **LOOSE)
    assert_close(icl.logit_lens(model, CLEAN)["1.state"], before, **LOOSE)
    assert all(effects.all() for effects in icl.indirect_effects(model, CLEAN, CORRUPT).values())
    assert torch.equal(model(CLEAN), before) and all(
        module.config is backbone.config for module in backbone.modules() if hasattr(module, "config")
    )
    backbone.set_attn_implementation("eager")
    assert_same_activations(found, reported(backbone, inputs_embeds=model.read_in(CLEAN.inputs)))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_looped_backbone_counts_its_layers_as_they_run_and_sees_no_padding(attention):
    task, loops = icl.CopyTask(length=4, batch_size=6), {"loops": icl.FixedLoops(2), "halting": icl.FixedHalting(2)}
    backbone = transformers.AutoModel.from_config(CONFIGS["llama"](), attn_implementation=attention)
    model, batch = icl.LoopedModel(task.spec, backbone=backbone, width=16, **loops).eval(), task.batch("train", 0)
    found, padding = icl.capture(model, batch), batch.inputs == task.padding
    assert_close(found["output"], model(batch), **LOOSE)
    assert padding.any() and not found["3.pattern"].sum(dim=(1, 2))[padding].any()


def test_what_cannot_be_looked_into_says_why(tiny):
    copying = icl.CopyTask(length=2)
    with pytest.raises(icl.UsageError, match="is a gptj, which can be scored"):
        icl.capture(icl.LanguageModel(tiny("gptj")).fit(ALGEBRA), CLEAN)
    with pytest.raises(icl.UsageError, match="next_token"):
        icl.capture(icl.LanguageModel(tiny()).fit(copying), copying.batch("test", 0))
