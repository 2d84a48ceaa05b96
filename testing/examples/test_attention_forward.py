import pytest
import torch

from examples import flash_attention


@pytest.mark.parametrize(
    ("chip", "head_dim", "causal", "dtype"),
    [("gfx942", 64, False, "bfloat16"), ("gfx950", 128, True, "float16")],
)
def test_matches_torch_and_keeps_sequences_apart(chip, head_dim, causal, dtype):
    target = {"kind": "hip", "mcpu": chip}
    kernel = flash_attention.main((200, 1, 0, 64), 4, 2, head_dim, causal, dtype, target)

    q, k, v = (torch.randn(40, heads, head_dim, dtype=getattr(torch, dtype)) for heads in (4, 2, 2))
    for tensor in (q, k, v):
        tensor[30:] = torch.nan
    out = kernel(q, k, v, torch.tensor([0, 30, 40], dtype=torch.int32), 30)
    assert out[:30].isfinite().all()

    q, k, v = (
        (torch.randn_like(x).float() * size).to(x.dtype) for x, size in [(q, 1e4), (k, 1e4), (v, 1)]
    )
    for huge in (q, q * 2.0**80)[: 1 + (dtype == "bfloat16")]:
        out = kernel(huge, k, v, torch.tensor([0, 40], dtype=torch.int32), 40)
        torch.testing.assert_close(out, flash_attention.reference(huge, k, v, [0, 40], causal))
