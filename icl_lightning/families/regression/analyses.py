"""What does a regression model compute? Each public function here is a command of `icl analyze`.

With its examples fixed, a model that does least squares predicts `(X^+ y).x`, where `X^+ y` is the true weights,
projected on the span of those examples. A distance is the mean squared difference between two predictors, in the units
of the task's error.
"""

from collections.abc import Callable, Iterable, Mapping

import torch
import torch.nn.functional as F
from einops import einsum
from torch import Tensor

import icl_lightning as icl
from icl_lightning.families.regression.linear_solvers import IterativeSolver, prefix_moments
from icl_lightning.families.regression.solvers import unpack

CANDIDATES: dict[str, icl.Predictor] = {
    "least_squares": icl.LeastSquares(),
    **{f"ridge_{penalty}": icl.Ridge(penalty) for penalty in (0.01, 0.1, 1, 10)},
    **{f"gradient_descent_{steps}": icl.GradientDescent(steps) for steps in (4, 32, 256)},
    **{f"newton_{steps}": icl.NewtonIteration(steps) for steps in (4, 8, 16)},
    "lasso": icl.Lasso(),
    "averaging": icl.Averaging(),
    "nearest_neighbours": icl.NearestNeighbours(),
}
_ITERATIONS: dict[str, tuple[IterativeSolver, list[int]]] = {
    "gradient_descent": (icl.GradientDescent(), sorted({round(2 ** (power / 2)) for power in range(41)})),
    "newton": (icl.NewtonIteration(), list(range(1, 41))),
}
_RANKED_SHIFTS = ("skewed", "noise", "inputs_twice")
_RAY_PROMPTS = 3


def _regression(task: icl.Task) -> icl.FunctionTask:
    if not isinstance(task, icl.FunctionTask) or task.functions.classifies or task.queries or task.points < 2:
        raise icl.UsageError(
            "This analysis needs a FunctionTask with real labels, 2 points or more and no query shift."
        )
    return task


@torch.enable_grad()
def gradient(run: icl.Run, *, examples: int = 256) -> icl.Report:
    """How well the prediction's gradient in the query lines up with the least-squares weights, and the true ones.

    Args:
        examples: Unseen prompts to average over.
    """
    setup = run.setup()
    task, cosines = _regression(setup.task), icl.Means()
    for batch in setup.batches(examples):
        inputs = batch.inputs.clone().requires_grad_()
        predictions = task.spec.point(icl.patch(setup.model, batch._replace(inputs=inputs), {}))
        if not predictions.requires_grad:
            raise icl.UsageError("This model's predictions have no gradient in its inputs, as when it reads text.")
        for seen in range(1, task.points):
            (slope,) = torch.autograd.grad(predictions[:, seen].sum(), inputs, retain_graph=True)
            xs, ys = batch.inputs[:, :seen, :-1].double(), batch.targets[:, :seen].double()
            # The tolerance is for points from a subspace, which rounding to float32 has moved out of it.
            directions = {"alignment": (torch.linalg.pinv(xs, rtol=1e-6) @ ys).squeeze(-1).float()}
            if type(task.functions) in (icl.LinearFunctions, icl.SparseLinearFunctions) and batch.latents is not None:
                directions["true_alignment"] = batch.latents
            for metric, direction in directions.items():
                cosine = F.cosine_similarity(slope[:, seen, :-1], direction)
                cosines.add("gradient", "model", metric, cosine[batch.scored[:, seen]], seen, proportion=False)
    return icl.Report(icl.Rows(cosines.rows(), icl.Count(examples)))


def ray(run: icl.Run) -> icl.Report:
    """The prediction as the query moves along a line, beside least squares and the true function.

    The line has a random direction, and goes out to three times the norm in training. It is drawn for three prompts,
    after d/2, d and 2d examples.
    """
    setup = run.setup()
    task = _regression(setup.task)
    prompts = next(setup.batches(_RAY_PROMPTS))
    assert prompts.latents is not None
    directions = F.normalize(torch.randn(_RAY_PROMPTS, task.dims, generator=icl.generator(task.eval_seed)), dim=-1)
    reach = round(3 * task.dims**0.5)
    scales = torch.arange(-reach, reach + 1)
    rays = einsum(scales.float(), directions, "scale, prompt dim -> prompt scale dim")
    truth = task.weight_scale * task.functions.apply(prompts.latents, rays)

    rows = []
    predictors: dict[str, icl.Predictor] = {"model": setup.model, "least_squares": icl.LeastSquares()}
    for prompt in range(_RAY_PROMPTS):
        for seen in sorted({min(max(1, task.dims * halves // 2), task.points - 1) for halves in (1, 2, 4)}):
            batch = prompts.select(torch.full_like(scales, prompt))
            batch.inputs[:, seen, :-1] = rays[prompt]
            lines = {name: task.spec.point(icl.predict(each, batch))[:, seen, 0] for name, each in predictors.items()}
            for name, line in {**lines, "true_function": truth[prompt]}.items():
                evaluation = f"prompt {prompt + 1} after {seen} examples"
                points = zip(scales.tolist(), line.tolist(), strict=True)
                rows += [icl.Row(evaluation, name, "prediction", x, value) for x, value in points]
    return icl.Report(icl.Rows(rows, icl.Count(1)), axis="distance along the ray")


def algorithm(run: icl.Run, *, examples: int = 512) -> icl.Report:
    """Rank solvers by their distance from the model, and match its layers to gradient and Newton steps.

    Args:
        examples: Unseen prompts to average over.
    """
    setup = run.setup()
    task, own = _regression(setup.task), run.recipe["evaluate"][setup.name]["data"]
    tasks = {"standard": task, **{name: _regression(run.build_task(own, task.shifts[name])) for name in _RANKED_SHIFTS}}
    solvers: dict[str, icl.Predictor] = {**CANDIDATES, **setup.solvers}
    rows = []
    for name, shifted in tasks.items():
        rows += _rank_solvers(setup.model, shifted, shifted.held_out(setup.split, examples), solvers, name)
    if isinstance(setup.model, icl.Transformer):
        rows += _match_layers(setup.model, task, setup.batches(examples), examples)
    return icl.Report(icl.Rows(rows, icl.Count(examples)), axis="layer")


def _rank_solvers(
    model: icl.Predictor,
    task: icl.FunctionTask,
    batches: Iterable[icl.Batch],
    solvers: Mapping[str, icl.Predictor],
    evaluation: str,
) -> list[icl.Row]:
    """Each solver's distance from the model, the nearest first."""
    distances = icl.Means()
    for batch in batches:
        predictions = task.spec.point(icl.predict(model, batch))
        for name, solver in solvers.items():
            distance = _distance(task.spec.point(icl.predict(solver, batch)), predictions, batch, task)
            distances.add(evaluation, name, "distance", distance, proportion=False)
    return sorted(distances.rows(), key=lambda row: row.value)


def _match_layers(
    model: icl.Transformer, task: icl.FunctionTask, batches: Iterable[icl.Batch], examples: int
) -> list[icl.Row]:
    """For each layer: a linear probe's error, and the number of steps of each iteration that it is nearest to.

    The probes are fitted to the labels of validation prompts, and everything is measured on test prompts.
    """
    probes, errors = _fit_probes(model, task, examples), icl.Means()
    distances = {name: torch.zeros(len(probes), len(steps)) for name, (_, steps) in _ITERATIONS.items()}
    for batch in batches:
        guesses = [probe(states).float() for probe, states in zip(probes, _layer_states(model, batch), strict=True)]
        iterates = {name: _iterates(solver, steps, batch) for name, (solver, steps) in _ITERATIONS.items()}
        for layer, guess in enumerate(guesses):
            errors.add("layers", "probe", "error", _distance(guess, batch.targets, batch, task), layer + 1)
            for name, each in iterates.items():
                distances[name][layer] += _distance(guess, each, batch, task).sum(dim=0) / examples

    rows = errors.rows()
    for name, (_, steps) in _ITERATIONS.items():
        for layer, (distance, index) in enumerate(zip(*distances[name].min(dim=-1), strict=True), start=1):
            for metric, value in (("steps", float(steps[index])), ("gap", float(distance))):
                rows.append(icl.Row("layers", name, metric, layer, value))
    return rows


def _distance(first: Tensor, second: Tensor, batch: icl.Batch, task: icl.FunctionTask) -> Tensor:
    """From (prompt, point, column) to the mean over the scored points (prompt, column)."""
    scored = batch.scored.unsqueeze(-1)
    return (first - second).where(scored, 0).square().sum(dim=1) / scored.sum(dim=1) / task.label_mean_square


def _iterates(solver: IterativeSolver, steps: list[int], batch: icl.Batch) -> Tensor:
    xs, ys, queries = unpack(batch)
    prefixes = prefix_moments(xs, ys, range(ys.shape[1]))
    by_prefix = [(solver.iterates(moments, steps) * queries[:, seen, None]).sum(dim=-1) for seen, moments in prefixes]
    return F.pad(torch.stack(by_prefix, dim=1).float(), (0, 0, 1, 0))


def _fit_probes(model: icl.Transformer, task: icl.FunctionTask, examples: int) -> list[Callable[[Tensor], Tensor]]:
    batches = list(task.held_out("validation", examples))
    states = torch.cat([_layer_states(model, batch)[:, batch.scored] for batch in batches], dim=1)
    labels = torch.cat([batch.targets[batch.scored] for batch in batches])
    return [icl.fit_probe(layer, labels, penalty=1e-9) for layer in states]


def _layer_states(model: icl.Transformer, batch: icl.Batch) -> Tensor:
    """(layer, prompt, point, feature): the state after each pass through a block."""
    return torch.stack(list(icl.capture(model, batch, "*.state").values()))[:, :, :: model.read_in.stride].cpu()
