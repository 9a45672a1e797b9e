"""Point-cloud operations: pure functions on one cloud in a fixed-size buffer with a validity mask.

Padding rows may hold anything, NaN included. The searches follow their input: JAX arrays are searched
inside the compiled program, NumPy arrays on the host. A CPU uses the same kd-tree for both, while accelerators and
exported programs search packets of nearby points in plain XLA. All are exact and agree up to ties.
"""

from iaf_jax.ops.attention import attention
from iaf_jax.ops.eigenvalues import neighborhood_eigenvalues, symmetric_eigenvalues
from iaf_jax.ops.fps import fps
from iaf_jax.ops.indices import Indices, gather, top_k
from iaf_jax.ops.interpolation import Interpolation, interpolate, three_nearest
from iaf_jax.ops.knn import knn
from iaf_jax.ops.pooling import neighbor_max
from iaf_jax.ops.regions import extract_regions
from iaf_jax.ops.sparse_conv import strided_conv, submanifold_conv, transposed_conv
from iaf_jax.ops.voxels import Nesting, Voxels, cells_at, coarsen, kernel_map, nested_counts, nested_voxels, voxelize

__all__ = [
    "Indices",
    "Interpolation",
    "Nesting",
    "Voxels",
    "attention",
    "cells_at",
    "coarsen",
    "extract_regions",
    "fps",
    "gather",
    "interpolate",
    "kernel_map",
    "knn",
    "neighbor_max",
    "neighborhood_eigenvalues",
    "nested_counts",
    "nested_voxels",
    "strided_conv",
    "submanifold_conv",
    "symmetric_eigenvalues",
    "three_nearest",
    "top_k",
    "transposed_conv",
    "voxelize",
]
