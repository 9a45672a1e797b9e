"""S3DIS: both raw releases as downloaded, and the layouts that other tools preprocess them into."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from iaf_jax.data.cache import Source
from iaf_jax.data.classes import Classes
from iaf_jax.data.datasets.arrays import read_arrays
from iaf_jax.data.datasets.listing import DEMO_HINT, Listing
from iaf_jax.data.datasets.s3dis_text import read_points
from iaf_jax.data.scene import RawScene
from iaf_jax.errors import UserError
from iaf_jax.io.cloud import NO_LABEL
from iaf_jax.settings.schema import Data

NAMES = tuple("ceiling floor wall beam column window door table chair sofa bookcase board clutter".split())
CLASSES = Classes(tuple(range(len(NAMES))), NAMES)
ROOMS_PER_AREA = {1: 44, 2: 40, 3: 23, 4: 49, 5: 68, 6: 48}

_UNALIGNED_RELEASE = "Stanford3dDataset_v1.2"
_CONVPOINT_ORDER = tuple("clutter ceiling floor wall beam column door window table chair sofa bookcase board".split())
_IGNORE_VALUES = (-1, -100, 13, 255, NO_LABEL)
_CODES = {name: code for code, name in enumerate(NAMES)} | {"stairs": NAMES.index("clutter")}
_OBJECT_FILE = re.compile(r"([a-z]+)_(\d+)( \(\d+\))?\.txt", re.IGNORECASE)


def list_rooms(data: Data) -> Listing:
    if data.class_order and sorted(data.class_order) != sorted(NAMES):
        raise UserError(f"`data.class_order` must name each of these once: {', '.join(NAMES)}.")
    root, notes = _release_folder(Path(data.root)), list[str]()
    rooms = {source.name: source for source in _find_rooms(root, data.class_order, notes)}
    if not rooms:
        raise UserError(
            f"No S3DIS rooms were found in {root}. Request the data at https://cvg-data.inf.ethz.ch/s3dis/, unpack "
            "it, and pass the folder that holds Area_1 to Area_6 (each with <room>/Annotations/<class>_<n>.txt) as "
            f"--config.data.root=DIR. docs/data.md lists the preprocessed layouts. {DEMO_HINT}"
        )
    areas = {
        area: [rooms[name] for name in sorted(rooms) if name.startswith(f"Area_{area}_")] for area in ROOMS_PER_AREA
    }
    odd = [
        f"Area_{a} has {len(areas[a])} of {count} rooms"
        for a, count in ROOMS_PER_AREA.items()
        if len(areas[a]) != count
    ]
    if odd:
        notes.append(
            f"This is not the complete S3DIS, so scores are not comparable with published ones: {', '.join(odd)}."
        )
    if (
        data.merge_rooms
        and root.name == _UNALIGNED_RELEASE
        and all(room.reader is _read_raw for room in rooms.values())
    ):
        merged = {area: sum((room.files for room in held), ()) for area, held in areas.items()}
        areas = {area: [Source(f"Area_{area}", files, _read_raw)] if files else [] for area, files in merged.items()}
    elif data.merge_rooms:
        notes.append(f"Crops stay within one room, as rooms share a frame only in the raw {_UNALIGNED_RELEASE}.")
    validation = areas.pop(data.test_area)
    return Listing([room for area in areas.values() for room in area], validation, CLASSES.legend, notes)


def _release_folder(root: Path) -> Path:
    """Steps into the folder that the archive unpacks to."""
    releases = sorted(path for path in root.glob("Stanford3dDataset_v1.2*") if path.is_dir())
    if not releases or any(root.glob("Area_[1-6]*")):
        return root
    if len(releases) > 1:
        raise UserError(f"{root} holds several S3DIS releases. Pass one of them: {', '.join(map(str, releases))}.")
    return releases[0]


def _find_rooms(root: Path, order: tuple[str, ...], notes: list[str]) -> Iterator[Source]:
    for file in root.glob("Area_[1-6]_*.npy"):  # PointNet
        yield Source(file.stem, (file,), _read_preprocessed, (order or NAMES,))
    for file in root.glob("points/Area_[1-6]_*.bin"):  # mmdetection3d
        yield Source(file.stem, (file, root / "semantic_mask" / file.name), _read_preprocessed, (order or NAMES,))
    for room in sorted(path for path in root.glob("Area_[1-6]/[!.]*") if path.is_dir()):
        name = f"{room.parent.name}_{room.name}"
        if (room / "coord.npy").exists():  # Pointcept
            files = tuple(room / f"{part}.npy" for part in ("coord", "color", "segment"))
            yield Source(name, files, _read_preprocessed, (order or NAMES,))
        elif (room / "xyzrgb.npy").exists():  # ConvPoint
            yield Source(
                name, (room / "xyzrgb.npy", room / "label.npy"), _read_preprocessed, (order or _CONVPOINT_ORDER,)
            )
        elif files := _object_files(room / "Annotations", notes):
            yield Source(name, files, _read_raw)
        else:
            notes.append(f"{room} is left out, as it has no Annotations/<class>_<n>.txt.")


def _object_files(annotations: Path, notes: list[str]) -> tuple[Path, ...]:
    objects: dict[tuple[str, str], Path] = {}
    # By stem, so that `wall_3` comes before the copy `wall_3 (1)` that Area_5/office_36 has.
    for file in sorted(annotations.glob("[!.]*.[tT][xX][tT]"), key=lambda file: file.stem):
        match = _OBJECT_FILE.fullmatch(file.name)
        if not match or match[1].lower() not in _CODES:
            notes.append(f"{file} is left out, as it is not named <class>_<n>.txt.")
        elif objects.setdefault((match[1].lower(), match[2]), file) != file:
            notes.append(f"{file} is left out, as a second copy of one object.")
    return tuple(objects.values())


def _read_raw(files: tuple[Path, ...]) -> RawScene:
    tables, notes = zip(*map(read_points, files), strict=True)
    codes = np.array([_CODES[file.name.split("_")[0].lower()] for file in files], np.int32)
    table = np.concatenate(tables)
    rgb = np.rint(table[:, 3:]).astype(np.uint8)
    return RawScene(table[:, :3], {"rgb": rgb}, np.repeat(codes, list(map(len, tables))), tuple(chain(*notes)))


def _read_preprocessed(files: tuple[Path, ...], order: tuple[str, ...]) -> RawScene:
    scan = read_arrays(files)
    assert scan.codes is not None
    stored = Classes(tuple(order.index(name) for name in NAMES), NAMES, _IGNORE_VALUES)
    if unknown := set(np.unique(scan.codes).tolist()) - {*stored.codes, *stored.ignore}:
        raise UserError(
            f"{files[-1]} has the labels {sorted(unknown)[:10]}, but S3DIS has 0 to 12. Preprocess it again."
        )
    numbers = stored.numbers(scan.codes)
    return scan._replace(codes=np.where(numbers < 0, NO_LABEL, numbers))
