"""Attention among regions with tables of relative positions, one head at a time. It serves inference only."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from iaf_jax.host.compiling import native, unsigned
from iaf_jax.ops.cpu.arithmetic import exp, larger, multiply
from iaf_jax.ops.cpu.calls import floats, launch

_BLOCK = 12


def region_attention(
    qkv: Float[Array, "3 m heads d"],
    valid: Bool[Array, " m"],
    tables: Float[Array, "3 3 rows heads d"] | None,
    pair_rows: Int[Array, "3 m m"] | None,
) -> tuple[Float[Array, "m heads d"], Float[Array, "m m"]]:
    _, count, heads, width = qkv.shape
    if tables is None or pair_rows is None:
        tables, pair_rows = jnp.zeros((3, 3, 1, heads, width), qkv.dtype), jnp.zeros((3, count, count), jnp.int32)
    places = (pair_rows + tables.shape[2] * jnp.arange(3)[:, None, None]).astype(jnp.uint32)
    by_head = qkv.at[0].multiply(width**-0.5).swapaxes(1, 2)
    tables = tables.reshape(3, -1, heads, width).swapaxes(1, 2)
    turned = by_head[1].mT, tables[:2].mT
    results = floats(heads, count, width), floats(heads, count, count)
    attended, weights = launch(_attend, heads, results, by_head, *turned, tables[2], valid, places, places.mT)
    return attended.swapaxes(0, 1), weights.mean(axis=0)


@native
def _attend(
    head: int,
    heads: int,
    qkv: np.ndarray,
    keys_by_channel: np.ndarray,
    tables_by_channel: np.ndarray,
    value_table: np.ndarray,
    valid: np.ndarray,
    places: np.ndarray,
    places_by_key: np.ndarray,
    attended: np.ndarray,
    weights: np.ndarray,
) -> None:
    count = len(valid)
    per_place, of_keys = np.empty((_BLOCK, value_table.shape[1]), np.float32), np.empty((count, count), np.float32)
    for first in range(0, count, _BLOCK):
        keys = qkv[1, head, first : first + _BLOCK]
        multiply(per_place[: len(keys)], keys, tables_by_channel[1, head], False, None, None)
        for own in range(len(keys)):
            of_keys[first + own].fill(0 if valid[first + own] else -1e30)
            _add_looked_up(of_keys[first + own], per_place[own], places_by_key, first + own)
    for first in range(0, count, _BLOCK):
        queries, logits = qkv[0, head, first : first + _BLOCK], weights[head, first : first + _BLOCK]
        multiply(per_place[: len(queries)], queries, tables_by_channel[0, head], False, None, None)
        multiply(logits, queries, keys_by_channel[head], False, None, None)
        for key in range(count):
            for own in range(len(queries)):
                logits[own, key] += of_keys[key, unsigned(first + own)]
        for own in range(len(queries)):
            _add_looked_up(logits[own], per_place[own], places, first + own)
            _softmax(logits[own])
            per_place[own].fill(0)
            for key in range(count):
                for axis in range(3):
                    per_place[own, places[axis, unsigned(first + own), key]] += logits[own, key]
        out = attended[head, first : first + _BLOCK]
        multiply(out, logits, qkv[2, head], False, None, None)
        multiply(out, per_place[: len(queries)], value_table[head], True, None, None)


@native
def _add_looked_up(logits: np.ndarray, products: np.ndarray, places: np.ndarray, region: int) -> None:
    x, y, z = places[0, region], places[1, region], places[2, region]
    for other in range(len(logits)):
        logits[other] += products[x[other]] + products[y[other]] + products[z[other]]


@native
def _softmax(x: np.ndarray) -> None:
    peak, total = x[0], np.float32(0)
    for value in x:
        peak = larger(peak, value)
    for at in range(len(x)):
        x[at] = exp(x[at] - peak)
    for value in x:
        total += value
    for at in range(len(x)):
        x[at] /= total
