"""Holds the operators' kernels, in public TileLang. Each function returns a `T.prim_func`."""
