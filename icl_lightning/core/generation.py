"""Writing token by token: after a user's prompts, and where a task's answer is to be written."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from icl_lightning.core.contracts import Batch, Predictor, Spec
from icl_lightning.core.decoder import Decoder, rolled
from icl_lightning.core.passes import evaluating
from icl_lightning.core.task import MAX_SEED
from icl_lightning.errors import UsageError, check_range

MAX_TOKENS = 10**6


class Step(NamedTuple):
    """The rows that wrote a token, how many they had written before, the tokens, and the logits behind them."""

    rows: Tensor
    done: int
    tokens: Tensor
    logits: Tensor


@torch.inference_mode()  # A sixth faster than without gradients alone, where a token costs little but its calls.
def generate(
    model: Any,
    prompts: Tensor | Sequence[Sequence[int] | Tensor],
    *,
    max_tokens: int = 256,
    temperature: float = 0.0,
    seed: int = 0,
    stop: int | None = None,
    loops: Tensor | None = None,
) -> list[list[int]]:
    """The tokens that a model writes after each prompt, up to and including its stop token.

    Args:
        model: A model of tokens, whose classes are tokens too.
        prompts: Rows of tokens, of any lengths. Padding tokens are left out.
        max_tokens: The most to write after a prompt.
        temperature: Sample from the logits divided by this. With 0, take the likeliest token.
        seed: Seeds the samples, and any noise in the model.
        stop: The token that ends a row. By default, the `stop_token` of the model's spec.
        loops: Each prompt's loop count, for a model under `OracleHalting`.
    """
    spec = model.spec
    if spec.inputs != "tokens" or not (spec.causal and spec.classifies) or spec.output_size > spec.input_size:
        raise UsageError("generate needs a causal model that reads tokens and predicts the next one.")
    check_range("max_tokens", max_tokens, 1, MAX_TOKENS)
    check_range("seed", seed, 0, MAX_SEED)
    rows = [torch.as_tensor(prompt) for prompt in prompts]
    if spec.padding_token is not None:
        rows = [row[row != spec.padding_token] if row.ndim == 1 else row for row in rows]
    if not rows or any(row.ndim != 1 or not len(row) or row.is_floating_point() for row in rows):
        raise UsageError("prompts must be rows of one token or more, such as [[0, 1, 3], [1, 3]].")
    inputs = pad_sequence(rows, batch_first=True).long()
    for extreme in inputs.aminmax():
        check_range("A prompt's token", int(extreme), 0, spec.input_size - 1)

    written: list[list[int]] = [[] for _ in rows]
    with evaluating(model, Batch(inputs, inputs, inputs, loops, seed=seed)) as batch:
        lengths = batch.inputs.new_tensor([len(row) for row in rows])
        limits, stop = torch.full_like(lengths, max_tokens), spec.stop_token if stop is None else stop
        for step in _write(model, spec, batch, lengths, limits, temperature, stop):
            for row, token in zip(step.rows.tolist(), step.tokens.tolist(), strict=True):
                written[row].append(token)
    return written


@torch.no_grad()
def write_answers(predictor: Predictor, batch: Batch, spec: Spec, temperature: float = 0.0) -> tuple[Tensor, Tensor]:
    """The tokens (example, position) that the predictor chooses where the answer goes, and their logits.

    It is shown the inputs up to the answer token. It fills the room that the row has, wherever the true answer ends.
    """
    with evaluating(predictor, batch) as moved:
        _, in_answer = spec.regions(moved.inputs)
        starts, room = in_answer.int().argmax(dim=1), in_answer.sum(dim=1).clamp(min=1)
        tokens = torch.zeros_like(moved.inputs)
        logits = torch.zeros(*tokens.shape, spec.output_size, device=tokens.device)
        measurements: dict[str, Tensor] = {}
        for step in _write(predictor, spec, moved, starts + 1, room, temperature, stop=None):
            places = step.rows, starts[step.rows] + step.done
            tokens[places], logits[places] = step.tokens, step.logits.to(logits)
            for name, values in getattr(predictor, "measurements", {}).items():  # Those of each row's last pass.
                measurements.setdefault(name, values.new_zeros(len(tokens)))[step.rows] = values
    getattr(predictor, "measurements", {}).update(measurements)
    return tokens.to(batch.inputs.device), logits.to(batch.inputs.device)


def as_written(predictor: Predictor, batch: Batch, spec: Spec) -> Batch:
    """The batch as the predictor reads it: with its own greedy choices in place of any true answer in the inputs."""
    if not spec.autoregressive:
        return batch
    _, in_answer = spec.regions(batch.inputs)
    tokens = _readable(write_answers(predictor, batch, spec)[0], spec)
    return batch._replace(inputs=tokens.roll(1, dims=1).where(in_answer & F.pad(in_answer, (1, -1)), batch.inputs))


def _write(
    predictor: Any, spec: Spec, batch: Batch, lengths: Tensor, limits: Tensor, temperature: float, stop: int | None
) -> Iterator[Step]:
    """Continue the first `lengths` inputs of each row, until it has written `stop` or `limits` tokens."""
    check_range("temperature", temperature, 0)
    # Without a token to pad with, only prompts of one length can go together.
    groups = lengths if spec.padding_token is None else torch.zeros_like(lengths)
    for group in groups.unique():
        rows = (groups == group).nonzero()[:, 0]
        loops = None if batch.loops is None else batch.loops[rows]
        decoder = predictor.decoder(loops) if hasattr(type(predictor), "decoder") else Decoder(predictor, spec, loops)
        new = _padded_on_the_left(batch.inputs[rows], lengths[rows], spec.padding_token or 0)
        for done in range(int(limits[rows].max())):
            logits = decoder.feed(new)[:, -1]
            tokens = _sampled(logits, temperature) if temperature else logits.argmax(dim=-1)
            yield Step(rows, done, tokens, logits)
            goes_on = (limits[rows] > done + 1) & (tokens != (-1 if stop is None else stop))
            if not goes_on.all():
                if not goes_on.any():
                    break
                decoder.select(goes_on.nonzero()[:, 0])
                rows, tokens = rows[goes_on], tokens[goes_on]
            new = _readable(tokens, spec)[:, None]


def _padded_on_the_left(inputs: Tensor, lengths: Tensor, padding: int) -> Tensor:
    places = torch.arange(int(lengths.max()), device=inputs.device)
    prompts = inputs[:, : len(places)].where(places < lengths[:, None], padding)
    return rolled(prompts, -lengths[:, None])


def _sampled(logits: Tensor, temperature: float) -> Tensor:
    below_best = logits.float() - logits.amax(dim=-1, keepdim=True)  # So that no low temperature overflows.
    return torch.multinomial((below_best / temperature).softmax(dim=-1), 1)[:, 0]


def _readable(tokens: Tensor, spec: Spec) -> Tensor:
    """A model that writes padding reads a 0 there, since no layer would see the padding."""
    return tokens if spec.padding_token is None else tokens.masked_fill(tokens == spec.padding_token, 0)
