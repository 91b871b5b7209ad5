import pytest
import torch
from torch import nn
from torch.testing import assert_close

from icl_lightning import AdamW, FunctionTask, Muon, RateSchedule, Transformer
from icl_lightning.core.optimizers import orthogonalise

SHAPES = [(8, 8), (8, 8), (24, 8), (8, 16), (8,)]


def travel(build):
    """How far each parameter moves under four steps of fixed random gradients."""
    rng = torch.Generator().manual_seed(0)
    parameters = [nn.Parameter(torch.ones(shape)) for shape in SHAPES]
    optimizers = build(parameters[:-1], parameters[-1:])
    for _ in range(4):
        for parameter in parameters:
            parameter.grad = torch.randn(parameter.shape, generator=rng)
        for optimizer in optimizers:
            optimizer.step()
    return [parameter.detach() - 1 for parameter in parameters]


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon to compare with")
def test_muon_follows_torchs_within_its_bfloat16_rounding():
    ours = travel(lambda matrices, others: [Muon(lr=0.1, weight_decay=0.2, adam_lr=0.01).build(matrices, others)])
    theirs = travel(
        lambda matrices, others: [
            torch.optim.Muon(matrices, lr=0.1, weight_decay=0.2),
            torch.optim.Adam(others, lr=0.01, betas=(0.9, 0.99)),
        ]
    )
    assert_close(ours[:-1], theirs[:-1], atol=0.01, rtol=0)
    assert_close(ours[-1], theirs[-1])


def test_adamw_follows_torchs_and_decays_only_matrices():
    ours = travel(lambda matrices, others: [AdamW(lr=0.1, weight_decay=0.2).build(matrices, others)])
    theirs = travel(lambda m, o: [torch.optim.AdamW(m, lr=0.1, weight_decay=0.2), torch.optim.Adam(o, lr=0.1)])
    assert_close(ours, theirs)


@pytest.mark.parametrize("shape", [(3, 6, 12), (3, 12, 6)])
def test_orthogonalising_keeps_the_singular_vectors_and_levels_the_values(shape, rng):
    matrices = torch.randn(shape, generator=rng).double()
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ orthogonalise(matrices) @ right.mT
    values = core.diagonal(dim1=1, dim2=2)
    assert_close(core, values.diag_embed())
    assert values.min() > 0.65 and values.max() < 1.25


def test_muon_gets_the_blocks_matrices_and_nothing_else():
    model = Transformer(FunctionTask().spec, layers=1, width=8, heads=2)
    assert [tuple(matrix.shape) for matrix in model.hidden_matrices()] == [(24, 8), (8, 8), (16, 8), (8, 16)]


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (RateSchedule(warmup_steps=0), [1, 0.75, 0.5, 0.25]),
        (RateSchedule(warmup_steps=2, decay="none"), [0.5, 1, 1, 1]),
        (RateSchedule(warmup_steps=0, decay="cosine"), [1, 0.853553, 0.5, 0.146447]),
        (RateSchedule(warmup_steps=2, decay_share=0.5), [0.5, 1, 1, 0.5]),
    ],
)
def test_schedules(schedule, factors):
    assert [schedule.factor(step, 4) for step in range(4)] == pytest.approx(factors, abs=1e-6)


def test_a_step_hook_runs_once_even_after_a_plain_adamw_was_built():
    weight, calls = torch.nn.Parameter(torch.ones(2)), []
    torch.optim.AdamW([weight])
    optimizer = AdamW().build([], [weight])
    optimizer.register_step_post_hook(lambda *_: calls.append(weight.tolist()))
    weight.sum().backward()
    optimizer.step()
    assert calls == [pytest.approx([0.999, 0.999])]
