"""What several sampled answers to one query are worth: pass@k, and the answer of their majority."""

from math import comb

import torch
from torch import Tensor

from icl_lightning.core.contracts import Batch, Predictor
from icl_lightning.core.generation import write_answers
from icl_lightning.core.task import Task

MAX_SAMPLES = 4096


def sampled_scores(model: Predictor, task: Task, batch: Batch, samples: int, temperature: float) -> dict[str, Tensor]:
    """For each example: whether the commonest answer is right, and pass@k for the powers of 2 and for all samples."""
    reseeded = (batch._replace(seed=hash((batch.seed, sample))) for sample in range(samples))
    written = [batch.targets, *(write_answers(model, copy, task.spec, temperature)[0] for copy in reseeded)]
    answers = torch.cat([task.final_answers(tokens, batch) for tokens in written])
    ids = answers.unique(dim=0, return_inverse=True)[1].view(1 + samples, -1)
    true, sampled = ids[0], ids[1:]
    right = (sampled == true).sum(dim=0).tolist()

    scores = {"majority": sampled.mode(dim=0).values == true}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        scores[f"pass@{k}"] = torch.tensor([1 - comb(samples - count, k) / comb(samples, k) for count in right])
    return scores
