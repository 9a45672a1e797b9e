"""Generated furnished rooms, for the demo and the tests.

Every object takes a random colour from one palette and the classes overlap in height, so a model has to read
shapes to tell them apart.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
from jaxtyping import Bool, Float

from iaf_jax import io
from iaf_jax.data.datasets.description import Description
from iaf_jax.data.datasets.folder import list_scans
from iaf_jax.data.datasets.listing import Listing
from iaf_jax.runtime.atomic import write_json
from iaf_jax.settings.schema import Data

NAMES = ("ceiling", "floor", "wall", "column", "table", "chair", "sofa", "bookcase", "board", "clutter")

Box = tuple[float, float, float, float, float, float]  # From and to, along x, then y, then z.
Piece = tuple[str, list[Box]]


def list_generated(data: Data) -> Listing:
    """Writes the rooms to `data.root` first, unless something is there."""
    root = Path(data.root)
    if not root.exists() or (root.is_dir() and not any(root.iterdir())):
        root.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
            write_rooms(Path(scratch) / "rooms")
            (Path(scratch) / "rooms").replace(root)
    return list_scans(data)


def write_rooms(root: Path, train: int = 24, validation: int = 3, density: float = 350) -> None:
    """Writes a folder that configs/custom.py trains on."""
    for stream, (part, count) in enumerate((("train", train), ("val", validation))):
        for number in range(count):
            io.write(
                root / part / f"room_{number}.ply", generate_room(np.random.default_rng([stream, number]), density)
            )
    write_json(root / "dataset.json", msgspec.to_builtins(Description(classes=dict(enumerate(NAMES)))))


def generate_room(rng: np.random.Generator, density: float = 350) -> io.Cloud:
    """One room, with about `density` points per square metre of surface."""
    width, depth, height = rng.uniform([4, 3.5, 2.4], [6.5, 5, 3.2])
    walls = [(x, x, 0, depth, 0, height) for x in (0, width)] + [(0, width, y, y, 0, height) for y in (0, depth)]
    shell = {"floor": [(0, width, 0, depth, 0, 0)], "ceiling": [(0, width, 0, depth, height, height)], "wall": walls}
    objects = [(name, _sample_boxes(rng, boxes, density)) for name, boxes in shell.items()]
    objects += _furnish(rng, np.array([width, depth]), height, density)

    xyz = np.concatenate([points for _, points in objects])
    sizes = [len(points) for _, points in objects]
    colors = np.repeat(rng.uniform(40, 230, (len(objects), 1)) + rng.normal(0, 25, (len(objects), 3)), sizes, axis=0)
    colors = colors * (1 + 0.1 * np.sin(xyz @ rng.normal(0, 1, (3, 1)))) + rng.normal(0, 5, xyz.shape)
    xyz = (xyz + rng.normal(0, 0.003, xyz.shape)).astype(np.float32)
    labels = np.repeat([NAMES.index(name) for name, _ in objects], sizes).astype(np.uint8)
    columns = [*xyz.T, *colors.clip(0, 255).astype(np.uint8).T, labels]
    return io.Cloud(dict(zip(("x", "y", "z", "red", "green", "blue", "label"), columns, strict=True)))


def _furnish(
    rng: np.random.Generator, floor: Float[np.ndarray, " 2"], height: float, density: float
) -> Iterator[tuple[str, Float[np.ndarray, "n 3"]]]:
    footprints: list[np.ndarray] = []
    at_walls = [_bookcase(rng), _sofa(rng), _board(rng), _column(rng, height), _bookcase(rng), _board(rng)]
    standing_free = [_table(rng), *(_chair(rng) for _ in range(4)), _table(rng), _box(rng, 0, 0.6), _box(rng, 0, 0.6)]
    for number, pieces in enumerate(at_walls + standing_free):
        sampled = [(name, _sample_boxes(rng, boxes, density)) for name, boxes in pieces]
        for _ in range(20):
            if number < len(at_walls):  # Pieces are built with their back at y = 0.
                side, along = int(rng.integers(4)), rng.uniform()
                angle, position = side * np.pi / 2, floor * [(along, 0), (1, along), (along, 1), (0, along)][side]
            else:
                angle, position = rng.uniform(0, 2 * np.pi), floor * rng.uniform(size=2)
            turn = np.array([[np.cos(angle), np.sin(angle), 0], [-np.sin(angle), np.cos(angle), 0], [0, 0, 1]])
            placed = [(name, points @ turn + [*position, 0]) for name, points in sampled]
            xy = np.concatenate([points[:, :2] for _, points in placed])
            footprint = np.array([xy.min(axis=0), xy.max(axis=0)])
            inside = (footprint[0] > -0.01).all() and (footprint[1] < floor + 0.01).all()
            if inside and not any(_overlap(footprint, other) for other in footprints):
                footprints.append(footprint)
                yield from placed
                break


def _overlap(a: Float[np.ndarray, "2 2"], b: Float[np.ndarray, "2 2"]) -> Bool[np.ndarray, ""]:
    return ((a[0] < b[1]) & (b[0] < a[1])).all()


def _sample_boxes(rng: np.random.Generator, boxes: list[Box], density: float) -> Float[np.ndarray, "n 3"]:
    faces = []
    for box in boxes:
        spans = np.reshape(box, (3, 2))
        for axis in range(3):
            area = np.prod(np.delete(np.ptp(spans, axis=1), axis))
            for level in np.unique(spans[axis]):
                face = rng.uniform(spans[:, 0], spans[:, 1], (int(np.ceil(area * density)), 3))
                face[:, axis] = level
                faces.append(face)
    return np.concatenate(faces)


def _legs(width: float, depth: float, top: float) -> list[Box]:
    return [(x, x + 0.04, y, y + 0.04, 0, top) for x in (0, width - 0.04) for y in (0, depth - 0.04)]


def _table(rng: np.random.Generator) -> list[Piece]:
    width, depth, top = rng.uniform([1.0, 0.6, 0.55], [1.7, 0.9, 0.95])
    return [("table", [(0, width, 0, depth, top - 0.03, top), *_legs(width, depth, top)]), *_box(rng, top, 0.35)]


def _chair(rng: np.random.Generator) -> list[Piece]:
    side, seat, back = rng.uniform([0.38, 0.4, 0.8], [0.5, 0.55, 1.1])
    return [
        ("chair", [(0, side, 0, side, seat - 0.04, seat), (0, side, 0, 0.04, seat, back), *_legs(side, side, seat)])
    ]


def _sofa(rng: np.random.Generator) -> list[Piece]:
    width, depth, seat, back = rng.uniform([1.3, 0.7, 0.35, 0.75], [2.0, 0.9, 0.5, 1.0])
    arms = [(x, x + 0.15, 0.25, depth, seat, seat + 0.2) for x in (0, width - 0.15)]
    return [("sofa", [(0, width, 0.05, depth, 0.05, seat), (0, width, 0.05, 0.25, seat, back), *arms])]


def _bookcase(rng: np.random.Generator) -> list[Piece]:
    width, depth, top = rng.uniform([0.7, 0.3, 1.0], [1.4, 0.45, 2.2])
    shelves = [(0, width, 0.03, depth, z, z) for z in np.linspace(0.08, top, int(top / 0.35) + 1)]
    return [("bookcase", [*shelves, *((x, x, 0.03, depth, 0, top) for x in (0, width))])]


def _board(rng: np.random.Generator) -> list[Piece]:
    width, bottom, tall = rng.uniform([0.8, 0.7, 0.6], [1.6, 1.2, 1.1])
    return [("board", [(0, width, 0.06, 0.06, bottom, bottom + tall)])]


def _column(rng: np.random.Generator, height: float) -> list[Piece]:
    width, depth = rng.uniform(0.25, 0.5, 2)
    return [("column", [(0, width, 0.02, depth, 0, height)])]


def _box(rng: np.random.Generator, bottom: float, largest: float) -> list[Piece]:
    width, depth, tall = rng.uniform(0.15, largest, 3)
    return [("clutter", [(0.1, 0.1 + width, 0.1, 0.1 + depth, bottom + 0.01, bottom + tall)])]
