"""Gives a gated MLP's hidden value, and its derivatives.

Every activation here is `gate * cdf(gate)`, for the distribution function of some bell curve.
"""

import math
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "swiglu_oai")
_LINEAR, _CUBIC = math.sqrt(8 / math.pi), 0.044715
"""GELU's approximation by tanh is the logistic function of `linear * (x + cubic * x³)`."""


@dataclass(frozen=True)
class Gating:
    activation: str
    limit: float | None
    alpha: float

    def hidden(self, gate: Any, up: Any) -> Any:
        gate, up = self._clamped(gate, up)
        return gate * self._distribution(gate)[0] * up

    def derivatives(self, gate: Any, up: Any) -> tuple[Any, Any]:
        """Gives those of the hidden value by the gate's projection, and by the other."""
        inside, raised = self._clamped(gate, up)
        cdf, density = self._distribution(inside)
        by_gate, by_up = (cdf + inside * density) * raised, inside * cdf
        if self.limit is None:
            return by_gate, by_up
        zero = T.float32(0)
        return T.Select(gate > self.limit, zero, by_gate), T.Select(
            T.abs(up) > self.limit, zero, by_up
        )

    def _clamped(self, gate: Any, up: Any) -> tuple[Any, Any]:
        """Applies the limit, and gpt-oss's shift. `T.min` would hide a NaN."""
        if self.limit is not None:
            limit = T.float32(self.limit)
            gate = T.Select(gate > limit, limit, gate)
            up = T.Select(up > limit, limit, T.Select(up < -limit, -limit, up))
        return gate, up + 1 if self.activation == "swiglu_oai" else up

    def _distribution(self, x: Any) -> tuple[Any, Any]:
        """Gives the distribution function and the density."""
        if self.activation == "gelu":
            return (1 + T.erf(x * 0.5**0.5)) * 0.5, T.exp(x * x * -0.5) * (2 * math.pi) ** -0.5
        if self.activation == "gelu_tanh":
            z, slope = (
                x * (_LINEAR + _LINEAR * _CUBIC * x * x),
                _LINEAR + 3 * _LINEAR * _CUBIC * x * x,
            )
        else:
            slope = self.alpha if self.activation == "swiglu_oai" else 1.0
            z = x * slope
        cdf = 1 / (1 + T.exp2(z * -math.log2(math.e)))
        return cdf, cdf * (1 - cdf) * slope
