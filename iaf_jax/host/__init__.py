"""Numba without JAX: the kd-tree, cell sorting, and how such loops are compiled."""
