"""What layers keep of the tokens that they have seen, so that a new token costs no pass over the old ones."""

from collections import Counter, defaultdict

import torch
from torch import Tensor


class Memory:
    """One tensor, with the examples first: a recurrent state that is replaced, or a sequence that is extended."""

    def __init__(self) -> None:
        self.held, self.tokens = torch.zeros(()), 0

    def extend(self, new: Tensor, axis: int) -> Tensor:
        """Add tokens along an axis, and return all so far. The room doubles when it is full, so copying is linear."""
        old, count = self.tokens, new.shape[axis]
        self.tokens += count
        earlier = [self.held.narrow(axis, 0, old)] if old else []
        if torch.is_grad_enabled():  # Writing in place would spoil the backward pass.
            self.held = torch.cat([*earlier, new], axis)
        elif old and self.tokens <= self.held.shape[axis]:
            self.held.narrow(axis, old, count).copy_(new)
        else:
            self.held = torch.cat([*earlier, new] * 2, axis)
        return self.held.narrow(axis, 0, self.tokens)


class Cache:
    """A `Memory` for each time that a layer asks in a pass, so a looped layer has its own in each loop."""

    def __init__(self) -> None:
        self.memories = defaultdict[tuple[object, int], Memory](Memory)
        self.asked = Counter[object]()

    def start_pass(self) -> None:
        self.asked.clear()

    def memory(self, owner: object) -> Memory:
        self.asked[owner] += 1
        return self.memories[owner, self.asked[owner]]

    def select(self, examples: Tensor) -> None:
        for memory in self.memories.values():
            memory.held = memory.held[examples]
