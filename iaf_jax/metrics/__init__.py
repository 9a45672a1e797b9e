"""Scores. Nothing here imports JAX."""
