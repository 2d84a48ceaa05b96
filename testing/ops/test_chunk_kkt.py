import itertools

import pytest
import torch
from gemm_kit import CHIPS
from ops_kit import assert_near, on

from tilelang_mfma import ops


def reference(k, beta, g, starts, chunk):
    k = k.double().repeat_interleave(beta.shape[2] // k.shape[2], 2)
    a = k.new_zeros(*beta.shape, chunk)
    for start, end in itertools.pairwise(starts):
        for i in range(start, end):
            earlier = slice(i - (i - start) % chunk, i)
            decay = (g[:, i, None].double() - g[:, earlier]).exp()
            terms = (k[:, i, None] * k[:, earlier]).sum(-1) * beta[:, i, None] * decay
            a[:, i, :, : terms.shape[1]] = terms.mT
    return a


@on(*CHIPS[1:])
@pytest.mark.parametrize(
    ("batch", "starts", "size", "chunk", "is_gated"),
    [
        (1, (0, 100, 100, 164, 171), 128, 64, True),
        (2, (0, 45), 72, 32, False),
        (2, (0, 0), 8, 64, 0),
    ],
)
def test_chunk_kkt(chip, batch, starts, size, chunk, is_gated):
    k, beta = torch.randn(batch, starts[-1], 2, size).bfloat16(), torch.rand(batch, starts[-1], 4)
    g = -torch.rand_like(beta).cumsum(1) * is_gated
    packed = torch.tensor(starts) if batch == 1 else None
    result = ops.chunk_kkt(k, beta, g if is_gated else None, packed, chunk_size=chunk)
    assert_near(result, reference(k, beta, g, starts, chunk), 100)
