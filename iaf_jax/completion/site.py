"""A painted scan, made ready: its classes, its scale and its nodes."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from iaf_jax.completion.graph import Graph, Reference
from iaf_jax.completion.nodes import Nodes, most_nodes, outwards
from iaf_jax.completion.painting import are_dabs, is_labelled, painted_classes
from iaf_jax.data.classes import IGNORED, Classes
from iaf_jax.data.scale import choose_scale, measure
from iaf_jax.data.scans import informative_channels, with_rgb8
from iaf_jax.data.scene import RawScene, Scene
from iaf_jax.data.surfaces import floor_levels, kind_of
from iaf_jax.io import CHUNK_POINTS
from iaf_jax.io.channels import CHANNELS
from iaf_jax.settings.schema import Cropping

_RECIPE = Cropping(voxel=0.05, spacings=1.5)  # It makes the scale 1 in a room, as for the default network.
_SPARSEST_SURVEY = 5.0  # Metres between points.


class Site(NamedTuple):
    scan: RawScene  # A point that is neither painted nor wanted has no position.
    classes: Classes
    painted: Bool[np.ndarray, " n"]
    wanted: Bool[np.ndarray, " n"]
    scale: float
    is_aerial: bool
    floors: Float[np.ndarray, " storeys"]  # Their heights, indoors.
    nodes: Nodes

    @staticmethod
    def of(scan: RawScene, unlabelled: Collection[int], flagged: Collection[int], name: str) -> "Site":
        xyz, codes = np.asarray(scan.xyz, np.float64), scan.codes
        assert codes is not None
        placed, labelled = np.logical_and.reduce(np.isfinite(xyz.T)), is_labelled(codes, unlabelled)
        painted_classes(codes[placed & labelled], unlabelled, name)  # It refuses before any work.
        order = outwards(xyz, np.where(placed & labelled, codes, IGNORED))
        scale, is_aerial, floors = _measured(xyz, order)
        for code in set(flagged) - set(unlabelled):
            if not are_dabs(xyz[own := placed & (codes == code)], scale, len(codes)):
                placed[own] = False
        classes = painted_classes(codes[placed & labelled], unlabelled, name)
        nodes = Nodes.of(xyz, order[placed[order]], scale, most_nodes(len(xyz)))
        scan = with_rgb8(scan._replace(xyz=xyz if placed.all() else np.where(placed[:, None], xyz, np.nan)))
        return Site(scan, classes, placed & labelled, placed & ~labelled, scale, is_aerial, floors, nodes)

    def graph(self, reference: Reference | None = None) -> Graph:
        names = (
            reference.channels if reference else [name for name in informative_channels(self.scan) if name in CHANNELS]
        )
        channels = {name: self.nodes.means(self.scan.channels[name]) for name in names}
        return Graph.of(RawScene(self.nodes.means(self.scan.xyz), channels), self.scale, self.floors, reference)

    def painted_nodes(self) -> Int[np.ndarray, " nodes"]:
        """Class numbers. In a node with two classes the rarer one wins, so that none is lost."""
        assert self.scan.codes is not None
        numbers = np.full(len(self.painted), IGNORED, np.int8)
        numbers[self.painted] = self.classes.numbers(self.scan.codes[self.painted])
        shares = self.nodes.shares(numbers, len(self.classes))
        return np.where(shares.any(axis=1), (shares / shares.sum(axis=0).clip(1e-9)).argmax(axis=1), IGNORED)


def _measured(
    xyz: Float[np.ndarray, "n 3"], order: Int[np.ndarray, " placed"]
) -> tuple[float, bool, Float[np.ndarray, " storeys"]]:
    """As `Site` has them. A street scan does not count as aerial, as the aerial model does it harm."""

    def scene_of(rows: np.ndarray) -> Scene:
        return Scene.of(RawScene(xyz[np.sort(rows)], {}))

    near = scene_of(order[:CHUNK_POINTS])
    size, kind = measure(near), kind_of(near)
    scale = choose_scale([size], _RECIPE)
    floors = np.empty(0)
    if kind == "indoor":  # Unpainted storeys have floors too. The scale covers other units.
        floors = floor_levels(scene_of(order[:: 4 * len(order) // CHUNK_POINTS + 1]), 0.9 * scale)
    return scale, kind == "aerial" and size.spacing < _SPARSEST_SURVEY, floors
