"""Writing gives what a plain loop over whole rows gives, and samples are worth what counting says."""

import runpy
from collections import Counter
from dataclasses import replace
from itertools import combinations
from statistics import fmean

import pytest
import torch
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st
from looped_cases import OwnMixer
from scipy.stats import chisquare
from torch import nn

import icl_lightning as icl
from icl_lightning.core import sampling

TASK = icl.ParityTask(length=8, format="chain")
PROMPTS = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=8), min_size=1, max_size=4)


def build(spec=TASK.spec, **settings):
    torch.manual_seed(1)
    kind = icl.LoopedTransformer if "halting" in settings else icl.Transformer
    model = kind(spec, **{"layers": 1, "width": 16, "init_std": 0.5, "convolution": 2} | settings).double()
    model.read_out.bias.data[TASK.padding] = -100
    return model


@torch.no_grad()
def next_logits(model, row, loops=None):
    tokens = torch.tensor([row])
    return model.eval()(icl.Batch(tokens, None, tokens >= 0, loops))[0, -1]


def plain_loop(model, prompt, limit, stop, loops=None):
    written = []
    while len(written) < limit and written[-1:] != [stop]:
        written.append(int(next_logits(model, prompt + written, loops).argmax()))
    return written


@pytest.mark.parametrize(
    "settings",
    [
        {"positions": icl.RotaryPositions()},
        {"spec": replace(TASK.spec, padding_token=None)},
        {"mixer": "gated-deltanet", "halting": icl.OracleHalting()},
        {"mixer": OwnMixer()},
    ],
)
@given(PROMPTS, st.integers(0, 3))
def test_each_row_gets_what_a_plain_loop_writes_for_it_alone(settings, prompts, stop):
    model, loops = build(**settings), torch.arange(len(prompts)) % 3 + 1
    expected = [plain_loop(model, prompt, 6, stop, count[None]) for prompt, count in zip(prompts, loops, strict=True)]
    assert icl.generate(model, prompts, max_tokens=6, stop=stop, loops=loops) == expected


def test_it_writes_what_transformers_writes_with_the_same_weights():
    benchmark = runpy.run_path(str(ROOT / "benchmarks/generation.py"))
    (ours, theirs), prompts = benchmark["twins"](24), torch.randint(16, (8, 12))
    written = icl.generate(ours.double(), prompts, max_tokens=12)
    assert written == benchmark["their_tokens"](theirs.double(), prompts, 12)
    assert len({token for row in written for token in row}) > 4


def test_padded_prompts_are_the_prompts_without_it_and_the_model_is_left_as_it_was():
    model, pad = build(dropout=0.5).train(), TASK.padding
    state = torch.get_rng_state()
    padded = icl.generate(model, torch.tensor([[1, 0, pad], [pad, pad, 1]]), max_tokens=5)
    assert model.training and torch.equal(state, torch.get_rng_state())
    assert padded == [plain_loop(model, prompt, 5, TASK.end) for prompt in ([1, 0], [1])]
    model.train().training_loss(TASK.batch("train", 0), 0).backward()


@pytest.mark.parametrize("temperature", [0.5, 2])
def test_samples_follow_the_softmax_at_the_temperature_and_the_seed(temperature):
    model, prompts = build(), [[1, 0]] * 4000
    first, again, other = (
        icl.generate(model, prompts, max_tokens=1, temperature=temperature, seed=s) for s in (1, 1, 2)
    )
    assert first == again != other
    counts, chances = torch.tensor(first).flatten().bincount(), (next_logits(model, [1, 0]) / temperature).softmax(0)
    possible = chances > 1e-9
    assert chisquare(counts[possible], 4000 * chances[possible]).pvalue > 0.01


def test_a_tiny_temperature_is_greedy():
    assert icl.generate(build(), [[1]], max_tokens=9, temperature=1e-40) == icl.generate(build(), [[1]], max_tokens=9)


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        *((bad, {}, "rows of one token") for bad in ([], [[]], [1, 0], [[0.5]], [[[1]]], [[TASK.padding]])),
        *((bad, {}, "A prompt's token") for bad in ([[99]], [[-1]])),
        *(([[1]], {name: -1}, f"{name} must be") for name in ("temperature", "seed", "max_tokens")),
    ],
)
def test_bad_arguments_are_refused(prompts, options, cause):
    with pytest.raises(icl.UsageError, match=cause):
        icl.generate(build(), prompts, **options)


def test_a_model_that_does_not_predict_the_next_token_is_refused():
    for task in (icl.FunctionTask(), icl.ParityTask()):
        with pytest.raises(icl.UsageError, match="predicts the next one"):
            icl.generate(icl.Transformer(task.spec), [[1]])


def test_a_prediction_is_what_is_written_after_each_query_in_a_batch_of_mixed_lengths():
    model, batch = build(), TASK.batch("train", 0).select(slice(0, None, 8))
    for row, chosen in zip(batch.inputs.tolist(), icl.predict(model, batch).argmax(dim=-1).tolist(), strict=True):
        start, end = row.index(TASK.start), len(row) - row.count(TASK.padding)
        assert chosen[start:end] == plain_loop(model, row[: start + 1], end - start, None)


class Coin(nn.Module):
    """Right on the chain, and gives the right answer with odds of 3 to 2. A layer may be called `decoder`."""

    def __init__(self):
        super().__init__()
        self.decoder, self.solver = nn.Identity(), icl.ExactSolver().fit(TASK)

    def forward(self, batch):
        logits = self.solver(batch)
        logits[..., :2] = (20 + logits[..., :2] / 20 * torch.tensor(1.5).log()).where(
            (batch.inputs == TASK.equals)[..., None], logits[..., :2]
        )
        return logits


@pytest.mark.parametrize(("temperature", "p"), [(1, 0.6), (0.5, 9 / 13)])
def test_pass_at_k_and_the_majority_of_a_biased_coin(temperature, p):
    rows = icl.evaluate(TASK, {"coin": Coin()}, examples=1024, samples=3, temperature=temperature)
    expected = {f"pass@{k}": 1 - (1 - p) ** k for k in (1, 2, 3)} | {"majority": p**3 + 3 * p**2 * (1 - p)}
    assert {row.metric: row.value for row in rows} == pytest.approx(
        expected | {"exact_match": 1, "answer": 1}, abs=0.03
    )


@given(st.integers(2, 6).flatmap(lambda n: st.lists(st.tuples(*[st.integers(0, 2)] * n), min_size=3, max_size=3)))
def test_they_are_what_counting_all_subsets_of_the_samples_gives(by_example):
    task = icl.ProductsTask(group="C3", length=1, slots=1, format="next_token")
    batch = task.rows(torch.arange(3)[:, None])
    samples = (
        batch.targets.index_copy(1, torch.tensor([1]), answers[:, None]) for answers in torch.tensor(by_example).T
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "write_answers", lambda *_: [next(samples)])
        scores = sampling.sampled_scores(None, task, batch, len(by_example[0]), 1)
    for truth, answers in enumerate(by_example):
        for k in {1, 2, len(answers)}:
            counted = fmean(truth in subset for subset in combinations(answers, k))
            assert float(scores[f"pass@{k}"][truth]) == pytest.approx(counted)
        assert scores["majority"][truth] == (Counter(answers).most_common(1)[0][0] == truth)


def test_a_recipe_can_ask_for_samples_and_expect_their_metrics():
    recipe = {
        "data": icl.ParityTask(length=2, format="next_token"),
        "model": {"class_path": "Transformer", "init_args": {"layers": 1, "width": 8}},
        "trainer": {"max_steps": 1},
        "evaluate": {"standard": {"examples": 64, "samples": 4, "temperature": 2}},
        "expect": [{"metric": "pass@4", "x": 2, "at_least": 0}],
    }
    run = icl.fit(recipe)
    assert run.results == icl.evaluate(run.task, {"model": run.model}, examples=64, samples=4, temperature=2)
    assert run.verdicts[0].holds


@pytest.mark.parametrize(
    ("task", "options", "cause"),
    [
        (icl.ParityTask(), {"samples": 2}, "token by token"),
        (TASK, {"temperature": 0.5}, "Set samples too"),
        (TASK, {"samples": 2, "temperature": 0}, "above 0"),
        (TASK, {"samples": 10**6}, "samples must be"),
    ],
)
def test_sampling_that_cannot_act_is_refused(task, options, cause):
    with pytest.raises(icl.UsageError, match=cause):
        icl.evaluate(task, {"model": icl.Transformer(task.spec)}, **options)
