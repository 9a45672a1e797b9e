"""Sparse convolutions. No backward pass stores a gathered array.

Weights are [taps · in, out], with taps in the order of `kernel_map`. Results are float32 or better.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from iaf_jax.ops.arrays import join_rows, on_cpu, rows_per_chunk, split_rows
from iaf_jax.ops.attention import product
from iaf_jax.ops.indices import gather
from iaf_jax.ops.voxels import Nesting

# A CPU multiplies large tiles faster, and small ones waste less on the end of a tap's pairs.
_LARGE_TILE, _SMALL_TILE = 2048, 128
_WORTH_PAIRING = 72 * 72  # In narrower layers, moving rows costs more than multiplying zeros.


class Pairs(NamedTuple):
    """The occupied entries of a kernel map, tap by tap. Unused slots hold n."""

    targets: Int[Array, "taps slots"]
    sources: Int[Array, "taps slots"]
    counts: Int[Array, " taps"]


@jax.jit
def kernel_pairs(taps: Int[Array, "n taps"]) -> Pairs:
    """Lets a CPU skip a kernel's empty taps, which are over half of them on a scanned surface."""
    rows = len(taps)

    def compact(sources: Int[Array, " n"]) -> tuple[Array, Array, Array]:
        targets = jnp.flatnonzero(sources < rows, size=rows + _SMALL_TILE, fill_value=rows).astype(jnp.int32)
        return targets, sources.at[targets].get(mode="fill", fill_value=rows), (sources < rows).sum(dtype=jnp.int32)

    return Pairs(*jax.lax.map(compact, taps.T))


def submanifold_conv(
    x: Float[Array, "n a"], weight: Float[Array, "_ b"], taps: Int[Array, "n taps"], pairs: Pairs | None = None
) -> Float[Array, "n b"]:
    """out(u) = Σ_t in(u + t - centre) · W[t] at the occupied voxels, where `taps` is their `kernel_map`.

    `pairs` is used only where it is faster: on a CPU, for wide layers.
    """
    per_pair = x.shape[1] * weight.shape[1]
    worthwhile = on_cpu() and per_pair >= _WORTH_PAIRING and len(x) >= 4 * _SMALL_TILE
    return _convolve(x, weight, pairs if pairs is not None and worthwhile else taps)


@jax.custom_vjp
def _convolve(x: Array, weight: Array, links: Array | Pairs) -> Array:
    source, weight = _with_zero_row(x), jnp.asarray(weight, x.dtype)
    if not isinstance(links, Pairs):
        chunks = split_rows(links, _chunk_rows(x, links))
        return join_rows(jax.lax.map(lambda taps: product("na,ab->nb", _patches(source, taps), weight), chunks), len(x))
    by_tap = weight.reshape(len(links.counts), x.shape[1], -1)

    def add_tile(out: Array, tap: Array, targets: Array, sources: Array) -> Array:
        messages = product("na,ab->nb", gather(source, sources), by_tap[tap])
        return out.at[targets].add(messages, mode="drop", wrap_negative_indices=False)

    return _fold_tiles(add_tile, product("na,ab->nb", x, by_tap[len(by_tap) // 2]), links)


def _forward(x: Array, weight: Array, links: Array | Pairs) -> tuple[Array, tuple]:
    return _convolve(x, weight, links), (x, weight, links)


def _backward(saved: tuple, cotangent: Array) -> tuple[Array, Array, None]:
    x, weight, links = saved
    by_tap, d_out = weight.reshape(-1, x.shape[1], weight.shape[1]), cotangent.astype(x.dtype)
    # v is u's neighbour at t exactly when u is v's at -t, so the transpose is the mirrored kernel on the same map.
    d_x = _convolve(d_out, by_tap[::-1].swapaxes(1, 2).reshape(-1, x.shape[1]), links)
    d_weight = (_weight_gradient_by_pairs if isinstance(links, Pairs) else _weight_gradient_by_rows)(x, d_out, links)
    return d_x.astype(x.dtype), d_weight.reshape(weight.shape).astype(weight.dtype), None


_convolve.defvjp(_forward, _backward)


def _weight_gradient_by_rows(x: Array, d_out: Array, taps: Array) -> Array:
    source, size = _with_zero_row(x), _chunk_rows(x, taps)

    def add_chunk(total: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        return total + product("bn,na->ba", chunk[1].T, _patches(source, chunk[0])), None

    zero = jnp.zeros((d_out.shape[1], taps.shape[1] * x.shape[1]), jnp.promote_types(x.dtype, jnp.float32))
    return jax.lax.scan(add_chunk, zero, (split_rows(taps, size), split_rows(d_out, size)))[0].T


def _weight_gradient_by_pairs(x: Array, d_out: Array, pairs: Pairs) -> Array:
    source, d_target = _with_zero_row(x), _with_zero_row(d_out)

    def add_tile(total: Array, tap: Array, targets: Array, sources: Array) -> Array:
        return total.at[tap].add(product("an,nb->ab", gather(source, sources).T, gather(d_target, targets)))

    centre = product("an,nb->ab", x.T, d_out)
    return _fold_tiles(add_tile, jnp.pad(centre[None], [(len(pairs.counts) // 2,) * 2, (0, 0), (0, 0)]), pairs)


def _fold_tiles(add_tile: Callable[[Array, Array, Array, Array], Array], total: Array, pairs: Pairs) -> Array:
    """Visits the pairs of every tap but the centre, whose pairs are just the rows themselves."""
    counts = pairs.counts.at[len(pairs.counts) // 2].set(0)
    large = counts // _LARGE_TILE
    runs = [
        (_LARGE_TILE, large, 0 * large),
        (_SMALL_TILE, -(-(counts % _LARGE_TILE) // _SMALL_TILE), large * _LARGE_TILE),
    ]

    def visit(size: int, ends: Array, starts: Array, tile: Array, total: Array) -> Array:
        tap = (ends <= tile).sum(dtype=jnp.int32)
        corner = (tap, (starts[tap] + tile * size).astype(jnp.int32))
        targets, sources = (jax.lax.dynamic_slice(rows, corner, (1, size))[0] for rows in pairs[:2])
        return add_tile(total, tap, targets, sources)

    for size, tiles, first in runs:
        if size <= pairs.targets.shape[1]:
            ends = jnp.cumsum(tiles)
            total = jax.lax.fori_loop(0, ends[-1], partial(visit, size, ends, first - (ends - tiles) * size), total)
    return total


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
    return min(len(x), max(512, rows_per_chunk(len(x), taps.shape[1] * x.shape[1] // 8)))
