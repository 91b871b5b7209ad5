"""Questions about devices, kept out of the maths."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning import Trainer


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 products run in hardware. Emulated, they can be 100 times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu":
        return False
    features = Path("/proc/cpuinfo")  # Only Linux has this file, but no Mac's processor has the two features anyway.
    return features.exists() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(features.read_text().split())


def avoids_waiting(tensor: torch.Tensor) -> bool:
    """Whether code should keep to fixed shapes and read no tensor's value.

    A read makes the host wait for a GPU, and breaks a compiled graph. On the CPU it is free, and can save work.
    """
    return torch.compiler.is_compiling() or not tensor.is_cpu


def full_precision(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """A context without autocast on this tensor's device."""
    return nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)


@contextmanager
def fast_float32() -> Iterator[None]:
    """Let NVIDIA's GPUs round the factors of float32 products to TF32, unless the run is to be deterministic.

    That keeps 11 bits, where bfloat16 keeps 8.
    """
    products = torch.backends.cuda.matmul
    before = products.allow_tf32
    products.allow_tf32 = before or not torch.are_deterministic_algorithms_enabled()
    try:
        yield
    finally:
        products.allow_tf32 = before


def unusable_gpu() -> str | None:
    """Why torch cannot use this machine's NVIDIA GPU, if there is one and it cannot."""
    if torch.cuda.is_available():
        return _missing_kernels()
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.check_output(query, stderr=subprocess.DEVNULL, text=True, timeout=10)
        name, driver = listed.partition("\n")[0].rsplit(", ", 1)
    except (OSError, subprocess.SubprocessError, ValueError):  # There is no driver, or it lists no GPU.
        return None
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return (
        f"torch {torch.__version__} cannot use this machine's {name}: it is built {build}, and the driver is "
        f"{driver}. Install a torch for that driver from pytorch.org."
    )


def _missing_kernels() -> str | None:
    """torch calls a GPU available even if it is too old or too new for the build, and fails at the first kernel."""
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    major, minor = torch.cuda.get_device_capability()
    # Code runs on later GPUs too: machine code (sm) within its major version, and PTX (compute) on any.
    earlier = [(kind, int(number) // 10) for kind, number in built if int(number) <= 10 * major + minor]
    if not built or any(kind == "compute" or its_major == major for kind, its_major in earlier):
        return None
    return (
        f"torch {torch.__version__} cannot use this machine's {torch.cuda.get_device_name()}: it has no kernels for "
        f"compute capability {major}.{minor}. Install a torch for that GPU from pytorch.org."
    )


def default_accelerator() -> str:
    """Never Apple's GPU, which lacks the float64 that solvers and metrics use."""
    return "cuda" if torch.cuda.is_available() and not _missing_kernels() else "cpu"


def is_out_of_memory(error: BaseException) -> bool:
    """On a GPU or on the CPU, where torch raises a plain RuntimeError."""
    says_so = bool(re.search("DefaultCPUAllocator|std::bad_alloc|CUDA error: out of memory", str(error)))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (isinstance(error, RuntimeError) and says_so)


def from_all_ranks(own: Any, trainer: Trainer) -> list[Any]:
    """Each process's object, in the order of their ranks. Every one must ask."""
    by_rank = [own] * trainer.world_size
    if trainer.world_size > 1:
        dist.all_gather_object(by_rank, own)
    return by_rank


def gathered(tensor: Any) -> Any:
    """All of a tensor, which may be sharded. If it is, every rank must ask."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def shard_like(parameter: Any, whole: torch.Tensor) -> torch.Tensor:
    """This rank's piece of a tensor that every rank holds whole, cut as the parameter is, if that is sharded."""
    if not hasattr(parameter, "full_tensor"):
        return whole
    from torch.distributed.tensor import distribute_tensor  # Slow to import.

    return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
