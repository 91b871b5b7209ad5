"""In-context Markov chains (Edelman et al., 2024): every sequence has a transition matrix of its own.

inputs     0 1 1 2 0 1 2 0        So far 0 has led to 1 twice, and never to 0 or 2,
targets    1 1 2 0 1 2 0 ?        so with a flat prior the best guess is (1, 3, 1) / 5.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from icl_lightning import Batch, Score, Spec, Task, TaskSolver, check_range
from icl_lightning.families.induction.common import example_means, follows_match, words

MAX_STATES = 256
MAX_LENGTH = 4096


class MarkovTask(Task):
    """Predict the next state of a Markov chain whose transition matrix is new in every sequence.

    The first state is uniform. It says nothing about the matrix, so `BigramSolver` is exactly Bayes-optimal.

    Args:
        states: The number of states, which are the tokens.
        length: Positions in a sequence. All are scored.
        concentration: Each row of the matrix is drawn from a Dirichlet with this parameter. 1 is flat, less is peaked.
    """

    def __init__(self, *, states: int = 3, length: int = 64, concentration: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_range("states", states, 2, MAX_STATES)
        check_range("length", length, 1, MAX_LENGTH)
        check_range("concentration", concentration, 1e-3, 1e6)
        self.states, self.length, self.concentration = states, length, concentration

    @property
    def spec(self) -> Spec:
        return Spec(
            inputs="tokens",
            input_size=self.states,
            output_size=self.states,
            loss="cross_entropy",
            max_length=self.length,
        )

    @property
    def difficulty(self) -> dict[str, int]:
        return {"length": self.length}

    def sample(self, count: int, rng: torch.Generator, stage: dict[str, int]) -> Batch:
        """The latents are the transition matrices, flattened."""
        check_range("length", stage["length"], 1)
        # torch's Dirichlet takes no generator, so numpy draws the rows, from a key that `rng` gives it.
        key = torch.randint(2**62, (2,), generator=rng).tolist()
        rows = np.random.default_rng(key).dirichlet([self.concentration] * self.states, (count, self.states))
        transitions = torch.from_numpy(rows)

        thresholds, examples = transitions.cumsum(dim=-1)[..., :-1], torch.arange(count)
        states = [torch.randint(self.states, (count,), generator=rng)]
        for uniform in torch.rand(stage["length"], count, 1, generator=rng, dtype=torch.float64):
            states.append((uniform >= thresholds[examples, states[-1]]).sum(dim=-1))
        chain = torch.stack(states, dim=1)
        scored = torch.ones(count, stage["length"], dtype=torch.bool)
        return Batch(chain[:, :-1], chain[:, 1:], scored, latents=transitions.flatten(1).float())

    def score(self, predictions: Tensor, batch: Batch) -> dict[str, Score]:
        """All in nats. In expectation, `kl_to_bigram` is the cross-entropy less that of `BigramSolver`."""
        assert batch.latents is not None
        log_probabilities, scored = predictions.double().log_softmax(dim=-1), batch.scored
        transitions = rearrange(batch.latents.double(), "example (state next) -> example state next", state=self.states)
        truth = transitions.take_along_dim(batch.inputs.unsqueeze(-1), dim=1)
        cross_entropy = F.nll_loss(log_probabilities.mT, batch.targets, reduction="none")

        def divergence(reference: Tensor) -> Tensor:
            return F.kl_div(log_probabilities, reference, reduction="none").sum(dim=-1)

        return {
            "cross_entropy": Score(example_means(cross_entropy, scored), higher_is_better=False),
            "kl_to_bigram": Score(example_means(divergence(self.bigram(batch.inputs)), scored), higher_is_better=False),
            "kl_to_unigram": Score(example_means(divergence(self.unigram(batch.inputs)), scored)),  # Not the optimum.
            "kl_to_truth": Score(divergence(truth)[scored], scored.nonzero()[:, 1], higher_is_better=False),
        }

    def as_text(self, inputs: Tensor) -> list[str]:
        """A word for each state."""
        return [words(self.states)[state] for state in inputs.tolist()]

    def answer_texts(self) -> list[str]:
        return words(self.states)

    def unigram(self, inputs: Tensor) -> Tensor:
        """Probabilities (example, position, state): how often each state has come so far, plus one."""
        return F.normalize(F.one_hot(inputs, self.states).double().cumsum(dim=1) + 1, p=1, dim=-1)

    def bigram(self, inputs: Tensor) -> Tensor:
        """The posterior mean (example, position, state): how often each has followed this one, plus the prior."""
        counts = follows_match(inputs).double() @ F.one_hot(inputs, self.states).double()
        return F.normalize(counts + self.concentration, p=1, dim=-1)


class UnigramSolver(TaskSolver[MarkovTask]):
    """Predicts each state by how often it has come so far, plus one. It ignores their order."""

    solves = MarkovTask

    def __call__(self, batch: Batch) -> Tensor:
        return self.task.unigram(batch.inputs).log().float()


class BigramSolver(TaskSolver[MarkovTask]):
    """Counts what has followed the present state, and adds the prior of the training task. It is Bayes-optimal."""

    solves = MarkovTask

    def __call__(self, batch: Batch) -> Tensor:
        return self.task.bigram(batch.inputs).log().float()
