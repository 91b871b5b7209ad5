"""The recipe of TRM against its equations and its first spreads."""

import pytest
import torch
from torch.testing import assert_close

import icl_lightning as icl
from icl_lightning.run.recipe import load_recipe


def test_a_loop_is_trms_from_a_start_that_is_stored_and_never_trained(rng):
    injection, embedded = icl.TRMInjection(inner=2, input_scale=3).built(4), torch.randn(2, 5, 4, generator=rng)
    (start,) = injection.state_dict().values()
    y, z = start.chunk(2)
    for _ in range(2):
        z = torch.tanh(z + y + 3 * embedded)
    expected = torch.cat([torch.tanh(y + z), z], dim=-1)
    assert_close(injection.next_state(torch.tanh, embedded, injection.first_state(embedded)), expected)
    assert start.std() > 0.1 and not list(injection.parameters())


def test_the_published_recipe_has_an_input_as_large_as_its_state_and_samples_a_thousand_puzzles():
    recipe = load_recipe("puzzles/sudoku-paper")
    task = recipe.task()
    model, seen = recipe.model(task.spec), []
    embedded = model.read_in(torch.arange(10)[None])
    start = model.injection.first_state(embedded)
    model.injection.next_state(lambda hidden: seen.append(hidden) or hidden, embedded, 0 * start)
    assert seen[0].var(dim=1).mean().sqrt().item() == pytest.approx(1, abs=0.05)
    assert start.std().item() == pytest.approx(1, abs=0.1) and task.train_sample == 1000
