"""Generators that are a pure function of a key of several integers."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from icl_lightning.errors import UsageError

# torch's saved CPU state is a 24-byte header, then the Mersenne Twister's 624 words, 8 bytes each.
_HEADER_BYTES = 24
_TWISTER_WORDS = 624


def generator(*key: int) -> torch.Generator:
    """A CPU generator that shares its numbers with that of no other key."""
    if not all(isinstance(number, int | np.integer) and number >= 0 for number in key):
        raise UsageError(f"A generator's key is whole numbers from 0 up, as in generator(seed, 3), but is {key}.")
    entropy = np.random.SeedSequence(key)
    rng = torch.Generator()
    # manual_seed keeps 32 bits, so a long run would repeat batches. Fill the whole state instead.
    state = rng.get_state()
    words = state.numpy()[_HEADER_BYTES:].view(np.uint64)
    words[:_TWISTER_WORDS] = entropy.generate_state(_TWISTER_WORDS)
    return rng.set_state(state)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Fix torch's global random numbers on the CPU and a model's device, and afterwards put them back as they were."""
    gpus = [device] if device and device.type in ("cuda", "mps") else []
    with torch.random.fork_rng(gpus, device_type=gpus[0].type if gpus else "cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            state = torch.Generator(gpu).manual_seed(seed).get_state()
            torch.get_device_module(gpu).set_rng_state(state, gpu)
        yield
