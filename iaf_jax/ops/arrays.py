"""What lets one function serve NumPy and JAX arrays, and work through a large array in pieces."""

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

if TYPE_CHECKING:
    AnyArray = Any  # A union would make the checker demand that each result suit both libraries.
else:
    AnyArray = jax.Array | np.ndarray


def namespace(array: AnyArray) -> ModuleType:
    return np if isinstance(array, np.ndarray) else jnp


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def unfused(index: Int[jax.Array, ""], compute: Callable[..., Any], *operands: Any) -> Any:
    """`compute(*operands)` in a branch that is always taken, so that a CPU's XLA fuses nothing else with it.

    Fused, it may be repeated for each reader, or store every gather, or lose its vector instructions. `index` is any
    that the compiler cannot know. It must not be negative.
    """
    if not on_cpu():
        return compute(*operands)
    never = lambda *given: jax.tree.map(jnp.zeros_like, jax.eval_shape(compute, *given))  # noqa: E731
    return jax.lax.cond(index >= 0, compute, never, *operands)


def rows_per_chunk(rows: int, values_per_row: int) -> int:
    """Sizes a chunk to stay in a CPU's cache, or to keep an accelerator busy in bounded memory."""
    budget = 2**18 if on_cpu() else 2**26
    return min(rows, max(64, 1 << (max(1, budget // values_per_row).bit_length() - 1)))


def split_rows(x: Shaped[jax.Array, "n *rest"], size: int) -> Shaped[jax.Array, "chunks size *rest"]:
    """Cuts the first axis into chunks, filling the last one with zeros."""
    padding = [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding).reshape(-1, size, *x.shape[1:])


def join_rows(x: Shaped[jax.Array, "chunks size *rest"], rows: int) -> Shaped[jax.Array, "n *rest"]:
    """Undoes `split_rows`."""
    return x.reshape(-1, *x.shape[2:])[:rows]


def with_zero_row(x: Float[jax.Array, "n c"]) -> Float[jax.Array, "n+1 c"]:
    """So that an index one past the end reads zeros."""
    return jnp.pad(x, ((0, 1), (0, 0)))


def put(base: Shaped[AnyArray, "n *rest"], index: Int[AnyArray, " m"], values: AnyArray) -> Shaped[AnyArray, "n *rest"]:
    """A copy of `base` with `values` at `index`. Indices past the end are dropped."""
    if not isinstance(base, np.ndarray):
        return base.at[index].set(values, mode="drop")
    longer = np.concatenate([base, base[:1]])
    longer[np.minimum(index, len(base))] = values
    return longer[:-1]


def segment_mean(
    values: Float[AnyArray, "n c"], segments: Int[AnyArray, " n"], count: int
) -> tuple[Float[AnyArray, "count c"], Bool[AnyArray, " count"]]:
    """The mean of each segment, and whether it has a member. Rows whose segment is past `count` are left out."""
    xp = namespace(values)
    counted = xp.concatenate([values, xp.ones_like(values[:, :1])], axis=1)
    sums: AnyArray
    if xp is np:
        sums = np.stack([np.bincount(segments, column, count)[:count] for column in counted.T], 1, dtype=values.dtype)
    else:
        sums = jax.ops.segment_sum(counted, segments, count)
    return sums[:, :-1] / xp.maximum(sums[:, -1:], 1), sums[:, -1] > 0
