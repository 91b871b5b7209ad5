import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from icl_lightning import (
    CausalMask,
    FullMask,
    FunctionTask,
    LinearAttention,
    MixerShape,
    PrefixMask,
    RotaryPositions,
    SoftmaxAttention,
    WindowMask,
)
from icl_lightning.nn.context import Context
from icl_lightning.nn.read_in import ReadIn


@pytest.mark.parametrize(
    ("mask", "picture"),
    [
        (CausalMask(), "x... xx.. xxx. xxxx"),
        (PrefixMask(3), "xxx. xxx. xxx. xxxx"),
        (WindowMask(2), "x... xx.. .xx. ..xx"),
        (FullMask(), "xxxx xxxx xxxx xxxx"),
    ],
)
def test_masks_allow_what_they_say(mask, picture):
    allowed = mask.allows(*torch.meshgrid(torch.arange(4), torch.arange(4), indexing="ij"))
    assert allowed.tolist() == [[cell == "x" for cell in row] for row in picture.split()]


@pytest.mark.parametrize(
    ("layout", "tokens"),
    [
        ("plain", [[1, 2, 0], [3, 4, 7], [5, 6, 8]]),
        ("paired", [[1, 2, 0, 0, 0], [3, 4, 7, 1, 2], [5, 6, 8, 3, 4]]),
        ("interleaved", [[1, 2], [7, 0], [3, 4], [8, 0], [5, 6]]),
    ],
)
def test_token_layouts(layout, tokens):
    read_in = ReadIn(FunctionTask(dims=2, points=3).spec, width=4, layout=layout)
    read_in.linear = torch.nn.Identity()
    assert read_in(torch.tensor([[[1.0, 2, 0], [3, 4, 7], [5, 6, 8]]])).tolist() == [tokens]
    assert read_in.max_tokens == len(tokens)


def test_rotary_positions_multiply_by_complex_phases(rng):
    heads = torch.randn(2, 3, 7, 8, generator=rng)
    phases = torch.exp(1j * torch.arange(7)[:, None] * 100 ** (-torch.arange(4) / 4))
    turned = torch.complex(heads[..., :4], heads[..., 4:]) * phases
    assert_close(RotaryPositions(base=100).rotate(heads), torch.cat([turned.real, turned.imag], dim=-1))


def test_explicit_attention_equals_the_fused_kernel_even_for_a_query_that_sees_nothing(rng):
    heads = torch.randn(3, 2, 2, 6, 4, generator=rng, requires_grad=True)
    allowed = torch.ones(6, 6, dtype=torch.bool).tril(-1)
    ours = SoftmaxAttention().build(MixerShape(width=8, heads=2, length=6)).mix(*heads, Context.of(allowed), None)
    fused = F.scaled_dot_product_attention(*heads, attn_mask=allowed)
    assert_close(ours, fused)
    assert_close(*(torch.autograd.grad(mixed.square().sum(), heads) for mixed in (ours, fused)))


def test_causal_linear_attention_is_a_running_sum_of_outer_products(rng):
    query, key, value = torch.randn(3, 1, 1, 6, 4, generator=rng)
    memory = (key[..., :, None] * value[..., None, :]).cumsum(dim=2)
    attention = LinearAttention().build(MixerShape(width=4, heads=1, length=6))
    mixed = attention.mix(query, key, value, Context(CausalMask()), torch.zeros(1, 6))
    assert_close(mixed, (query[..., :, None] * memory).sum(dim=-2) / 6)
