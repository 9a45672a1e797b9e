"""Many runs and one table. A sweep file imports `Row`, `Sweep` and `grid` from here, and defines `SWEEP`."""

from iaf_jax.sweeps.definition import Row, Sweep, grid

__all__ = ["Row", "Sweep", "grid"]
