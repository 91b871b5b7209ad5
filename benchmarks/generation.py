"""`icl.generate` beside `generate` of `transformers`, on one GPT-2 with the same weights. Run it on a quiet machine:

python benchmarks/generation.py
"""

from collections.abc import Callable
from functools import partial
from statistics import median
from time import process_time

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import icl_lightning as icl

LAYERS, WIDTH, HEADS, VOCABULARY, ROUNDS = 4, 64, 4, 16, 7
ROWS = [(10, 10), (202, 102), (1002, 502)]
"""The tokens of a prompt, and those that are written after it."""
# Where a block's weights are in GPT-2, which stores its matrices transposed.
_NAMES = {"attention_norm": "ln_1", "attention.query_key_value": "attn.c_attn", "attention.out": "attn.c_proj"}
_NAMES |= {"mlp_norm": "ln_2", "mlp.up": "mlp.c_fc", "mlp.out": "mlp.c_proj"}


@torch.no_grad()
def twins(length: int) -> tuple[icl.Transformer, GPT2LMHeadModel]:
    """Our model and theirs, which compute the same function."""
    sizes = {"n_layer": LAYERS, "n_embd": WIDTH, "n_head": HEADS, "n_positions": length, "vocab_size": VOCABULARY}
    config = GPT2Config(**sizes, initializer_range=0.2, bos_token_id=None, eos_token_id=None)
    theirs = GPT2LMHeadModel(config).eval()
    spec = icl.Spec(
        inputs="tokens", input_size=VOCABULARY, output_size=VOCABULARY, loss="cross_entropy", max_length=length
    )
    ours = icl.Transformer(spec, layers=LAYERS, width=WIDTH, heads=HEADS, mlp_ratio=4, bias=True, tokens="plain")

    gpt, tokens = theirs.transformer, theirs.transformer.wte.weight
    weights = {"read_in.linear.weight": tokens.T, "read_in.linear.bias": torch.zeros(WIDTH)}
    weights |= {"read_out.weight": tokens, "read_out.bias": torch.zeros(VOCABULARY)}
    weights |= {"backbone.positions.table.weight": gpt.wpe.weight, **gpt.ln_f.state_dict(prefix="backbone.norm.")}
    for layer, block in enumerate(gpt.h):
        for our_name, their_name in _NAMES.items():
            for kind, weight in block.get_submodule(their_name).named_parameters():
                weights[f"backbone.blocks.{layer}.{our_name}.{kind}"] = weight.t()
    ours.load_state_dict(weights)
    return ours.eval(), theirs


def their_tokens(model: GPT2LMHeadModel, prompts: torch.Tensor, new: int) -> list[list[int]]:
    rows = model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=new, do_sample=False)
    return rows[:, -new:].tolist()


def seconds(*contenders: Callable[[], object]) -> list[float]:
    """The median CPU time of each. They take turns, so that a busy machine slows all alike."""

    def timed(run: Callable[[], object]) -> float:
        start = process_time()
        run()
        return process_time() - start

    rounds = [[timed(run) for run in contenders] for _ in range(ROUNDS)]
    return [median(times) for times in zip(*rounds, strict=True)]


@torch.no_grad()
def measure(prompt: int, new: int, examples: int) -> str:
    ours, theirs = twins(prompt + new)
    prompts = torch.randint(VOCABULARY, (examples, prompt))
    writers = partial(icl.generate, ours, prompts, max_tokens=new), partial(their_tokens, theirs, prompts, new)
    written, reference = (torch.tensor(write()) for write in writers)
    same = int((written == reference).all(dim=1).sum())  # Rounding may flip a near tie, and so the rest of its row.

    rows = torch.cat([prompts, written], dim=1)
    our_time, their_time, one_pass = seconds(*writers, partial(ours, icl.Batch(rows, rows, rows >= 0)))
    times = f"{1000 * their_time:,.0f} ms | {1000 * our_time:,.0f} ms | {their_time / our_time:.1f}"
    return f"| {prompt} + {new} | {examples} | {times} | {our_time / one_pass:.1f} | {same} |"


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(
        "| Tokens | Batch | `transformers` | Ours | Times as fast | Forward passes | Equal rows |\n" + "|---" * 7 + "|"
    )
    for prompt, new in ROWS:
        for examples in (1, 32):
            print(measure(prompt, new, examples), flush=True)
