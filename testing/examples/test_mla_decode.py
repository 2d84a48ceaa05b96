import pytest
import torch
from kernels import compiled, target

from examples import mla_decode


@pytest.mark.parametrize(
    ("chip", "heads", "page_size", "dim", "rope_dim"),
    [("gfx942", 20, 16, 512, 64), ("gfx942", 3, 1, 64, 16), ("gfx950", 16, 48, 512, 64)],
)
def test_matches_torch_and_reads_only_its_tokens(chip, heads, page_size, dim, rope_dim):
    kernel = mla_decode.main((100, 1, 32), heads, page_size, dim, rope_dim, target(chip))

    length, width = 37, dim + rope_dim
    used = -(-length // page_size)
    cache = torch.full((used + 1, page_size, width), torch.nan, dtype=torch.bfloat16)
    cache.view(-1, width)[page_size : page_size + length] = torch.randn(length, width)
    table = torch.tensor([[*range(1, used + 1), 0]], dtype=torch.int32)
    inputs = torch.randn(1, heads, width).bfloat16(), cache, table, torch.tensor([length]).int()
    expected = mla_decode.reference(*inputs, width**-0.5, dim)
    torch.testing.assert_close(kernel(*inputs), expected, rtol=1e-2, atol=1e-2)

    huge = inputs[0] * 1e30, *inputs[1:]
    torch.testing.assert_close(kernel(*huge), mla_decode.reference(*huge, width**-0.5, dim))


def test_a_score_that_is_only_just_finite():
    kernel = compiled(mla_decode.mla_decode(3, 1, 1.0, 64, 16), "gfx942")
    q, cache = torch.full((1, 3, 80), 3e38 / 80).bfloat16(), torch.ones(2, 1, 80).bfloat16()
    out = kernel(q, cache, torch.tensor([[0, 1]]).int(), torch.tensor([2]).int())
    assert out.eq(1).all()
