"""Numba kernels that run inside compiled programs on a CPU, in place of the parts that XLA does slowly there."""
