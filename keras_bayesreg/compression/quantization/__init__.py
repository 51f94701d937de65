"""Soft weight sharing: training kernels toward small codebooks that fit a file size."""
