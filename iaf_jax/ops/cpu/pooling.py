"""Softmax pooling, one neighbourhood at a time."""

import numpy as np
from jaxtyping import Array, Bool, Float

from iaf_jax.host.compiling import native, unsigned
from iaf_jax.ops.cpu.arithmetic import exp, larger, share_of
from iaf_jax.ops.cpu.calls import floats, launch, parts_for


def softmax_pool(scores: Float[Array, "n k g"], x: Float[Array, "n k c"], valid: Bool[Array, "n k"]) -> Array:
    return launch(_pool, parts_for(x.size), floats(len(x), x.shape[2]), scores, x, valid)


def softmax_pool_gradients(scores: Array, x: Array, *others: Array) -> tuple[Array, Array]:
    return launch(_gradients, parts_for(x.size), (floats(*scores.shape), floats(*x.shape)), scores, x, *others)


@native
def _softmax(scores: np.ndarray, valid: np.ndarray, row: int, weights: np.ndarray, scratch: np.ndarray) -> None:
    """Only the valid slots of `weights` are defined. `scratch` holds each group's peak, and then its total."""
    slots, groups = weights.shape
    scratch.fill(-np.inf)
    for slot in range(slots):
        if valid[row, slot]:
            for group in range(groups):
                scratch[group] = larger(scratch[group], scores[row, slot, group])
    for slot in range(slots):
        for group in range(groups):
            weights[slot, group] = scores[row, slot, group] - scratch[group]
    for at in range(weights.size):  # In one loop, which is long enough to vectorise however few the groups.
        weights.flat[at] = exp(weights.flat[at])
    scratch.fill(0)
    for slot in range(slots):
        if valid[row, slot]:
            for group in range(groups):
                scratch[group] += weights[slot, group]
    for group in range(groups):
        scratch[group] = np.float32(1) / scratch[group]
    for slot in range(slots):
        for group in range(groups):
            weights[slot, group] *= scratch[group]


@native
def _pool(part: int, parts: int, scores: np.ndarray, x: np.ndarray, valid: np.ndarray, out: np.ndarray) -> None:
    weights, scratch = np.empty(scores.shape[1:], np.float32), np.empty(scores.shape[2], np.float32)
    groups = unsigned(scores.shape[2])
    for row in share_of(len(x), part, parts):
        _softmax(scores, valid, row, weights, scratch)
        out[row].fill(0)
        for slot in range(x.shape[1]):
            if valid[row, slot]:
                for first in range(unsigned(0), unsigned(x.shape[2]), groups):
                    for group in range(groups):
                        out[row, first + group] += weights[slot, group] * x[row, slot, first + group]


@native
def _gradients(
    part: int,
    parts: int,
    scores: np.ndarray,
    x: np.ndarray,
    valid: np.ndarray,
    pooled: np.ndarray,
    d_pooled: np.ndarray,
    d_scores: np.ndarray,
    d_x: np.ndarray,
) -> None:
    weights, scratch = np.empty(scores.shape[1:], np.float32), np.empty(scores.shape[2], np.float32)
    groups = unsigned(scores.shape[2])
    for row in share_of(len(x), part, parts):
        _softmax(scores, valid, row, weights, scratch)
        d_scores[row].fill(0)
        for slot in range(x.shape[1]):
            if not valid[row, slot]:
                d_x[row, slot].fill(0)
                continue
            for first in range(unsigned(0), unsigned(x.shape[2]), groups):
                for group in range(groups):
                    d_x[row, slot, first + group] = weights[slot, group] * d_pooled[row, first + group]
                for group in range(groups):
                    channel = first + group
                    d_scores[row, slot, group] += d_x[row, slot, channel] * (
                        x[row, slot, channel] - pooled[row, channel]
                    )
