import pytest


@pytest.fixture(autouse=True)
def _nothing_recorded():
    """A recording would miss whatever a test patches, such as the choice of a tile."""
    from tilelang_mfma.ops import warm_calls

    warm_calls.forget()
