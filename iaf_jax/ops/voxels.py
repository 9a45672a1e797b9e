"""Occupied voxels and their neighbours. Coordinates are never packed into 32 bits, so any extent is safe."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from iaf_jax.host.cellsort import sort_cells
from iaf_jax.host.compiling import kernel
from iaf_jax.ops.arrays import AnyArray, namespace, put
from iaf_jax.ops.checks import check, check_counts
from iaf_jax.ops.indices import gather

_FARTHEST_CELL = 2**30


class Voxels(NamedTuple):
    cells: Int[AnyArray, "capacity 3"]  # Sorted by x, then y, then z. Padding comes last.
    valid: Bool[AnyArray, " capacity"]
    first: Int[AnyArray, " capacity"]  # The lowest input row in each.
    rows: Int[AnyArray, " n"]  # The voxel of each input row, or `capacity` if it is padding or did not fit.
    needed: Int[AnyArray, ""]  # The number of occupied voxels, which may exceed the capacity.


def cells_at(xyz: Float[AnyArray, "n 3"], valid: Bool[AnyArray, " n"], size: float) -> Int[AnyArray, "n 3"]:
    check(xyz=(xyz, "float n 3"), valid=(valid, "bool n"))
    if not size > 0:
        raise ValueError(f"`size` must be above 0, not {size}.")
    xp = namespace(xyz)
    # A product, which rounds the same in NumPy and in XLA. XLA rewrites a division by a constant.
    return (
        xp.floor(xp.where(valid[:, None], xyz, 0) * (1 / size)).clip(-_FARTHEST_CELL, _FARTHEST_CELL).astype(xp.int32)
    )


def voxelize(cells: Int[AnyArray, "n 3"], valid: Bool[AnyArray, " n"], *, capacity: int | None) -> Voxels:
    """Merges rows with the same integer cell. On the host, a capacity of None is just enough."""
    check(cells=(cells, "int n 3"), valid=(valid, "bool n"))
    check_counts(capacity=capacity)
    xp = namespace(cells)
    order, begins = (_sort_on_host if xp is np else _sort_on_device)(cells, valid)
    kept, capacity = gather(valid, order), int(begins.sum()) if capacity is None else capacity
    voxel = xp.where(kept, xp.minimum(xp.cumsum(begins, dtype=xp.int32) - 1, capacity), capacity)
    first = put(xp.zeros(capacity, xp.int32), xp.where(begins, voxel, capacity), order)
    occupied = xp.arange(capacity) < begins.sum()
    rows = put(xp.zeros(len(cells), xp.int32), order, voxel)
    return Voxels(xp.where(occupied[:, None], gather(cells, first), 0), occupied, first, rows, begins.sum())


def _sort_on_host(cells: np.ndarray, valid: np.ndarray) -> tuple[Int[np.ndarray, " n"], Bool[np.ndarray, " n"]]:
    rows = np.flatnonzero(valid)
    order, begins = sort_cells(cells.take(rows, axis=0))
    order = np.concatenate([rows.take(order), np.flatnonzero(~valid)], dtype=np.int32)
    return order, np.concatenate([begins, np.zeros(len(valid) - len(rows), bool)])


def _sort_on_device(cells: Array, valid: Array) -> tuple[Int[Array, " n"], Bool[Array, " n"]]:
    order = jnp.lexsort([*cells.T[::-1], ~valid]).astype(jnp.int32)
    ordered = gather(cells, order)
    return order, gather(valid, order) & jnp.concatenate([jnp.ones(1, bool), (ordered[1:] != ordered[:-1]).any(axis=1)])


def kernel_map(cells: Int[AnyArray, "n 3"], valid: Bool[AnyArray, " n"], *, size: int) -> Int[AnyArray, "n taps"]:
    """For each voxel, the row at every offset of an odd cubic kernel, or n where there is none.

    Taps run over x, then y, then z. The voxels must be distinct, and may come in any order.
    """
    check_counts(size=size)
    if size % 2 == 0:
        raise ValueError(f"`size` must be odd, not {size}.")
    xp, voxels, rows = namespace(cells), voxelize(cells, valid, capacity=len(cells)), len(cells)
    taps = sorted_kernel_map(voxels.cells.astype(xp.int32), voxels.valid, size=size)
    own = xp.where(valid[:, None], gather(taps, xp.minimum(voxels.rows, rows - 1)), rows)
    return gather(xp.append(voxels.first, xp.int32(rows)), own)


def sorted_kernel_map(
    cells: Int[AnyArray, "n 3"], valid: Bool[AnyArray, " n"], *, size: int
) -> Int[AnyArray, "n taps"]:
    """`kernel_map` for voxels in `voxelize`'s order, in which one search finds all the taps along z."""
    if not isinstance(cells, np.ndarray):
        return _map_on_device(cells, valid, size)
    found = np.full((len(cells), size**3), len(cells), np.int32)
    _merge_shifted(np.ascontiguousarray(cells[: valid.sum()]), size, found)
    return found


@kernel
def _merge_shifted(cells: np.ndarray, size: int, found: np.ndarray) -> None:
    reach, taps, count = size // 2, size**3, len(cells)
    columns, heights = cells[:, 0].astype(np.int64) * 2**32 + cells[:, 1], cells[:, 2].copy()
    for line in range(size * size // 2 + 1):  # Each pair also fills the opposite tap.
        shift, at = (line // size - reach) * 2**32 + line % size - reach, 0
        for row in range(count):
            column, z = columns[row] + shift, heights[row] - reach
            while columns[at] < column or (columns[at] == column and heights[at] < z):  # It stops by `row`.
                at += 1
            other = at
            while other <= row and columns[other] == column and heights[other] < z + size:
                tap = line * size + heights[other] - z
                found[row, tap], found[other, taps - 1 - tap] = other, row
                other += 1


@partial(jax.jit, static_argnames="size")
def _map_on_device(cells: Int[Array, "n 3"], valid: Bool[Array, " n"], size: int) -> Int[Array, "n taps"]:
    rows, count, steps = len(cells), valid.sum(), np.arange(size, dtype=np.int32) - size // 2
    x, y = cells[:, :1] + np.repeat(steps, size)[None], cells[:, 1:2] + np.tile(steps, size)[None]
    z = cells[:, 2:] - size // 2

    def cell_at(row: Array) -> Array:
        return jnp.moveaxis(gather(cells, jnp.minimum(row, rows - 1)), -1, 0)

    def bisect(below: Array, stride: Array) -> tuple[Array, None]:
        a, b, c = cell_at(below + stride - 1)
        before = (below + stride <= count) & ((a < x) | ((a == x) & ((b < y) | ((b == y) & (c < z)))))
        return jnp.where(before, below + stride, below), None

    strides = 1 << jnp.arange(rows.bit_length(), dtype=jnp.int32)[::-1]
    at, taps = jax.lax.scan(bisect, jnp.zeros(x.shape, jnp.int32), strides)[0], []
    for step in range(size):
        a, b, c = cell_at(at)
        hit = valid[:, None] & (at < count) & (a == x) & (b == y) & (c == z + step)
        taps.append(jnp.where(hit, at, rows))
        at += hit
    return jnp.stack(taps, axis=-1).reshape(rows, -1)


class Nesting(NamedTuple):
    """Links a level of voxels to the level of half its resolution. Each is the other's inverse."""

    children: Int[AnyArray, "*batch coarse_times_8"]  # The fine row in each coarse voxel's octant, or `fine` if none.
    octants: Int[AnyArray, "*batch fine"]  # 8 · coarse row + octant, or past the end for padding.


def coarsen(
    cells: Int[AnyArray, "n 3"], valid: Bool[AnyArray, " n"], *, capacity: int | None
) -> tuple[Voxels, Nesting]:
    xp = namespace(cells)
    coarse = voxelize(cells >> 1, valid, capacity=capacity)
    (x, y, z), capacity = (cells & 1).T, len(coarse.valid)
    octants = xp.minimum(8 * coarse.rows + 4 * x + 2 * y + z, 8 * capacity)
    children = put(xp.full(8 * capacity, len(cells), xp.int32), octants, xp.arange(len(cells), dtype=xp.int32))
    return coarse, Nesting(children, octants)


def nested_voxels(
    xyz: Float[AnyArray, "points 3"], valid: Bool[AnyArray, " points"], voxel: float, capacities: tuple[int | None, ...]
) -> Iterator[tuple[Voxels, Nesting | None]]:
    """Each level's voxels, and their link to the finer level."""
    voxels = voxelize(cells_at(xyz, valid, voxel), valid, capacity=capacities[0])
    yield voxels, None
    for capacity in capacities[1:]:
        voxels, nesting = coarsen(voxels.cells, voxels.valid, capacity=capacity)
        yield voxels, nesting


Pyramid = list[tuple[Voxels, Nesting | None]]


def padded_pyramid(exact: Pyramid, points: int, capacities: tuple[int, ...]) -> Pyramid:
    """What `nested_voxels` gives for a cloud padded to `points`, from what it gave with no padding anywhere."""
    padded: Pyramid = []
    for (voxels, nesting), finer, capacity in zip(exact, (points, *capacities), capacities, strict=False):
        if nesting:
            children = np.where(nesting.children < len(voxels.rows), nesting.children, finer)
            nesting = Nesting(_grown(children, 8 * capacity, finer), _grown(nesting.octants, finer, 8 * capacity))
        cells, valid, first = (_grown(values, capacity, 0) for values in voxels[:3])
        padded.append((Voxels(cells, valid, first, _grown(voxels.rows, finer, capacity), voxels.needed), nesting))
    return padded


def _grown(values: np.ndarray, rows: int, filler: int) -> np.ndarray:
    return np.concatenate([values, np.full((rows - len(values), *values.shape[1:]), filler, values.dtype)])


def nested_counts(xyz: Float[np.ndarray, "points 3"], voxel: float, levels: int) -> tuple[int, ...]:
    """The capacities that `nested_voxels` needs."""
    cells, counts = cells_at(xyz, np.ones(len(xyz), bool), voxel), []
    for _ in range(levels):
        order, begins = sort_cells(cells)
        cells = cells.take(order[begins], axis=0) >> 1
        counts.append(len(cells))
    return tuple(counts)
