"""Making a run of a checkpoint that a paper's own code saved. docs/importing.md has the sources."""

from iaf_jax.importing.run import import_weights

__all__ = ["import_weights"]
