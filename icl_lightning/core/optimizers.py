"""Optimisers, and the learning rate over a run, as settings that a recipe can name."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from inspect import unwrap
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from icl_lightning.config.describe import Recorded
from icl_lightning.core.hardware import gathered, shard_like
from icl_lightning.errors import UsageError, check_choice, check_range

Parameters = list[nn.Parameter]
Betas = tuple[float, float]

_BELOW_ONE = 1 - 1e-9
_DECAYS = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "none": lambda progress: 1.0,
}


class Optimizer(Recorded, ABC):
    """Settings for an optimiser."""

    @abstractmethod
    def build(self, matrices: Parameters, others: Parameters) -> torch.optim.Optimizer:
        """The optimiser for a model's hidden matrices and its other parameters, at the peak rate."""


class AdamW(Optimizer):
    """AdamW on every parameter. With no weight decay it is Adam.

    Args:
        lr: The peak learning rate.
        betas: Decay rates of the gradient's first and second moments.
        weight_decay: Decoupled decay of the hidden matrices.
    """

    def __init__(self, *, lr: float = 1e-3, betas: Betas = (0.9, 0.999), weight_decay: float = 0.0) -> None:
        _check_adam(lr, betas, weight_decay)
        self.lr, self.betas, self.weight_decay = lr, betas, weight_decay

    def build(self, matrices: Parameters, others: Parameters) -> torch.optim.Optimizer:
        groups = [{"params": matrices, "weight_decay": self.weight_decay}, {"params": others}]
        return MuonAdamW(groups, self.lr, self.betas)


class Muon(Optimizer):
    """Orthogonalised momentum on the hidden matrices, and Adam on the other parameters.

    Args:
        lr: The peak learning rate of the hidden matrices.
        momentum: Their Nesterov momentum.
        weight_decay: Their decoupled decay.
        adam_lr: The peak learning rate of the other parameters.
        betas: Adam's decay rates.
    """

    def __init__(
        self,
        *,
        lr: float = 0.01,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        adam_lr: float = 0.003,
        betas: Betas = (0.9, 0.99),
    ) -> None:
        _check_adam(lr, betas, weight_decay)
        self.lr, self.betas, self.weight_decay = lr, betas, weight_decay
        self.momentum = check_range("momentum", momentum, 0, _BELOW_ONE)
        self.adam_lr = check_range("adam_lr", adam_lr, 0)

    def build(self, matrices: Parameters, others: Parameters) -> torch.optim.Optimizer:
        muon = {"params": matrices, "lr": self.lr, "weight_decay": self.weight_decay, "muon_momentum": self.momentum}
        return MuonAdamW([muon, {"params": others}], self.adam_lr, self.betas)


def _check_adam(lr: float, betas: Betas, weight_decay: float) -> None:
    check_range("lr", lr, 0)
    check_range("weight_decay", weight_decay, 0)
    for beta in betas:
        check_range("betas", beta, 0, _BELOW_ONE)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of (matrix, row, column) towards 1, by five steps of Newton-Schulz."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class MuonAdamW(torch.optim.AdamW):
    """Fused AdamW, but Muon for the groups that have a `muon_momentum`.

    `torch.optim.Muon` takes one matrix at a time and always works in bfloat16, which some CPUs emulate.
    """

    def __init__(self, groups: list[Any], lr: float, betas: Betas) -> None:
        is_real = not any(parameter.is_complex() for group in groups for parameter in group["params"])
        super().__init__(groups, lr=lr, betas=betas, weight_decay=0.0, fused=is_real)  # The fused kernel needs that.
        # Leave unscaling to Lightning: Muon needs true gradients, and so does clipping.
        self._step_supports_amp_scaling = False
        self.orthogonalise_in_bfloat16 = False

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if "muon_momentum" in group:
                by_shape = defaultdict(list)
                for matrix in group["params"]:
                    if matrix.grad is not None:
                        by_shape[matrix.shape].append(matrix)
                for matrices in by_shape.values():
                    self._muon_step(matrices, group)
        with torch.no_grad():  # torch wraps each class's step in the user's hooks, which must not run twice.
            unwrap(torch.optim.AdamW.step)(self)
        return loss

    @torch.no_grad()
    def _muon_step(self, matrices: list[Any], group: dict[str, Any]) -> None:
        """Update matrices of one shape together, and take their gradients so that AdamW passes them over."""
        gradients = [matrix.grad for matrix in matrices]
        for matrix in matrices:
            matrix.grad = None
            if not self.state[matrix]:
                # AdamW's loader expects a step count in every parameter's state.
                self.state[matrix].update(momentum=torch.zeros_like(matrix), step=torch.zeros(()))
        momenta = [self.state[matrix]["momentum"] for matrix in matrices]
        torch._foreach_lerp_(momenta, gradients, 1 - group["muon_momentum"])
        torch._foreach_lerp_(gradients, momenta, group["muon_momentum"])  # torch 2.7 shards only the in-place form.
        directions = gathered(torch.stack(gradients))

        first = matrices[0]
        dtype = torch.bfloat16 if self.orthogonalise_in_bfloat16 else first.dtype
        whole = orthogonalise(directions.to(dtype)).to(first.dtype).contiguous()
        updates = [shard_like(first, update) for update in whole]

        rows, columns = first.shape
        if group["weight_decay"]:
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(matrices, updates, alpha=-group["lr"] * max(1, rows / columns) ** 0.5)


class RateSchedule(Recorded):
    """A linear warm-up, a plateau, and a decay that reaches zero when the run ends.

    Args:
        warmup_steps: Optimiser steps over which the rate rises to its peak.
        decay: The shape of the fall.
        decay_share: The last share of the run, over which the rate falls.
    """

    def __init__(
        self, *, warmup_steps: int = 50, decay: Literal["linear", "cosine", "none"] = "linear", decay_share: float = 1.0
    ) -> None:
        self.warmup_steps = check_range("warmup_steps", warmup_steps, 0)
        self.decay = check_choice("decay", decay, _DECAYS)
        self.decay_share = check_range("decay_share", decay_share, 1e-6, 1)
        if decay == "none" and decay_share != 1:
            raise UsageError("decay_share cannot act, since decay is none. Choose a decay, or leave decay_share at 1.")

    def factor(self, step: int, max_steps: int) -> float:
        """The share of the peak rate that step `0 .. max_steps - 1` uses."""
        progress = max(0.0, 1 - (max_steps - step) / (max_steps * self.decay_share))
        return min((step + 1) / max(self.warmup_steps, 1), _DECAYS[self.decay](min(progress, 1.0)))


class Scheduler(LRScheduler):
    """Sets each group's rate to `rate(peak, step)`, from `step` on.

    On a resume, the settings that the optimiser was built with win over the stored ones. If the rate would then more
    than double, as when a finished run is extended, it warms up again.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, rate: Callable[[float, int], float], step: int = 0) -> None:
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
        self.settings = [{key: group[key] for key in group if key != "params"} for group in optimizer.param_groups]
        self.rate, self.warms_from = rate, 0
        super().__init__(optimizer, last_epoch=step - 1)

    def get_lr(self) -> list[Any]:
        peaks = (group.setdefault("initial_lr", group["lr"]) for group in self.optimizer.param_groups)
        # Early steps have the warm-up's rates, and later ones no higher rates than earlier ones.
        return [min(self.rate(peak, self.last_epoch - start) for start in (0, self.warms_from)) for peak in peaks]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "warms_from": self.warms_from}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch, self.warms_from = state_dict["last_epoch"], state_dict.get("warms_from", 0)
        groups = self.optimizer.param_groups
        stored_rate = groups[0]["lr"]
        for group, settings in zip(groups, self.settings, strict=False):
            group.update(settings)
        if self.get_lr()[0] > 2 * stored_rate:
            self.warms_from = self.last_epoch
        for group, rate in zip(groups, self.get_lr(), strict=True):
            group["lr"] = rate
