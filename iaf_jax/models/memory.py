"""Running layers over large arrays in bounded memory."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from iaf_jax.models.layers import flatten
from iaf_jax.models.norm import Mode
from iaf_jax.ops.arrays import join_rows, on_cpu, rows_per_chunk, split_rows

_MOST_VALUES_KEPT = 2**23


def call_sparingly(
    module: nn.Module, *inputs: Any, mode: Mode, values: int, method: Callable[..., Any] = lambda module, *x: module(*x)
) -> Any:
    """Calls a layer. In training, if its arrays hold many `values`, the backward pass rebuilds them."""
    if not mode.train or values <= _MOST_VALUES_KEPT or module.is_initializing():
        return method(module, *inputs)
    if not on_cpu():
        return nn.remat(method)(module, *inputs)
    # XLA's CPU scheduler rebuilds every layer at once, which saves nothing. It cannot reach into a conditional,
    # so the layer goes in one whose condition always holds, though the compiler cannot tell.
    results = []

    def run(module: nn.Module, *inputs: Any) -> Any:
        results.append(nn.remat(method)(module, *inputs))
        return results[-1]

    def never(*_: Any) -> Any:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), results[-1])

    always = (jax.tree.leaves(inputs)[-1].ravel()[:8] > 0).sum() >= 0
    return nn.cond(always, run, never, module, *inputs)


def over_neighborhoods(
    module: nn.Module, reduce: Callable[[Any, Any], Array], rows: Any, *, mode: Mode, values_per_row: int
) -> Float[Array, "batch n c"]:
    """Applies `reduce(module, rows)` to [batch, n, ...] arrays with those two axes merged.

    Inference goes chunk by chunk, so that no [n, k, c] array leaves the cache. Training cannot, as BatchNorm
    needs all the rows at each layer.
    """
    batch, count = jax.tree.leaves(rows)[0].shape[:2]
    rows = jax.tree.map(flatten, rows)
    size = rows_per_chunk(batch * count, values_per_row)
    if mode.train or module.is_initializing() or size == batch * count:
        values = batch * count * values_per_row
        return call_sparingly(module, rows, mode=mode, values=values, method=reduce).reshape(batch, count, -1)
    scan = nn.scan(
        lambda module, _, chunk: (None, reduce(module, chunk)),
        variable_broadcast=True,
        check_constancy_invariants=False,
    )
    _, chunks = scan(module, None, jax.tree.map(lambda x: split_rows(x, size), rows))
    return join_rows(chunks, batch * count).reshape(batch, count, -1)
