"""The training loops that the benchmark compares. They run on the CPU, unless they are given a device."""

import math
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from einops import rearrange
from lightning import Callback, LightningModule, Trainer
from race import AfterStep
from torch import Tensor, nn

from icl_lightning import FunctionTask, Predictor, Task, evaluate
from icl_lightning.config.read import parse_flags
from icl_lightning.core.hardware import has_fast_bfloat16
from icl_lightning.run import trainer as speed
from icl_lightning.run.fit import fit
from icl_lightning.run.recipe import load_recipe

BATCH_SIZE = 64
MATRIX_SIDE = 2048


def last_error(task: Task, predictor: Predictor) -> float:
    with torch.compiler.set_stance("force_eager"):
        return evaluate(task, {"model": predictor})[-1].value


class HuggingFaceGPT2(nn.Module):
    """The paper's model: `GPT2Model` without dropout, between a linear read-in and read-out."""

    def __init__(self, dims: int, points: int, layers: int, width: int, heads: int) -> None:
        from transformers import GPT2Config, GPT2Model

        super().__init__()
        dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        # The authors keep GPT-2's vocabulary of 50,257, which is never used and would only count against its memory.
        vocabulary = {"vocab_size": 1, "bos_token_id": 0, "eos_token_id": 0}
        sizes = {"n_positions": 2 * points, "n_embd": width, "n_layer": layers, "n_head": heads}
        self.gpt2 = GPT2Model(GPT2Config(**sizes, **dropout, **vocabulary, use_cache=False))
        self.read_in, self.read_out = nn.Linear(dims, width), nn.Linear(width, 1)

    def forward(self, xs: Tensor, ys: Tensor) -> Tensor:
        padded_ys = F.pad(ys, (0, xs.shape[-1] - 1))
        tokens = rearrange([xs, padded_ys], "kind prompt point dim -> prompt (point kind) dim")
        return self.read_out(self.gpt2(inputs_embeds=self.read_in(tokens)).last_hidden_state)[:, ::2]


def baseline(after_step: AfterStep, dims: int, size: tuple[int, int, int], device: str = "cpu") -> None:
    """The paper's recipe: float32, Adam at 1e-4, and a plain loop."""
    torch.manual_seed(0)
    task = FunctionTask(dims=dims, points=2 * dims + 1)
    model = HuggingFaceGPT2(dims, task.points, *size).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    while True:
        xs = torch.randn(BATCH_SIZE, task.points, dims)
        ys = xs @ torch.randn(BATCH_SIZE, dims, 1)
        optimizer.zero_grad()
        xs, ys = xs.to(device), ys.to(device)
        F.mse_loss(model(xs, ys), ys).backward()
        optimizer.step()
        after_step(lambda: last_error(task, lambda batch: model(batch.inputs[..., :-1], batch.targets)))


class Pace(Callback):
    """Hands control to the race after each step of a real `icl fit`."""

    after_step: ClassVar[AfterStep]

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        Pace.after_step(lambda: last_error(trainer.datamodule, pl_module))  # type: ignore[attr-defined]


def ours(after_step: AfterStep, recipe: str, flags: Sequence[str] = ()) -> None:
    """`icl fit`, with its data, logs, validation and checkpoints."""
    Pace.after_step = after_step
    speed.keep_freed_memory()
    with TemporaryDirectory() as folder:
        paced = ["--trainer.accelerator=cpu", "--trainer.callbacks=[contenders.Pace]"]
        fit(recipe, parse_flags([*flags, *paced]), out=Path(folder), allow=["contenders"])


def bare_loop(after_step: AfterStep, name: str) -> None:
    """A recipe's model, precision and optimiser, on batches made beforehand, with nothing else."""
    speed.keep_freed_memory()
    recipe = load_recipe(name)
    task = recipe.task()
    model = recipe.model(task.spec)
    batches = [task.batch("train", step) for step in range(recipe.max_steps)]
    optimizer, scheduler = model.build_optimizer(len(batches))
    clip, in_bfloat16 = recipe.config["trainer"]["gradient_clip_val"], has_fast_bfloat16(model.device)
    vars(optimizer)["orthogonalise_in_bfloat16"] = in_bfloat16
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=in_bfloat16):
            loss = model.training_loss(batch, step)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        scheduler.step()
        after_step(lambda: math.nan)


def matrix_products(after_step: AfterStep, dtype: torch.dtype) -> None:
    """Each step is one large product, as fast as torch goes."""
    left, right, out = torch.randn(3, MATRIX_SIDE, MATRIX_SIDE, dtype=dtype)
    while True:
        torch.mm(left, right.T, out=out)
        after_step(lambda: math.nan)
