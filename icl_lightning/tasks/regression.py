"""In-context learning of function classes (Garg et al., 2022).

Position k holds a new point and the label of the point before, so it has seen k labelled examples:

    k        0         1           2
    inputs   x_1, 0    x_2, y_1    x_3, y_2
    targets  y_1       y_2         y_3
"""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor

from icl_lightning.contracts import Batch, Spec
from icl_lightning.errors import check_range
from icl_lightning.tasks.base import Score, Task
from icl_lightning.tasks.functions import FunctionClass, LinearFunctions

MAX_DIMS = 1024
MAX_POINTS = 4096


class FunctionTask(Task):
    """Predict f(x) from examples of a function that is new in every prompt.

    Args:
        dims: The dimension d of the inputs.
        points: Points in a prompt. The last one is predicted from `points - 1` examples.
        functions: The class that f is drawn from.
        score_from: Score only predictions that have seen at least this many examples.
    """

    axis = "in-context examples"

    def __init__(
        self,
        *,
        dims: int = 5,
        points: int = 11,
        functions: FunctionClass = LinearFunctions(),
        score_from: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_range("dims", dims, 1, MAX_DIMS)
        check_range("points", points, 1, MAX_POINTS)
        check_range("score_from", score_from, 0, points - 1)
        self.dims, self.points, self.functions, self.score_from = dims, points, functions, score_from

    @property
    def spec(self) -> Spec:
        return Spec(
            inputs="vectors",
            input_size=self.dims + 1,
            label_size=1,
            output_size=1,
            loss="squared_error",
            max_length=self.points,
        )

    @property
    def difficulty(self) -> dict[str, int]:
        return {"dims": self.dims, "points": self.points}

    def sample(self, count: int, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        dims, points = stage["dims"], stage["points"]
        check_range("The curriculum's points", points, self.score_from + 1)
        xs = torch.randn(count, points, dims, generator=rng, device=rng.device)
        ys = rearrange(self.functions.labels(xs, rng), "prompt point -> prompt point 1")
        previous_ys = F.pad(ys, (0, 0, 1, -1))
        inputs = torch.cat([F.pad(xs, (0, self.dims - dims)), previous_ys], dim=-1)
        scored = torch.arange(points, device=rng.device) >= self.score_from
        return Batch(inputs, ys, repeat(scored, "point -> prompt point", prompt=count))

    def score(self, predictions: Tensor, batch: Batch) -> dict[str, Score]:
        squared_errors, examples_seen = super().score(predictions, batch)["error"]
        return {"error": Score(squared_errors / self.functions.mean_square(self.dims), examples_seen)}
