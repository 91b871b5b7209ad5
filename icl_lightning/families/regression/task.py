"""In-context learning of function classes (Garg et al., 2022).

Position k holds a new point and the label of the point before, so it has seen k labelled examples:

    k        0         1           2
    inputs   x_1, 0    x_2, y_1    x_3, y_2
    targets  y_1       y_2         y_3
"""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor

from icl_lightning import Batch, Loss, Score, Spec, Task, UsageError, check_range, generator
from icl_lightning.families.regression.functions import FunctionClass, LinearFunctions
from icl_lightning.families.regression.inputs import GaussianInputs, InputDistribution, QueryShift

MAX_DIMS = 1024
MAX_POINTS = 4096
MAX_POOL_NUMBERS = 2**30
_POOL_KEYS = {"functions": 3, "prompts": 4}  # Past those of the splits.
_SCALES = {"third": 1 / 3, "half": 1 / 2, "twice": 2, "thrice": 3}
_WRITTEN_ZERO, _WRITTEN_UNIT, _WRITTEN = 50, 10, range(10, 91)  # As text, every number has two digits.
_SIGNS = [" no", " yes"]


class FunctionTask(Task):
    """Predict f(x) from examples of a function that is new in every prompt.

    Args:
        dims: The dimension d of the inputs.
        points: Points in a prompt. The last one is predicted from `points - 1` examples.
        functions: The class that f is drawn from.
        inputs: The distribution of the points.
        queries: A shift between the examples and the point that is predicted.
        noise: The standard deviation of Gaussian noise on every label, the targets included.
        input_scale: Multiplies the points. Errors are divided by its square, which suits functions of degree one.
        weight_scale: Multiplies f. Errors are divided by its square.
        function_pool: Train on only so many functions. Validation and test always draw new ones.
        prompt_pool: Train on only so many prompts.
        score_from: Score only predictions that have seen at least this many examples.
        score_every: From there on, score only every so many. Slow solvers fit only what is scored.
        loss: What training minimises on real-valued functions. The metric `error` is always the squared error.
    """

    axis = "in-context examples"

    def __init__(
        self,
        *,
        dims: int = 5,
        points: int = 11,
        functions: FunctionClass = LinearFunctions(),
        inputs: InputDistribution = GaussianInputs(),
        queries: QueryShift | None = None,
        noise: float = 0.0,
        input_scale: float = 1.0,
        weight_scale: float = 1.0,
        function_pool: int | None = None,
        prompt_pool: int | None = None,
        score_from: int = 0,
        score_every: int = 1,
        loss: Literal["squared_error", "absolute_error"] | Loss = "squared_error",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_range("dims", dims, 1, MAX_DIMS)
        check_range("points", points, 1, MAX_POINTS)
        check_range("noise", noise, 0, 1e6)
        check_range("input_scale", input_scale, 1e-6, 1e6)
        check_range("weight_scale", weight_scale, 1e-6, 1e6)
        check_range("score_from", score_from, 0, points - 1)
        check_range("score_every", score_every, 1, MAX_POINTS)
        if functions.classifies and (noise or weight_scale != 1 or loss != "squared_error"):
            raise UsageError("noise, weight_scale and loss need real-valued functions, but these are classifiers.")
        parameters = functions.draw(1, dims, generator(0)).shape[1]
        if function_pool is not None:
            check_range("function_pool", function_pool, 1, MAX_POOL_NUMBERS // parameters)
        if prompt_pool is not None:
            check_range("prompt_pool", prompt_pool, 1, MAX_POOL_NUMBERS // (parameters + points * (dims + 1)))
        self.dims, self.points, self.functions, self.inputs, self.queries = dims, points, functions, inputs, queries
        self.noise, self.input_scale, self.weight_scale = noise, input_scale, weight_scale
        self.function_pool, self.prompt_pool = function_pool, prompt_pool
        self.has_pool = bool(function_pool or prompt_pool)
        self.score_from, self.score_every, self.loss = score_from, score_every, loss
        self._pools: dict[tuple[str, int, torch.device], tuple[Tensor, ...]] = {}

    @property
    def spec(self) -> Spec:
        return Spec(
            inputs="vectors",
            input_size=self.dims + 1,
            label_size=1,
            output_size=2 if self.functions.classifies else getattr(self.loss, "outputs", 1),
            loss="cross_entropy" if self.functions.classifies else self.loss,
            max_length=self.points,
        )

    @property
    def difficulty(self) -> dict[str, int]:
        return {"dims": self.dims, "points": self.points}

    @property
    def shifts(self) -> dict[str, dict[str, Any]]:
        shifts: dict[str, dict[str, Any]] = {
            "skewed": {"inputs": "SkewedInputs"},
            "subspace": {"inputs": "SubspaceInputs"},
            "noise": {"noise": (self.functions.mean_square(self.dims) / 20) ** 0.5},
            **{f"inputs_{name}": {"input_scale": scale} for name, scale in _SCALES.items()},
            **{f"weights_{name}": {"weight_scale": scale} for name, scale in _SCALES.items()},
            "orthant": {"queries": "OrthantExamples"},
            "orthogonal_query": {"queries": "OrthogonalQueries"},
            "repeated_query": {"queries": "RepeatedQueries"},
        }
        unfit = {"noise", "weight_scale"} if self.functions.classifies else set()
        return {name: changes for name, changes in shifts.items() if not unfit & changes.keys()}

    def sample(self, count: int, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        xs = self.inputs.sample(count, stage["points"], stage["dims"], rng)
        return self._prompts(self.functions.draw(count, stage["dims"], rng), xs, rng)

    def score(self, predictions: Tensor, batch: Batch) -> dict[str, Score]:
        scores = super().score(predictions, batch)
        if error := scores.get("error"):
            scores["error"] = error._replace(values=error.values / self.label_mean_square)
        return scores

    @property
    def label_mean_square(self) -> float:
        """What errors are divided by."""
        return self.functions.mean_square(self.dims) * (self.input_scale * self.weight_scale) ** 2

    def as_text(self, inputs: Tensor) -> list[str]:
        """Lines of `61 45 52 = 38`. A number z standard deviations from 0 is written as 50 + 10 z, from 10 to 90."""

        def written(deviations: Tensor) -> Any:
            return (_WRITTEN_ZERO + _WRITTEN_UNIT * deviations).round().clamp(_WRITTEN[0], _WRITTEN[-1]).long().tolist()

        points, ys = written(inputs[:, :-1] / self.input_scale), inputs[1:, -1]
        if self.functions.classifies:
            labels = [f"{_SIGNS[y > 0]}\n" for y in ys.tolist()]
        else:
            labels = [f" {y}\n" for y in written(ys / self._label_deviation)]
        return [f"{label} {' '.join(map(str, point))} =" for label, point in zip(["", *labels], points, strict=True)]

    def answer_texts(self) -> list[str] | dict[str, float]:
        step = self._label_deviation / _WRITTEN_UNIT
        return _SIGNS if self.functions.classifies else {f" {y}": (y - _WRITTEN_ZERO) * step for y in _WRITTEN}

    @property
    def _label_deviation(self) -> float:
        return (self.label_mean_square + self.noise**2) ** 0.5

    def pooled_functions(self, device: torch.device | str = "cpu") -> Tensor:
        """The functions (function, parameter) that training draws from, which depend on the seed alone."""
        return self._pool("functions", torch.device(device))[0]

    def sample_training(self, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        check_range("The curriculum's points", stage["points"], self.score_from + 1)
        return super().sample_training(rng, stage)

    def sample_pool(self, count: int, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        points, dims = stage["points"], stage["dims"]
        if not (size := self.prompt_pool or self.function_pool):
            raise UsageError("The task has no pool. Set function_pool or prompt_pool.")
        chosen = torch.randint(size, (count,), generator=rng, device=rng.device)
        if self.prompt_pool:
            functions, xs, noise = (part[chosen] for part in self._pool("prompts", rng.device))
            xs, noise = xs[:, :points, :dims], noise[:, :points]
        else:
            functions, noise = self.pooled_functions(rng.device)[chosen], None
            xs = self.inputs.sample(count, points, dims, rng)
        # Pooled functions take all d coordinates, so a curriculum's inactive ones are zeros.
        return self._prompts(functions, F.pad(xs, (0, self.dims - dims)), rng, noise)

    def _pool(self, kind: str, device: torch.device) -> tuple[Tensor, ...]:
        key = kind, self.seed, device
        if key not in self._pools:
            with torch.device("cpu"):  # Drawn there, so that every device has the same pool.
                self._pools[key] = tuple(part.to(device) for part in self._draw_pool(kind))
        return self._pools[key]

    def _draw_pool(self, kind: str) -> tuple[Tensor, ...]:
        rng = generator(self.seed, _POOL_KEYS[kind], 0)
        size = self.function_pool if kind == "functions" else self.prompt_pool
        if size is None:
            raise UsageError(f"The task has no pool of {kind}. Set {kind.removesuffix('s')}_pool.")
        if kind == "functions":
            return (self.functions.draw(size, self.dims, rng),)
        if self.function_pool:
            functions = self.pooled_functions()[torch.arange(size) % self.function_pool]
        else:
            functions = self.functions.draw(size, self.dims, rng)
        xs = self.inputs.sample(size, self.points, self.dims, rng)
        return functions, xs, torch.randn(size, self.points, generator=rng)

    def _prompts(self, functions: Tensor, xs: Tensor, rng: torch.Generator, noise: Tensor | None = None) -> Batch:
        count, points, dims = xs.shape

        def labels(xs: Tensor, noise: Tensor | None = None) -> Tensor:
            ys = self.weight_scale * self.functions.apply(functions, xs)
            if self.noise:
                ys += self.noise * (torch.randn(ys.shape, generator=rng, device=rng.device) if noise is None else noise)
            return rearrange(ys, "prompt point -> prompt point 1")

        def with_previous_labels(xs: Tensor) -> Tensor:
            return torch.cat([F.pad(xs, (0, self.dims - dims)), F.pad(ys, (0, 0, 1, -1))], dim=-1)

        seen = torch.arange(points, device=rng.device)
        scored = (seen >= self.score_from) & ((seen - self.score_from) % self.score_every == 0)
        xs, queries = self.input_scale * xs, None
        if self.queries:
            xs, queries = self.queries.sample(xs, rng)
            scored &= self.queries.exists(seen, dims)
        ys = labels(xs, noise)
        targets = ys if queries is None else labels(queries)
        return Batch(
            inputs=with_previous_labels(xs),
            targets=(targets.squeeze(-1) > 0).long() if self.functions.classifies else targets,
            scored=repeat(scored, "point -> prompt point", prompt=count),
            queries=None if queries is None else with_previous_labels(queries),
            latents=functions,
        )
