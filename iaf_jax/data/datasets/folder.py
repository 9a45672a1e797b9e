"""A user's folder of labelled scans."""

from pathlib import Path

import msgspec
import numpy as np

from iaf_jax import io
from iaf_jax.data.cache import Source
from iaf_jax.data.classes import Classes
from iaf_jax.data.datasets.listing import DEMO_HINT, Listing
from iaf_jax.data.scans import informative_channels, to_scan, with_rgb8
from iaf_jax.data.scene import RawScene
from iaf_jax.errors import UserError
from iaf_jax.io.kitti import label_file
from iaf_jax.settings.schema import Data

_LAYOUT = "Expected train/ and val/ with labelled scans, or labelled scans alone"


class Description(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The optional dataset.json."""

    classes: dict[int, str] | None = None
    ignore: tuple[int, ...] = ()
    label_field: str | None = None
    columns: str | None = None
    unit: str | None = None
    up_axis: str | None = None

    def __post_init__(self) -> None:
        if self.classes is not None and len(set(self.classes.values())) < max(len(self.classes), 1):
            raise ValueError('"classes" must not be empty, and each class needs a name of its own')

    def to_classes(self) -> Classes | None:
        if self.classes is None:
            return None
        kept = {code: name for code, name in sorted(self.classes.items()) if code not in self.ignore}
        return Classes(tuple(kept), tuple(kept.values()), self.ignore)


def read_description(path: Path) -> Description:
    if not path.exists():
        return Description()
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=Description, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        example = '{"classes": {"2": "ground", "6": "building"}, "ignore": [0], "label_field": "label"}'
        raise UserError(f"{path} is not valid: {error}. It should be UTF-8 JSON like {example}") from None


def stated_frame(data: Data) -> tuple[str | None, str | None]:
    """The unit and the up axis that the config or a folder's dataset.json gives, if any."""
    description = (
        read_description(Path(data.root).expanduser() / "dataset.json") if data.kind == "folder" else Description()
    )
    return data.unit or description.unit, data.up_axis or description.up_axis


def list_scans(data: Data) -> Listing:
    root = Path(data.root)
    if not root.is_dir():
        raise UserError(f"There is no folder {root}. {_LAYOUT}; name it with --config.data.root=DIR. {DEMO_HINT}")
    description = read_description(root / "dataset.json")
    reading = tuple(
        getattr(data, key) or getattr(description, key) for key in ("label_field", "columns", "unit", "up_axis")
    )
    folders = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    train_folder, validation_folder = folders.get("train"), folders.get("val") or folders.get("validation")

    def sources(folder: Path | None) -> list[Source]:
        if folder is None:
            return []
        folder = folder / "velodyne" if (folder / "velodyne").is_dir() else folder  # A SemanticKITTI sequence.
        companions = {file: label_file(file) if file.suffix.lower() == ".bin" else None for file in io.scans_in(folder)}
        return [
            Source(file.name, (file, labels) if labels else (file,), _read, reading)
            for file, labels in companions.items()
        ]

    train, validation = sources(train_folder or root), sources(validation_folder)
    if not (train or validation):
        raise UserError(f"{root} holds no scans. {_LAYOUT}, as {', '.join(io.EXTENSIONS)} files. {DEMO_HINT}")
    return Listing(train, validation, description.to_classes(), description.ignore)


def _read(
    files: tuple[Path, ...], label_field: str | None, columns: str | None, unit: str | None, up_axis: str | None
) -> RawScene:
    scans, codes = [], []
    for cloud in io.read_chunks(files[0], columns):
        scans.append(to_scan(cloud, unit, up_axis))
        codes.append(cloud.labels(label_field))
    channels = {name: np.concatenate([scan.channels[name] for scan in scans]) for name in scans[0].channels}
    scan = with_rgb8(RawScene(np.concatenate([scan.xyz for scan in scans]), channels, np.concatenate(codes)))
    scan = scan._replace(channels={name: scan.channels[name] for name in informative_channels(scan)})
    return scan._replace(no_class=never_classified(cloud, label_field), label_field=cloud.label_field(label_field))


def never_classified(cloud: io.Cloud, label_field: str | None) -> tuple[int, ...]:
    """The code that a format sets aside for points with no class, unless dataset.json makes it one."""
    field, suffix = cloud.label_field(label_field), Path(cloud.name).suffix.lower()
    return (0,) if suffix == ".bin" or (suffix in (".las", ".laz") and field == "classification") else ()
