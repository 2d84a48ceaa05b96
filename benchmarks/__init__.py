"""Compares our kernels with stock TileLang's and Triton's. Run `python -m benchmarks --help`."""
