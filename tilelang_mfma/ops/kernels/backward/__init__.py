"""Computes the gradients of flash attention, by recomputing its weights a block at a time.

    p = exp(logit - lse)    dp = dOut · v    delta = out · dOut - dLse    ds = p * (dp - delta)
    dV = pᵀ dOut            dK = dsᵀ Q       dQ = ds K

One pass walks by blocks of keys, and sums dK and dV. It holds the scores transposed, so that they
feed those GEMMs from registers. dQ then comes from a fifth GEMM there, through atomics, or from a
pass by blocks of queries, which repeats two GEMMs. `iteration.py` has the loop's body in all three.

The query heads of a group may be dealt out in `parts`, to fill the chip. Each part stores its dK
and dV in float32, and a last launch adds them up in order.
"""
