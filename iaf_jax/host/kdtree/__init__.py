"""A kd-tree in Numba, which serves the searches on a CPU without holding the GIL."""

from iaf_jax.host.kdtree.neighbors import form_groups, nearest, search
from iaf_jax.host.kdtree.sampling import farthest, sample
from iaf_jax.host.kdtree.tree import LEAF_SIZE, STACK_SIZE, box_gap, build, node_count, point_gap, split_nodes

__all__ = [
    "LEAF_SIZE",
    "STACK_SIZE",
    "box_gap",
    "build",
    "farthest",
    "form_groups",
    "nearest",
    "node_count",
    "point_gap",
    "sample",
    "search",
    "split_nodes",
]
