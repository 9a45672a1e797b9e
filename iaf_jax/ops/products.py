"""Matrix products."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from iaf_jax.ops.cpu.choice import on_cpu_use


def product(subscripts: str, left: Float[Array, "..."], right: Float[Array, "..."]) -> Float[Array, "..."]:
    """A matrix product of operands at the precision of `left`, summed in float32 or better."""
    accumulator = jnp.promote_types(left.dtype, jnp.float32)
    return jnp.einsum(subscripts, left, right.astype(left.dtype), preferred_element_type=accumulator)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def row_products(
    left: Float[Array, "n a b"], right: Float[Array, "n _ _"], transposed: bool = False
) -> Float[Array, "n a c"]:
    """A `product` of small matrices for each row: `left @ right`, or `left @ right.mT` if `transposed`."""
    return _row_products(left, right, turn_a=False, turn_b=transposed)


def _backward(transposed: bool, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    left, right = saved
    d_out = cotangent.astype(left.dtype)
    d_left = _row_products(d_out, right, turn_a=False, turn_b=not transposed)
    d_right = _row_products(*((d_out, left) if transposed else (left, d_out)), turn_a=True, turn_b=False)
    return d_left.astype(left.dtype), d_right.astype(right.dtype)


row_products.defvjp(lambda left, right, transposed: (row_products(left, right, transposed), (left, right)), _backward)


@on_cpu_use("small_products.small_products")
def _row_products(a: Array, b: Array, *, turn_a: bool, turn_b: bool) -> Array:
    return product("nab,nbc->nac", a.mT if turn_a else a, b.mT if turn_b else b)
