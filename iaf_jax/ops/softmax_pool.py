"""Pooling a neighbourhood by the softmax of its scores."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from iaf_jax.ops.cpu.choice import on_cpu_use


@jax.custom_vjp
def softmax_pool(
    scores: Float[Array, "n k g"], x: Float[Array, "n k c"], valid: Bool[Array, "n k"]
) -> Float[Array, "n c"]:
    """Sums each channel over the valid slots, or gives zero if there is none. Channel i has the scores of i mod g."""
    return _pool(scores, x, valid)


def _forward(*inputs: Array) -> tuple[Array, tuple[Array, ...]]:
    pooled = _pool(*inputs)
    return pooled, (*inputs, pooled)


softmax_pool.defvjp(_forward, lambda saved, cotangent: (*_gradients(*saved, cotangent), None))


@on_cpu_use("pooling.softmax_pool")
def _pool(scores: Array, x: Array, valid: Array) -> Array:
    return (_weights(scores, x, valid) * x).sum(axis=1)


@on_cpu_use("pooling.softmax_pool_gradients")
def _gradients(scores: Array, x: Array, valid: Array, pooled: Array, d_pooled: Array) -> tuple[Array, Array]:
    d_x = _weights(scores, x, valid) * d_pooled[:, None]
    d_scores = (d_x * (x - pooled[:, None])).reshape(*valid.shape, -1, scores.shape[2]).sum(axis=2)
    return d_scores.astype(scores.dtype), d_x.astype(x.dtype)


def _weights(scores: Array, x: Array, valid: Array) -> Float[Array, "n k c"]:
    scores = jnp.where(valid[..., None], scores.astype(jnp.promote_types(scores.dtype, jnp.float32)), -1e30)
    return jnp.tile(jnp.where(valid[..., None], jax.nn.softmax(scores, axis=1), 0), x.shape[2] // scores.shape[2])
