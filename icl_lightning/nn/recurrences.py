"""Our layers that pass information from each token to the next, and the short convolution."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from icl_lightning.core.hardware import full_precision
from icl_lightning.nn.attention import MixerShape, MultiHead
from icl_lightning.nn.context import Context, Layer
from icl_lightning.nn.scan import scan


class LSTMLayer(Layer):
    """One LSTM layer, and a projection. It skips padding."""

    def __init__(self, shape: MixerShape) -> None:
        super().__init__()
        # This holds the weights of an `nn.LSTM`, which `torch.compile` would refuse.
        self.lstm = nn.RNNBase("LSTM", shape.width, shape.width)
        self.out = nn.Linear(shape.width, shape.width, bias=shape.bias)

    def forward(self, hidden: Tensor, allowed: Tensor | Context) -> Tensor:
        context = Context.of(allowed)
        state = self.out.weight.new_zeros(len(hidden), 2, hidden.shape[-1])
        if memory := context.memory(self):  # Token by token, since the state after each row's last one is needed.
            state, outputs = state + memory.held, []
            is_real = context.unpadded(torch.ones_like(hidden, dtype=torch.bool))
            for token, present in zip(hidden.split(1, dim=1), is_real.split(1, dim=1), strict=True):
                output, after = self._run(token, state)
                state = after.where(present, state)
                outputs.append(output)
            memory.held = state
            return self.out(torch.cat(outputs, dim=1))
        if context.present is None:
            return self.out(self._run(hidden, state)[0])
        padding_last = (~context.present).argsort(dim=1, stable=True).unsqueeze(-1)
        in_order, _ = self._run(hidden.take_along_dim(padding_last, dim=1), state)
        return self.out(in_order.take_along_dim(padding_last.argsort(dim=1), dim=1))

    def _run(self, hidden: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and the state after them. A state is h and c, as (example, 2, width)."""
        weights: list[Tensor] = list(self.lstm.all_weights[0])
        start = state.transpose(0, 1).contiguous().chunk(2)
        with full_precision(hidden):  # cuDNN would run it in float16, whatever was asked.
            # With biases, one layer, no dropout, one direction, and the examples first.
            outputs, *end = torch.lstm(hidden.to(state), start, weights, True, 1, 0.0, self.training, False, True)
        return outputs, torch.cat(end).transpose(0, 1)


class GatedRecurrenceLayer(MultiHead):
    """For each head, `S_t = a_t S_(t-1) + v_t k_t^T` and `o_t = S_t q_t / length`. Token t chooses its gate a_t."""

    def __init__(self, shape: MixerShape) -> None:
        super().__init__(shape)
        self.length = shape.length
        self.forget = nn.Linear(shape.width, shape.heads)
        self.out = nn.Linear(shape.width, shape.width, bias=shape.bias)

    def forward(self, hidden: Tensor, allowed: Tensor | Context) -> Tensor:
        context = Context.of(allowed)
        query, key, value = self.hooked(*self.split_heads(hidden))
        # At the start, a gate remembers for about as long as the longest input.
        log_decay = -F.softplus(self.forget(hidden).to(hidden.dtype) - math.log(self.length)).mT.unsqueeze(-1)
        mixed = scan(query, context.unpadded(key), value, None, context.unpadded(log_decay), context.memory(self))
        mixed = mixed.to(hidden.dtype) / self.length
        return self.out(rearrange(mixed, "example head token channel -> example token (head channel)"))


class ShortConvolution(Layer):
    """Each channel becomes a learned blend of its values at the latest few tokens. Padding adds zeros."""

    def __init__(self, width: int, size: int, bias: bool = False) -> None:
        super().__init__()
        # Three axes, as in nn.Conv1d, so that Muon does not take it for a matrix.
        self.taps = nn.Parameter(torch.randn(size, 1, width) / size**0.5)
        self.bias = nn.Parameter(torch.zeros(width)) if bias else None

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        size, tokens = len(self.taps), hidden.shape[1]
        padded = F.pad(context.unpadded(hidden), (0, 0, size - 1, 0))
        if memory := context.memory(self):
            padded[:, : size - 1] = memory.held
            memory.held = padded[:, tokens:]
        blended = hidden * self.taps[-1]
        for start in range(size - 1):
            blended = torch.addcmul(blended, padded[:, start : start + tokens], self.taps[start])
        return blended if self.bias is None else blended + self.bias
