"""One small matrix product for each neighbourhood. XLA spends several times longer setting each up than on it."""

import numpy as np
from jaxtyping import Array, Float

from iaf_jax.host.compiling import native
from iaf_jax.ops.cpu.arithmetic import multiply, share_of, transpose
from iaf_jax.ops.cpu.calls import floats, launch, parts_for


def small_products(a: Float[Array, "n _ _"], b: Float[Array, "n _ _"], *, turn_a: bool, turn_b: bool) -> Array:
    result = floats(len(a), a.shape[1 + turn_a], b.shape[2 - turn_b])
    return launch(_multiply_each, parts_for(2 * (a.size + b.size)), result, a, b, turn_a, turn_b)


@native
def _multiply_each(
    part: int, parts: int, a: np.ndarray, b: np.ndarray, turn_a: bool, turn_b: bool, out: np.ndarray
) -> None:
    turned = np.empty((b.shape[2], b.shape[1]), np.float32)
    for row in share_of(len(out), part, parts):
        if turn_b:
            transpose(turned, b[row])
        multiply(out[row], a[row].T if turn_a else a[row], turned if turn_b else b[row], False, None, None)
