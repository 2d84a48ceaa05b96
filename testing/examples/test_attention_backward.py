import pytest
from kernels import plan_of, target

from examples import flash_attention_backward


@pytest.mark.parametrize(
    ("chip", "length", "dim", "causal", "dtype"),
    [
        ("gfx942", 141, 64, True, "float16"),
        ("gfx950", 70, 128, False, "bfloat16"),
    ],
)
def test_matches_autograd(chip, length, dim, causal, dtype):
    kernel = flash_attention_backward.main(2, 2, length, dim, causal, dtype, target(chip))
    assert not plan_of(kernel)["conversions"]


def test_fewer_keys_than_the_waves_can_share():
    """Half the waves hold replicas of dS and do not store it, but must meet every barrier."""
    flash_attention_backward.main(1, 1, 75, 40, target=target("gfx950"), block_M=64, block_N=32)
