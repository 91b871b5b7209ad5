"""A network's predictions at all the scored positions of a batch, with one tree of tokens for each example."""

from itertools import accumulate

import torch
from torch import Tensor

from icl_lightning import Batch, progress
from icl_lightning.families.language.hub import Pretrained
from icl_lightning.families.language.prompts import Prompts, Questions
from icl_lightning.families.language.text import asked_length
from icl_lightning.families.language.trees import Forest

_TOKENS_AT_ONCE = 2048


class Reading:
    """A batch as questions, ready for one pass.

    Attributes:
        answer_tokens: If it is `aligned`, the token (example, position) at which each prediction is read. All texts
            then end at one token, and come before the branches.
    """

    def __init__(self, pretrained: Pretrained, prompts: Prompts, batch: Batch, aligned: bool = False) -> None:
        self.prompts, self.batch = prompts, batch
        self.forest = Forest(pretrained, len(batch.inputs))
        texts = [
            self._texts(inputs[: asked_length(own)]) for inputs, own in zip(batch.inputs, batch.scored, strict=True)
        ]
        if aligned:
            self.answer_tokens = self._align(texts)
        self.questions = self._ask(texts) if batch.scored.any() else None
        if aligned and self.questions:
            self.answer_tokens[batch.scored] = torch.tensor(self.questions.forks)

    def _texts(self, inputs: Tensor) -> list[str]:
        """An example's prompt for each position."""
        return list(accumulate(self.prompts.text.pieces(inputs), initial=self.prompts.opening(inputs)))[1:]

    def _align(self, texts: list[list[str]]) -> Tensor:
        """Add the whole texts, padded on the left. Returns each position's last token."""
        tokens, positions = [self.prompts.tokens(own) for own in texts], self.batch.scored.shape[1]
        longest, ends = max(len(own[-1]) for own in tokens), []
        for tree, own in zip(self.forest.trees, tokens, strict=True):
            tree.pad(padding := longest - len(own[-1]))
            tree.add(own[-1])
            ends.append([padding + len(prompt) for prompt in own] + [longest] * (positions - len(own)))
        return torch.tensor(ends).clamp(1, longest) - 1

    def _ask(self, texts: list[list[str]]) -> Questions:
        inputs, queries = self.batch.inputs, self.batch.queries

        def prompt(row: int, position: int) -> str:
            if queries is None:
                return texts[row][position]
            return self._texts(torch.cat([inputs[row, :position], queries[row, position, None]]))[-1]

        places = self.batch.scored.nonzero().tolist()
        return self.prompts.ask(self.forest, [(row, prompt(row, position)) for row, position in places])

    def predictions(self) -> Tensor:
        """(example, position, output), with zeros where nothing is scored."""
        text, scored = self.prompts.text, self.batch.scored.to(self.forest.network.device)
        logits = torch.zeros(*scored.shape, len(text.answers), device=scored.device)
        if self.questions:
            logits[scored] = self.questions.logits()
        return text.predictions(logits) * scored[..., None]


def read_in_parts(pretrained: Pretrained, prompts: Prompts, batch: Batch) -> Tensor:
    """The predictions, from a few examples at a time. Those of like length go together, so that little is padding."""
    order = (batch.scored * torch.arange(1, 1 + batch.scored.shape[1])).amax(dim=1).argsort(stable=True)
    (longest,) = Reading(pretrained, prompts, batch.select(order[-1:])).forest.trees
    parts = order.split(1 + _TOKENS_AT_ONCE // (1 + len(longest)))
    shown = progress(parts, pretrained.name.partition("@")[0])
    return torch.cat([Reading(pretrained, prompts, batch.select(part)).predictions() for part in shown])[
        order.argsort()
    ]
