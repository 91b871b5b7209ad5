"""The recurrence that every mixer with a matrix state shares. For each head, from a state of zeros:

    S = a_t S                       decay
    u_t = v_t - b_t S k_t           erase what the state already holds under this key
    S = S + u_t k_t^T               write
    o_t = S q_t                     read

It is computed in chunks (Dao and Gu, 2024; Yang et al., 2024): by products of all pairs of tokens inside a chunk, and
through the state between chunks. So time and memory are linear in the length.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from icl_lightning.core.hardware import full_precision
from icl_lightning.nn.cache import Memory

CHUNK = 32


def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    erase: Tensor | None = None,
    log_decay: Tensor | None = None,
    memory: Memory | None = None,
) -> Tensor:
    """All o_t, from (example, head, token, channel). b and log a have one channel, and are 0 by default.

    With a `memory`, the state goes on from what that holds, and is left there.
    """
    tokens, dtype = key.shape[-2], torch.promote_types(value.dtype, torch.float32)
    chunks = 1 if tokens <= 2 * CHUNK else -(-tokens // CHUNK)
    size, needs_state = -(-tokens // chunks), chunks > 1 or memory is not None

    def chunked(part: Tensor) -> Tensor:
        part = F.pad(part, (0, 0, 0, chunks * size - tokens)) if chunks * size > tokens else part
        return part.to(dtype).contiguous().unflatten(-2, (chunks, size))

    with full_precision(key):  # There is no triangular solve in 16 bits.
        query, key, value = chunked(query), chunked(key), chunked(value)
        log_decay = key.new_zeros(1, 1, chunks, size, 1) if log_decay is None else chunked(log_decay)
        # kept[t, s] = a_(s+1) ... a_t. A difference of running sums would lose a slow decay after a fast one.
        lower = key.new_ones(size, size).tril()
        kept = (log_decay * lower.tril(-1)).cumsum(dim=-2).exp_()  # Above the diagonal it means nothing.
        since_start = log_decay.cumsum(dim=-2).exp()
        if erase is not None:  # (I + strictly_lower(b K K^T kept)) U = V - b K since_start S^T
            erased = chunked(erase) * key
            right = torch.cat([value, erased * since_start], dim=-1) if needs_state else value
            solved = torch.linalg.solve_triangular(erased @ key.mT * kept, right, upper=False, unitriangular=True)
            value, recalled = solved.tensor_split([value.shape[-1]], dim=-1)
        scores = query @ key.mT * lower * kept
        if not needs_state:
            return (scores @ value).squeeze(2)

        # A whole chunk takes the transposed state to `carried @ state + added`.
        written = key.mT * kept[..., -1:, :]
        carried, added = since_start[..., -1:, :], written @ value
        if erase is not None:
            carried = carried * torch.eye(key.shape[-1], device=key.device) - written @ recalled
        states = [torch.zeros_like(added[:, :, 0]) + (memory.held if memory else 0)]
        for carry, add in zip(carried.unbind(2), added.unbind(2), strict=True):
            states.append(torch.addcmul(add, carry, states[-1]) if erase is None else carry @ states[-1] + add)
        if memory:
            memory.held = states[-1]
        state = torch.stack(states[:-1], dim=2)
        value = value if erase is None else value - recalled @ state
        return (scores @ value).add_(since_start * query @ state).flatten(2, 3)[:, :, :tokens]
