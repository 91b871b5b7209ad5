"""The base of every architecture: the loss and the optimiser."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from lightning.pytorch.core.saving import load_hparams_from_tags_csv, load_hparams_from_yaml
from torch import Tensor, nn

from icl_lightning.config.allow import Allow
from icl_lightning.config.describe import Recorded
from icl_lightning.config.migrate import migrate_checkpoint
from icl_lightning.core.carried import Carried, CarriedParts
from icl_lightning.core.checkpoints import (
    add_description,
    read_anywhere,
    recall_training,
    untrained_model,
    weights_for,
)
from icl_lightning.core.contracts import Batch, Spec, call, check_predictions
from icl_lightning.core.decoder import Decoder
from icl_lightning.core.hardware import has_fast_bfloat16
from icl_lightning.core.logged_module import LoggedModule
from icl_lightning.core.losses import as_loss, position_losses
from icl_lightning.core.optimizers import Muon, MuonAdamW, Optimizer, RateSchedule, Scheduler
from icl_lightning.core.stream import counts_epochs
from icl_lightning.errors import UsageError, blaming


class Model(Recorded, LoggedModule, ABC):
    """A trainable predictor. A subclass builds its layers from `spec`, and defines `forward`.

    Args:
        spec: The task's sizes and loss. A recipe passes it by itself.
        optimizer: The optimiser and its peak rate.
        schedule: The warm-up and the decay.
    """

    learning_rate: float | None = None
    """If it is set, as `Tuner.lr_find` does, it replaces the optimiser's peak rate for every parameter."""

    _other_passes: Sequence[str] = ()
    """The methods beside `forward` that run the model, for which sharded weights must be gathered."""

    def __init__(self, spec: Spec, *, optimizer: Optimizer = Muon(), schedule: RateSchedule = RateSchedule()) -> None:
        super().__init__()
        if type(self).loss is Model.loss:
            as_loss(spec.loss)
        self.spec = spec
        self._optimizer, self._schedule = optimizer, schedule
        self._undecayed: set[str] = set()
        self._carried, self._is_stored = CarriedParts(), False

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Predictions or logits (example, position, output). It must not read `batch.targets` or `batch.latents`."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if arguments and not hasattr(arguments[0], "inputs"):
            raise UsageError(
                f"A model takes a Batch, not a {type(arguments[0]).__name__}. "
                "Give it task.batch('test', 0), or icl.Batch(inputs, targets, scored)."
            )
        return super().__call__(*arguments, **options)

    def decoder(self, loops: Tensor | None = None) -> Decoder:
        """For writing token by token. `loops` is the task's count for each example, which only an oracle reads."""
        return Decoder(self, self.spec, loops)

    @property
    def takes_linear_memory(self) -> bool:
        """Whether it is known to hold nothing for each pair of tokens, so that many long rows can go together."""
        return False

    # Tools can ask these of any model. Only one with a loop has anything to say.

    def with_loops(self, loops: int, at_most: bool = False) -> Self:
        """A model on the same weights that predicts after so many loops, or whose own rule has that as its cap."""
        return self

    def outputs_by_loop(self, batch: Batch) -> Iterator[Tensor]:
        """The outputs after each loop of a prediction. An example that has stopped keeps its last."""
        return iter(())

    def stop_evidence(self, batch: Batch, loops: int) -> dict[str, Tensor]:
        """What a rule that stops whole examples makes of the first loops, under the rule's name."""
        return {}

    def batch_grows(self, batch: Batch, step: int) -> bool:
        """Whether a training step may run the blocks on more and more of the batch's examples."""
        return False

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        *,
        allow: Allow = (),
        **kwargs: Any,
    ) -> Self:
        """The model in a checkpoint. `kwargs` replace its stored arguments, and `allow` names modules to import."""
        checkpoint = read_anywhere(checkpoint_path, weights_only is not False)
        if hparams_file:
            read = load_hparams_from_tags_csv if str(hparams_file).endswith(".csv") else load_hparams_from_yaml
            kwargs = {**read(hparams_file), **kwargs}
        with blaming(str(checkpoint_path)):
            model = untrained_model(checkpoint, cls, allow, kwargs)
        model.on_load_checkpoint(checkpoint)
        strict = model.strict_loading if strict is None else strict
        model.load_state_dict(weights_for(model, checkpoint, trains=not strict), strict=strict)
        return model.to(map_location) if isinstance(map_location, str | torch.device) else model

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrate_checkpoint(checkpoint)
        recall_training(self, checkpoint)
        self._carried, self._is_stored = CarriedParts(checkpoint.get("carried")), True

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        add_description(checkpoint, self)
        if "optimizer_states" in checkpoint and (carried := self._carried.whole(self.trainer)):
            checkpoint["carried"] = carried

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.global_step == 0:  # A checkpoint is loaded after this.
            self._carried = CarriedParts()

    def idle_settings(self) -> dict[str, str]:
        """The settings that turn out to do nothing, each with the message that refuses it."""
        return {}

    def check_settings(self) -> None:
        """Refuse to start training with an idle setting. A stored model that has one still opens, and resumes."""
        for message in () if self._is_stored else self.idle_settings().values():
            raise UsageError(message)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        self.check_settings()

    def hidden_matrices(self) -> list[nn.Parameter]:
        """What Muon and weight decay act on: the matrices outside `read_in`, `read_out` and embeddings."""
        tables = {id(module.weight) for module in self.modules() if isinstance(module, nn.Embedding)}
        return [
            parameter
            for name, parameter in self.named_parameters()
            if parameter.ndim == 2 and id(parameter) not in tables and not name.startswith(("read_in.", "read_out."))
        ]

    def loss(self, predictions: Tensor, batch: Batch) -> Tensor:
        """The mean loss over the scored positions, in float32."""
        check_predictions(self.spec, predictions, batch)
        return position_losses(self.spec.loss, predictions, batch.targets, batch.scored).sum() / divisor(batch)

    def extra_loss(self, batch: Batch) -> Tensor | float:
        """A term to add in training, such as a regulariser. It is called after `forward` on the same batch."""
        return 0.0

    def training_loss(self, batch: Batch, step: int) -> Tensor:
        """The whole loss of an optimiser step, from the weights and these arguments alone."""
        return self.loss(call(self, batch), batch) + self.extra_loss(batch)

    @property
    def carries(self) -> bool:
        """Whether `carried_loss` hands examples and their states from one training step to the next."""
        return type(self).carried_loss is not Model.carried_loss

    def carried_loss(self, batch: Batch, step: int, carried: Carried | None = None) -> tuple[Tensor, Carried | None]:
        """`training_loss`, for a model that takes a state from the step before, and hands one to the next."""
        return self.training_loss(batch, step), None

    def training_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        carried = self._carried.take(self.trainer, batch) if self.carries else None
        loss, carried = self.carried_loss(batch, self.global_step, carried)
        if carried is not None:
            self._carried.put(carried)
        return loss

    def configure_model(self) -> None:
        if self.device_mesh is not None:
            from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method  # Slow to import.

            if not isinstance(self, FSDPModule):
                self._undecayed = self._undecayed_names()  # Sharding makes new parameters, without their marks.
                # At the root only: ranks that run a shared block a different number of times would wait on each other.
                # The weights stay whole until the backward pass, for terms of the loss that come after `forward`.
                fully_shard(self, mesh=self.device_mesh["data_parallel"], reshard_after_forward=False)
                for name in self._other_passes:
                    register_fsdp_forward_method(self, name)

    def _undecayed_names(self) -> set[str]:
        return {name for name, each in self.named_parameters() if getattr(each, "_no_weight_decay", False)}

    def build_optimizer(self, steps: int, start: int = 0) -> tuple[torch.optim.Optimizer, Scheduler]:
        """The optimiser and its scheduler, for a run of so many steps, of which `start` are done."""
        self.check_settings()
        undecayed = {id(self.get_parameter(name)) for name in self._undecayed | self._undecayed_names()}
        matrices = [each for each in self.hidden_matrices() if id(each) not in undecayed and not each.is_complex()]
        hidden = {id(matrix) for matrix in matrices}
        optimizer = self._optimizer.build(matrices, [p for p in self.parameters() if id(p) not in hidden])

        def rate(peak: float, step: int) -> float:
            return (peak if self.learning_rate is None else self.learning_rate) * self._schedule.factor(step, steps)

        return optimizer, Scheduler(optimizer, rate, start)

    def configure_optimizers(self) -> Any:
        trainer = self.trainer
        by_step = trainer.max_steps >= 0 and not counts_epochs(trainer)
        steps = trainer.max_steps if by_step else trainer.estimated_stepping_batches
        if not 0 <= steps < float("inf"):
            raise UsageError("The rate schedule needs the length of the run: use Trainer(max_steps=...).")
        optimizer, scheduler = self.build_optimizer(max(int(steps), 1), self.global_step)
        if isinstance(optimizer, MuonAdamW):
            in_bfloat16 = trainer.precision.startswith("bf16")
            optimizer.orthogonalise_in_bfloat16 = in_bfloat16 and has_fast_bfloat16(self.device)
        if not self.automatic_optimization:
            return [optimizer], [scheduler]
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        super().on_train_batch_end(outputs, batch, batch_idx)
        if not self.automatic_optimization:  # Lightning then leaves the schedulers to the model.
            for config in self.trainer.lr_scheduler_configs:
                while isinstance(config.scheduler, Scheduler) and config.scheduler.last_epoch < self.global_step:
                    config.scheduler.step()


def divisor(batch: Batch) -> Tensor:
    """The scored positions that a summed loss is divided by."""
    return batch.scored.sum().clamp(min=1) if batch.divisor is None else batch.divisor
