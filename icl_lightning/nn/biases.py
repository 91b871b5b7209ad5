"""Positions that add to the scores of softmax attention. Each gives every layer a module of its own.

ALiBi   -slope |i - j|
T5      table[bucket(i - j)]
FIRE    mlp(log(c |i - j| + 1) / log(c max(L, i) + 1))
"""

import math

import torch
from torch import Tensor, nn

from icl_lightning.errors import check_range
from icl_lightning.nn.positions import Positions


class ALiBiPositions(Positions):
    """Each head's scores fall with distance, at a fixed slope of its own (Press et al., 2022)."""

    def score_bias(self, heads: int) -> nn.Module:
        return _Slopes(heads)


class _Slopes(nn.Module):
    slopes: Tensor

    def __init__(self, heads: int) -> None:
        super().__init__()
        # Head h of H has 2^(-8 h / H). Heads past a power of two take the slopes between those.
        regular = 2 ** int(math.log2(heads))
        steps = torch.cat([torch.arange(regular) + 1, torch.arange(heads - regular) + 0.5])
        self.register_buffer("slopes", 2 ** (-8 * steps / regular), persistent=False)

    def forward(self, query: Tensor, key: Tensor) -> Tensor:
        return -self.slopes * (query - key).abs().unsqueeze(-1)


class T5Positions(Positions):
    """A learned bias for each head and bucket of distances (Raffel et al., 2020).

    Args:
        buckets: Half hold one distance each, and the others widen logarithmically. Later keys have as many again.
        max_distance: Where the buckets end. The last also holds all that is further.
    """

    def __init__(self, buckets: int = 32, max_distance: int = 128) -> None:
        self.buckets = check_range("buckets", buckets, 2, 2**16)
        self.max_distance = check_range("max_distance", max_distance, buckets // 2 + 1)

    def score_bias(self, heads: int) -> nn.Module:
        return _Buckets(heads, self)


class _Buckets(nn.Module):
    def __init__(self, heads: int, settings: T5Positions) -> None:
        super().__init__()
        self.table, self.settings = nn.Embedding(2 * settings.buckets, heads), settings
        nn.init.zeros_(self.table.weight)  # So a bucket that training never reaches adds no noise.

    def forward(self, query: Tensor, key: Tensor) -> Tensor:
        distance, buckets = (query - key).abs(), self.settings.buckets
        exact = buckets // 2
        share = (distance.clamp(min=exact) / exact).log() / math.log(self.settings.max_distance / exact)
        far = (exact + (share * (buckets - exact)).long()).clamp(max=buckets - 1)
        return self.table(distance.where(distance < exact, far) + buckets * (key > query))


class FIREPositions(Positions):
    """A small MLP of the distance, as a share of the query's own index, both on a log scale (Li et al., 2024).

    Args:
        threshold: The first value of L, which is learned. Queries before L all measure distance on one scale.
    """

    def __init__(self, threshold: float = 512.0) -> None:
        self.threshold = check_range("threshold", threshold, 1, 2**31)

    def score_bias(self, heads: int) -> nn.Module:
        return _Interpolation(heads, self.threshold)


class _Interpolation(nn.Module):
    def __init__(self, heads: int, threshold: float) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(1, 32), nn.ReLU(), nn.Linear(32, heads, bias=False))
        self.logarithms = nn.Parameter(torch.tensor([0.1, threshold]).log())  # Of c and L, which so stay positive.

    def forward(self, query: Tensor, key: Tensor) -> Tensor:
        c, threshold = self.logarithms.exp()
        share = (c * (query - key).abs()).log1p() / (c * threshold.maximum(query)).log1p()
        return self.mlp(share.unsqueeze(-1))
