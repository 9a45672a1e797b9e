"""Numba kernels, and the bridge by which they stand in for XLA's slowest parts in a CPU's compiled programs."""
