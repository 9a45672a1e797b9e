"""A user's folder of labelled scans."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from iaf_jax import io
from iaf_jax.data.cache import Source
from iaf_jax.data.datasets.description import NAME, Description, read_description
from iaf_jax.data.datasets.listing import DEMO_HINT, Listing
from iaf_jax.data.scans import informative_channels, to_raw_scene, with_rgb8
from iaf_jax.data.scene import RawScene
from iaf_jax.errors import UserError
from iaf_jax.io.channels import own_fields
from iaf_jax.io.kitti import label_file
from iaf_jax.settings.schema import Data

_LAYOUT = "Expected train/ and val/ with labelled scans, or labelled scans alone"
_VALIDATION = ("val", "validation")


class _Folder(NamedTuple):
    path: Path
    description: Description  # With what it takes from the folders above.
    scans: list[Path]


def stated_frame(data: Data) -> tuple[str | None, str | None]:
    """The unit and the up axis that the config or a folder's dataset.json gives, if any."""
    description = read_description(Path(data.root).expanduser() / NAME) if data.kind == "folder" else Description()
    return data.unit or description.unit, data.up_axis or description.up_axis


def list_scans(data: Data) -> Listing:
    root = Path(data.root)
    if not root.is_dir():
        raise UserError(f"There is no folder {root}. {_LAYOUT}; name it with --config.data.root=DIR. {DEMO_HINT}")
    description, named = read_description(root / NAME), {path.name.lower(): path for path in _subfolders(root)}
    validation = named.get("val") or named.get("validation")
    sides: dict[bool, list[Source]] = {False: [], True: []}
    notes, legends = [], {}
    for top in filter(None, (named.get("train", root), validation)):
        folders = [each for each in _walk(top, description, validation) if each.scans]
        # Beside scans, a subfolder may hold outputs or spare copies. A dataset.json in one says that they are data.
        if folders[1:] and folders[0].path == top and not _has_description_below(folders[1:], top):
            notes.append(f"Subfolders such as {folders[1].path} are not read. To use them, give one a {NAME}.")
            folders = folders[:1]
        for folder in folders:
            place = folder.path.relative_to(root)
            if folder.description.legend != description.legend:
                legends[place.as_posix()] = folder.description.legend
            sides[any(part.lower() in _VALIDATION for part in place.parts)] += _sources(folder, top, data)
    if not any(sides.values()):
        raise UserError(f"{root} holds no scans. {_LAYOUT}, as {', '.join(io.EXTENSIONS)} files. {DEMO_HINT}")
    return Listing(sides[False], sides[True], description.legend, notes, local_legends=legends)


def _subfolders(folder: Path) -> list[Path]:
    """Less hidden ones, runs, test data, and links that lead back up."""
    visible = (path for path in sorted(folder.iterdir()) if path.is_dir() and not path.name.startswith((".", "__")))
    return [
        path
        for path in visible
        if not (path.name.lower() in ("test", "lost+found") or folder.resolve().is_relative_to(path.resolve()))
        and not (path / "run.json").exists()
    ]


def _walk(path: Path, outer: Description, skipped: Path | None) -> Iterator[_Folder]:
    description, sequence = read_description(path / NAME).within(outer), path / "velodyne"  # SemanticKITTI's.
    yield _Folder(path, description, io.scans_in(sequence if sequence.is_dir() else path))
    for subfolder in _subfolders(path):
        if subfolder != skipped and not sequence.is_dir():
            yield from _walk(subfolder, description, skipped)


def _has_description_below(folders: list[_Folder], top: Path) -> bool:
    places = (each.path.relative_to(top) for each in folders)
    return any((top / part / NAME).exists() for place in places for part in (place, *place.parents[:-1]))


def _sources(folder: _Folder, top: Path, data: Data) -> Iterator[Source]:
    keys = ("label_field", "columns", "unit", "up_axis")
    reading = (
        *(getattr(data, key) or getattr(folder.description, key) for key in keys),
        own_fields(data.channels or ()),
    )
    for file in folder.scans:
        name = (folder.path.relative_to(top) / file.name).as_posix()
        labels = label_file(file) if file.suffix.lower() == ".bin" else None
        yield Source(name, (file, labels) if labels else (file,), _read, reading, folder.description.legend)


def _read(
    files: tuple[Path, ...],
    label_field: str | None,
    columns: str | None,
    unit: str | None,
    up_axis: str | None,
    fields: tuple[str, ...],
) -> RawScene:
    scans, codes = [], []
    for cloud in io.read_chunks(files[0], columns):
        scans.append(to_raw_scene(cloud, unit, up_axis, fields))
        codes.append(cloud.labels(label_field))
    if cloud.label_field(label_field) in map(cloud.find, fields):
        raise UserError(
            f"`data.channels` names the labels of {files[0]}, `{cloud.label_field(label_field)}`. Remove it."
        )
    channels = {name: np.concatenate([scan.channels[name] for scan in scans]) for name in scans[0].channels}
    scan = with_rgb8(RawScene(np.concatenate([scan.xyz for scan in scans]), channels, np.concatenate(codes)))
    scan = scan._replace(channels={name: scan.channels[name] for name in informative_channels(scan)})
    return scan._replace(no_class=never_classified(cloud, label_field), label_field=cloud.label_field(label_field))


def never_classified(cloud: io.Cloud, label_field: str | None) -> tuple[int, ...]:
    """The code that a format sets aside for points with no class, unless dataset.json makes it one."""
    field, suffix = cloud.label_field(label_field), Path(cloud.name).suffix.lower()
    return (0,) if suffix == ".bin" or (suffix in (".las", ".laz") and field == "classification") else ()
