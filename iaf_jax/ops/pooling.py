"""The largest value among each row's neighbours, with no rows x neighbours x channels array in either pass."""

from collections.abc import Iterator
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from iaf_jax.ops.arrays import unfused
from iaf_jax.ops.checks import check


def neighbor_max(x: Float[Array, "n c"], index: Int[Array, "m k"]) -> Float[Array, "m c"]:
    """`x[index].max(axis=1)`. A short list must fill its slots by repeating a row.

    The gradient goes to one row, whose float32 value equals the largest in all but its last log2(k) bits.
    """
    check(x=(x, "float n c"), index=(index, "int m k"))
    index = jnp.asarray(index, jnp.int32)
    return max_of_rows(jnp.asarray(x), jnp.where(index < 0, index + len(x), index).clip(0, len(x) - 1))


@jax.custom_vjp
def max_of_rows(x: Float[Array, "n c"], index: Int[Array, "m k"]) -> Float[Array, "m c"]:
    """`neighbor_max` for int32 indices that are known to be in range."""
    return unfused(index[0, 0], _largest, index, x)


@jax.jit
def _largest(index: Int[Array, "m k"], x: Float[Array, "n c"]) -> Float[Array, "m c"]:
    # Slot by slot, XLA fuses this into one loop, which on a CPU is several times faster than a reduction.
    return reduce(jax.lax.max, rows_by_slot(x, index))


@jax.jit
def _winning_slots(index: Int[Array, "m k"], keys: Int[Array, "n c"]) -> Int[Array, "m c"]:
    best = reduce(jax.lax.max, (rows | slot for slot, rows in enumerate(rows_by_slot(keys, index))))
    return (best & _slot_mask(index)).astype(np.min_scalar_type(index.shape[1]))


def _forward(x: Array, index: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    # Integers in the floats' order, with the slot in their last bits, make argmax the same fused loop.
    bits = jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)
    keys = jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits) & ~_slot_mask(index)
    return max_of_rows(x, index), (unfused(index[0, 0], _winning_slots, index, keys), index, x[:, :0])


@jax.jit
def _backward(saved: tuple[Array, Array, Array], cotangent: Array) -> tuple[Array, None]:
    slots, index, no_columns = saved
    rows, width, winners = len(no_columns), slots.shape[1], index[:, :1]
    for slot in range(1, index.shape[1]):
        winners = jnp.where(slots == slot, index[:, slot, None], winners)

    def scatter(cells: Array, cotangent: Array) -> Array:
        total = jnp.zeros(rows * width, jnp.promote_types(cotangent.dtype, jnp.float32))
        total = total.at[cells.ravel()].add(cotangent.ravel(), mode="promise_in_bounds", wrap_negative_indices=False)
        return total.reshape(rows, width).astype(cotangent.dtype)

    cells = winners * width + jnp.arange(width, dtype=winners.dtype)[None]
    return unfused(cells[0, 0], scatter, cells, cotangent), None


max_of_rows.defvjp(_forward, _backward)


def _slot_mask(index: Int[Array, "m k"]) -> int:
    return (1 << (index.shape[1] - 1).bit_length()) - 1


def rows_by_slot(x: Shaped[Array, "n c"], index: Int[Array, "m k"]) -> Iterator[Shaped[Array, "m c"]]:
    """`x[index[:, slot]]` for each slot. As a network has hundreds, they skip the indexing that is slow to trace."""
    numbers = jax.lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(0,), start_index_map=(0,))
    for column in jax.lax.split(index, [1] * index.shape[1], axis=1):
        yield jax.lax.gather(x, column, numbers, (1, x.shape[1]), mode="promise_in_bounds")
