"""Many continuations of a text in one pass. The tokens form a tree, and each sees only its way to the root.

To choose between 47 and 52 after `3 =`, and again after `3 = 47, 4 =`, with a token for each digit:

    3 ─ = ─ 4 ─ 7 ─ , ─ 4 ─ = ─ 4
         └─ 5                └─ 5

An answer's last token needs no node, since nothing is read after it. With answers of one token, the tree is the text.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from icl_lightning import UsageError
from icl_lightning.families.language.blocks import parts_of
from icl_lightning.families.language.hub import Pretrained

ROOT = -1
MAX_NODES = 8192
_LOGITS_AT_ONCE = 2**25


class Tree:
    """Nodes in the order in which they were added, each with its token, its parent and its place in its own text."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.places: list[int] = []
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, tokens: Sequence[int], node: int = ROOT) -> int:
        """Continue from a node, along the nodes that are there already. Returns the last."""
        for token in tokens:
            parent, node = node, self._children.setdefault((node, token), len(self.tokens))
            if node == len(self.tokens):
                self._append(token, parent)
        return node

    def pad(self, size: int) -> None:
        """Fill up with nodes that no other sees."""
        while len(self) < size:
            self._append(0, ROOT)

    def _append(self, token: int, parent: int) -> None:
        self.tokens.append(token)
        self.parents.append(parent)
        self.places.append(0 if parent == ROOT else self.places[parent] + 1)

    def sees(self) -> np.ndarray:
        """Booleans (node, node)."""
        sees = np.eye(len(self), dtype=bool)
        for node, parent in enumerate(self.parents):
            if parent != ROOT:
                sees[node] |= sees[parent]
        return sees

    def path(self, node: int) -> list[int]:
        """The nodes from the root to this one."""
        nodes = [node]
        while self.parents[nodes[-1]] != ROOT:
            nodes.append(self.parents[nodes[-1]])
        return nodes[::-1]


class Forest:
    """Trees that go through a network together, as the rows of a batch.

    Args:
        pretrained: The network.
        rows: The number of trees.
        remembers: Whether to keep the keys and values, so that the trees can grow and only new nodes are run.
    """

    def __init__(self, pretrained: Pretrained, rows: int, remembers: bool = False) -> None:
        self.pretrained, self.network = pretrained, pretrained.network
        self.trees = [Tree() for _ in range(rows)]
        self.takes_trees = parts_of(self.network.base_model) is not None
        self.memory: dict[Any, list[Tensor]] | None = {} if remembers and self.takes_trees else None
        self.hidden = torch.zeros(rows, 0, 0)
        """What the read-out gets (tree, node, width), for the nodes that have been run."""

    @property
    def remembered(self) -> int:
        """The numbers in `memory`."""
        return sum(part.numel() for parts in (self.memory or {}).values() for part in parts)

    def scores(self, edges: Tensor) -> Tensor:
        """For edges (edge, [tree, node, token, is deep]): the log-probability that the token follows the node.

        Unless an edge is deep, that may lack a constant of its node, which would cost the whole vocabulary to find.
        """
        self.pretrained.check_length(1 + max(max(tree.places, default=0) for tree in self.trees))
        edges = edges.to(self.network.device)
        if not self.takes_trees:
            return self._scores_path_by_path(edges)
        self._run()
        return self._read(edges)

    def _run(self) -> None:
        done, size, device = self.hidden.shape[1], max(map(len, self.trees)), self.network.device
        if done == size:
            return
        if size - done > (limit := max(MAX_NODES, 2 * self.pretrained.context)):
            raise UsageError(
                f"A prompt and its answers have {size - done:,} tokens, past the limit of {limit:,}. "
                "Score fewer positions, or give the task fewer or shorter answers."
            )
        for tree in self.trees:
            tree.pad(size)
        hidden = self.network.base_model(
            input_ids=torch.tensor([tree.tokens[done:] for tree in self.trees], device=device),
            position_ids=torch.tensor([tree.places[done:] for tree in self.trees], device=device),
            attention_mask=torch.from_numpy(np.stack([tree.sees()[None, done:] for tree in self.trees])).to(device),
            use_cache=False,
            memory=self.memory,
        )[0]
        self.hidden = torch.cat([self.hidden, hidden], dim=1) if done else hidden

    def _read(self, edges: Tensor) -> Tensor:
        trees, nodes, tokens, is_deep = edges.T
        read, row = (trees * self.hidden.shape[1] + nodes).unique(return_inverse=True)
        hidden, weight = self.hidden.flatten(0, 1)[read], self.network.get_output_embeddings().weight
        wanted, column = tokens.unique(return_inverse=True)
        totals = hidden.new_zeros(len(hidden))
        for part in row[is_deep.bool()].unique().split(1 + _LOGITS_AT_ONCE // len(weight)):
            totals[part] = (hidden[part] @ weight.T).logsumexp(dim=1)
        return (hidden @ weight[wanted].T)[row, column] - is_deep * totals[row]

    def _scores_path_by_path(self, edges: Tensor) -> Tensor:
        """Any causal model takes each path from the root to a leaf as a row of its own."""
        paths = [
            (index, tree.path(leaf))
            for index, tree in enumerate(self.trees)
            for leaf in sorted({*range(len(tree))} - {*tree.parents})
        ]
        found = {(index, node): (row, at) for row, (index, path) in enumerate(paths) for at, node in enumerate(path)}
        rows, places = edges.new_tensor([found[index, node] for index, node, *_ in edges.tolist()]).T
        texts = [edges.new_tensor(self.trees[index].tokens)[path] for index, path in paths]
        inputs, scores = pad_sequence(texts, batch_first=True), torch.zeros(len(edges), device=edges.device)
        at_once = 1 + _LOGITS_AT_ONCE // (inputs.shape[1] * len(self.network.get_input_embeddings().weight))
        for first in range(0, len(inputs), at_once):  # Padding comes last, where no token sees it.
            logs = self.network(inputs[first : first + at_once], use_cache=False).logits.log_softmax(dim=-1)
            own = (first <= rows) & (rows < first + at_once)
            scores[own] = logs[rows[own] - first, places[own], edges[own, 2]]
        return scores
