"""Cutting the network's input out of a scene."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int, Int64
from msgspec.structs import replace

from iaf_jax.data import relief
from iaf_jax.data.cells import group_cells
from iaf_jax.data.ground import elevation, floor_height
from iaf_jax.data.scale import resolution
from iaf_jax.data.scene import Scene, take_positions
from iaf_jax.inputs import augment as augmentation
from iaf_jax.inputs.colors import as_chroma, repainted
from iaf_jax.inputs.heading import wall_heading
from iaf_jax.io.channels import CHANNELS, REGION, FieldScale, channel
from iaf_jax.settings.schema import Augment, Cropping

log = logging.getLogger(__name__)

_COARSEST_VOXEL = 16  # Of a network with five levels, in its finest.
_USUAL_FLOOR = 3.0  # Metres from z = 0, within which the lowest point of a benchmark's scan lies.


class Crop(NamedTuple):
    """The network's input, and the points of the scene that it speaks for."""

    xyz: Float32[np.ndarray, "n 3"]
    features: Float32[np.ndarray, "n channels"]
    rows: Int64[np.ndarray, " n"]  # In the scene.
    distance: Float[np.ndarray, " n"]  # From the crop's centre, in the measure of its shape.
    members: Int64[np.ndarray, " m"]  # Scene rows: these points and, after thinning, the others in their voxels ...
    slots: Int[np.ndarray, " m"]  # ... and for each, which of the n stands for it.
    regions: Int[np.ndarray, " n"] | None = None  # The scan's own, numbered from the largest.

    def select(self, kept: Int[np.ndarray, " kept"]) -> "Crop":
        renumbered = np.full(len(self.rows), -1)
        renumbered[kept] = np.arange(len(kept))
        slots = renumbered[self.slots]
        return self.take(kept)._replace(members=self.members[slots >= 0], slots=slots[slots >= 0])

    def take(self, points: Int[np.ndarray, " taken"]) -> "Crop":
        """These points, which may repeat, each speaking for itself alone."""
        xyz, features, rows, distance = (values.take(points, axis=0) for values in self[:4])
        regions = None if self.regions is None else self.regions[points]
        return Crop(xyz, features, rows, distance, rows, np.arange(len(rows)), regions)

    def joined(self, other: "Crop") -> "Crop":
        pairs = zip(self[:-1], other._replace(slots=other.slots + len(self.rows))[:-1], strict=True)
        both = Crop(*map(np.concatenate, pairs))
        if self.regions is None or other.regions is None:
            return both
        return both._replace(regions=np.r_[2 * self.regions, 2 * other.regions + 1])  # They take turns.

    def nearest(self, count: int) -> "Crop":
        """A smaller crop around the same centre."""
        return self if count >= len(self.rows) else self.select(self.middle(count))

    def middle(self, count: int) -> Int[np.ndarray, " count"]:
        """The points nearest the centre, in their order."""
        return np.sort(np.argpartition(self.distance, min(count, len(self.rows) - 1))[:count])


@dataclass(frozen=True)
class Cropper:
    cropping: Cropping
    channels: tuple[str, ...]
    scale: float = 1.0  # Metres per unit of `cropping`'s lengths, which are the units that the network reads.
    field_scales: Mapping[str, FieldScale] = field(default_factory=dict)

    @cached_property
    def metric(self) -> Cropping:
        """The cropping with its lengths in metres, as scenes are."""
        own = self.cropping
        return replace(own, size=own.size * self.scale, voxel=own.voxel and own.voxel * self.scale)

    @property
    def feature_channels(self) -> tuple[str, ...]:
        return tuple(name for name in self.channels if name != REGION)

    @property
    def extras(self) -> tuple[str, ...]:
        """The features after the channels. A voxel network with nothing else to read gets a constant."""
        return self.cropping.extras or ("one",) * bool(self.cropping.voxel and not self.feature_channels)

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self.cropping.lead + self.feature_channels + self.extras

    @property
    def feature_width(self) -> int:
        return sum(self._widths)

    def columns_of(self, name: str) -> slice:
        place = self.feature_names.index(name)
        return slice(sum(self._widths[:place]), sum(self._widths[: place + 1]))

    @property
    def _widths(self) -> list[int]:
        wide = {"xyz": 3, "cell": 3, "relief": relief.WIDTH}
        lead, extras = ([wide.get(name, 1) for name in names] for names in (self.cropping.lead, self.extras))
        return [*lead, *(channel(name).width for name in self.feature_channels), *extras]

    def distance(self, xyz: Float[np.ndarray, "n 3"], center: Float[np.ndarray, " 3"]) -> Float[np.ndarray, " n"]:
        x, y, z = (np.abs(xyz[:, axis] - center[axis]) for axis in range(3))
        return np.maximum(x, y) if self.cropping.shape == "column" else np.sqrt(x * x + y * y + z * z)

    def rows_around(
        self, scene: Scene, center: Float[np.ndarray, " 3"], size: float | None = None
    ) -> Int64[np.ndarray, " n"]:
        size = size or self.metric.size
        rows = scene.column(center, size)
        if self.cropping.shape == "column":
            return rows
        return rows[self.distance(scene.points["xyz"][rows], center) <= size / 2]

    def draw(self, rows: Int64[np.ndarray, " all"], rng: np.random.Generator) -> Int64[np.ndarray, " n"]:
        """Takes the random draw, if that is how this cropper limits its points and no thinning has to come first."""
        cropping = self.cropping
        if cropping.voxel or cropping.keep != "random":
            return rows
        repeat = cropping.replace == "always" or (cropping.replace == "if_short" and len(rows) < cropping.points)
        return rng.choice(rows, cropping.points if repeat else min(cropping.points, len(rows)), replace=repeat)

    def cut(
        self,
        scene: Scene,
        rows: Int64[np.ndarray, " all"],
        center: Float[np.ndarray, " 3"],
        rng: np.random.Generator,
        augment: Augment | None = None,
        *,
        thin: bool = True,
        limit: bool = True,
        repaint: Collection[int] = (),
    ) -> Crop:
        """Centres, augments and thins these rows, keeps at most `crop.points`, and gives them their features.

        Points with the codes in `repaint` get another colour.
        """
        cropping, fixed = self.cropping, self.cropping.grid != "anywhere" and augment is None
        rows = rows[np.argsort(scene.points["row"][rows])] if fixed else rows  # The file's first stands for a voxel.
        source, wanted = take_positions(scene.points["xyz"], rows), cropping.lead + cropping.extras
        if fixed and cropping.grid == "scan":
            source = _as_stored(source + scene.origin) - scene.origin
        if augment and augment.slope:  # The sampler has drawn which crops slope.
            source[:, 2] += self.scale * augmentation.hillside((source[:, :2] - center[:2]) / self.scale, rng)
        origin, floor = source.mean(axis=0), self._floor(scene, source, center)
        if cropping.origin == "floor":
            origin[2] = floor
        on_map = cropping.grid != "anywhere" or "relief" in wanted  # Like relief's cells, the voxels lie on its grid.
        if augment is None and cropping.voxel and on_map:
            zero = 0 if cropping.grid == "corner" else scene.origin
            origin -= (origin + zero) % (_COARSEST_VOXEL * cropping.voxel * self.scale)
        xyz = (source - origin) / self.scale
        heading = wall_heading(xyz, resolution(cropping)) if cropping.align and not on_map else None
        xyz = xyz if heading is None else augmentation.turned(xyz, -heading)
        xyz = xyz if augment is None else augmentation.move(xyz, augment, rng, aligned=heading is not None)
        kept = slots = np.arange(len(rows))
        if cropping.voxel and thin:
            # Thinning by the network's own arithmetic leaves it one point per voxel. On a fixed grid, a point that
            # lies on an edge must not fall short of it by rounding.
            xyz = xyz + 1e-11 if fixed else (xyz + rng.uniform(0, cropping.voxel, 3)).astype(np.float32)
            kept, slots = group_cells(np.floor(xyz * (1 / cropping.voxel)).astype(np.int64), rng if augment else None)
        xyz, thinned = (_means(x, slots) if cropping.average else take_positions(x, kept) for x in (xyz, source))
        if cropping.voxel and cropping.snap:
            xyz = (np.floor(xyz * (1 / cropping.voxel)) + 0.5) * cropping.voxel
        xyz = xyz.astype(np.float32)
        crop = Crop(xyz, xyz[:, :0], rows[kept], self.distance(thinned, center), rows, slots)
        heights = {"height": (thinned[:, 2] - floor) / self.scale}
        if "z" in wanted:
            heights["z"] = (thinned[:, 2] + _lowest(float(scene.origin[2]))) / self.scale
        if "elevation" in wanted:  # Found while the crop has all its surroundings.
            heights["elevation"] = elevation(thinned / self.scale) - 1.5
        if limit and len(kept) > (most := cropping.points):
            chosen = crop.middle(most) if cropping.keep == "nearest" else rng.choice(len(kept), most, replace=False)
            crop, heights = crop.select(chosen), {name: values[chosen] for name, values in heights.items()}
        if cropping.origin == "corner":  # Snapped points stay in the middles of their voxels.
            crop = crop._replace(xyz=crop.xyz - crop.xyz.min(axis=0) + cropping.snap * (cropping.voxel or 0) / 2)
        return self._with_features(scene, crop, heights, rng, augment, repaint)

    def _with_features(
        self,
        scene: Scene,
        crop: Crop,
        heights: dict[str, Float[np.ndarray, " n"]],
        rng: np.random.Generator,
        augment: Augment | None,
        repaint: Collection[int],
    ) -> Crop:
        cropping, xyz, points = self.cropping, crop.xyz, scene.points.take(crop.rows)
        extras = heights | {"one": np.ones(len(xyz)), "xyz": xyz}
        if "relief" in cropping.extras:
            extras["relief"] = relief.relief(scene, points["xyz"], self.scale)
        if cropping.voxel and "cell" in cropping.lead + cropping.extras:
            cells = np.floor(xyz * (1 / cropping.voxel)).astype(np.float64)
            extras["cell"] = cells - [*cells[:, :2].mean(axis=0), cells[:, 2].min()]
        read = scene.points.take(crop.members) if cropping.average else points
        if repaint and "rgb" in (read.dtype.names or ()) and (chosen := np.isin(read["code"], list(repaint))).any():
            read["rgb"] = np.rint(255 * repainted(read["rgb"] / 255, chosen, rng))
        channels = [self._encoded(name, read, rng, augment) for name in self.feature_channels]
        channels = [_means(values, crop.slots) for values in channels] if cropping.average else channels
        before, after = ([extras[x].reshape(len(xyz), -1) for x in names] for names in (cropping.lead, self.extras))
        features = np.concatenate([xyz[:, :0], *before, *channels, *after], axis=1, dtype=np.float32)
        regions = _by_size(points[REGION]) if REGION in self.channels else None
        return crop._replace(features=np.nan_to_num(features, posinf=0, neginf=0), regions=regions)

    def _floor(self, scene: Scene, xyz: Float[np.ndarray, "n 3"], center: Float[np.ndarray, " 3"]) -> float:
        if self.cropping.origin != "floor" and "height" not in self.cropping.lead + self.cropping.extras:
            return 0.0
        if self.cropping.shape == "sphere":
            xyz = scene.points["xyz"][scene.column(center, self.metric.size)]  # A sphere may not reach the floor.
        return floor_height(xyz, self.scale)

    def _encoded(
        self, name: str, points: np.ndarray, rng: np.random.Generator, augment: Augment | None
    ) -> Float[np.ndarray, "n width"]:
        """A channel as features of about ±0.5, so that zero can stand for its absence. Colour may be 0 to 1."""
        dropped = name in CHANNELS and augment and augment.channel_drop and rng.random() < augment.channel_drop
        if dropped or name not in (points.dtype.names or ()):
            return np.zeros((len(points), channel(name).width))
        values = channel(name, self.field_scales).encode(points[name])
        values = augmentation.recolor(values, augment, rng) if augment and name == "rgb" else values
        colors = self.cropping.colors if name == "rgb" else "centred"
        return values if colors == "unit" else as_chroma(values - 0.5) if colors == "chroma" else values - 0.5


def _means(values: Float[np.ndarray, "m width"], slots: Int[np.ndarray, " m"]) -> Float[np.ndarray, "n width"]:
    return (np.stack([np.bincount(slots, column) for column in values.T]) / np.bincount(slots)).T


def _as_stored(xyz: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, "n 3"]:
    """Undoes the scene's rounding of whole millimetres. Many lie on a voxel's edge, where float32 decides the side."""
    millimetres = xyz.round(3)
    is_whole = (np.abs(millimetres - xyz) < 6e-6) & (np.abs(xyz) < 128)
    return np.where(is_whole, millimetres.astype(np.float32), xyz)


@lru_cache
def _lowest(z: float) -> float:
    """Passes on a scan's lowest z, and warns of an odd one once."""
    if abs(z) > _USUAL_FLOOR:
        log.warning("The model reads z as the height above the floor, but this scan starts at z = %.1f m. Shift it.", z)
    return z


def _by_size(regions: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    _, numbers, sizes = np.unique(regions, return_inverse=True, return_counts=True)
    return np.argsort(np.argsort(-sizes, kind="stable"))[numbers]
