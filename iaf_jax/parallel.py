"""Data parallelism: the only module that calls `jax.pmap`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "devices"
Tree = TypeVar("Tree")


def round_up_to_devices(size: int) -> int:
    return size + -size % jax.local_device_count()


def shard(batch: Tree) -> Tree:
    """Deals a batch out to the devices and starts copying it there."""
    devices = jax.local_device_count()
    dealt = jax.tree.map(lambda x: x.reshape(devices, len(x) // devices, *x.shape[1:]), batch)
    return jax.device_put(dealt, _on_devices(PartitionSpec(AXIS)))


def unshard(results: Tree) -> Tree:
    return jax.tree.map(lambda x: np.asarray(x).reshape(-1, *x.shape[2:]), results)


def replicated() -> NamedSharding:
    """The placement of weights: a whole copy on each device."""
    return _on_devices(PartitionSpec())


def map_update(update: Callable[..., Any]) -> Callable[..., Any]:
    """Maps `update(state, batch, class_weights, progress)`, which must agree across devices. It consumes the state."""
    return jax.pmap(update, AXIS, in_axes=(None, 0, None, None), out_axes=None, donate_argnums=0)


def map_forward(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Maps `forward(variables, batch)`."""
    return jax.pmap(forward, AXIS, in_axes=(None, 0))


def _on_devices(spec: PartitionSpec) -> NamedSharding:
    return NamedSharding(Mesh(jax.local_devices(), (AXIS,)), spec)
