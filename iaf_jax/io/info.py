"""What `info` says of a scan."""

from pathlib import Path
from typing import Any

import numpy as np

from iaf_jax import io


def describe(path: Path, columns: str | None = None) -> dict[str, Any]:
    """Bounds are over the finite points, in the file's own coordinates."""
    points, low, high = 0, np.full(3, np.inf), np.full(3, -np.inf)
    for chunk in io.read_chunks(path, columns):
        axes = [chunk.fields[chunk.require(axis)] for axis in "xyz"]
        finite = np.isfinite(axes[0]) & np.isfinite(axes[1]) & np.isfinite(axes[2])
        points += len(finite)
        if finite.any():
            axes = axes if finite.all() else [values[finite] for values in axes]
            low, high = (
                np.minimum(low, [values.min() for values in axes]),
                np.maximum(high, [values.max() for values in axes]),
            )
    bounds = {"min": low.tolist(), "max": high.tolist()} if np.isfinite(low).all() else {"min": None, "max": None}
    frame = {"metres_per_unit": chunk.frame.metres, "angular": chunk.frame.angular}
    return {"points": points, **bounds, "fields": list(chunk.fields), "channels": list(chunk.channels), **frame}


def format_description(facts: dict[str, Any]) -> str:
    unit = "degrees" if facts["angular"] else "not stated"
    if facts["metres_per_unit"]:
        unit = "{:.6g} m across, {:.6g} m up".format(*facts["metres_per_unit"])
    rows = {"points": f"{facts['points']:,}", "unit": unit}
    rows |= {key: " ".join(f"{value:.4f}" for value in facts[key] or ()) for key in ("min", "max")}
    rows |= {key: ", ".join(facts[key]) or "none" for key in ("fields", "channels")}
    return "\n".join(f"{key:<9} {value}" for key, value in rows.items())
