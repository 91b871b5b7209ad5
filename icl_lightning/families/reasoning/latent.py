"""Latent steps, as in Coconut (Hao et al., 2024): at a pause, a model reads its own last state in place of a token.

    tokens         1      1      0      ~    ~    >
    what is read   e(1)   e(1)   e(0)   h2   h3   e(>)
    last state     h0     h1     h2     h3   h4   h5

Gradients flow through the states that are fed back. With a cache, every token passes the blocks once.
"""

from itertools import pairwise
from typing import Any, Literal, NoReturn, cast

import torch
from torch import Tensor

from icl_lightning import Batch, CachedDecoder, Decoder, Spec, Transformer, UsageError


class LatentTransformer(Transformer):
    """A transformer whose input at each pause token is its last state at the token before.

    Args:
        tokens: Always `plain`, since a state takes the place of one whole token.
    """

    def __init__(self, spec: Spec, *, tokens: Literal["plain"] = "plain", **kwargs: Any) -> None:
        if spec.pause_token is None:
            raise UsageError(
                "LatentTransformer needs a task with pause tokens, such as a length task with format=staged."
            )
        super().__init__(spec, tokens=tokens, **kwargs)
        if tokens != "plain" or not isinstance(Transformer(spec, **kwargs).decoder(), CachedDecoder):
            raise UsageError(
                "LatentTransformer needs plain tokens, and a mixer, mask and positions that have a cache: "
                "those of this package, under a causal or a window mask."
            )

    def forward(self, batch: Batch) -> Tensor:
        return _LatentDecoder(self, None).feed(batch.inputs)

    def decoder(self, loops: Tensor | None = None) -> Decoder:
        return _LatentDecoder(self, loops)

    def visit_activations(self, *_: Any) -> NoReturn:
        raise UsageError("Activations have one name each, but a LatentTransformer takes a pass for each pause.")


class _LatentDecoder(CachedDecoder):
    """Feeds the rows in stretches. A new one starts wherever some row pauses, since that needs the state before."""

    last_state: Tensor | None = None

    def feed(self, inputs: Tensor, embedded: Tensor | None = None) -> Tensor:
        if self.last_state is None and not self.spec.regions(inputs)[0][:, 0].all():
            # A stretch could then hold none of a row's tokens, and so not tell where the row starts.
            embedded = self._read_apart(inputs)
        if embedded is None:
            return self._feed_stretches(inputs)[0]
        outputs = super().feed(inputs, embedded)
        self.last_state = self.hidden[:, -1:]
        return outputs

    def select(self, examples: Tensor) -> None:
        super().select(examples)
        self.last_state = self.last_state[examples] if self.last_state is not None else None

    def _feed_stretches(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and what was read (example, token, width)."""
        embedded, is_pause = self.model.read_in(inputs), inputs == cast(int, self.spec.pause_token)
        pauses = is_pause.any(dim=0).nonzero()[:, 0].tolist()
        outputs, read = [], []
        for start, end in pairwise(sorted({0, *pauses, inputs.shape[1]})):
            first, rest = embedded[:, start : start + 1], embedded[:, start + 1 : end]
            if self.last_state is not None:
                first = self.last_state.where(is_pause[:, start, None, None], first)
            read.append(torch.cat([first, rest], dim=1))
            outputs.append(super().feed(inputs[:, start:end], read[-1]))
            self.last_state = self.hidden[:, -1:]
        return torch.cat(outputs, dim=1), torch.cat(read, dim=1)

    def _read_apart(self, prompts: Tensor) -> Tensor:
        """What is read for prompts that are padded on the left, from a pass in which they start together."""
        is_padding = self.spec.regions(prompts)[0].cumsum(dim=1) == 0
        padding_last = is_padding.argsort(dim=1, stable=True)
        _, read = _LatentDecoder(self.model, None)._feed_stretches(prompts.gather(1, padding_last))
        return read.take_along_dim(padding_last.argsort(dim=1)[..., None], dim=1)
