"""A language model's decoder, for the tasks whose answers are written one token of the task's at a time."""

from collections import defaultdict

import torch
from torch import Tensor

from icl_lightning.families.language.hub import Pretrained
from icl_lightning.families.language.prompts import Prompts
from icl_lightning.families.language.trees import Forest

_EXAMPLES_IN_A_TREE = 16
_KEPT_NUMBERS = 2**28  # Of keys and values.


class Writer:
    """Several examples grow in one tree, so they share the solved examples, and a step runs only what is new."""

    def __init__(self, pretrained: Pretrained, prompts: Prompts) -> None:
        self.pretrained, self.prompts = pretrained, prompts
        self.fed: list[Tensor] = []
        self.forests: dict[int, Forest] = {}

    def feed(self, inputs: Tensor) -> Tensor:
        """Add tokens (example, new) to the rows, and return the logits after the last (example, 1, class)."""
        if not self.fed:
            self.groups = torch.arange(len(inputs)) // _EXAMPLES_IN_A_TREE
        self.fed.append(inputs.cpu())
        rows, text = torch.cat(self.fed, dim=1), self.prompts.text
        questions = defaultdict(list)
        for group, row in zip(self.groups.tolist(), rows, strict=True):
            row = row[row != (-1 if text.spec.padding_token is None else text.spec.padding_token)]
            questions[group].append((0, self.prompts.opening(row) + "".join(text.pieces(row))))
        logits = torch.cat([self._logits(group, questions[group]) for group in sorted(questions)])
        return logits[self.groups.argsort(stable=True).argsort(), None].to(inputs.device)

    def _logits(self, group: int, questions: list[tuple[int, str]]) -> Tensor:
        forest = self.forests.pop(group, None) or Forest(self.pretrained, 1, remembers=True)
        logits = self.prompts.ask(forest, questions).logits()
        # Past the limit, a tree is run anew at each step.
        if forest.memory and sum(kept.remembered for kept in [forest, *self.forests.values()]) <= _KEPT_NUMBERS:
            self.forests[group] = forest
        return logits

    def select(self, examples: Tensor) -> None:
        """Go on with these rows alone."""
        self.fed, self.groups = [part[examples.cpu()] for part in self.fed], self.groups[examples.cpu()]
