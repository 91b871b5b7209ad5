from pathlib import Path

import pytest
import torch

from icl_lightning.core import hardware


@pytest.mark.parametrize(
    ("listed", "is_fast"),
    [
        ("flags\t: fpu sse2 avx avx2 fma sha_ni", False),  # Zen 3
        ("flags\t: fpu avx2 avx512f avx512_vnni avx512_bitalg", False),  # Ice Lake has AVX-512 without bfloat16.
        ("flags\t: fpu avx2 avx512f avx512_bf16 clzero", True),  # Zen 4
        ("flags\t: fpu avx2 avx512f amx_bf16 amx_tile", True),  # AMX alone, as a virtual machine may offer it
        (None, False),  # A Mac has no such file.
    ],
)
def test_bfloat16_is_fast_only_on_processors_that_have_instructions_for_it(monkeypatch, listed, is_fast):
    if listed:
        Path("cpuinfo").write_text(f"processor\t: 0\n{listed}\nbugs\t: spectre_v1\n")
    monkeypatch.setattr(hardware, "Path", lambda _: Path("cpuinfo"))
    assert hardware.has_fast_bfloat16(torch.device("cpu")) is is_fast
    assert not hardware.has_fast_bfloat16(torch.device("mps"))
