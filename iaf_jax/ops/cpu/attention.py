"""Attention block by block, as in FlashAttention (Dao et al., 2022).

Queries run along the last axis of every block, so that each reduction over keys is a plain loop of vectors.
"""

import numpy as np
from jaxtyping import Array, Float

from iaf_jax.host.compiling import native, signed
from iaf_jax.ops.cpu.arithmetic import exp, larger, multiply, share_of, transpose
from iaf_jax.ops.cpu.calls import add_up, floats, launch

_QUERIES, _KEYS = 64, 96
_MOST_GRADIENT_PARTS = 8  # Each has a copy of the keys' and the values' gradients.
_LOWEST = np.finfo(np.float32).min


def attend(
    queries: Float[Array, "n d"], keys: Float[Array, "m d"], values: Float[Array, "m c"], bias: Float[Array, " m"]
) -> tuple[Float[Array, "n c"], Float[Array, "n 1"]]:
    results = floats(len(queries), values.shape[1]), floats(len(queries), 1)
    return launch(_attend, -(-len(queries) // _QUERIES), results, queries, keys, values, bias)


def gradients(queries: Array, keys: Array, values: Array, *others: Array) -> tuple[Array, Array, Array]:
    parts = min(-(-len(queries) // (2 * _QUERIES)), _MOST_GRADIENT_PARTS)
    results = floats(*queries.shape), floats(parts, *keys.shape), floats(parts, *values.shape)
    d_queries, d_keys, d_values = launch(_gradients, parts, results, queries, keys, values, *others)
    return d_queries, add_up(d_keys), add_up(d_values)


@native
def _attend(
    part: int,
    parts: int,
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
    log_totals: np.ndarray,
) -> None:
    rows = slice(part * _QUERIES, (part + 1) * _QUERIES)
    asking, attended = _block(keys.shape[1]), _block(values.shape[1])
    weights, peak, total, old_peak = _block(_KEYS), _block(1)[0], _block(1)[0], _block(1)[0]
    transpose(asking, queries[rows])
    peak.fill(_LOWEST)
    for first in range(0, len(keys), _KEYS):
        own = slice(first, first + _KEYS)
        count = len(keys[own])
        multiply(weights[:count], keys[own], asking, False, None, None)
        for query in range(_QUERIES):
            old_peak[query] = peak[query]
        for key in range(count):
            shift = bias[first + key]
            for query in range(_QUERIES):
                peak[query] = larger(peak[query], weights[key, query] + shift)
        for query in range(_QUERIES):
            old_peak[query] = exp(old_peak[query] - peak[query])  # By which the earlier sums shrink.
            total[query] *= old_peak[query]
        for channel in range(len(attended)):
            for query in range(_QUERIES):
                attended[channel, query] *= old_peak[query]
        for key in range(count):
            shift = bias[first + key]
            for query in range(_QUERIES):
                weight = exp(weights[key, query] + shift - peak[query])
                weights[key, query] = weight
                total[query] += weight
        multiply(attended, values[own].T, weights[:count], True, None, None)
    for query in range(len(out[rows])):
        log_totals[rows.start + query, 0] = peak[query] + np.log(total[query])
        for channel in range(len(attended)):
            out[rows.start + query, channel] = attended[channel, query] / total[query]


@native
def _gradients(
    part: int,
    parts: int,
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    bias: np.ndarray,
    d_out: np.ndarray,
    expected: np.ndarray,
    log_totals: np.ndarray,
    d_queries: np.ndarray,
    d_keys: np.ndarray,
    d_values: np.ndarray,
) -> None:
    asking, d_asking, d_attended = _block(keys.shape[1]), _block(keys.shape[1]), _block(values.shape[1])
    weights, d_logits, own_expected, log_total = _block(_KEYS), _block(_KEYS), _block(1), _block(1)
    d_keys[part].fill(0)
    d_values[part].fill(0)
    for block in share_of(-(-len(queries) // _QUERIES), part, parts):
        rows = slice(signed(block) * _QUERIES, (signed(block) + 1) * _QUERIES)
        asked = len(queries[rows])
        for across, down in ((asking, queries), (d_attended, d_out), (own_expected, expected), (log_total, log_totals)):
            transpose(across, down[rows])
        for first in range(0, len(keys), _KEYS):
            own = slice(first, first + _KEYS)
            count = len(keys[own])
            multiply(weights[:count], keys[own], asking, False, None, None)
            multiply(d_logits[:count], values[own], d_attended, False, None, None)
            for key in range(count):
                shift = bias[first + key]
                for query in range(_QUERIES):
                    weight = exp(weights[key, query] + shift - log_total[0, query])
                    weights[key, query] = weight
                    d_logits[key, query] = weight * (d_logits[key, query] - own_expected[0, query])
            multiply(d_asking, keys[own].T, d_logits[:count], first > 0, None, None)
            multiply(d_keys[part, own], d_logits[:count, :asked], queries[rows], True, None, None)
            multiply(d_values[part, own], weights[:count, :asked], d_out[rows], True, None, None)
        transpose(d_queries[rows], d_asking[:, :asked])


@native
def _block(rows: int) -> np.ndarray:
    return np.zeros((rows, _QUERIES), np.float32)
