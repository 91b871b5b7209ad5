"""A check that a predictor cannot see the answer."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from icl_lightning.core.contracts import Batch, Predictor, Spec, check_predictions
from icl_lightning.core.model import Model
from icl_lightning.core.passes import teacher_forced
from icl_lightning.core.randomness import seeded
from icl_lightning.core.task import Task
from icl_lightning.errors import Leak, UsageError
from icl_lightning.nn.masks import Mask
from icl_lightning.nn.sequence import SequenceModel
from icl_lightning.nn.support import open_zero_weights
from icl_lightning.nn.transformer import Transformer

_EXAMPLES = 2
_LOOPS = 4
_ROUNDING = 1e-6


def check_no_leak(predictor: Predictor | Mask, task: Task, *, max_positions: int | None = None) -> None:
    """Raise `UsageError` if a scored prediction changes with the targets or, in a causal task, with later inputs.

    A backbone must also keep the examples of a batch apart, and a halting rule must not see answers in later inputs.

    Args:
        predictor: A model or a solver. A mask is tried inside a small transformer. Nothing given is changed.
        task: Supplies the examples, and says whether later inputs hold earlier answers.
        max_positions: Try only so many scored positions, evenly spaced, instead of all.
    """
    spec, examples = task.spec, task.batch("validation", 0)
    if len(examples.inputs) < 2 * _EXAMPLES:  # A small data set.
        examples = max(examples, task.batch("test", 0), key=lambda each: len(each.inputs))
    rows = torch.arange(2 * _EXAMPLES).clamp(max=len(examples.inputs) - 1)
    batch, other = examples.select(rows[:_EXAMPLES]), examples.select(rows[_EXAMPLES:])
    with seeded(0):
        if isinstance(predictor, Mask):
            predictor = Transformer(spec, layers=2, width=16, heads=2, init_std=0.3, mask=predictor)
        if isinstance(predictor, nn.Module):
            predictor = open_zero_weights(deepcopy(predictor))
    if isinstance(predictor, Model):  # A halting rule is checked by itself, since a change seldom flips a stop.
        if spec.reveals_answers:
            _check_halting(predictor, batch, other)
        predictor = predictor.with_loops(_LOOPS)

    original = teacher_forced(predictor, batch)  # Training reads the true answer, so a leak would show there.
    check_predictions(spec, original, batch)

    rounding = getattr(predictor, "rounding", _ROUNDING)  # More, if its inputs change the order of its sums.

    def moves(changed: Batch, watched: Tensor = batch.scored) -> bool:
        return _differ(original[watched], teacher_forced(predictor, changed)[watched], rounding)

    if moves(batch):
        raise UsageError("The predictions differ from one call to the next, so they cannot be checked for leaks.")
    wrong_targets = (batch.targets + 1) % spec.output_size if spec.classifies else batch.targets + 1
    if moves(batch._replace(targets=wrong_targets)):
        raise Leak("The model can see the answer: its predictions change with batch.targets.")
    if isinstance(predictor, nn.Module) and moves(batch._replace(latents=other.latents)):
        raise Leak("The model can see the answer: its predictions change with batch.latents.")

    example, position = torch.meshgrid(*map(torch.arange, batch.scored.shape), indexing="ij")
    for index in range(_EXAMPLES) if isinstance(predictor, SequenceModel) else ():
        changed = _changed(batch, other, example != index, spec)
        if spec.places is not None:  # A garbled query can have places past the end of a model's table.
            changed = batch._replace(inputs=batch.inputs.where(example == index, other.inputs))
        if moves(changed, batch.scored & (example == index)):
            raise Leak(
                "The model mixes the examples of a batch: a prediction changes with another example's inputs. "
                "A backbone gets (example, token, width), so torch's layers need batch_first=True."
            )

    scored = batch.scored.any(dim=0).nonzero().flatten().tolist() if spec.causal else []
    stride = -(-len(scored) // max_positions) if max_positions and scored else 1
    for last in scored[::stride]:
        if moves(_changed(batch, other, position > last, spec), batch.scored & (position <= last)):
            raise Leak(
                f"The model can see the answer: its prediction at position {last} changes with later inputs, "
                "which hold that answer. Use a causal mask, or score only positions that see nothing later."
            )


@torch.no_grad()
def _check_halting(model: Model, batch: Batch, other: Batch) -> None:
    """Refuse a rule that chooses a whole example's loop, and can see an answer while it chooses."""

    def evidence(batch: Batch) -> dict[str, Tensor]:
        with seeded(0):
            return model.eval().stop_evidence(batch.to(model.device), _LOOPS)

    later = batch.scored.cumsum(dim=-1) - batch.scored.long() > 0  # After the first scored position.
    for rule, found in evidence(batch).items():
        if _differ(found, evidence(_changed(batch, other, later, model.spec))[rule]):
            raise Leak(
                f"The model can see the answer: {rule} chooses one loop for a whole example, from later inputs "
                "that hold earlier answers. Set the rule's per to 'position', or score only the last position."
            )


def _changed(batch: Batch, other: Batch, where: Tensor, spec: Spec) -> Batch:
    """The batch with other inputs at some (example, position). Two examples often share a token, so those shift."""
    if spec.inputs == "tokens":
        return batch._replace(inputs=batch.inputs.where(~where, (batch.inputs + 1) % spec.input_size))
    return batch._replace(inputs=batch.inputs.where(~where[..., None], other.inputs))


def _differ(first: Tensor, second: Tensor, rounding: float = _ROUNDING) -> bool:
    return not torch.allclose(first, second, rtol=rounding, atol=rounding, equal_nan=True)
