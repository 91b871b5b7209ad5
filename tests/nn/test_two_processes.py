"""Every option of a looped model, under DDP and sharded, on two real processes."""

import inspect
import sys

import pytest
import torch
from helpers import ONE_THREAD, ROOT, finish, free_port, start
from looped_cases import CASES, COMPILED, STEPS, first_model, task, train

from icl_lightning import LoopedModel


def test_the_cases_use_every_option_and_give_the_ranks_different_loop_counts():
    options = inspect.signature(LoopedModel.__init__).parameters.values()
    assert {each.name for each in options if each.kind == each.KEYWORD_ONLY} <= set().union(*CASES.values())
    loops = [task().batch("train", step).loops for step in range(STEPS)]
    shortest = [sorted([int(each[1]), int(each[::2].min())]) for each in loops]
    assert any(fewer <= 3 < more for fewer, more in shortest)


@pytest.mark.slow
@pytest.mark.parametrize(("how", "names"), [("plain", CASES), ("compiled", COMPILED)], ids=["plain", "compiled"])
def test_two_processes_train_looped_models_as_one_does(how, names):
    meeting = {**ONE_THREAD, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    script = ROOT / "tests/looped_cases.py"
    ranks = [start(script, how, program=sys.executable, env={**meeting, "LOCAL_RANK": rank}) for rank in "01"]
    alone = {name: train(name) for name in names}
    for rank in ranks:
        finish(rank)
    results = torch.load("results.pt")
    assert len(results) == 2 * len(names)
    for case, (weights, loss) in results.items():
        expected, expected_loss = alone[case[0]]
        torch.testing.assert_close({case: weights}, {case: expected}, atol=2e-6, rtol=0)
        assert loss == pytest.approx(expected_loss, abs=1e-5), case
        assert (weights["read_out.weight"] - first_model(case[0]).read_out.weight).abs().max() > 2e-4, case
