"""Random changes to a training crop."""

import numpy as np
from jaxtyping import Float

from iaf_jax.settings.schema import Augment

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_USUALLY = 0.95  # The chance of the distortions that a recipe applies to nearly every crop.
_STEEPEST = 1.0  # 45 degrees.
_MOST_NOISE_CELLS = 2**22


def move(
    xyz: Float[np.ndarray, "n 3"], augment: Augment, rng: np.random.Generator, aligned: bool = False
) -> Float[np.ndarray, "n 3"]:
    """Distorts, then turns, mirrors and scales about the origin. An `aligned` crop mostly stays so."""
    if augment.elastic and rng.random() < _USUALLY:
        for cell, magnitude in augment.elastic:
            xyz = xyz + magnitude * _smooth_noise(xyz / cell, rng)
    angle = rng.uniform(0, 2 * np.pi) if augment.rotate else 0
    matrix = _turn(0, 1, angle - angle % (np.pi / 2) if aligned and rng.random() >= augment.askew else angle)
    if augment.flip and rng.random() < 0.5:
        matrix[0] *= -1
    if augment.tilt:
        about_x, about_y = rng.uniform(-augment.tilt, augment.tilt, 2)
        matrix = matrix @ _turn(1, 2, about_x) @ _turn(2, 0, about_y)
    matrix *= rng.uniform(1 - augment.scale, 1 + augment.scale, 3 if augment.stretch else 1)
    xyz = _times(xyz, matrix)
    return xyz + augment.noise * rng.standard_normal(xyz.shape).clip(-4, 4) if augment.noise else xyz


def turned(xyz: Float[np.ndarray, "n 3"], angle: float) -> Float[np.ndarray, "n 3"]:
    """About z, from x towards y."""
    return _times(xyz, _turn(0, 1, angle))


def _times(xyz: Float[np.ndarray, "n 3"], matrix: Float[np.ndarray, "3 3"]) -> Float[np.ndarray, "n 3"]:
    return np.einsum("an,ab->bn", xyz.T, matrix).T  # Not BLAS, whose idle threads would spin on XLA's cores.


def hillside(xy: Float[np.ndarray, "n 2"], rng: np.random.Generator) -> Float[np.ndarray, " n"]:
    """The height of random terrain: a slope, with rolling ground and sometimes a bank. Walls stay upright on it."""

    def along() -> Float[np.ndarray, " n"]:
        heading = rng.uniform(0, 2 * np.pi)
        return (xy[:, 0] * np.cos(heading) + xy[:, 1] * np.sin(heading)).astype(np.float32)

    height = _STEEPEST * rng.random() ** 1.5 * along()
    for wavelength in (rng.uniform(2, 5), rng.uniform(5, 12)):
        turning = 2 * np.pi / wavelength
        height += 0.3 * rng.random() ** 2 / turning * np.sin(turning * along() + rng.uniform(0, 2 * np.pi))
    if rng.random() < 0.25:
        width = rng.uniform(0.05, 0.4)
        height += rng.uniform(0, 1) * width * np.tanh((along() - rng.uniform(-1, 1)) / width)
    return height


def _turn(a: int, b: int, angle: float) -> Float[np.ndarray, "3 3"]:
    matrix = np.eye(3)
    matrix[[a, a, b, b], [a, b, a, b]] = np.cos(angle), np.sin(angle), -np.sin(angle), np.cos(angle)
    return matrix


def _smooth_noise(cells: Float[np.ndarray, "n 3"], rng: np.random.Generator) -> Float[np.ndarray, "n 3"]:
    """Unit noise on a grid, blurred twice over 3 cells, and read at each point."""
    from scipy import ndimage

    cells = cells - cells.min(axis=0)
    shape = cells.max(axis=0) + 3
    if shape.prod() > _MOST_NOISE_CELLS:  # It repeats, so a stray point far away costs no memory.
        shape = shape.clip(max=_MOST_NOISE_CELLS ** (1 / 3))
    noise = rng.standard_normal((3, *shape.astype(int)), np.float32)
    for _ in range(2):
        noise = ndimage.uniform_filter(noise, (1, 3, 3, 3), mode="wrap")
    return np.stack([ndimage.map_coordinates(axis, cells.T, order=1, mode="grid-wrap") for axis in noise], axis=1)


def recolor(rgb: Float[np.ndarray, "n 3"], augment: Augment, rng: np.random.Generator) -> Float[np.ndarray, "n 3"]:
    """Changes colours in [0, 1]."""
    for kind in rng.permutation(3) if augment.color_jitter else ():  # Brightness, contrast and saturation.
        grey = np.einsum("nc,c->n", rgb, _LUMA)[:, None]
        anchor = (0, grey.mean(), grey)[kind]
        rgb = (anchor + rng.uniform(1 - augment.color_jitter, 1 + augment.color_jitter) * (rgb - anchor)).clip(0, 1)
    if augment.auto_contrast and rng.random() < augment.auto_contrast:
        spread = np.ptp(rgb, axis=0)
        stretched = np.divide(rgb - rgb.min(axis=0), spread, out=rgb.copy(), where=spread > 0)
        rgb = rgb + rng.random() * (stretched - rgb)
    if augment.color_shift and rng.random() < _USUALLY:
        rgb = (rgb + rng.uniform(-augment.color_shift, augment.color_shift, 3)).clip(0, 1)
    if augment.color_noise and rng.random() < _USUALLY:
        rgb = (rgb + rng.normal(0, augment.color_noise, rgb.shape)).clip(0, 1)
    if augment.hue or augment.saturation:
        from matplotlib.colors import hsv_to_rgb, rgb_to_hsv

        hue, saturation, value = rgb_to_hsv(rgb.clip(0, 1)).T
        hue = (hue + rng.uniform(-augment.hue, augment.hue)) % 1
        saturation = (saturation * rng.uniform(1 - augment.saturation, 1 + augment.saturation)).clip(0, 1)
        rgb = hsv_to_rgb(np.stack([hue, saturation, value], axis=1))
    return rgb
