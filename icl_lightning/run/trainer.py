"""From a recipe's `trainer` keys to a `lightning.Trainer`, and the fast path: precision, compilation, the allocator."""

import ctypes
import platform
import sys
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.loggers import Logger
from lightning.pytorch import callbacks
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, Precision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn

from icl_lightning.config.merge import Config, as_list
from icl_lightning.core.contracts import Batch
from icl_lightning.core.hardware import default_accelerator, has_fast_bfloat16, unusable_gpu
from icl_lightning.core.stream import callbacks_of, check_epochs, check_trainer, refuse_callbacks
from icl_lightning.core.task import Task
from icl_lightning.errors import UsageError, blaming, check_range, root_cause
from icl_lightning.run.ranks import check_launch, is_lone_slurm_task
from icl_lightning.run.recipe import Recipe

# Compiling takes about half a minute, and saves roughly a third of each step.
_CPU_FLOPS_THAT_REPAY = 5e12
_GPU_STEPS_THAT_REPAY = 5000
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.
_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed", "64-true")
_DEFAULTS = {
    "devices": 1,
    "num_sanity_val_steps": 0,  # The dry run has done that.
    "check_val_every_n_epoch": None,
    "min_epochs": 0,  # Beside min_steps, Lightning would make it 1, which is the whole run.
    "enable_model_summary": False,
    "enable_autolog_hparams": False,
}
_LOWEST = {"accumulate_grad_batches": 1, "gradient_clip_val": 0, "log_every_n_steps": 1}
_REFUSED_KEYS = {
    "fast_dev_run": "Every run starts with a dry run. For a short one, lower trainer.max_steps.",
    "barebones": "For less logging, set trainer.logger and trainer.enable_progress_bar to false.",
    "check_val_every_n_epoch": "A run counts steps. Set trainer.val_check_interval.",
    "limit_test_batches": "Set evaluate.standard.examples.",
    "limit_predict_batches": "Set evaluate.standard.examples.",
    "inference_mode": "Lightning applies it only outside training.",
    "use_distributed_sampler": "Each rank takes its own part of every batch.",
    "enable_autolog_hparams": "Every logger gets the recipe's settings.",
    "model_registry": "A run's checkpoints stay in its folder.",
}
_REFUSED_CALLBACKS = {
    callbacks.LearningRateFinder: "The run would not have its recipe's rate. Sweep model.optimizer.lr.",
    callbacks.BatchSizeFinder: "The run would not have its recipe's batch size. Set data.batch_size.",
    callbacks.ModelPruning: "Checkpoints would not keep its masks. Prune a trained model under your own Trainer.",
    callbacks.BaseFinetuning: "It acts between epochs, and a run has none. Start a second run with --init_from.",
    callbacks.BasePredictionWriter: "Training makes no predictions. Use icl export predictions.",
    callbacks.OnExceptionCheckpoint: "Lightning would resume from its file, and not the run's. Set checkpoints.every.",
}


def build_trainer(recipe: Recipe, root: Path | None = None) -> Trainer:
    """The recipe's trainer, with only the recipe's callbacks and loggers. Building it starts and writes nothing."""
    given = recipe.trainer_arguments()
    _check_keys(given)
    has_bar = bool(_given(given, "callbacks", callbacks.ProgressBar))  # Without one of the user's, `fit` adds its own.
    arguments = {
        **_DEFAULTS,
        "default_root_dir": root,  # Under SLURM, Lightning resumes from whatever it finds there.
        "enable_checkpointing": bool(_given(given, "callbacks", callbacks.Checkpoint)),
        **given,
        "max_steps": recipe.max_steps,
        "max_epochs": None,
        "val_check_interval": _validation_interval(given, recipe.max_steps),
        "callbacks": _given(given, "callbacks"),  # A copy, since Lightning adds to the list.
        "logger": _given(given, "logger", Logger) or False,
        "enable_progress_bar": has_bar and given.get("enable_progress_bar", True),
    }
    with blaming("trainer", Exception):
        trainer = Trainer(**arguments | _hardware(arguments))
    with blaming("trainer.callbacks"):
        refuse_callbacks(trainer, _REFUSED_CALLBACKS, "cannot act in icl fit")
    has_epochs = given.get("max_epochs", -1) > 0
    check_trainer(trainer, has_epochs)
    if has_epochs:
        check_epochs(recipe.model(recipe.task().spec))
    _check_supported(trainer)
    check_launch(trainer)
    return trainer


def _given(arguments: Config, key: str, kind: Any = object) -> list[Any]:
    """The objects of a kind under a key that takes one object or several."""
    return [item for item in as_list(arguments.get(key)) if isinstance(item, kind)]


def _check_keys(given: Config) -> None:
    """Refuse what `fit` would overwrite or ignore."""
    refused = dict(_REFUSED_KEYS)
    if given.get("enable_checkpointing") is False:
        refused["enable_checkpointing"] = "A run is evaluated from its checkpoint. To save less, set checkpoints.every."
    if _given(given, "callbacks", callbacks.Timer):
        refused["max_time"] = "Lightning ignores it beside a Timer. Give one of the two."
    if _given(given, "plugins", CheckpointIO) and not _given(given, "callbacks", callbacks.Checkpoint):
        refused["plugins"] = "A CheckpointIO serves only a ModelCheckpoint of yours. The run writes its own files."
    for key, value in given.items():
        if key in refused:
            raise UsageError(f"trainer.{key} cannot act in icl fit. {refused[key]}")
        if key in _LOWEST:
            check_range(f"trainer.{key}", value, _LOWEST[key])


def _validation_interval(given: Config, steps: int) -> int:
    """In parts of a batch, which are what Lightning counts."""
    # Twenty points make a curve. But these callbacks count validations, so more of them would change the run.
    is_counted = _given(given, "callbacks", callbacks.EarlyStopping | callbacks.Checkpoint)
    usual = 500 if is_counted else max(10, steps // 20)
    interval = given.get("val_check_interval", min(usual, 500, steps))
    if not isinstance(interval, int) or interval < 1:
        raise UsageError(f"trainer.val_check_interval must be a number of optimiser steps, but is {interval}.")
    return interval * given.get("accumulate_grad_batches", 1)


def _hardware(arguments: Config) -> Config:
    """The accelerator, the precision, the strategy and the cluster, where ours differ from Lightning's choices."""
    accelerator, strategy = arguments.get("accelerator", "auto"), arguments.get("strategy")
    chosen = {"accelerator": default_accelerator() if accelerator == "auto" else accelerator}
    on_gpu = chosen["accelerator"] in ("cuda", "gpu")
    if on_gpu and (problem := unusable_gpu()):
        raise UsageError(problem)
    if "precision" not in arguments and not _given(arguments, "plugins", Precision):
        device = torch.device("cuda" if on_gpu and torch.cuda.is_available() else "cpu")
        chosen["precision"] = "bf16-mixed" if has_fast_bfloat16(device) else "32-true"
    if strategy == "fsdp":
        from icl_lightning.run.sharding import ShardedStrategy  # Slow to import.

        kind: Any = CUDAAccelerator if on_gpu else CPUAccelerator
        devices = kind.auto_device_count() if arguments["devices"] == "auto" else arguments["devices"]
        found = kind.get_parallel_devices(kind.parse_devices(devices))
        chosen["strategy"] = ShardedStrategy(ranks=len(found) * arguments.get("num_nodes", 1))
    has_cluster = _given(arguments, "plugins", ClusterEnvironment) or getattr(strategy, "cluster_environment", None)
    if is_lone_slurm_task() and not has_cluster:
        chosen["plugins"] = [*_given(arguments, "plugins"), LightningEnvironment()]
    return chosen


def _check_supported(trainer: Trainer) -> None:
    # A launcher that sends results back trains in a child process, out of reach of our signals and checkpoints.
    if hasattr(trainer.strategy.launcher, "get_extra_results") or isinstance(trainer.strategy, FSDPStrategy):
        raise UsageError("trainer.strategy: this strategy cannot save and resume exactly. Use ddp or fsdp.")
    if isinstance(trainer.strategy, ModelParallelStrategy) and callbacks_of(trainer, callbacks.WeightAveraging):
        raise UsageError("trainer.callbacks: WeightAveraging cannot average sharded weights. Use ddp.")
    if trainer.precision not in _PRECISIONS:
        raise UsageError(
            f"trainer.precision: {trainer.precision} would round the weights and the targets to 16 bits or fewer. "
            "Use bf16-mixed or 32-true."
        )


def check_averaging(trainer: Trainer) -> None:
    """Refuse a weight average that would never begin."""
    for average in callbacks_of(trainer, callbacks.WeightAveraging):
        if not any(average.should_update(step_idx=step) for step in range(trainer.max_steps)):
            name = type(average).__name__
            raise UsageError(f"trainer.callbacks: {name} would average none of the run's {trainer.max_steps} steps.")


def announce(trainer: Trainer, recipe: Recipe, compiled: bool) -> None:
    """The line that starts every run, after a warning if a GPU stays idle unasked."""
    if recipe.config["trainer"].get("accelerator") in (None, "auto") and (problem := unusable_gpu()):
        print(f"Warning: {problem}", file=sys.stderr)
    device, count = trainer.strategy.root_device, trainer.world_size
    place = f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type
    processes = "1 process" if count == 1 else f"{count} processes"
    compilation = "compiled" if compiled else "not compiled"
    print(f"Running on {place}: {processes}, precision {trainer.precision}, {compilation}.", file=sys.stderr)


def keep_freed_memory() -> None:
    """Stop glibc from handing activations back to the system after each step, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def should_compile(recipe: Recipe, model: nn.Module, task: Task, trainer: Trainer) -> bool:
    device, wanted = trainer.strategy.root_device, recipe.config["compile"]
    if wanted == "auto":
        wanted = repays_compiling(model, task, recipe.max_steps, device)
    return wanted and compiler_works(device)


def repays_compiling(model: nn.Module, task: Task, steps: int, device: torch.device) -> bool:
    """Judged from sizes, not from a clock, so that a resumed run makes the same choice."""
    if device.type != "cpu":
        return steps >= _GPU_STEPS_THAT_REPAY
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return 6 * parameters * task.spec.max_length * task.batch_size * steps >= _CPU_FLOPS_THAT_REPAY


def compiler_works(device: torch.device) -> bool:
    """Try the compiler on one small function, and say in one line if it fails."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:
        cause = root_cause(getattr(error, "inner_exception", error))[:120]
        print(f"torch.compile does not work here, so training runs without it, more slowly ({cause}).", file=sys.stderr)
        return False
    return True


class Compiler(Callback):
    """Runs compiled code on training batches of full size, and plain code on all others.

    Compiling each stage of a curriculum would take longer than it saves. Code compiled for variable sizes is tuned
    to the first size that it meets, so a resumed run would round differently. Such code serves only a looped model
    on the CPU whose examples have loop counts of their own, since its batch grows from loop to loop.

    Modules are compiled in place, so that the names of the weights stay the same.
    """

    def __init__(self, task: Task) -> None:
        self.task = task

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        last_step = trainer.max_steps - 1
        batch = self.task.batch("train", last_step)
        self.full_size = batch.inputs.shape[1:]
        self.sizes_vary = pl_module.batch_grows(batch, last_step)
        # Repeated blocks share one compiled graph, so the wait does not grow with depth.
        blocks = [block for module in pl_module.modules() if isinstance(module, nn.ModuleList) for block in module]
        for module in blocks or [getattr(pl_module, "backbone", pl_module)]:
            module.compile(dynamic=self.sizes_vary)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int) -> None:
        compiled = self.sizes_vary or batch.inputs.shape[1:] == self.full_size
        torch.compiler.set_stance("default" if compiled else "force_eager")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        torch.compiler.set_stance("force_eager")

    def teardown(self, *_: Any, **__: Any) -> None:
        torch.compiler.set_stance("default")

    on_exception = teardown
