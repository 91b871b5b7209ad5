"""Which heads form an induction circuit (Olsson et al., 2022)? Each public function here is a command of `icl analyze`.

tokens    a  b  c  a        With a previous-token head, `b` attends to the first `a`, and is marked as "after a".
                            With an induction head, the last `a` attends to that mark, and copies `b`.
"""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import compress

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from torch import Tensor, nn

from icl_lightning import (
    Batch,
    Count,
    Means,
    Report,
    Row,
    Rows,
    Run,
    Task,
    UsageError,
    beside_random_heads,
    capture,
    figures,
    generator,
    patch,
    progress,
)
from icl_lightning.families.induction.bursty import BurstyTask
from icl_lightning.families.induction.common import follows_match

_ROLES = ("previous_token", "induction")
_CONTROL_KEY = 4  # For the generator, past the keys of the splits and of the classes' means.
_MAX_WEIGHTS = 2**20  # In one head's attention maps at a time.
_USUAL_WEIGHTS = 2**27  # In all of them, unless the user asks for more examples.


@torch.no_grad()
def induction(run: Run, *, evaluation: str | None = None, examples: int | None = None) -> Report:
    """Score each head as a previous-token head and an induction head, and ablate the best beside other heads.

    Args:
        evaluation: The recipe's evaluation whose sequences are used. By default, the standard one.
        examples: Validation sequences to score the heads on, and test sequences to ablate them on. By default 512, or
            the evaluation's if it has fewer. Rows of over 512 positions get fewer still. A file is scored whole.
    """
    setup = run.setup(evaluation)
    task, model, *_ = setup
    if examples is None:
        examples = setup.at_most(min(512, math.ceil(_USUAL_WEIGHTS / task.spec.max_length**2)))
    if task.spec.inputs != "tokens" and not isinstance(task, BurstyTask):
        raise UsageError(f"This analysis needs tokens or a BurstyTask, but {type(task).__name__} has vectors.")
    scores, mean_outputs = _score_heads(model, task, examples)
    shares = {(row.predictor, row.metric): row.value for row in scores}
    heads = [name for name, role in shares if role == "induction" and name != "uniform"]

    # Heads often share a role, and then the loss of one shows nothing. So all that have it are ablated together.
    best, notes = {}, [f"The ablations' metrics are means over the whole axis ({task.axis})."]
    for role in _ROLES:
        own = torch.tensor([shares[head, role] for head in heads])
        best[role] = own >= own.max().clamp(max=(1 + shares["uniform", role]) / 2)
        notes.append(f"The best for {role}: {', '.join(compress(heads, best[role]))}.")
    batches = list(setup.batches(examples))
    tested = Count(sum(len(batch.inputs) for batch in batches), task.left_out(setup.split))
    ablations = Rows(_ablate(model, task, batches, best, mean_outputs), tested)
    if not any(row.predictor == "other heads" for row in ablations):
        notes.append("Every head is among the best, so none is left for a control.")

    # The figure has one panel for all ablations, with a dot for each on the task's first metric.
    dots = [
        Row("heads ablated", f"{row.evaluation}: {row.predictor} ({row.x})", row.metric, None, *row[4:])
        for row in ablations
        if row.metric == ablations[0].metric
    ]
    rows, figure = [*scores, *ablations], figures.draw_rows([*scores, *dots], "heads")
    return Report(rows, axis="heads", figures={"induction": figure}, printed=[*rows, *notes])


def _score_heads(model: nn.Module, task: Task, examples: int) -> tuple[list[Row], dict[str, Tensor]]:
    """Each head's share of attention on each role's keys, and each layer's mean output (head, channel)."""
    means, sums, total, scored = Means(), dict[str, Tensor](), 0, 0
    for whole in task.held_out("validation", examples):
        count, length = whole.scored.shape
        scored += count
        for part in progress(torch.arange(count).split(max(1, _MAX_WEIGHTS // length**2)), "Scoring heads"):
            batch = whole.select(part)
            found = {name: each.float().cpu() for name, each in capture(model, batch, ["*.pattern", "*.heads"]).items()}
            layers = [name.removesuffix(".pattern") for name in found if name.endswith(".pattern")]
            tokens = found[f"{layers[0]}.pattern"].shape[-1]
            keys, present = _role_keys(model, task, batch, tokens)
            total += int(present.sum())
            for layer in layers:
                sums[f"{layer}.heads"] = sums.get(f"{layer}.heads", 0) + found[f"{layer}.heads"][present].sum(dim=0)
                for head, pattern in enumerate(found[f"{layer}.pattern"].unbind(dim=1)):
                    _add_shares(means, f"head {layer}.{head}", pattern, keys, layer=layer, head=head)
            _add_shares(means, "uniform", present[:, None].expand(-1, tokens, -1).tril().float(), keys)
    if not (rows := means.rows()):
        raise UsageError("No scored token repeats an earlier one, so an induction head has nowhere to attend.")
    return Rows(rows, Count(scored, task.left_out("validation"))), {
        name: summed / total for name, summed in sums.items()
    }


def _role_keys(model: nn.Module, task: Task, batch: Batch, tokens: int) -> tuple[dict[str, Tensor], Tensor]:
    """Booleans: for each role, where its heads attend (example, query, key); and the tokens that are not padding."""
    symbols = batch.latents if isinstance(task, BurstyTask) else batch.inputs
    assert symbols is not None
    # A position may have several tokens, as when labels are interleaved. Only the one that predicts matches another.
    examples, length = batch.scored.shape
    evenly = (torch.arange(length) * (tokens - 1) // max(length - 1, 1)).expand(examples, -1)
    places = getattr(model, "answer_tokens", evenly)
    has_token = F.pad(places.diff() != 0, (1, 0), value=True)

    def by_token(values: Tensor, elsewhere: Tensor) -> Tensor:
        return elsewhere.index_put((has_token.nonzero()[:, 0], places[has_token]), values[has_token])

    in_text = (places[:, :1] <= torch.arange(tokens)) & (torch.arange(tokens) <= places.amax(dim=1, keepdim=True))
    symbols = by_token(symbols, symbols.new_full(in_text.shape, -1))
    scored, present = (
        by_token(batch.scored, torch.zeros_like(in_text)),
        by_token(task.spec.regions(batch.inputs)[0], in_text),
    )
    induction = follows_match(symbols) & scored.unsqueeze(-1)
    # The circuit needs a previous-token head only at the tokens that the induction head reads.
    previous_token = torch.diag_embed(induction.any(dim=1)[:, 1:], offset=-1)
    return {"previous_token": previous_token, "induction": induction}, present


def _add_shares(means: Means, name: str, pattern: Tensor, keys: Mapping[str, Tensor], **place: str | int) -> None:
    """A sequence is one measurement. Without a softmax, weights count by their size."""
    weights = F.normalize(pattern.abs(), p=1, dim=-1)
    for role, wanted in keys.items():
        queries = wanted.any(dim=-1).sum(dim=-1)
        total = einsum(weights, wanted.float(), "example query key, example query key -> example")
        means.add("scores", name, role, (total / queries)[queries > 0], None, True, **place)


def _ablate(
    model: nn.Module,
    task: Task,
    batches: Iterable[Batch],
    best: Mapping[str, Tensor],
    mean_outputs: Mapping[str, Tensor],
) -> list[Row]:
    """The task's metrics with no head ablated, with each role's best, and with as many heads of neither role."""
    means, rng = Means(), generator(task.eval_seed, _CONTROL_KEY)
    taken = torch.stack(list(best.values())).any(dim=0)
    layers = {name: len(mean) for name, mean in mean_outputs.items()}

    def add(evaluation: str, predictor: str, batch: Batch, ablated: Mapping[str, Tensor]) -> None:
        changes = {name: partial(_to_mean, mean_outputs[name], heads) for name, heads in ablated.items()}
        count = sum(int(heads[0].sum()) for heads in ablated.values())
        for metric, score in task.score(patch(model, batch, changes).cpu(), batch).items():
            means.add(evaluation, predictor, metric, score.values, count, score.proportion)

    for batch in progress(batches, "Ablating"):
        add("intact", "model", batch, {})
        for role, heads in best.items():
            for predictor, chosen in beside_random_heads(heads, taken, layers, len(batch.inputs), rng).items():
                add(role, predictor.replace("random", "other"), batch, chosen)
    return means.rows()


def _to_mean(mean: Tensor, ablated: Tensor, outputs: Tensor) -> Tensor:
    ablated = rearrange(ablated.to(outputs.device), "example head -> example 1 head 1")
    return torch.where(ablated, mean.to(outputs), outputs)
