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


def own_positions(batch_size: int) -> tuple[range, int]:
    """This process's places in a global batch, and the size to which it fills them up."""
    each = -(-batch_size // jax.device_count()) * jax.local_device_count()
    return range(batch_size)[jax.process_index() * each :][:each], each


def shard(batch: Tree) -> Tree:
    """Deals a batch out to this process's devices and starts copying it there."""
    return jax.device_put(deal(batch), _on_devices(PartitionSpec(AXIS)))


def deal(batch: Tree) -> Tree:
    count = jax.local_device_count()
    return jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), batch)


def unshard(results: Tree) -> Tree:
    return jax.tree.map(lambda x: np.asarray(x).reshape(x.shape[0] * x.shape[1], *x.shape[2:]), results)


def replicated() -> NamedSharding:
    """The placement of weights: a whole copy on each device."""
    return _on_devices(PartitionSpec())


def across_processes(tree: Tree) -> Tree:
    """Declares arrays of which every process has an equal copy to be one global array each."""
    everywhere = NamedSharding(Mesh(jax.devices(), (AXIS,)), PartitionSpec())

    def declare(x: jax.Array) -> jax.Array:
        copies = [shard.data for shard in jax.device_put(x, replicated()).addressable_shards]
        return jax.make_array_from_single_device_arrays(x.shape, everywhere, copies)

    return tree if jax.process_count() == 1 else jax.tree.map(declare, tree)


def map_update(update: Callable[..., Any]) -> Callable[..., Any]:
    """Maps `update(state, batch, class_weights, progress)`, which must agree across devices. It consumes the state."""
    return jax.pmap(update, AXIS, in_axes=(None, 0, None, None), out_axes=None, donate_argnums=0)


def map_forward(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Maps `forward(variables, batch)` over this process's devices, so that each labels scenes at its own pace."""

    def on_device(variables: Any, batch: Any) -> Any:
        return jax.tree.map(lambda x: x[None], forward(variables, jax.tree.map(lambda x: x[0], batch)))

    dealt = PartitionSpec(AXIS)
    mapped = jax.shard_map(
        on_device, mesh=replicated().mesh, in_specs=(PartitionSpec(), dealt), out_specs=dealt, check_vma=False
    )
    return jax.jit(mapped)


def _on_devices(spec: PartitionSpec) -> NamedSharding:
    return NamedSharding(Mesh(jax.local_devices(), (AXIS,)), spec)
