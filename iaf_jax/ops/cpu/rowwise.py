"""The lean network's steps on blocks of rows that stay in the cache. XLA would write out every stage between."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numba.extending import register_jitable

from iaf_jax.host import lanes
from iaf_jax.host.compiling import native, unsigned
from iaf_jax.host.lanes import WIDTH
from iaf_jax.ops.cpu.arithmetic import multiply, share_of
from iaf_jax.ops.cpu.calls import add_up, floats, launch, parts_for

_BLOCK = 48
_MOST_SUMS = 16  # Each part has its own share of the weights' gradient.
_EPSILON = np.float32(1e-5)


def normalise(x: Array, _: None) -> Array:
    return launch(_normalise, parts_for(x.size), floats(*x.shape), x)


def normalise_gradients(operands: tuple, _: None, __: Array, cotangent: Array) -> Array:
    return launch(_normalise_gradients, parts_for(cotangent.size), floats(*cotangent.shape), *operands, cotangent)


def dense(x: Array, weight: Array, bias: Array | None, fixed: Array | None, **options: Any) -> Array:
    result = floats(len(x), weight.shape[1])
    return launch(_dense, parts_for(2 * result.size), result, *_layer(x, weight, bias, fixed, **options))


def dense_gradients(operands: tuple, fixed: Array | None, y: Array, cotangent: Array, **options: Any) -> tuple:
    x, weight, bias = operands
    parts = min(parts_for(2 * y.size), _MOST_SUMS)
    results = floats(*x.shape), floats(parts, len(weight) + 1, weight.shape[1])
    x, fixed, _, flags = _layer(x, weight, bias, fixed, **options)
    d_x, sums = launch(_dense_gradients, parts, results, x, fixed, weight[: x.shape[1]].T, flags, y, cotangent)
    total = add_up(sums)
    return d_x, total[:-1], None if bias is None else total[-1]


def _layer(x: Array, weight: Array, bias: Array | None, fixed: Array | None, **options: Any) -> tuple:
    """The bias is one more row of weights, for a column of ones."""
    weight = jnp.concatenate([weight, (jnp.zeros_like(weight[0]) if bias is None else bias)[None]])
    flags = np.array([options.get(name, False) for name in ("normalised", "rectified")], np.int32)
    return x, x if fixed is None else fixed, weight, flags


def pool(x: Array, scale: Array | None, index: Array) -> Array:
    padded, *rest = _in_lanes(x, scale)
    result = floats(len(index), padded.shape[1])
    return launch(_pool, parts_for(result.size), result, padded, *rest, index)[:, : x.shape[1]]


def pool_gradients(operands: tuple, index: Array, _: Array, cotangent: Array) -> tuple:
    (x, scale), (padded, *rest) = operands, _in_lanes(*operands)
    results, given = (floats(*padded.shape), floats(padded.shape[1])), _in_lanes(cotangent, None)[0]
    parts = min(-(-padded.shape[1] // (2 * WIDTH)), parts_for(padded.size))
    d_x, d_scale = launch(_pool_gradients, parts, results, padded, *rest, index, given)
    return d_x[:, : x.shape[1]], None if scale is None else d_scale[: x.shape[1]]


def _in_lanes(x: Array, scale: Array | None) -> tuple:
    spare = (0, -x.shape[1] % WIDTH)
    factors = jnp.ones(x.shape[1], x.dtype) if scale is None else scale
    return jnp.pad(x, ((0, 0), spare)), jnp.pad(factors, spare), np.int32(scale is not None)


@register_jitable(fastmath={"contract", "reassoc"}, forceinline=True)
def _mean_product(a: np.ndarray, a_row: int, b: np.ndarray, b_row: int) -> np.float32:
    total = np.float32(0)
    for column in range(unsigned(b.shape[1])):
        total += a[a_row, column] * b[b_row, column]
    return total / np.float32(b.shape[1])


@register_jitable(error_model="numpy", forceinline=True)
def _inverse_size(x: np.ndarray, row: int) -> np.float32:
    return np.float32(1) / np.sqrt(_mean_product(x, row, x, row) + _EPSILON)


@native
def _normalise(part: int, parts: int, x: np.ndarray, out: np.ndarray) -> None:
    for row in share_of(len(x), part, parts):
        factor = _inverse_size(x, row)
        for column in range(unsigned(x.shape[1])):
            out[row, column] = x[row, column] * factor


@native
def _normalise_gradients(part: int, parts: int, x: np.ndarray, d_y: np.ndarray, d_x: np.ndarray) -> None:
    _through_the_norm(x, d_y, d_x, share_of(len(x), part, parts))


@native
def _through_the_norm(x: np.ndarray, d_y: np.ndarray, d_x: np.ndarray, rows: range) -> None:
    for row in rows:
        factor = _inverse_size(x, row)
        along = _mean_product(d_y, row, x, row) * factor * factor
        for column in range(unsigned(x.shape[1])):
            d_x[row, column] = (d_y[row, column] - along * x[row, column]) * factor


@native
def _fill_inputs(inputs: np.ndarray, x: np.ndarray, fixed: np.ndarray, normalised: bool) -> None:
    """All but their last column, which holds ones."""
    width = unsigned(x.shape[1])
    for row in range(unsigned(len(x))):
        factor = _inverse_size(x, row) if normalised else np.float32(1)
        for column in range(width):
            inputs[row, column] = x[row, column] * factor
        for column in range(unsigned(inputs.shape[1] - 1 - x.shape[1])):
            inputs[row, width + column] = fixed[row, column]


@native
def _dense(
    part: int, parts: int, x: np.ndarray, fixed: np.ndarray, weight: np.ndarray, flags: np.ndarray, out: np.ndarray
) -> None:
    inputs, end = np.ones((_BLOCK, len(weight)), np.float32), len(x) * (part + 1) // parts
    for first in range(len(x) * part // parts, end, _BLOCK):
        last = min(first + _BLOCK, end)
        _fill_inputs(inputs, x[first:last], fixed[first:last], flags[0])
        multiply(out[first:last], inputs, weight, False, None, None)
        if flags[1]:
            values = out[first:last].reshape(-1)
            for at in range(unsigned(len(values))):
                values[at] = values[at] * np.float32(values[at] > 0)  # Unlike a maximum, it keeps NaN.


@native
def _dense_gradients(
    part: int,
    parts: int,
    x: np.ndarray,
    fixed: np.ndarray,
    turned: np.ndarray,
    flags: np.ndarray,
    y: np.ndarray,
    d_y: np.ndarray,
    d_x: np.ndarray,
    sums: np.ndarray,
) -> None:
    inputs, end = np.ones((_BLOCK, sums.shape[1]), np.float32), len(x) * (part + 1) // parts
    passed, d_inputs = np.empty((_BLOCK, y.shape[1]), np.float32), np.empty((_BLOCK, x.shape[1]), np.float32)
    sums[part].fill(0)
    for first in range(len(x) * part // parts, end, _BLOCK):
        last = min(first + _BLOCK, end)
        given = d_y[first:last]
        if flags[1]:
            results, source, target = y[first:last].reshape(-1), given.reshape(-1), passed.reshape(-1)
            for at in range(unsigned(len(source))):
                target[at] = source[at] * np.float32(results[at] > 0)
            given = passed[: last - first]
        _fill_inputs(inputs, x[first:last], fixed[first:last], flags[0])
        multiply(sums[part], inputs.T, given, True, None, None)
        multiply(d_inputs[: last - first] if flags[0] else d_x[first:last], given, turned, False, None, None)
        if flags[0]:
            _through_the_norm(x[first:last], d_inputs, d_x[first:last], range(unsigned(0), unsigned(last - first)))


@native
def _pool(
    part: int, parts: int, x: np.ndarray, scale: np.ndarray, own: int, index: np.ndarray, out: np.ndarray
) -> None:
    groups = x.shape[1] // WIDTH
    for row in range(len(index) * part // parts, len(index) * (part + 1) // parts):
        for group in range(groups):
            best = lanes.load(x, index[unsigned(row), 0] * groups + group)
            for slot in range(unsigned(1), unsigned(index.shape[1])):
                other = lanes.load(x, index[unsigned(row), slot] * groups + group)
                best = lanes.where(best < other, other, best)
            if own:
                best = (best - lanes.load(x, row * groups + group)) * lanes.load(scale, group)
            lanes.store(out, row * groups + group, best)


@native
def _pool_gradients(
    part: int,
    parts: int,
    x: np.ndarray,
    scale: np.ndarray,
    own: int,
    index: np.ndarray,
    d_out: np.ndarray,
    d_x: np.ndarray,
    d_scale: np.ndarray,
) -> None:
    """Each part has some of the columns, since any row may be written."""
    groups, zero = x.shape[1] // WIDTH, lanes.repeat(np.float32(0))
    first, end = groups * part // parts, groups * (part + 1) // parts
    winners, sums = np.empty(WIDTH, np.int32), np.zeros(x.shape[1], np.float32)
    for row in range(len(x)):
        for group in range(first, end):
            at = row * groups + group
            lanes.store(d_x, at, zero - lanes.load(d_out, at) * lanes.load(scale, group) if own else zero)
    for row in range(len(index)):
        for group in range(first, end):
            winner = lanes.repeat(index[unsigned(row), 0])
            best = lanes.load(x, index[unsigned(row), 0] * groups + group)
            for slot in range(unsigned(1), unsigned(index.shape[1])):
                other = lanes.load(x, index[unsigned(row), slot] * groups + group)
                winner = lanes.where(best < other, lanes.repeat(index[unsigned(row), slot]), winner)
                best = lanes.where(best < other, other, best)
            if own:
                term = (best - lanes.load(x, row * groups + group)) * lanes.load(d_out, row * groups + group)
                lanes.store(sums, group, lanes.load(sums, group) + term)
            lanes.store(winners, 0, winner)
            for lane in range(WIDTH):
                column = unsigned(group * WIDTH + lane)
                d_x[unsigned(winners[lane]), column] += d_out[unsigned(row), column] * scale[column]
    for group in range(first, end):
        lanes.store(d_scale, group, lanes.load(sums, group))
