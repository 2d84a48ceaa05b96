"""MFMA matrix kernels for TileLang on AMD Instinct GPUs."""
