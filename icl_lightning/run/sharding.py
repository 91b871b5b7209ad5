"""`strategy: fsdp`: weights and optimiser state sharded over the ranks, on GPUs or CPU processes."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from icl_lightning.core.checkpoints import Checkpoint
from icl_lightning.core.hardware import shard_like


class ShardedStrategy(ModelParallelStrategy):
    """Lightning's FSDP2 strategy, with checkpoints exactly like those of one device.

    Its `FSDPStrategy` refuses the CPU, and flattens the matrices that Muon needs whole. `ModelParallelStrategy` itself
    numbers the optimiser's state in another order than one device does, once there are several parameter groups.
    """

    def __init__(self, ranks: int) -> None:
        super().__init__(data_parallel_size=ranks, tensor_parallel_size=1, save_distributed_checkpoint=False)

    def setup_environment(self) -> None:
        super().setup_environment()
        # On the CPU, torch 2.7 sums the gradients where FSDP asks for their mean. The mean of ones shows if it does.
        self._excess = 1.0
        if self.root_device.type == "cpu" and torch.__version__ < "2.13":
            mean = torch.empty(1)
            dist.reduce_scatter_tensor(mean, torch.ones(self.world_size), dist.ReduceOp.AVG)
            self._excess = float(mean)

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().backward(closure_loss / self._excess, *args, **kwargs)

    def optimizer_state(self, optimizer: Optimizer) -> Checkpoint:
        saved = optimizer.state_dict()
        whole = {
            index: {
                key: value.full_tensor().cpu() if isinstance(value, DTensor) else value for key, value in state.items()
            }
            for index, state in sorted(saved["state"].items())
        }
        return {**saved, "state": whole}

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Checkpoint:
        return self.checkpoint_io.load_checkpoint(checkpoint_path, weights_only=True)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.model is not None
        set_model_state_dict(self.model, checkpoint["state_dict"], options=StateDictOptions(full_state_dict=True))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for index, state in saved["state"].items():
                for key, value in state.items():
                    if getattr(value, "shape", None) == parameters[index].shape:
                        state[key] = shard_like(parameters[index], value.to(self.root_device))
            optimizer.load_state_dict(saved)
