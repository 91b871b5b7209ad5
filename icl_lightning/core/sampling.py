"""Several answers to one query: as text, and as pass@k and the answer of their majority."""

from math import comb

import torch
import torch.nn.functional as F
from torch import Tensor

from icl_lightning.core.contracts import Batch, Predictor
from icl_lightning.core.generation import generate, write_answers
from icl_lightning.core.passes import teacher_forced
from icl_lightning.core.task import QueryTask, Task
from icl_lightning.errors import UsageError, check_range

MAX_SAMPLES = 4096


def check_samples(task: Task, samples: int, temperature: float) -> None:
    """Refuse samples that could not differ."""
    check_range("samples", samples, 1, MAX_SAMPLES)
    if temperature and not task.spec.autoregressive:
        raise UsageError("Sampling needs a task whose answer is written token by token, such as format=next_token.")
    if samples > 1 and not temperature:
        raise UsageError("Several samples need a temperature above 0, or all would be the same.")


def with_queries(task: Task) -> QueryTask:
    """The task, if a user can type its examples."""
    if not isinstance(task, QueryTask):
        raise UsageError(f"A query can be typed for a length task or a puzzle, but not for {type(task).__name__}.")
    return task


def answer_query(
    model: Predictor, task: Task, query: str, samples: int, temperature: float, seed: int, max_tokens: int | None
) -> list[tuple[str, str | None]]:
    """For each sample, all that the model writes, and its final answer. That is None if it never stops.

    By default it may write as much as the longest row of the task has room for, or the query's own row.
    """
    check_samples(task, samples, temperature)
    task = with_queries(task)
    batch, spec = task.encode(query), task.spec
    if not spec.autoregressive:
        if max_tokens is not None:
            raise UsageError("--max-tokens cannot act: this model fills in its whole answer at once.")
        (outputs,) = teacher_forced(model, batch._replace(seed=seed % 2**32))
        return [(task.show(batch, outputs), task.show_answer(batch, outputs))]

    start = int(spec.regions(batch.inputs)[1].int().argmax())
    prompt, copies = batch.inputs[0, : start + 1].tolist(), batch.select(torch.zeros(samples, dtype=torch.long))
    if max_tokens is None:
        max_tokens = max(spec.max_length, batch.inputs.shape[1]) - start
    answers = []
    options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed, "loops": copies.loops}
    for tokens in generate(model, [prompt] * samples, **options):  # type: ignore[arg-type]
        row = torch.tensor([prompt + tokens])
        written = batch._replace(inputs=row[:, :-1], targets=row[:, 1:], scored=spec.regions(row[:, :-1])[1])
        outputs = F.one_hot(row[0, 1:], spec.input_size).float()
        has_stopped = spec.stop_token in (None, tokens[-1])
        answers.append((task.show(written, outputs), task.show_answer(written, outputs) if has_stopped else None))
    return answers


def sampled_scores(model: Predictor, task: Task, batch: Batch, samples: int, temperature: float) -> dict[str, Tensor]:
    """For each example: whether the commonest answer is right, and pass@k for the powers of 2 and for all samples."""
    reseeded = (batch._replace(seed=hash((batch.seed, sample))) for sample in range(samples))
    written = [batch.targets, *(write_answers(model, copy, task.spec, temperature)[0] for copy in reseeded)]
    answers = torch.cat([task.final_answers(tokens, batch) for tokens in written])
    # Each answer goes with its example's index, so that equal ones are counted within an example.
    examples = torch.arange(len(batch.inputs), device=answers.device).repeat(1 + samples)
    ids = torch.column_stack([examples, answers]).unique(dim=0, return_inverse=True)[1].view(1 + samples, -1)
    is_right, votes = ids[1:] == ids[0], ids[1:].flatten().bincount()[ids[1:]]  # (sample, example)
    right = is_right.sum(dim=0).tolist()

    scores = {"majority": is_right.gather(0, votes.argmax(dim=0, keepdim=True))[0]}  # A tie goes to the earliest.
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        scores[f"pass@{k}"] = torch.tensor([1 - comb(samples - count, k) / comb(samples, k) for count in right])
    return scores
