"""Where a convolution's kernel points lie."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


@cache
def disposition(count: int) -> Float[np.ndarray, "count 3"]:
    """One point at the centre, and the rest where they repel each other as much as it attracts them.

    Their mean norm is 0.66, for a kernel of radius 1.
    """
    from scipy.optimize import minimize  # Slow to import, and no other network needs it.

    def energy(moving: np.ndarray) -> tuple[float, np.ndarray]:
        points = np.r_[np.zeros(3), moving].reshape(count, 3)
        offsets = points[:, None] - points
        closeness = 1 / (np.linalg.norm(offsets, axis=-1) + np.diag(np.full(count, np.inf)))
        gradient = 10 * points - (offsets * closeness[..., None] ** 3).sum(axis=1)
        return closeness.sum() / 2 + 5 * np.square(points).sum(), gradient[1:].ravel()

    starts = np.random.default_rng(0).normal(0, 0.5, (8, 3 * count - 3))
    best = min((minimize(energy, start, jac=True, method="L-BFGS-B") for start in starts), key=lambda found: found.fun)
    outer = best.x.reshape(-1, 3)
    return np.r_[np.zeros((1, 3)), outer * 0.66 / np.linalg.norm(outer, axis=1).mean()]


def place_kernel(key: Array, count: int, radius: float) -> Float[Array, "count 3"]:
    """One layer's own copy, with a little noise and a random turn about z."""
    draws = jax.random.normal(key, (count + 1, 3), jnp.float32)
    x, y, z = (disposition(count).astype(np.float32) + 0.01 * draws[1:]).T
    cosine, sine = draws[0, :2] / jnp.linalg.norm(draws[0, :2])
    return radius * jnp.stack([cosine * x - sine * y, sine * x + cosine * y, z], axis=1)
