"""Random changes to a training crop."""

import numpy as np
from jaxtyping import Float

from iaf_jax.settings.schema import Augment

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def move(xyz: Float[np.ndarray, "n 3"], augment: Augment, rng: np.random.Generator) -> Float[np.ndarray, "n 3"]:
    """Turns, mirrors and scales about the origin."""
    angle = rng.uniform(0, 2 * np.pi) if augment.rotate else 0
    matrix = np.array([[np.cos(angle), np.sin(angle), 0], [-np.sin(angle), np.cos(angle), 0], [0, 0, 1]])
    if augment.flip and rng.random() < 0.5:
        matrix[0] *= -1
    # einsum stays off BLAS, whose idle threads would spin on the cores that XLA needs.
    return np.einsum("na,ab->nb", xyz, matrix * rng.uniform(1 - augment.scale, 1 + augment.scale))


def recolor(rgb: Float[np.ndarray, "n 3"], augment: Augment, rng: np.random.Generator) -> Float[np.ndarray, "n 3"]:
    """Jitters the brightness, contrast and saturation, in a random order, of colours in [0, 1]."""
    for kind in rng.permutation(3) if augment.color_jitter else ():
        grey = np.einsum("nc,c->n", rgb, _LUMA)[:, None]
        anchor = (0, grey.mean(), grey)[kind]
        rgb = (anchor + rng.uniform(1 - augment.color_jitter, 1 + augment.color_jitter) * (rgb - anchor)).clip(0, 1)
    return rgb
