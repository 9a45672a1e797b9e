"""The self, local and non-local correlations before the final classifier."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from iaf_jax.models.iaf_net.focalisation import NonLocal
from iaf_jax.models.layers import Linear, flatten, masked_max, neighbor_rows, take
from iaf_jax.models.memory import over_neighborhoods
from iaf_jax.models.norm import BatchNorm, Mode
from iaf_jax.ops import Indices, gather
from iaf_jax.ops.products import row_products


class LocalCorrelation(nn.Module):
    """Attention among the differences u_j - u_i of each neighbourhood, then a max."""

    mode: Mode

    @nn.compact
    def __call__(self, u: Float[Array, "batch n c"], neighbors: Indices) -> Float[Array, "batch n c"]:
        count, width = u.shape[1:]
        query, key, value, out = (Linear(width, self.mode, name=name) for name in ("query", "key", "value", "out"))
        # All four layers are linear and each softmax sums to 1, so they can run on points rather than edges:
        # f(u_j - u_i) = f(u_j) - (f(u_i) - f(0)). For keys the bracket cancels in the softmax.
        zero = jnp.zeros((1, 1, width), u.dtype)
        queries, keys, values = query(u), key(u), out(value(u))
        own_query, own_value = queries - query(zero), values - out(value(zero))

        def pool(module: nn.Module, rows: tuple[Array, ...]) -> Array:
            own_query, own_value, near, valid = rows
            asked = (gather(flatten(queries), near) - own_query[:, None]).astype(self.mode.dtype)
            logits = row_products(asked, gather(flatten(keys), near), transposed=True)
            weights = jax.nn.softmax(jnp.where(valid[:, None], logits, -1e30)).astype(self.mode.dtype)
            edges = row_products(weights, gather(flatten(values), near) - own_value[:, None])
            return masked_max(BatchNorm(self.mode, initial_scale=0, name="norm", parent=module)(edges, valid), valid)

        rows = (own_query, own_value, *neighbor_rows(neighbors, count))
        return over_neighborhoods(self, pool, rows, mode=self.mode, values_per_row=neighbors.index.shape[-1] * width)


class Correlations(nn.Module):
    """The three in series, each averaged with its input."""

    mode: Mode

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch n c"], valid: Bool[Array, "batch n"], neighbors: Indices, context: Indices
    ) -> Float[Array, "batch n c"]:
        u = x + 0.5 * jax.nn.softmax(x) * x
        v = (u + LocalCorrelation(self.mode, name="local")(u, neighbors)) / 2
        return (v + NonLocal(self.mode, name="nonlocal")(v, valid, take(v, context.index), context.valid)) / 2
