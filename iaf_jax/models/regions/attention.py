"""Region dependency modelling: self-attention among regions, with relative positions from look-up tables."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from iaf_jax.models.layers import Linear
from iaf_jax.models.norm import Mode
from iaf_jax.ops import gather
from iaf_jax.ops.products import product

_FADES = (2.0, 0.25)  # Logits lost for each metre, by the first head and by the last.
_LEAD = 2.0  # The first number of every query, before training.


def table_rows(centers: Float[Array, "m 3"], rows: int, step: float) -> Int[Array, "3 m m"]:
    """For each axis and pair, the row for p_i - p_j. Far pairs share the end rows."""
    offsets = centers.T[:, :, None] - centers.T[:, None, :]
    return jnp.floor(offsets / step + rows / 2).clip(0, rows - 1).astype(jnp.int32)


def region_attention(
    qkv: Float[Array, "3 m heads d"],
    valid: Bool[Array, " m"],
    tables: Float[Array, "3 3 rows heads d"] | None,
    pair_rows: Int[Array, "3 m m"] | None,
) -> tuple[Float[Array, "m heads d"], Float[Array, "m m"]]:
    """Returns the attended values, and the weights averaged over heads.

    `tables` is indexed by query, key or value, then by axis. A pair's embedding is the sum of one row per axis.
    Each region is multiplied by whole tables and the pairs pick from those products, so that no pair ever holds
    more than one number per head.
    """
    queries, keys, values = qkv
    count, heads, width = queries.shape
    queries = queries * width**-0.5
    logits = product("ihd,jhd->ijh", queries, keys)
    if tables is not None and pair_rows is not None:
        rows = tables.shape[2]
        starts = (jnp.arange(count) * 3 * rows)[None] + (jnp.arange(3) * rows)[:, None]
        by_query, by_key = pair_rows + starts[:, :, None], pair_rows + starts[:, None, :]
        for regions, table, index in ((queries, tables[0], by_query), (keys, tables[1], by_key)):
            products = product("mhd,arhd->marh", regions, table).reshape(-1, heads)
            logits += sum(gather(products, index[axis]) for axis in range(3))
    weights = jax.nn.softmax(jnp.where(valid[None, :, None], logits, -1e30), axis=1)
    attended = product("ijh,jhd->ihd", weights.astype(values.dtype), values)
    if tables is not None and pair_rows is not None:
        per_row = jnp.zeros((count * 3 * rows, heads), weights.dtype)
        for axis in range(3):
            per_row = per_row.at[by_query[axis]].add(weights, mode="promise_in_bounds")
        attended += product("marh,arhd->mhd", per_row.reshape(count, 3, rows, heads), tables[2])
    return attended, weights.mean(axis=-1)


class RegionBlock(nn.Module):
    """A pre-norm transformer block."""

    heads: int
    rows: int
    step: float
    mode: Mode

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch m c"], valid: Bool[Array, "batch m"], pair_rows: Int[Array, "batch 3 m m"] | None
    ) -> tuple[Float[Array, "batch m c"], Float[Array, "batch m m"]]:
        width, mode, tables = x.shape[-1], self.mode, None
        bias: Callable[..., Array] = nn.initializers.zeros
        if pair_rows is not None:
            shape = (3, 3, self.rows, self.heads, width // self.heads)
            tables = self.param("tables", partial(_fading_tables, step=self.step), shape)
            bias = partial(_leading_queries, heads=self.heads)
        qkv = Linear(3 * width, mode, bias_initializer=bias, name="qkv")(layer_norm("norm1")(x)).astype(mode.dtype)
        qkv = jnp.moveaxis(qkv.reshape(*x.shape[:2], 3, self.heads, -1), 2, 1)
        attended, weights = jax.vmap(region_attention, (0, 0, None, 0))(qkv, valid, tables, pair_rows)
        x += Linear(width, mode, name="project")(attended.reshape(x.shape))
        hidden = jax.nn.gelu(Linear(2 * width, mode, name="mlp1")(layer_norm("norm2")(x)), approximate=False)
        return x + Linear(width, mode, name="mlp2")(hidden), weights


def _fading_tables(key: Array, shape: tuple[int, ...], step: float) -> Float[Array, "3 3 rows heads d"]:
    """With `_leading_queries`, each head's logits start out falling with distance, the first head's fastest.

    From small random tables, attention is uniform, every region hears the same, and the paper's SGD hardly moves them.
    """
    *_, rows, heads, width = shape
    distances = np.abs(np.arange(rows) - (rows - 1) / 2) * step
    logits = -np.outer(distances, np.geomspace(*_FADES, heads))
    tables = nn.initializers.truncated_normal(0.02)(key, shape, jnp.float32)
    return tables.at[0, ..., 0].add((logits * width**0.5 / _LEAD).astype(np.float32)[None])


def _leading_queries(_: Array, shape: tuple[int], dtype: DTypeLike, heads: int) -> Float[Array, " qkv"]:
    return jnp.zeros(shape, dtype).reshape(3, heads, -1).at[0, :, 0].set(_LEAD).reshape(shape)


def layer_norm(name: str) -> nn.Module:
    return nn.LayerNorm(epsilon=1e-5, use_fast_variance=False, name=name)
