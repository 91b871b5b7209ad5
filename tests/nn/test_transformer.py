import pytest
import torch
import torch.nn.functional as F
from helpers import Echo, plain_trainer
from torch import nn
from torch.testing import assert_close

import icl_lightning as icl
from icl_lightning.config.read import parse_flags
from icl_lightning.run.recipe import load_recipe

TASK = icl.FunctionTask(dims=3, points=6)


def test_the_papers_settings_equal_torchs_own_pre_norm_encoder():
    sizes = ["--model.layers=2", "--model.width=16", "--model.heads=2", "--model.init_std=0.3"]
    model = load_recipe("regression/linear-paper", parse_flags(sizes)).model(TASK.spec)
    batch = TASK.batch("test", 0)
    tokens = torch.stack([batch.inputs[..., :3], F.pad(batch.targets, (0, 2))], dim=2).flatten(1, 2)[:, :-1]
    hidden = model.read_in.linear(tokens) + model.backbone.positions.table.weight
    for block in model.backbone.blocks:
        layer = nn.TransformerEncoderLayer(16, 2, 64, 0.0, nn.GELU("tanh"), batch_first=True, norm_first=True)
        layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias = block.attention.query_key_value.parameters()
        layer.self_attn.out_proj, layer.linear1, layer.linear2 = block.attention.out, block.mlp.up, block.mlp.out
        hidden = layer(hidden, nn.Transformer.generate_square_subsequent_mask(11))
    assert_close(model(batch), model.read_out(F.layer_norm(hidden, [16]))[:, ::2])


def test_the_papers_model_has_its_published_size():
    recipe = load_recipe("regression/linear-paper")
    assert round(sum(p.numel() for p in recipe.model(recipe.task().spec).parameters()) / 1e6, 1) == 9.5


@pytest.mark.parametrize("tokens", ["plain", "paired", "interleaved"])
@pytest.mark.parametrize("positions", [icl.LearnedPositions(), icl.RotaryPositions(), icl.NoPositions()])
@pytest.mark.parametrize("mixer", ["softmax", "linear"])
def test_a_prediction_depends_on_the_labels_before_it_and_on_no_other(tokens, positions, mixer):
    model = icl.Transformer(TASK.spec, layers=2, width=8, heads=2, tokens=tokens, positions=positions, mixer=mixer)
    batch = TASK.batch("test", 0).select(slice(1))
    jacobian = torch.autograd.functional.jacobian(lambda x: model(batch._replace(inputs=x))[0, :, 0], batch.inputs)
    depends_on_label = jacobian[:, 0, 1:, -1] != 0  # (prediction, label)
    assert torch.equal(depends_on_label, torch.ones(6, 5, dtype=torch.bool).tril(-1))


def test_unscored_targets_reach_neither_loss_nor_gradient():
    task = icl.FunctionTask(score_from=4)
    model, batch = icl.Transformer(task.spec), task.batch("train", 0)
    spoiled = batch._replace(targets=batch.targets.where(batch.scored[..., None], torch.nan))
    loss = model.loss(model(batch), spoiled)
    assert_close(loss, F.mse_loss(model(batch)[:, 4:], batch.targets[:, 4:]))
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(loss, list(model.parameters())))


def test_the_transformer_learns_a_token_task():
    torch.manual_seed(0)
    task = Echo()
    model = icl.Transformer(task.spec, layers=1, width=32, tokens="plain", optimizer=icl.AdamW(lr=0.01))
    plain_trainer(max_steps=200).fit(model, task)
    assert min(row.value for row in icl.evaluate(task, {"model": model})) > 0.99


def test_accumulation_trains_the_same_model_when_parts_score_unequal_counts():
    def train(parts):
        torch.manual_seed(0)
        task = Echo(batch_size=10)
        model = icl.Transformer(task.spec, layers=1, width=8, heads=2, schedule=icl.RateSchedule(warmup_steps=0))
        plain_trainer(max_steps=5, accumulate_grad_batches=parts).fit(model, task)
        return model.state_dict()

    assert_close(train(1), train(3), atol=1e-5, rtol=0)


def test_a_users_trainer_resumes_exactly_and_stops_on_nan():
    from lightning.pytorch.callbacks import ModelCheckpoint

    torch.manual_seed(0)
    first, second = (icl.Transformer(TASK.spec, layers=1, width=8, heads=2) for _ in range(2))
    keep = ModelCheckpoint("kept", "{step}", every_n_train_steps=3, save_top_k=-1)
    plain_trainer(max_steps=8, callbacks=[keep], enable_checkpointing=True).fit(first, TASK)
    plain_trainer(max_steps=8).fit(second, TASK, ckpt_path="kept/step=3.ckpt")
    assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)

    second.read_out.weight.data.fill_(torch.nan)
    with pytest.raises(icl.RunFailed, match="diverged"):
        plain_trainer(max_steps=3).fit(second, TASK)
