from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import Echo, plain_trainer
from hypothesis import given
from hypothesis import strategies as st

from icl_lightning import FunctionTask, RampCurriculum, Transformer, UsageError, evaluate
from icl_lightning.core.randomness import generator
from icl_lightning.core.stream import TrainingStream

words = st.integers(0, 2**32 - 1)


@given(words, words)
def test_the_generator_is_a_mersenne_twister_whose_whole_state_comes_from_the_key(seed, index):
    twister = np.random.MT19937()
    key = np.random.SeedSequence((seed, 0, index)).generate_state(624)
    twister.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": 624}}
    drawn = torch.rand(700, generator=generator(seed, 0, index)) * 2**24
    assert drawn.long().tolist() == (twister.random_raw(700) % 2**24).tolist()


@given(words, st.sampled_from(["train", "validation", "test"]), st.integers(0, 10**6))
def test_a_batch_is_a_function_of_seed_split_and_index(seed, split, index):
    first = FunctionTask(seed=seed).batch(split, index)
    torch.manual_seed(index)
    other = FunctionTask(seed=seed)
    other.batch("train", 3)
    assert torch.equal(first.inputs, other.batch(split, index).inputs)


def test_no_prompt_repeats_across_seeds_splits_or_steps():
    batches = [FunctionTask(seed=seed).batch("train", step) for seed in range(4) for step in range(20)]
    batches += [FunctionTask().batch(split, index) for split in ("validation", "test") for index in range(10)]
    first_points = torch.cat([batch.inputs[:, 0] for batch in batches])
    assert len(first_points.unique(dim=0)) == len(first_points)


def test_held_out_prompts_depend_on_eval_seed_alone():
    def prompts(**settings):
        return torch.cat([batch.inputs for batch in FunctionTask(**settings).held_out("test", 300)])

    easy = RampCurriculum({"dims": 1}, {"dims": 1}, every=100)
    assert len(prompts()) == 300
    assert torch.equal(prompts(), prompts(seed=7, batch_size=5, curriculum=easy))
    assert not torch.equal(prompts(), prompts(eval_seed=1))


def test_labels_are_linear_in_the_points_and_arrive_one_position_late():
    batch = FunctionTask(dims=3, points=9).batch("test", 0)
    xs, ys = batch.inputs[..., :3].double(), batch.targets.double()
    torch.testing.assert_close(xs @ torch.linalg.lstsq(xs, ys).solution, ys, atol=1e-5, rtol=0)
    assert torch.equal(batch.inputs[:, 1:, 3], batch.targets[:, :-1, 0])
    assert not batch.inputs[:, 0, 3].any()


def test_predicting_zero_scores_one():
    rows = evaluate(FunctionTask(dims=8), {"zero": lambda batch: batch.inputs[..., :1] * 0}, examples=10_000)
    assert [row.value for row in rows] == pytest.approx([1] * 11, abs=0.07)


@pytest.mark.parametrize(("step", "dims", "points"), [(0, 5, 11), (1999, 5, 11), (2000, 6, 13), (10**6, 20, 41)])
def test_the_curriculum_follows_the_paper(step, dims, points):
    curriculum = RampCurriculum({"dims": 5, "points": 11}, {"dims": 1, "points": 2}, every=2000)
    inputs = FunctionTask(dims=20, points=41, curriculum=curriculum).batch("train", step).inputs
    assert inputs.shape == (64, points, 21)
    assert inputs[..., :20].any(dim=(0, 1)).tolist() == [True] * dims + [False] * (20 - dims)


@given(st.integers(1, 4), st.integers(1, 3), st.integers(12, 40))
def test_ranks_and_accumulated_parts_cover_the_batch_once(ranks, accumulated, batch_size):
    task, parts = Echo(batch_size=batch_size), []
    for rank in range(ranks):
        place = {"world_size": ranks, "global_rank": rank}
        trainer = SimpleNamespace(
            **place, accumulate_grad_batches=accumulated, global_step=5, max_steps=6, max_epochs=-1
        )
        parts += TrainingStream(lambda step: task.batch("train", step), trainer)
    whole = task.batch("train", 5)
    assert len(parts) == ranks * accumulated
    for index, part in enumerate(parts):
        assert torch.equal(part.inputs, whole.inputs[index :: len(parts)])
    assert sum(part.divisor for part in parts) == pytest.approx(whole.scored.sum())


def test_a_trainer_without_max_steps_is_refused():
    task = FunctionTask()
    with pytest.raises(UsageError, match="max_steps"):
        plain_trainer(max_epochs=1).fit(Transformer(task.spec), task)
