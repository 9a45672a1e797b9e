"""Sparse convolutions. Both passes only gather: none scatters, and none stores a gathered array.

Weights are [taps · in, out], with taps in the order of `kernel_map`. Results are float32 or better.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from iaf_jax.ops.arrays import join_rows, rows_per_chunk, split_rows
from iaf_jax.ops.attention import product
from iaf_jax.ops.indices import gather
from iaf_jax.ops.voxels import Nesting


@jax.custom_vjp
def submanifold_conv(
    x: Float[Array, "n a"], weight: Float[Array, "_ b"], taps: Int[Array, "n taps"]
) -> Float[Array, "n b"]:
    """out(u) = Σ_t in(u + t - centre) · W[t] at the occupied voxels, where `taps` is their `kernel_map`."""
    source, weight = _with_zero_row(x), weight.astype(x.dtype)
    chunks = split_rows(taps, _chunk_rows(x, taps))
    return join_rows(jax.lax.map(lambda chunk: product("na,ab->nb", _patches(source, chunk), weight), chunks), len(x))


def _forward(x: Array, weight: Array, taps: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    return submanifold_conv(x, weight, taps), (x, weight, taps)


def _backward(saved: tuple[Array, Array, Array], cotangent: Array) -> tuple[Array, Array, None]:
    x, weight, taps = saved
    # v is u's neighbour at t exactly when u is v's at -t, so the transpose is the mirrored kernel on the same map.
    mirrored = weight.reshape(taps.shape[1], x.shape[1], -1)[::-1].swapaxes(1, 2).reshape(-1, x.shape[1])
    d_x = submanifold_conv(cotangent.astype(x.dtype), mirrored, taps)
    source, size = _with_zero_row(x), _chunk_rows(x, taps)

    def add_chunk(total: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        return total + product("bn,na->ba", chunk[1].T, _patches(source, chunk[0])), None

    chunks = split_rows(taps, size), split_rows(cotangent.astype(x.dtype), size)
    d_weight, _ = jax.lax.scan(add_chunk, jnp.zeros(weight.shape[::-1], cotangent.dtype), chunks)
    return d_x.astype(x.dtype), d_weight.T.astype(weight.dtype), None


submanifold_conv.defvjp(_forward, _backward)


@jax.checkpoint
def strided_conv(x: Float[Array, "fine a"], weight: Float[Array, "_ b"], nesting: Nesting) -> Float[Array, "coarse b"]:
    """Kernel 2, stride 2: out(v) = Σ_t in(2v + t) · W[t]."""
    return product("na,ab->nb", _rearrange(x, nesting.children, nesting.octants).reshape(-1, len(weight)), weight)


def transposed_conv(
    x: Float[Array, "coarse a"], weight: Float[Array, "_ b"], nesting: Nesting
) -> Float[Array, "fine b"]:
    """Kernel 2, stride 2, back onto the fine voxels: out(u) = in(⌊u / 2⌋) · W[u mod 2]."""
    side_by_side = weight.reshape(8, x.shape[1], -1).swapaxes(0, 1).reshape(x.shape[1], -1)
    octants = product("na,ab->nb", x, side_by_side).reshape(8 * len(x), -1)
    return _rearrange(octants, nesting.octants, nesting.children)


@jax.custom_vjp
def _rearrange(x: Array, index: Array, inverse: Array) -> Array:
    return x.at[index].get(mode="fill", fill_value=0)


_rearrange.defvjp(
    lambda x, index, inverse: (_rearrange(x, index, inverse), (inverse, index)),
    lambda maps, cotangent: (_rearrange(cotangent, *maps), None, None),
)


def _with_zero_row(x: Array) -> Array:
    return jnp.pad(x, ((0, 1), (0, 0)))


def _patches(source: Array, taps: Array) -> Array:
    return gather(source, taps).reshape(len(taps), -1)


def _chunk_rows(x: Array, taps: Array) -> int:
    # At least 512 rows, or reading the weights again for each chunk outweighs staying in the cache.
    return min(len(x), max(512, rows_per_chunk(len(x), taps.shape[1] * x.shape[1] // 2)))
