"""The graph that joins each node to its nearest, and tells where a surface bends, steps or changes colour."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int
from scipy import sparse

from iaf_jax.data.scene import RawScene
from iaf_jax.data.surfaces import principal_axes
from iaf_jax.host import kdtree
from iaf_jax.io.channels import channel, contrast

_NEIGHBORS = 10
_PLANE_POINTS = 13
_OPPONENTS = np.array([[1 / 3, 1 / 3, 1 / 3], [2, -2, 0], [1, 1, -2]])  # Shadows change only the first.
_SLAB = 0.1  # A storey begins this far below the level of its floor.
_ROUNDS = 40
_CARRIED = 0.99  # The share of a node's odds that each round takes from its neighbours.


class Reference(NamedTuple):
    """What the graphs of one scan's parts must share for their nodes to be comparable."""

    height: float
    channels: dict[str, np.ndarray]  # Of the first one's nodes.


@dataclass(frozen=True, eq=False)
class Graph:
    xyz: Float32[np.ndarray, "n 3"]  # In units of the scale.
    storeys: Int[np.ndarray, " n"]
    heights: Float32[np.ndarray, " n"]  # As if every storey stood on the lowest one's floor.
    looks: Float32[np.ndarray, "n width"]  # Colour, intensity and the like.
    reference: Reference
    ends: Int[np.ndarray, "2 edges"]
    length: Float32[np.ndarray, " edges"]  # In median lengths, as is `step`.
    bend: Float32[np.ndarray, " edges"]  # One less the cosine between the two normals.
    step: Float32[np.ndarray, " edges"]  # How far each end lies off the other's plane.
    contrast: Float32[np.ndarray, " edges"]

    @staticmethod
    def of(
        scan: RawScene, scale: float, floors: Sequence[float] | np.ndarray = (), reference: Reference | None = None
    ) -> "Graph":
        xyz = ((scan.xyz - np.median(scan.xyz, axis=0)) / scale).astype(np.float32)
        storeys = np.searchsorted(floors[1:], scan.xyz[:, 2] + _SLAB * scale)
        rises = np.r_[0, np.cumsum(np.diff(floors))] / scale
        reference = reference or Reference(np.median(scan.xyz[:, 2]), scan.channels)
        heights = ((scan.xyz[:, 2] - reference.height) / scale - rises[storeys]).astype(np.float32)
        encoded = {name: channel(name).encode(values) for name, values in scan.channels.items()}
        if "intensity" in encoded:
            encoded["intensity"] = contrast(scan.channels["intensity"], reference.channels["intensity"])
        columns = [values @ _OPPONENTS.T if name == "rgb" else values / 2 for name, values in encoded.items()]
        looks = np.concatenate([xyz[:, :0], *columns], axis=1, dtype=np.float32)
        near = nearest(xyz, _PLANE_POINTS)
        normals, others = principal_axes(xyz[near])[1][:, :, 0], near[:, 1 : 1 + _NEIGHBORS]
        here, there = ends = np.stack([np.repeat(np.arange(len(xyz), dtype=np.int32), others.shape[1]), others.ravel()])
        offsets = xyz[here] - xyz[there]
        length = np.linalg.norm(offsets, axis=1)
        usual = max(np.median(length), np.float32(1e-9)) if len(length) else 1
        step = np.mean([np.abs(np.einsum("ea,ea->e", offsets, normals[end])) for end in ends], axis=0)
        bend = 1 - np.abs(np.einsum("ea,ea->e", normals[here], normals[there]))
        change = np.linalg.norm(looks[here] - looks[there], axis=1)
        return Graph(xyz, storeys, heights, looks, reference, ends, length / usual, bend, step / usual, change)

    def __len__(self) -> int:
        return len(self.xyz)

    @cached_property
    def _averaging(self) -> sparse.csr_array:
        cost = self.length * (1 + 30 * self.bend) + 10 * self.step + 30 * self.contrast
        ties = sparse.csr_array((np.exp(-np.minimum(cost / 3, 40)), tuple(self.ends)), (len(self), len(self)))
        ties = ties + ties.T
        return sparse.diags_array(1 / ties.sum(axis=1).clip(1e-30)) @ ties

    def smoothed(
        self, odds: Float[np.ndarray, "n classes"], fixed: Int[np.ndarray, " n"]
    ) -> Float32[np.ndarray, "n classes"]:
        """Lets odds flow along smooth surfaces of one colour. `fixed` has class numbers, and is negative elsewhere."""
        rows = np.flatnonzero(fixed >= 0)
        odds, certain = odds.astype(np.float32), np.eye(odds.shape[1], dtype=np.float32)[fixed[rows]]
        own = (1 - _CARRIED) * odds
        for _ in range(_ROUNDS):
            odds[rows] = certain
            odds = _CARRIED * (self._averaging @ odds) + own
        odds[rows] = certain
        return odds


def nearest(xyz: Float[np.ndarray, "n 3"], k: int) -> Int[np.ndarray, "n k"]:
    """Each point itself, then its neighbours."""
    return kdtree.nearest(kdtree.build(xyz), None, min(k, len(xyz)))
