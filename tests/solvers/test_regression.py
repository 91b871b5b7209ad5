import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsRegressor

from icl_lightning import Averaging, FunctionTask, LeastSquares, NearestNeighbours, check_no_leak, evaluate

SOLVERS = [LeastSquares(), Averaging(), NearestNeighbours()]


def by_prefix(xs, ys, fit):
    """The slow way: one fit for each prompt and prefix."""
    return [
        [fit(x[:k], y[:k], x[k]) if k else 0 for k in range(len(x))]
        for x, y in zip(xs.numpy(), ys.numpy(), strict=True)
    ]


def random_prompts(seed, points, dims):
    rng = torch.Generator().manual_seed(seed)
    return torch.randn(3, points, dims, generator=rng).double(), torch.randn(3, points, generator=rng).double()


@given(st.integers(0, 1000), st.integers(1, 14), st.integers(1, 6), st.sampled_from([1e-6, 1.0, 1e6]))
def test_least_squares_equals_an_svd_solve_on_noisy_labels_at_any_scale(seed, points, dims, scale):
    xs, ys = random_prompts(seed, points, dims)
    expected = by_prefix(xs, ys, lambda x, y, query: query @ np.linalg.lstsq(x, y)[0])
    np.testing.assert_allclose(LeastSquares().predict(scale * xs, ys), expected, rtol=5e-3, atol=5e-3)


def test_least_squares_survives_zero_and_repeated_points():
    xs = torch.tensor([[[0.0, 0], [1, 2], [1, 2], [0, 0], [2, 4]]])
    predictions = LeastSquares().predict(xs, xs @ torch.tensor([1.0, 1]))
    assert predictions.tolist() == [pytest.approx([0, 0, 3, 0, 6], abs=1e-4)]


@given(st.integers(0, 1000), st.integers(1, 8), st.integers(1, 5))
def test_nearest_neighbours_agree_with_scikit_learn(seed, points, neighbours):
    def fit(x, y, query):
        return KNeighborsRegressor(min(neighbours, len(x))).fit(x, y).predict([query])[0]

    xs, ys = random_prompts(seed, points, dims=3)
    np.testing.assert_allclose(NearestNeighbours(neighbours).predict(xs, ys), by_prefix(xs, ys, fit), atol=1e-12)


@pytest.mark.parametrize(
    ("solver", "risk"), [(LeastSquares(), lambda k: max(5 - k, 0) / 5), (Averaging(), lambda k: 6 / k if k else 1)]
)
def test_solvers_meet_their_closed_form_risks(solver, risk):
    for row in evaluate(FunctionTask(dims=5, points=11), {"solver": solver}, examples=20_000):
        assert row.value == pytest.approx(risk(row.x), abs=1.25 * (row.high - row.low) + 1e-6)  # 4 standard errors.


@pytest.mark.parametrize("solver", SOLVERS)
def test_no_solver_looks_ahead_and_each_starts_from_zero(solver):
    task = FunctionTask()
    check_no_leak(solver, task)
    assert not solver(task.batch("test", 0))[:, 0].any()
