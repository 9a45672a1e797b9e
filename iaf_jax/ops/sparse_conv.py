"""Sparse convolutions. No backward pass stores a gathered array.

Weights are [taps · in, out], with taps in the order of `kernel_map`. Results are float32 or better.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from iaf_jax.ops.arrays import join_rows, rows_per_chunk, split_rows, with_zero_row
from iaf_jax.ops.checks import check
from iaf_jax.ops.cpu.choice import on_cpu_use
from iaf_jax.ops.indices import gather
from iaf_jax.ops.products import product
from iaf_jax.ops.voxels import Nesting


def submanifold_conv(
    x: Float[Array, "n a"], weight: Float[Array, "_ b"], taps: Int[Array, "n taps"]
) -> Float[Array, "n b"]:
    """out(u) = Σ_t in(u + t - centre) · W[t] at the occupied voxels, where `taps` is their `kernel_map`."""
    check(x=(x, "float n a"), taps=(taps, "int n taps"))
    _check_weight(weight, x, taps.shape[1])
    return _convolve(x, weight, taps.astype(jnp.int32), None)


def strided_conv(x: Float[Array, "fine a"], weight: Float[Array, "_ b"], nesting: Nesting) -> Float[Array, "coarse b"]:
    """Kernel 2, stride 2: out(v) = Σ_t in(2v + t) · W[t]."""
    check(x=(x, "float fine a"), octants=(nesting.octants, "int fine"))
    _check_weight(weight, x, 8)
    return _convolve(x, weight, *_children_and_parents(nesting))


def transposed_conv(
    x: Float[Array, "coarse a"], weight: Float[Array, "_ b"], nesting: Nesting
) -> Float[Array, "fine b"]:
    """Kernel 2, stride 2, back onto the fine voxels: out(u) = in(⌊u / 2⌋) · W[u mod 2]."""
    check(x=(x, f"float {len(nesting.children) // 8} a"))
    _check_weight(weight, x, 8)
    return _convolve(x, weight, *_children_and_parents(nesting)[::-1])


def _check_weight(weight: Array, x: Array, taps: int) -> None:
    check(weight=(weight, f"float {taps * x.shape[1]} b"))


def _children_and_parents(nesting: Nesting) -> tuple[Int[Array, "coarse 8"], Int[Array, "fine 8"]]:
    children, octants = nesting.children.reshape(-1, 8), nesting.octants[:, None]
    return children, jnp.where(octants & 7 == jnp.arange(8)[None], octants >> 3, len(children))


@jax.custom_vjp
def _convolve(x: Array, weight: Array, links: Array, inverse: Array | None) -> Array:
    """`links` has each output's input row at each tap, or one past the end. `inverse` goes the other way."""
    return _sum_over_taps(x, weight.reshape(links.shape[1], x.shape[1], weight.shape[1]).astype(x.dtype), links)


def _forward(x: Array, weight: Array, links: Array, inverse: Array | None) -> tuple[Array, tuple]:
    return _convolve(x, weight, links, inverse), (x, weight, links, inverse)


def _backward(saved: tuple, cotangent: Array) -> tuple[Array, Array, None, None]:
    x, weight, links, inverse = saved
    transposed, d_out = weight.reshape(links.shape[1], x.shape[1], -1).swapaxes(1, 2), cotangent.astype(x.dtype)
    if inverse is None:  # v is u's neighbour at t exactly when u is v's at -t, so the mirrored kernel does.
        transposed, inverse = transposed[::-1], links
    d_x, d_weight = _sum_over_taps(d_out, transposed.astype(x.dtype), inverse), _weight_gradient(x, d_out, links)
    return d_x.astype(x.dtype), d_weight.reshape(weight.shape).astype(weight.dtype), None, None


_convolve.defvjp(_forward, _backward)


@on_cpu_use("convolution.convolve")
def _sum_over_taps(x: Float[Array, "m a"], weight: Float[Array, "taps a b"], links: Int[Array, "n taps"]) -> Array:
    source, weight = with_zero_row(x), weight.reshape(-1, weight.shape[2])
    chunks = split_rows(links, _chunk_rows(x, links))
    return join_rows(jax.lax.map(lambda taps: product("na,ab->nb", _patches(source, taps), weight), chunks), len(links))


@on_cpu_use("convolution.weight_gradient")
def _weight_gradient(x: Float[Array, "m a"], d_out: Float[Array, "n b"], links: Int[Array, "n taps"]) -> Array:
    source, size = with_zero_row(x), _chunk_rows(x, links)

    def add_chunk(total: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        return total + product("bn,na->ba", chunk[1].T, _patches(source, chunk[0])), None

    zero = jnp.zeros((d_out.shape[1], links.shape[1] * x.shape[1]), jnp.promote_types(x.dtype, jnp.float32))
    total = jax.lax.scan(add_chunk, zero, (split_rows(links, size), split_rows(d_out, size)))[0]
    return total.T.reshape(links.shape[1], x.shape[1], -1)


def _patches(source: Array, links: Array) -> Array:
    return gather(source, links).reshape(len(links), -1)


def _chunk_rows(x: Array, links: Array) -> int:
    # At least 512 rows, or reading the weights again for each chunk outweighs staying in the cache.
    return min(len(links), max(512, rows_per_chunk(len(links), links.shape[1] * x.shape[1] // 8 + 1)))
