"""DALES: its LAS, PLY and text downloads, and DALES Objects. Its test tiles are labelled, and serve for validation."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from iaf_jax import io
from iaf_jax.data.cache import Source
from iaf_jax.data.classes import Classes
from iaf_jax.data.datasets.benchmark import Benchmark, Splits
from iaf_jax.data.datasets.folder import read_labelled
from iaf_jax.data.scene import RawScene
from iaf_jax.errors import UserError
from iaf_jax.io.channels import own_fields
from iaf_jax.io.cloud import NO_LABEL
from iaf_jax.io.folders import companions
from iaf_jax.settings.schema import Data

_NAMES = ("ground", "vegetation", "cars", "trucks", "power lines", "fences", "poles", "buildings")
CLASSES = Classes(tuple(range(1, 9)), _NAMES, ignore=(0,))

_TILE = re.compile(r"\d{4}_\d{5}")  # Its corner on the map.
_TEST_TILES = (
    "5080_54400 5080_54470 5100_54440 5100_54490 5120_54445 5135_54430 5135_54435 5140_54390 5150_54325 5155_54335 "
    "5175_54395"
).split()
_DEPTHS = ("", "*/", "*/*/")  # Unpacking an archive may add a folder or two.
_NOT_TILES = ("directory", "readme", "license", "train", "val", "test")


def find_splits(data: Data) -> Splits:
    root = _download(Path(data.root))
    tiles = {side: _tiles(root / side) for side in ("train", "val", "test")}
    if not any(tiles.values()):  # All in one folder, where only their names tell the split.
        for file in _tiles(root):
            if tile := _TILE.match(file.name):
                tiles["test" if tile[0] in _TEST_TILES else "train"].append(file)
    if tiles["test"]:  # People carve their val/ out of the official training tiles.
        tiles["train"], tiles["val"] = sorted(tiles["train"] + tiles["val"], key=lambda file: file.name), tiles["test"]
    seen: dict[str, Path] = {}
    for file in tiles["train"] + tiles["val"]:
        if (first := seen.setdefault(file.stem.removesuffix("_new"), file)) != file:
            raise UserError(f"{first} and {file} are the same tile. Move one of them away.")
    reading = (data.label_field, data.columns, data.unit, data.up_axis)
    arguments = (*(value or None for value in reading), own_fields(data.channels or ()))
    return {
        side: [Source(file.stem, (file, *companions(file)), _read, arguments) for file in tiles[side]]
        for side in ("train", "val")
    }, []


def _download(root: Path) -> Path:
    """The folder that holds train/ and test/."""
    for depth in _DEPTHS:
        found = sorted({each.parent for side in ("train", "test") for each in root.glob(depth + side) if _tiles(each)})
        if len(found) > 1:
            raise UserError(f"{root} holds several copies of DALES. Pass one: {', '.join(map(str, found))}.")
        if found:
            return found[0]
    return root


def _tiles(folder: Path) -> list[Path]:
    """The archives were packed on a Mac, and have a hidden twin beside each file."""
    files = sorted(folder.glob("[!.]*"))
    return [file for file in files if file.suffix.lower() in io.EXTENSIONS and file.stem.lower() not in _NOT_TILES]


def _read(files: tuple[Path, ...], *reading: Any) -> RawScene:
    scan = read_labelled(files, *reading)
    assert scan.codes is not None
    if unknown := sorted(set(np.unique(scan.codes).tolist()) - {NO_LABEL, -1, *CLASSES.ignore, *CLASSES.codes}):
        raise UserError(
            f"{files[-1]} has the codes {unknown[:10]} in `{scan.label_field}`, and DALES's are 0 to 8. Name the right "
            "field with --config.data.label_field, or use --config=custom for classes of your own."
        )
    # DALES has no colour, so three columns of text that look like it are something else. Its 7 is poles, not noise.
    return scan._replace(channels={name: x for name, x in scan.channels.items() if name != "rgb"}, flagged=())


BENCHMARK = Benchmark(
    "DALES",
    CLASSES,
    {"train": 29, "val": 11},
    find_splits,
    "Request it from the University of Dayton, unpack it, and pass the folder that holds train/ and test/ as "
    "--config.data.root=DIR.",
)
