"""Typed settings, the presets that fill them, and loading them from config files. Nothing here imports JAX."""
