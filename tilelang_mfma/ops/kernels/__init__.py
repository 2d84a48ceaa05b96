"""The operators' kernels, in TileLang's public language. Each function returns a `T.prim_func`."""
