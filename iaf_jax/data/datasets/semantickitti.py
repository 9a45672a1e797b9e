"""SemanticKITTI's single-scan task, from the sequences of KITTI's odometry download and their labels."""

from pathlib import Path

import numpy as np
from jaxtyping import Int

from iaf_jax.data.cache import InPlace, Source
from iaf_jax.data.classes import Classes
from iaf_jax.data.datasets.benchmark import Benchmark, Splits
from iaf_jax.data.scene import RawScene
from iaf_jax.errors import UserError
from iaf_jax.io import kitti
from iaf_jax.settings.schema import Data

_NAMES = (
    "car,bicycle,motorcycle,truck,other-vehicle,person,bicyclist,motorcyclist,road,parking,sidewalk,other-ground,"
    "building,fence,vegetation,trunk,terrain,pole,traffic-sign"
)
_CODES = (10, 11, 15, 18, 20, 30, 31, 32, 40, 44, 48, 49, 50, 51, 70, 71, 72, 80, 81)
# Unlabelled points, outliers, other structures and other objects are not scored.
CLASSES = Classes(_CODES, tuple(_NAMES.split(",")), ignore=(0, 1, 52, 99))
# Buses, trams and lane markings, and then things in motion, which one scan cannot tell from things at rest.
_MERGED = {13: 20, 16: 20, 60: 40, 252: 10, 253: 31, 254: 30, 255: 32, 256: 20, 257: 20, 258: 18, 259: 20}

_VALIDATION, _TEST = "08", range(11, 22)
# From the root to a sequence. The last finds the two downloads where each was unpacked into a folder of its own.
_DEPTHS = ("", "[0-9]*/", "sequences/*/", "dataset/sequences/*/", "*/dataset/sequences/*/")


def find_splits(data: Data) -> Splits:
    root, notes = Path(data.root), list[str]()
    splits: dict[str, list[Source]] = {"train": [], "val": [], "test": []}
    label_folders = _sequence_folders(root, "labels")
    for sequence, folder in _sequence_folders(root, "velodyne").items():
        scans = _files(folder, ".bin")
        if int(sequence) in _TEST:
            splits["test"] += [Source(f"{sequence}/{name}", (file,), _read) for name, file in scans.items()]
            continue
        if int(sequence) > _TEST[-1]:
            notes.append(f"{folder.parent} is left out: the benchmark's sequences are 00 to 21.")
            continue
        labels = _files(label_folders[sequence], ".label") if sequence in label_folders else {}
        if lacking := sorted(scans.keys() - labels.keys()):
            notes.append(f"{len(lacking)} scans of {folder}, from {lacking[0]}.bin, have no .label and are left out.")
        splits["val" if sequence == _VALIDATION else "train"] += [
            Source(f"{sequence}/{name}", (file, labels[name]), _read, in_place=InPlace(_count, ("intensity",)))
            for name, file in scans.items()
            if name in labels
        ]
    return splits, notes


def _sequence_folders(root: Path, name: str) -> dict[str, Path]:
    """The folders of this name, by sequence, at the least depth that has any."""
    found: dict[str, Path] = {}
    for folder in next(filter(None, (sorted(root.absolute().glob(f"{depth}{name}")) for depth in _DEPTHS)), []):
        is_sequence = folder.parent.name.isdecimal() and folder.is_dir()
        if is_sequence and (first := found.setdefault(f"{int(folder.parent.name):02}", folder)) != folder:
            raise UserError(f"{first} and {folder} are the same sequence. Pass the folder of one copy as the data.")
    return found


def _files(folder: Path, suffix: str) -> dict[str, Path]:
    """By stem, in order. A copy from a Mac has a hidden twin beside each file."""
    return dict(sorted((file.stem, file) for file in folder.glob(f"[!.]*{suffix}")))


def _codes(files: tuple[Path, ...]) -> Int[np.ndarray, " n"]:
    codes, size = kitti.read_labels(files[1])[0], files[0].stat().st_size
    if not size or size != kitti.POINT_BYTES * len(codes):
        raise UserError(
            f"{files[1]} has {len(codes):,} labels, and {files[0]} has {size / kitti.POINT_BYTES:,.10g} points. One is "
            "cut short, or the scans are not those of KITTI's odometry download. Download them again."
        )
    return codes


def _count(files: tuple[Path, ...]) -> dict[int, int]:
    counts = np.bincount(_codes(files))
    found = {int(code): int(counts[code]) for code in np.flatnonzero(counts)}
    if unknown := sorted(found.keys() - {*CLASSES.codes, *CLASSES.ignore, *_MERGED}):
        raise UserError(
            f"{files[1]} has the codes {unknown[:10]}, which are not SemanticKITTI's. If its labels were renumbered "
            "from 0 to 19, use the original ones. For classes of your own, use --config=custom."
        )
    return found


def _read(files: tuple[Path, ...]) -> RawScene:
    codes = _codes(files).astype(np.int32) if files[1:] else None
    points = kitti.read_points(files[0])
    return RawScene(points[:, :3], {"intensity": points[:, 3]}, codes)


def _entry(name: str, codes: Int[np.ndarray, " n"]) -> tuple[str, bytes]:
    sequence, scan = name.split("/")
    return f"sequences/{sequence}/predictions/{scan}.label", np.maximum(codes, 0).astype("<u4").tobytes()


BENCHMARK = Benchmark(
    "SemanticKITTI",
    CLASSES,
    {"train": 19_130, "val": 4071, "test": 20_351},
    find_splits,
    "Download KITTI's odometry scans and their labels from http://www.semantic-kitti.org, and pass the folder that "
    "holds sequences/00/velodyne and sequences/00/labels as --config.data.root=DIR.",
    place_of=lambda name: name[:-2],  # A hundred scans in a row, since neighbours show the same street.
    merged=_MERGED,
    averages_all=True,
    entry=_entry,
)
