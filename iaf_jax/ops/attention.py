"""Softmax attention whose memory grows with n + m, in both passes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from iaf_jax.ops.arrays import join_rows, rows_per_chunk, split_rows
from iaf_jax.ops.checks import check
from iaf_jax.ops.cpu.choice import on_cpu_use
from iaf_jax.ops.products import product


@jax.jit
def attention(
    queries: Float[Array, "n d"], keys: Float[Array, "m d"], values: Float[Array, "m c"], key_valid: Bool[Array, " m"]
) -> Float[Array, "n c"]:
    """softmax(queries · keysᵀ) · values over the valid keys, or zero if there is none.

    It applies no 1/√d factor: scale the queries for that.
    """
    check(
        queries=(queries, "float n d"),
        keys=(keys, "float m d"),
        values=(values, "float m c"),
        key_valid=(key_valid, "bool m"),
    )
    keys, values = (jnp.where(key_valid[:, None], x, 0) for x in (keys, values))
    # With no valid key, attending to all the zeroed values gives zero and divides by no zero.
    bias = jnp.where(key_valid | ~key_valid.any(), 0, -jnp.inf).astype(jnp.float32)
    return _attend(queries, keys, values, bias)


@jax.custom_vjp
def _attend(queries: Array, keys: Array, values: Array, bias: Array) -> Array:
    return _attended_and_log_totals(queries, keys, values, bias)[0]


def _forward(*inputs: Array) -> tuple[Array, tuple]:
    attended, log_totals = _attended_and_log_totals(*inputs)
    return attended, (inputs, attended, log_totals)


def _backward(saved: tuple, cotangent: Array) -> tuple[Array | None, ...]:
    inputs, attended, log_totals = saved
    expected = (cotangent * attended).sum(axis=-1, keepdims=True)
    gradients = _gradients(*inputs, cotangent.astype(inputs[1].dtype), expected, log_totals)
    return *(gradient.astype(x.dtype) for gradient, x in zip(gradients, inputs[:3], strict=True)), None


_attend.defvjp(_forward, _backward)


@on_cpu_use("attention.attend")
def _attended_and_log_totals(queries: Array, keys: Array, values: Array, bias: Array) -> tuple[Array, Array]:
    keys_by_channel = keys.T

    def one_chunk(queries: Array) -> tuple[Array, Array]:
        logits = product("nd,dm->nm", queries, keys_by_channel) + bias[None]
        peak = logits.max(axis=1, keepdims=True)
        weights = jnp.exp(logits - peak)
        total = weights.sum(axis=1, keepdims=True)
        return product("nm,mc->nc", weights.astype(values.dtype), values) / total, peak + jnp.log(total)

    attended, log_totals = jax.lax.map(one_chunk, _chunks(queries, keys))
    return join_rows(attended, len(queries)), join_rows(log_totals, len(queries))


@on_cpu_use("attention.gradients")
def _gradients(queries: Array, keys: Array, values: Array, bias: Array, *by_query: Array) -> tuple[Array, Array, Array]:
    """Rebuilds each chunk's weights from its log-total, where autodiff would store them all."""
    keys_by_channel, values_by_channel = keys.T, values.T

    def one_chunk(sums: tuple[Array, Array], chunk: list[Array]) -> tuple[tuple[Array, Array], Array]:
        queries, d_out, expected, log_total = chunk
        weights = jnp.exp(product("nd,dm->nm", queries, keys_by_channel) + bias[None] - log_total)
        d_logits = (weights * (product("nc,cm->nm", d_out, values_by_channel) - expected)).astype(keys.dtype)
        d_keys = sums[0] + product("dn,nm->dm", queries.T, d_logits)
        d_values = sums[1] + product("cn,nm->cm", d_out.T, weights)
        return (d_keys, d_values), product("nm,md->nd", d_logits, keys)

    summed = by_query[-1].dtype
    zeros = (jnp.zeros_like(keys_by_channel, summed), jnp.zeros_like(values_by_channel, summed))
    (d_keys, d_values), d_queries = jax.lax.scan(one_chunk, zeros, [_chunks(x, keys) for x in (queries, *by_query)])
    return join_rows(d_queries, len(queries)), d_keys.T, d_values.T


def _chunks(by_query: Array, keys: Array) -> Array:
    return split_rows(by_query, rows_per_chunk(len(by_query), len(keys) // 8 + 1))
