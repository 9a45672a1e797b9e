"""Optional Numba kernels that stand in for XLA's slowest parts on a CPU. Only `choice` is imported before use."""
