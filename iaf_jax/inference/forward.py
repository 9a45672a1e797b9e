"""The network's forward pass, with every result carried back to the input points."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from iaf_jax.inputs.batches import Batch, geometry_of
from iaf_jax.models.contract import Network, Output
from iaf_jax.models.layers import take


def forward(
    network: Network, variables: Any, batch: Batch, detailed: bool = False, neighbors: bool = False
) -> dict[str, Array]:
    """Per input point: `log_probabilities`, and `regions` and `mined` if the network has them.

    `detailed` adds `features`, and `attention` from region to region. `neighbors` adds the input points that
    the finest level takes as its neighbours, with -1 for none.
    """
    geometry = geometry_of(network, batch)
    output: Output = network.apply(variables, batch.features, geometry, False)  # type: ignore[assignment]
    results, views = {"log_probabilities": jax.nn.log_softmax(output.logits)}, output.views
    if "mined1" in views:
        mark = jax.vmap(lambda blank, mined: blank.at[mined.index].max(mined.valid))
        results["mined"] = mark(jnp.zeros_like(geometry.levels[0].valid), views["mined1"])
    if "regions" in views:
        results["regions"] = views["regions"]
    results |= {"features": output.features.astype(jnp.float32)} if detailed else {}
    if neighbors:
        finest = geometry.levels[0]
        results["neighbors"] = jnp.where(finest.neighbors.valid, take(finest.source, finest.neighbors.index), -1)
    results = {name: take(values, geometry.rows) for name, values in results.items()}
    results["overflow"] = geometry.overflow
    return results | ({"attention": views["region_attention"]} if detailed and "region_attention" in views else {})
