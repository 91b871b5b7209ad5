"""The linear-attention transformer of Lutz et al. (2025): attention alone, with no MLP, norm or read-in.

Its state Z has a row for each row of the prompt. The columns are those of [A; B], then a copy of [C; 0] for each
machine. The prediction is minus the D block that the last layer leaves, averaged over the copies.
In training, and only then, each layer's state is clamped.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import einsum, rearrange, reduce, repeat
from torch import Tensor, nn

from icl_lightning import Batch, Model, Spec, UsageError, check_range
from icl_lightning.families.completion.eagle_rule import ETA, GAMMA, check_regime, random_sketches, squared_norm

MAX_LAYERS = 1024
# Each layer cubes the state, so in training a rare prompt of large norm would overflow, and make every weight NaN.
_TRAINING_LIMIT = 100.0


class Products(NamedTuple):
    """All that a layer's output depends on: W_Q W_K^T and W_V W_P^T, each (head, column, column)."""

    query_key: Tensor
    value_projection: Tensor


class Sketches(NamedTuple):
    """Orthonormal (column, rank): S, on which a layer attends, and T, which it changes. None is all columns."""

    keys: Tensor | None = None
    values: Tensor | None = None


class Factors(NamedTuple):
    """W_Q, W_K and W_V, each (head, read, rank), on the columns that a head reads, and W_P (head, column, rank)."""

    query: Tensor
    key: Tensor
    value: Tensor
    projection: Tensor

    def multiplied(self, reads: Tensor) -> Products:
        """`reads` (head, read, column) picks each head's columns."""
        return Products(reads.mT @ self.query @ self.key.mT @ reads, reads.mT @ self.value @ self.projection.mT)


def attend(state: Tensor, visible: Tensor, weights: Products) -> Tensor:
    """Z + sum over heads of (Z W_QK Z^T * mask) Z W_VP, for Z (prompt, row, column) and the mask (prompt, row)."""
    gram = (state * visible.unsqueeze(-1)).mT @ state
    values = einsum(gram, weights.value_projection, "prompt key value, head value out -> prompt head key out")
    return state + state @ einsum(weights.query_key, values, "head query key, prompt head key out -> prompt query out")


class _Heads(nn.Module):
    """One layer's weights: a set for each head, or the first head's for all of them."""

    def __init__(self, reads: Tensor, key_rank: int, value_rank: int, init_std: float, shared: bool) -> None:
        super().__init__()
        self.shared = shared
        heads, read, columns = (reads[:1] if shared else reads).shape
        # The heads are stacked, so that the optimisers see matrices.
        self.query = nn.Parameter(init_std * torch.randn(heads * read, key_rank))
        self.key = nn.Parameter(init_std * torch.randn(heads * read, key_rank))
        self.value = nn.Parameter(init_std * torch.randn(heads * read, value_rank))
        self.projection = nn.Parameter(init_std * torch.randn(heads * columns, value_rank))

    def forward(self, reads: Tensor) -> Products:
        sets = 1 if self.shared else len(reads)
        factors = Factors(*(getattr(self, name).unflatten(0, (sets, -1)) for name in Factors._fields))
        if self.shared:
            # A head counts the machines from its own, so each writes to itself what the first head writes to itself.
            by_machine = reads @ factors.projection  # (machine, read, rank)
            turned = [(reads.mT @ by_machine.roll(head, dims=0)).sum(dim=0) for head in range(len(reads))]
            factors = factors._replace(projection=torch.stack(turned))
        return factors.multiplied(reads)

    def assign(self, factors: Factors) -> None:
        kept = slice(1 if self.shared else None)
        self.load_state_dict({name: matrix[kept].flatten(0, 1) for name, matrix in factors._asdict().items()})


class CompletionTransformer(Model):
    """Linear attention over the rows of a matrix. Scored rows are hidden as keys.

    Args:
        layers: The number of layers.
        machines: The number of heads. Each reads its share of the columns of A and B, and its copy of C and D.
        shared_heads: Whether all machines have the same weights, as in the paper.
        sketch: The columns r of W_Q and W_K. W_V and W_P have r + n'. By default, all have as many as a head reads.
        init_std: The standard deviation of the first weights.
    """

    reads: Tensor

    def __init__(
        self,
        spec: Spec,
        *,
        layers: int = 4,
        machines: int = 1,
        shared_heads: bool = False,
        sketch: int | None = None,
        init_std: float = 0.05,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        self.columns, self.machines, self.sketch = spec.input_size - spec.output_size, machines, sketch
        if spec.inputs != "vectors" or spec.loss != "squared_error" or spec.causal or self.columns < 1:
            raise UsageError(
                "CompletionTransformer needs the rows of a matrix, as CompletionTask gives them: it has no read-in "
                "and no causal mask. For other tasks, use Transformer with mixer: linear."
            )
        check_range("layers", layers, 1, MAX_LAYERS)
        check_range("init_std", init_std, 0)
        check_regime(self.columns, machines, sketch)
        if self.columns % machines:
            raise UsageError(f"machines must divide the {self.columns} columns of A, but is {machines}.")
        if shared_heads and machines == 1:
            raise UsageError("shared_heads cannot act on one head. Set machines too, or set shared_heads to false.")
        self.shared_heads = shared_heads

        identity = torch.eye(self.columns + machines * spec.output_size)
        blocks = (identity[: self.columns], identity[self.columns :])
        reads = torch.cat([rearrange(b, "(head read) column -> head read column", head=machines) for b in blocks], 1)
        self.register_buffer("reads", reads, persistent=False)
        key_rank, value_rank = (sketch, sketch + spec.output_size) if sketch else (reads.shape[1], reads.shape[1])
        self.layers = nn.ModuleList(_Heads(reads, key_rank, value_rank, init_std, shared_heads) for _ in range(layers))

    @classmethod
    @torch.no_grad()
    def from_rule(
        cls,
        spec: Spec,
        batch: Batch,
        *,
        eta: float = ETA,
        gamma: float = GAMMA,
        rng: torch.Generator | None = None,
        **kwargs: Any,
    ) -> "CompletionTransformer":
        """The transformer whose layers are steps of EAGLE, in the batch's precision.

        Args:
            spec: The task's sizes.
            batch: Sets each layer's norm N, to the largest among its prompts. For one prompt, the model is `eagle`.
            eta: The step of A and B, times N.
            gamma: The step of C and D, times N.
            rng: Draws the sketches, as in `eagle`.
            kwargs: Arguments of the constructor, such as `layers`, `machines` or `sketch`.
        """
        model = cls(spec, **kwargs).to(batch.inputs)
        sketches = random_sketches(batch.inputs[..., : model.columns], model.sketch, rng)
        model.assign(model.rule_layers(batch, eta, gamma, (Sketches(s, s) for s in sketches)))
        return model.eval()

    def assign(self, weights: Iterable[Factors]) -> None:
        """Set each layer's weights in turn."""
        for layer, factors in zip(self.layers, weights, strict=False):
            layer.assign(factors)  # type: ignore[operator]

    def rule_layers(self, batch: Batch, eta: float, gamma: float, sketches: Iterable[Sketches]) -> Iterator[Factors]:
        """The rule's weights for each layer in turn. It takes each norm from its own state."""
        state = self._first_state(batch)
        for pair in sketches:
            norms = self.largest_norms(state, batch, pair.keys)
            factors = self.rule_factors(pair, torch.ones_like(norms), -eta / norms, -gamma / norms)
            state = attend(state, ~batch.scored, factors.multiplied(self.reads))
            yield factors

    def largest_norms(self, state: Tensor, batch: Batch, sketch: Tensor | None) -> Tensor:
        """N for each head: the largest |A S|^2 among the prompts, since fixed weights take one step for them all."""
        a = state[..., : self.columns] * ~batch.scored.unsqueeze(-1)
        if not a.square().sum().isfinite():
            raise UsageError("The model overflows on one of these prompts, so they have no norm. Try fewer examples.")
        a = rearrange(a, "prompt row (head column) -> prompt head row column", head=self.machines)
        norms = squared_norm(a, sketch).amax(dim=0).flatten()
        return norms.max().expand_as(norms) if self.shared_heads else norms

    def rule_factors(self, sketches: Sketches, a1: Tensor, a2: Tensor, a3: Tensor) -> Factors:
        """A layer with W_QK = diag(a1 S S^T, 0) and W_VP = diag(a2 T T^T, a3 I). The constants are (head,).

        A head changes its own columns of A and B, and adds its share to every copy of C and D.
        """
        heads, read, _ = self.reads.shape
        own, hidden = self.columns // heads, self.spec.output_size
        s, t = (torch.eye(own).to(self.reads) if sketch is None else sketch for sketch in sketches)
        key = F.pad(s, (0, 0 if self.sketch else hidden, 0, hidden)).expand(heads, read, -1)
        value = torch.block_diag(t, torch.eye(hidden).to(t)).expand(heads, read, -1)
        to_left = self.reads[:, :own].mT @ t
        to_right = self.reads[:, own:].mT.mean(dim=0)
        a1, a2, a3 = (rearrange(constant, "head -> head 1 1") for constant in (a1, a2, a3))
        return Factors(a1 * key, key, value, torch.cat([a2 * to_left, a3 * to_right], dim=-1))

    def products(self) -> list[Products]:
        """Each layer's weights, multiplied out."""
        return [layer(self.reads) for layer in self.layers]

    def states(self, batch: Batch, weights: Iterable[Products] | None = None) -> Iterator[Tensor]:
        """Z after each layer: with the model's weights, or with others in their place."""
        state = self._first_state(batch)
        for layer in self.products() if weights is None else weights:
            state = attend(state, ~batch.scored, layer)
            if self.training and state.requires_grad:
                state = state.clamp(-_TRAINING_LIMIT, _TRAINING_LIMIT)
            yield state

    def _first_state(self, batch: Batch) -> Tensor:
        left, right = batch.inputs[..., : self.columns], batch.inputs[..., self.columns :]
        return torch.cat([left, repeat(right, "... column -> ... (copy column)", copy=self.machines)], dim=-1)

    def visit_activations(self, batch: Batch, visitor: Callable[[str, Tensor], Tensor]) -> Tensor:
        """`forward` for `capture` and `patch`: it forms the maps and the heads that `attend` multiplies away."""
        state = self._first_state(batch)
        for layer, (query_key, value_projection) in enumerate(self.products()):
            state = visitor(f"{layer}.input", state)
            rows = rearrange(state, "prompt row column -> prompt 1 row column")
            pattern = visitor(f"{layer}.pattern", rows @ query_key @ rows.mT * ~batch.scored[:, None, None])
            heads = visitor(f"{layer}.heads", (pattern @ rows @ value_projection).transpose(1, 2))
            state = visitor(f"{layer}.state", state + visitor(f"{layer}.attention", heads.sum(dim=2)))
        return self.read_out(state)

    def read_out(self, state: Tensor) -> Tensor:
        """The predictions that a state holds."""
        return -reduce(state[..., self.columns :], "... (copy column) -> ... column", "mean", copy=self.machines)

    def forward(self, batch: Batch) -> Tensor:
        *_, state = self.states(batch)
        return self.read_out(state)
