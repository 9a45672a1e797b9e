"""Many runs and one table. A sweep file imports what it needs from here, and defines `SWEEP`."""

from iaf_jax.sweeps.definition import Row, Sweep, control, grid

__all__ = ["Row", "Sweep", "control", "grid"]
