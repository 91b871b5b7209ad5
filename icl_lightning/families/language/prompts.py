"""Prompts and answers as tokens. An answer counts by all its tokens, as they come out when it follows its prompt."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from icl_lightning import UsageError
from icl_lightning.families.language.text import Text
from icl_lightning.families.language.trees import Forest

Tokens = list[int]


class Fork(NamedTuple):
    """The tokens that all answers to a prompt share, and those that each goes on with."""

    shared: Tokens
    endings: list[Tokens]


class Questions(NamedTuple):
    """Questions that have been added to a forest.

    Attributes:
        forest: Their trees.
        forks: The node at which each one's answers part.
        edges: The tokens of all answers, as `Forest.scores` takes them.
        owners: For each edge, the index of its (question, answer), flattened.
    """

    forest: Forest
    forks: list[int]
    edges: list[tuple[int, int, int, bool]]
    owners: list[int]

    def logits(self) -> Tensor:
        """(question, answer), from a pass of the network."""
        scores = self.forest.scores(torch.tensor(self.edges))
        owners = torch.tensor(self.owners, device=scores.device)
        return scores.new_zeros(self.owners[-1] + 1).index_add(0, owners, scores).view(len(self.forks), -1)


class Prompts:
    """Asks a network one task's questions."""

    def __init__(self, text: Text, tokenizer: Any, shots: int) -> None:
        self.text, self.tokenizer, self.shots = text, tokenizer, text.shots(shots)
        # Every text starts as a document does in training.
        self.start = [token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None][:1]
        self._after_word: dict[str, Fork | None] = {}

    def opening(self, inputs: Tensor) -> str:
        """The solved examples before an example, without any that has its own question."""
        own = self.text.question(inputs) if self.shots else ""
        return "".join(f"{question}{answer}\n" for question, answer in self.shots if question != own)

    def tokens(self, texts: Sequence[str]) -> list[Tokens]:
        found = self.tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [self.start + tokens for tokens in found.input_ids]

    def ask(self, forest: Forest, questions: Sequence[tuple[int, str]]) -> Questions:
        """Add each (tree, prompt) to the forest, with all its answers."""
        asked, (indices, prompts) = Questions(forest, [], [], []), zip(*questions, strict=True)
        for index, prompt, tokens in zip(indices, prompts, self.tokens(prompts), strict=True):
            tree, (shared, endings) = forest.trees[index], self._fork(prompt, tokens)
            fork = tree.add(shared)
            for owner, ending in enumerate(endings, start=len(asked.forks) * len(endings)):
                for depth, token in enumerate(ending):
                    asked.edges.append((index, tree.add(ending[:depth], fork), token, depth > 0))
                    asked.owners.append(owner)
            asked.forks.append(fork)
        return asked

    def _fork(self, prompt: str, tokens: Tokens) -> Fork:
        """If no answer merges with the prompt's last word, the answers' tokens depend on that word alone."""
        word = re.search(r"\s*\S*\s*\Z", prompt[-64:])[0]  # type: ignore[index]
        if word not in self._after_word:
            (own,), (shared, endings) = self.tokens([word]), self._whole_fork(word)
            self._after_word[word] = Fork(shared[len(own) :], endings) if shared[: len(own)] == own else None
        after = self._after_word[word]
        fork = self._whole_fork(prompt) if after is None else Fork(tokens + after.shared, after.endings)
        if not fork.shared:
            raise UsageError("A prompt is empty, and the tokenizer has no token to start a text with.")
        return fork

    def _whole_fork(self, prompt: str) -> Fork:
        answers = self.text.answers
        texts = self.tokens([prompt + answer for answer in answers])
        for (first, short), (second, long) in pairwise(sorted(zip(texts, answers, strict=True))):
            if second[: len(first)] == first:  # The first would get the probability of both.
                raise UsageError(
                    f"The tokens of the answer '{long}' start with all those of '{short}'. "
                    "Write the answers in one width, or end each with a mark."
                )
        shared = next(place for place, column in enumerate(zip(*texts, strict=False)) if len(set(column)) > 1)
        return Fork(texts[0][:shared], [tokens[shared:] for tokens in texts])
