"""Whether a tensor agrees with the one that stock's lowering made."""

from __future__ import annotations

import torch

_RELATIVE_ERROR = 0.01


def require_agreement(name: str, ours: torch.Tensor, stock: torch.Tensor) -> None:
    """Raises unless integers are equal, and floats within 1% by norm.

    Elements that stock leaves as NaN are not compared: the simulator fills new outputs with NaN.
    """
    if not ours.is_floating_point():
        if differing := int((ours != stock).sum()):
            raise AssertionError(f"{name} differs from stock's in {differing} elements")
        return
    ours, stock = ours.detach().double(), stock.detach().double()
    finite, infinite = stock.isfinite(), stock.isinf()
    if not torch.equal(ours[infinite], stock[infinite]):
        raise AssertionError(f"{name} differs from stock's where that is infinite")
    error, size = (ours - stock)[finite].norm(), stock[finite].norm()
    if not error <= _RELATIVE_ERROR * size:
        raise AssertionError(f"{name} differs from stock's by {error / size:.2%} of its norm")
