"""The lean network's three steps, each of which a CPU takes in one pass over the rows, forwards and backwards."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from iaf_jax.ops.cpu.choice import on_cpu_use
from iaf_jax.ops.pooling import max_of_rows
from iaf_jax.ops.products import product

_EPSILON = 1e-5


def _with_kernels(plain: Callable[..., Array]) -> Callable[..., Array]:
    """Uses the kernels NAME and NAME_gradients. The second is given the operands, the result and its cotangent."""
    name = "rowwise." + plain.__name__.lstrip("_")
    forward = on_cpu_use(name)(plain)

    @on_cpu_use(f"{name}_gradients")
    def gradients(operands: tuple, fixed: Any, _: Array, cotangent: Array, **options: Any) -> tuple:
        return jax.vjp(lambda *given: plain(*given, fixed, **options), *operands)[1](cotangent)

    @partial(jax.custom_vjp, nondiff_argnums=(0,))
    def step(options: tuple, operands: tuple, fixed: Any) -> Array:
        return forward(*operands, fixed, **dict(options))

    step.defvjp(
        lambda options, *given: (result := step(options, *given), (*given, result)),
        lambda options, saved, cotangent: (gradients(*saved, cotangent, **dict(options)), None),
    )
    return lambda *operands, fixed=None, **options: step(tuple(options.items()), operands, fixed)


def _normalise(x: Float[Array, "n c"], _: None = None) -> Float[Array, "n c"]:
    """Each row by itself. Unlike BatchNorm it suits a batch of two, and devices need not exchange statistics."""
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + _EPSILON)


def _dense(
    x: Float[Array, "n a"],
    weight: Float[Array, "a_and_fixed b"],
    bias: Float[Array, " b"] | None,
    fixed: Float[Array, "n fixed"] | None,
    *,
    dtype: Any,
    normalised: bool = False,
    rectified: bool = False,
) -> Float[Array, "n b"]:
    """A linear layer on `x` and, beside it, columns that take no gradient."""
    x = _normalise(x) if normalised else x
    y = product("na,ab->nb", (x if fixed is None else jnp.concatenate([x, fixed], axis=1)).astype(dtype), weight)
    y = y if bias is None else y + bias[None]
    return jax.nn.relu(y) if rectified else y


def _pool(x: Float[Array, "n c"], scale: Float[Array, " c"] | None, index: Int[Array, "m k"]) -> Float[Array, "m c"]:
    """The largest value among each list's rows. With a `scale`, how far that exceeds the row's own, scaled."""
    largest = max_of_rows(x, index)
    return largest if scale is None else (largest - x) * scale[None]


normalise, dense, pool = _with_kernels(_normalise), _with_kernels(_dense), _with_kernels(_pool)
