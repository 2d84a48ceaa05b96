"""Compiles the same kernels at two commits, and lists those whose machine code differs."""
