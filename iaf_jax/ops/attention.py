"""Softmax attention whose memory grows with n + m, in both passes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from iaf_jax.ops.arrays import join_rows, rows_per_chunk, split_rows


def product(subscripts: str, left: Float[Array, "..."], right: Float[Array, "..."]) -> Float[Array, "..."]:
    """A matrix product of operands at the precision of `left`, summed in float32 or better."""
    accumulator = jnp.promote_types(left.dtype, jnp.float32)
    return jnp.einsum(subscripts, left, right.astype(left.dtype), preferred_element_type=accumulator)


@jax.jit
def attention(
    queries: Float[Array, "n d"], keys: Float[Array, "m d"], values: Float[Array, "m c"], key_valid: Bool[Array, " m"]
) -> Float[Array, "n c"]:
    """softmax(queries · keysᵀ) · values over the valid keys, or zero if there is none.

    It applies no 1/√d factor: scale the queries for that.
    """
    keys, values = (jnp.where(key_valid[:, None], x, 0) for x in (keys, values))
    # With no valid key, attending to all the zeroed values gives zero and divides by no zero.
    bias = jnp.where(key_valid | ~key_valid.any(), 0, -jnp.inf).astype(jnp.float32)
    chunks = split_rows(queries, rows_per_chunk(len(queries), len(keys) // 8 + 1))
    return join_rows(_attend(chunks, keys, values, bias[None]), len(queries))


def _forward(chunks: Array, keys: Array, values: Array, bias: Array) -> tuple[Array, tuple[Array, ...]]:
    keys_by_channel = keys.T

    def one_chunk(queries: Array) -> tuple[Array, Array]:
        logits = product("nd,dm->nm", queries, keys_by_channel) + bias
        peak = logits.max(axis=1, keepdims=True)
        weights = jnp.exp(logits - peak)
        total = weights.sum(axis=1, keepdims=True)
        return product("nm,mc->nc", weights.astype(values.dtype), values) / total, peak + jnp.log(total)

    attended, log_totals = jax.lax.map(one_chunk, chunks)
    return attended, (chunks, keys, values, bias, attended, log_totals)


def _backward(saved: tuple[Array, ...], cotangent: Array) -> tuple[Array, Array, Array, None]:
    """Rebuilds each chunk's weights from its log-total, where autodiff would store them all."""
    chunks, keys, values, bias, attended, log_totals = saved
    keys_by_channel, values_by_channel, dtype = keys.T, values.T, keys.dtype

    def one_chunk(sums: tuple[Array, Array], chunk: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        queries, d_out, expected, log_total = chunk
        weights = jnp.exp(product("nd,dm->nm", queries, keys_by_channel) + bias - log_total)
        d_logits = (weights * (product("nc,cm->nm", d_out, values_by_channel) - expected)).astype(dtype)
        d_keys = sums[0] + product("dn,nm->dm", queries.T, d_logits)
        d_values = sums[1] + product("cn,nm->cm", d_out.T, weights)
        return (d_keys, d_values), product("nm,md->nd", d_logits, keys)

    expected = (cotangent * attended).sum(axis=-1, keepdims=True)
    zeros = (jnp.zeros_like(keys_by_channel, attended.dtype), jnp.zeros_like(values_by_channel, attended.dtype))
    (d_keys, d_values), d_queries = jax.lax.scan(
        one_chunk, zeros, (chunks, cotangent.astype(dtype), expected, log_totals)
    )
    return d_queries.astype(dtype), d_keys.T.astype(dtype), d_values.T.astype(dtype), None


@jax.custom_vjp
def _attend(chunks: Array, keys: Array, values: Array, bias: Array) -> Array:
    return _forward(chunks, keys, values, bias)[0]


_attend.defvjp(_forward, _backward)
