"""A user's folder of labelled scans."""

import zlib
from pathlib import Path

import msgspec
import numpy as np

from iaf_jax import io
from iaf_jax.data.cache import Source
from iaf_jax.data.cells import body_bounds
from iaf_jax.data.classes import Classes
from iaf_jax.data.listing import DEMO_HINT, Listing
from iaf_jax.data.scene import Scan
from iaf_jax.errors import UserError
from iaf_jax.settings.schema import Data

_ONE_IN = 5  # Scans, or parts of a scan, go to validation.
_GAP = 0.05  # Of a scan's length, between its training and validation parts.
_LAYOUT = "Expected train/ and val/ with labelled scans, or labelled scans alone"


class Description(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The optional dataset.json."""

    classes: dict[int, str] | None = None
    ignore: tuple[int, ...] = ()
    label_field: str | None = None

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
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=Description)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        example = '{"classes": {"2": "ground", "6": "building"}, "ignore": [0], "label_field": "label"}'
        raise UserError(f"{path} is not valid: {error}. It should be UTF-8 JSON like {example}") from None


def list_scans(data: Data) -> Listing:
    root = Path(data.root)
    if not root.is_dir():
        raise UserError(f"There is no folder {root}. {_LAYOUT}; name it with --config.data.root=DIR. {DEMO_HINT}")
    description = read_description(root / "dataset.json")
    folders = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    train_folder, validation_folder = folders.get("train"), folders.get("val") or folders.get("validation")

    def sources(folder: Path | None, part: str = "") -> list[Source]:
        files = io.scans_in(folder) if folder else []
        arguments = (description.label_field, part)
        return [Source(f"{file.name} ({part})" if part else file.name, (file,), _read, arguments) for file in files]

    listing = Listing([], [], description.to_classes(), description.ignore)
    scans, validation = sources(train_folder or root), sources(validation_folder)
    if validation:
        return listing._replace(train=scans, validation=validation)
    if not scans:
        raise UserError(f"{root} holds no scans. {_LAYOUT}, as {', '.join(io.EXTENSIONS)} files. {DEMO_HINT}")
    if len(scans) < _ONE_IN:
        train, validation = sources(train_folder or root, "train"), sources(train_folder or root, "val")
        note = f"With no val/ folder and few scans, the last 1/{_ONE_IN} of each scan is held out, behind a gap."
    else:
        validation = sorted(scans, key=lambda source: zlib.crc32(source.name.encode()))[: len(scans) // _ONE_IN]
        train = [source for source in scans if source not in validation]
        note = f"With no val/ folder, these scans are held out: {', '.join(source.name for source in validation)}."
    return listing._replace(train=train, validation=validation, notes=[note], unsplit=scans)


def channels_of(cloud: io.Cloud) -> dict[str, np.ndarray]:
    return {} if cloud.rgb is None else {"rgb": cloud.rgb}


def _read(files: tuple[Path], label_field: str | None, part: str) -> Scan:
    cloud = io.read(files[0])
    scan = Scan(cloud.xyz, channels_of(cloud), cloud.labels(label_field))
    finite = np.isfinite(scan.xyz).all(axis=1)
    if not part or not finite.any():
        return scan
    extent = np.ptp(body_bounds(scan.xyz[finite]), axis=0)[:2]
    along = scan.xyz[:, extent.argmax()]
    border = np.quantile(along[finite], 1 - 1 / _ONE_IN)
    train = along < border - _GAP * extent.max()
    if not train.any():
        raise UserError(f"{files[0]} is too small to split for validation. Put scans in train/ and val/ folders.")
    return scan.select(train if part == "train" else along >= border)
