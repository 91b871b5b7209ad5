import pytest
import torch
from torch.testing import assert_close

from icl_lightning import (
    CompletionSolver,
    CompletionTask,
    CompletionTransformer,
    FunctionTask,
    ParityTask,
    RecallTask,
    UsageError,
    eagle,
)
from icl_lightning.run.evaluations import dry_run_training
from icl_lightning.run.recipe import load_recipe

REGIMES = pytest.mark.parametrize("regime", [{}, {"machines": 3}, {"sketch": 5}], ids=str)
TASK = CompletionTask()


def prompts(count):
    batch = TASK.batch("test", 0).select(slice(count))
    return batch._replace(inputs=batch.inputs.double())


def random_model(**regime):
    torch.manual_seed(0)
    return CompletionTransformer(TASK.spec, init_std=0.1, **regime).double().eval()


@REGIMES
@pytest.mark.parametrize("training", [False, True])
def test_the_model_is_masked_linear_attention_whose_state_training_alone_clamps(regime, training):
    model, batch, heads = random_model(**regime).train(training), prompts(3), regime.get("machines", 1)
    batch.inputs[0] *= 20  # So that its state passes the limit.
    z = torch.cat([batch.inputs, *[batch.inputs[..., 18:]] * (heads - 1)], dim=-1)
    mask = torch.tensor([1] * 18 + [0] * 2)
    for layer in model.layers:
        update = 0
        for head in range(heads):
            own = z[..., [*range(head * 18 // heads, (head + 1) * 18 // heads), 18 + 2 * head, 19 + 2 * head]]
            q, k, v, p = (w.chunk(heads)[head] for w in (layer.query, layer.key, layer.value, layer.projection))
            update += ((own @ q) @ (own @ k).mT * mask) @ own @ v @ p.T
        z = (z + update).clamp(-100, 100) if training else z + update
    assert_close(model(batch), -sum(z[..., 18:].chunk(heads, dim=-1)) / heads)
    assert z[0].abs().max() >= 100 > z[1:].abs().max()
    assert (q.shape[1], v.shape[1]) == ((5, 7) if "sketch" in regime else (18 // heads + 2,) * 2)


def test_shared_heads_have_one_heads_weights_and_treat_all_machines_alike():
    shared, apart, batch = random_model(machines=3, shared_heads=True), random_model(machines=3), prompts(3)
    assert 3 * sum(map(torch.numel, shared.parameters())) == sum(map(torch.numel, apart.parameters()))
    passed_on = batch._replace(inputs=batch.inputs[..., [*range(6, 18), *range(6), 18, 19]])
    assert_close(shared(passed_on), shared(batch))
    assert not torch.allclose(apart(passed_on), apart(batch))
    with pytest.raises(UsageError, match="shared_heads cannot act"):
        CompletionTransformer(TASK.spec, shared_heads=True)


def test_shared_heads_can_hold_the_rule():
    batch = prompts(1)
    batch.inputs[..., :18] = torch.cat([batch.inputs[..., :6].roll(shift, -1) for shift in range(3)], -1)  # One norm.
    model = CompletionTransformer.from_rule(TASK.spec, batch, machines=3, shared_heads=True)
    blocks = batch.inputs[:, :18, :18], batch.inputs[:, 18:, :18], batch.inputs[:, :18, 18:]
    assert_close(model(batch)[:, 18:], eagle(*blocks, max_iterations=4, machines=3).block)


@REGIMES
def test_the_model_sees_neither_the_answer_nor_the_order_of_the_visible_rows(regime, rng):
    model, batch = random_model(**regime), prompts(4)
    order = [*torch.randperm(18, generator=rng).tolist(), 18, 19]
    changed = batch._replace(inputs=batch.inputs[:, order], targets=batch.targets + 1)
    assert_close(model(changed)[:, 18:], model(batch)[:, 18:])
    assert model(batch)[:, 18:].std() > 1e-3


def test_a_prompt_that_blows_up_leaves_the_gradient_finite_in_training_and_shows_in_evaluation():
    batch = TASK.batch("train", 0)
    model = CompletionTransformer.from_rule(TASK.spec, batch, eta=1)
    batch.inputs[0] *= 100
    assert not model(batch).isfinite().all()
    model.loss(model.train()(batch), batch).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@REGIMES
def test_the_transformer_built_from_the_rule_is_the_solver_at_every_layer(regime):
    batch = prompts(1)
    model = CompletionTransformer.from_rule(TASK.spec, batch, layers=12, rng=torch.Generator().manual_seed(1), **regime)
    blocks = batch.inputs[:, :18, :18], batch.inputs[:, 18:, :18], batch.inputs[:, :18, 18:]
    for layers, state in enumerate(model.states(batch), start=1):
        solved = eagle(*blocks, max_iterations=layers, rng=torch.Generator().manual_seed(1), **regime)
        assert_close(model.read_out(state)[:, 18:], solved.block, rtol=0, atol=1e-12)


def test_four_layers_do_better_with_steps_of_four_thirds_than_with_the_published_ones():
    batch, errors = CompletionTask(batch_size=1024).batch("train", 0), {}
    for eta, gamma in ((1, 1.9), (4 / 3, 4 / 3)):
        model = CompletionTransformer.from_rule(TASK.spec, batch, eta=eta, gamma=gamma)
        errors[eta] = model.loss(model(batch), batch).item()
    assert errors[1] > 4e-3 and errors[4 / 3] < 1.5e-3


def test_the_learned_constants_do_not_converge_with_a_matrixs_own_norm(rng):
    task = CompletionTask(rows=6, columns=6, batch_size=1)
    batch = task.batch("train", 0)
    batch = batch._replace(inputs=torch.randn(1, 8, 8, generator=rng, dtype=torch.float64) * (batch.inputs != 0))
    (a, c), (b, _) = (rows.split(6, dim=1) for rows in batch.inputs[0].split(6))
    truth, errors = b @ torch.linalg.solve(a, c), {}
    for eta, gamma in ((1, 1.9), (1 / 3, 1)):
        model = CompletionTransformer.from_rule(task.spec, batch, eta=eta, gamma=gamma, layers=20)
        errors[eta] = (model(batch)[0, 6:] - truth).norm() / truth.norm()
    assert errors[1] > 1e-2 and errors[1 / 3] < 1e-12


def test_what_the_model_cannot_be_is_named():
    with pytest.raises(UsageError, match="divide the 18 columns"):
        CompletionTransformer(TASK.spec, machines=4)
    with pytest.raises(UsageError, match="not both"):
        CompletionTransformer(TASK.spec, machines=3, sketch=2)


@pytest.mark.parametrize(
    "task",
    [FunctionTask(), FunctionTask(score_from=10), ParityTask(), RecallTask()],
    ids=lambda task: type(task).__name__,
)
def test_other_tasks_are_refused_with_the_reason(task):
    with pytest.raises(UsageError, match=r"rows of a matrix.*use Transformer"):
        CompletionTransformer(task.spec)
    with pytest.raises(UsageError, match="rows of a matrix"):
        CompletionSolver().fit(task)


@pytest.mark.parametrize("regime", ["centralized", "distributed", "sketched"])
def test_the_published_recipes_train_for_a_few_steps(regime):
    recipe = load_recipe(f"completion/{regime}-paper")
    dry_run_training(recipe, recipe.task(), recipe.model(recipe.task().spec))
    assert (recipe.task().batch_size, recipe.task().training_scale, recipe.max_steps) == (1024, 1, 20_000)
