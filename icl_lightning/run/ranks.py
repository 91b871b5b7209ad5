"""The processes of one run: who starts them, and how they all end when one fails."""

import atexit
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from subprocess import TimeoutExpired
from typing import Any

import torch.distributed as dist
from lightning import Trainer
from lightning.fabric.utilities.distributed import _destroy_dist_connection
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment

from icl_lightning.errors import AllRanksFailed, RunFailed, UsageError, blaming, root_cause

_SECONDS_TO_REPORT = 20
_SECONDS_TO_FREE = 0.2


def is_lone_slurm_task() -> bool:
    """Whether SLURM started only this process. Lightning would take it for one rank of many, and start no others."""
    without_srun = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_NUM_TASKS" not in os.environ
    tasks = os.environ.get("SLURM_NTASKS")
    return tasks is not None and (tasks == "1" or without_srun) and not TorchElasticEnvironment.detect()


def starts_processes(trainer: Trainer) -> bool:
    """Whether Lightning would run this program again, because no launcher such as torchrun or srun did."""
    strategy: Any = trainer.strategy  # Every strategy for several ranks has a cluster.
    return trainer.world_size > 1 and not strategy.cluster_environment.creates_processes_externally


def check_launch(trainer: Trainer) -> None:
    """Refuse settings under which a device would stay idle, or a rank would wait for one that never starts."""
    wanted = trainer.num_devices * trainer.num_nodes
    by_launcher = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS") or 1)  # torchrun, srun
    launched = by_launcher if by_launcher > 1 else trainer.world_size
    if launched != wanted:
        were = "1 process was" if launched == 1 else f"{launched} processes were"
        raise UsageError(f"{were} launched, but trainer.devices x trainer.num_nodes is {wanted}. Make them equal.")
    cluster = getattr(trainer.strategy, "cluster_environment", None)
    if isinstance(cluster, LightningEnvironment) and trainer.num_nodes > 1 and "MASTER_ADDR" not in os.environ:
        raise UsageError(
            f"trainer.num_nodes is {trainer.num_nodes}, but nothing starts the others. Use srun or torchrun."
        )
    if isinstance(cluster, SLURMEnvironment | TorchElasticEnvironment):
        with blaming("trainer", ValueError):
            cluster.validate_settings(trainer.num_devices, trainer.num_nodes)


@contextmanager
def ending_together(trainer: Trainer) -> Iterator[None]:
    """Leave the process group after training. NCCL waits for all to leave, so a rank that fails alone must not."""
    try:
        yield
    except AllRanksFailed:
        _leave_group()
        # The other ranks exit with 0. Any other status would have the launcher kill the first before it reports.
        if os.environ.get("LOCAL_RANK", "0") != "0":
            raise SystemExit(0) from None
        raise
    except BaseException as error:
        if not _in_group():
            raise
        atexit.unregister(_destroy_dist_connection)
        rank, message = _first_failure(trainer.global_rank, root_cause(error))
        _kill_children(trainer, but_rank=rank)
        if rank != trainer.global_rank:  # This rank's own error may be only a broken connection.
            raise RunFailed(f"Rank {rank} failed, which ends the run. {message}") from error
        raise
    _leave_group()


def _in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _leave_group() -> None:
    if _in_group():
        # gloo's threads need the GIL to free the last tensors that were sent. torch 2.7 holds it while it waits for
        # those threads to end, and would hang. So they get a moment first.
        time.sleep(_SECONDS_TO_FREE)
        dist.destroy_process_group()


def _first_failure(rank: int, message: str) -> tuple[int, str]:
    """The rank that failed first, and its message. The group's store needs only rank 0 to be alive."""
    first = f"{rank} {message}"
    with suppress(RuntimeError):
        first = dist.distributed_c10d._get_default_store().compare_set("icl/failure", "", first).decode()
    number, _, message = first.partition(" ")
    return int(number), message


def _kill_children(trainer: Trainer, but_rank: int) -> None:
    """End the ranks that this one started, which may be stuck in NCCL. The one that failed gets time to report."""
    started = getattr(trainer.strategy.launcher, "procs", [])
    children = dict(enumerate(started, start=trainer.global_rank + 1))
    started.clear()  # Lightning watches this list, and answers a child's death by killing this process too.
    for rank, child in children.items():
        with suppress(TimeoutExpired):
            child.wait(_SECONDS_TO_REPORT if rank == but_rank else 0)
        child.kill()
        child.wait()
