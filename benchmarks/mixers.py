"""Time Mamba2 and Gated DeltaNet beside the CPU path of `transformers`, forward and backward, in CPU time.

python benchmarks/mixers.py [--width 64] [--heads 4] [--batch 4] [--tokens 64 256 1024 4096]
python benchmarks/mixers.py --compile  # Also compile Mamba2's two layers, which takes minutes.
python benchmarks/mixers.py --memory MIXER

The two layers have equal sizes. The Mamba2 of `transformers` gets the fastest of three sizes of chunk.
"""

import argparse
import resource
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import icl_lightning as icl
from icl_lightning.nn.context import Context
from icl_lightning.nn.mixers import as_mixer

Layer = Callable[[Tensor], Tensor]


def references(mixer: str, width: int, heads: int) -> list[Layer]:
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextConfig, Qwen3NextGatedDeltaNet

    size = width // heads
    if mixer == "mamba2":
        sizes = {"hidden_size": width, "num_heads": heads, "head_dim": 2 * size, "state_size": size, "n_groups": 1}
        return [Mamba2Mixer(Mamba2Config(chunk_size=chunk, **sizes), 0) for chunk in (32, 64, 256)]
    sizes = {"linear_key_head_dim": size, "linear_value_head_dim": size}
    sizes |= {"linear_num_key_heads": heads, "linear_num_value_heads": heads}
    return [Qwen3NextGatedDeltaNet(Qwen3NextConfig(hidden_size=width, **sizes), 0)]


def milliseconds(layers: list[Layer], hidden: Tensor, repeats: int) -> list[float]:
    """The least time of each. They take turns, so that a busy machine slows all alike."""
    times: list[list[float]] = [[] for _ in layers]
    for _ in range(repeats):
        for layer, own in zip(layers, times, strict=True):
            start = time.process_time()
            layer(hidden).square().sum().backward()
            own.append(1000 * (time.process_time() - start))
    return [min(own) for own in times]


def compare(name: str, layers: list[Layer], hidden: Tensor) -> None:
    """Print our layer, which is the first, beside the fastest of the others."""
    tokens = hidden.shape[1]
    ours, *theirs = milliseconds(layers, hidden, repeats=max(5, 2048 // tokens))
    print(f"| {name} | {tokens} | {ours:.1f} | {min(theirs):.1f} | {min(theirs) / ours:.1f} |", flush=True)


def peak_memory(mixer: str, tokens: int = 32_768) -> None:
    spec = icl.Spec(inputs="vectors", input_size=4, output_size=1, loss="squared_error", max_length=tokens)
    model = icl.Transformer(spec, width=32, mixer=as_mixer(mixer), positions=icl.NoPositions())
    model(icl.Batch(torch.randn(1, tokens, 4), torch.zeros(1, tokens, 1), torch.ones(1, tokens, dtype=torch.bool)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux counts in kilobytes.
    print(f"{mixer}: {tokens} tokens through 4 layers, kept for a backward pass, peak at {peak:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("width", 64), ("heads", 4), ("batch", 4)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--tokens", type=int, nargs="+", default=[64, 256, 1024, 4096])
    parser.add_argument("--memory", metavar="MIXER")
    parser.add_argument("--compile", action="store_true")
    given = parser.parse_args()
    torch.set_num_threads(1)
    if given.memory:
        return peak_memory(given.memory)
    print("| Mixer | Tokens | Ours, ms | transformers, ms | Times as fast |\n|---|---|---|---|---|")
    for mixer in ("mamba2", "gated-deltanet"):
        for tokens in given.tokens:
            layer = as_mixer(mixer).build(icl.MixerShape(width=given.width, heads=given.heads, length=tokens))
            layers: list[Layer] = [partial(layer, allowed=Context(icl.CausalMask()))]
            layers += references(mixer, given.width, given.heads)
            hidden = torch.randn(given.batch, tokens, given.width, requires_grad=True)
            compare(mixer, layers, hidden)
            if given.compile and mixer == "mamba2":
                ours, theirs = (torch.compile(layer, dynamic=False) for layer in layers[:2])
                compare("mamba2, ours compiled", [ours, *layers[1:]], hidden)
                compare("mamba2, both compiled", [ours, theirs], hidden)


if __name__ == "__main__":
    main()
