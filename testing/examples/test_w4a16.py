import pytest

from examples import w4a16


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
@pytest.mark.parametrize(
    "problem",
    [
        {"dtype": "float16", "M": 70, "N": 136, "K": 384},
        {"dtype": "bfloat16", "M": 3, "N": 128, "K": 256, "block_M": 16, "block_K": 64},
    ],
    ids=["float16", "bfloat16"],
)
def test_matches_torch(chip, problem):
    w4a16.main(target={"kind": "hip", "mcpu": chip}, **problem)


def test_a_tile_may_not_span_groups():
    with pytest.raises(ValueError, match="block_K=128 must divide group=32"):
        w4a16.w4a16(16, 128, 256, group=32)
