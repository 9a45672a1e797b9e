"""LAS, LAZ and COPC, through laspy. A LAS input's records and header pass to a LAS output untouched."""

import copy
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import laspy
import lazrs
import numpy as np

from iaf_jax.errors import UserError
from iaf_jax.io.cloud import Cloud, Frame, single_columns
from iaf_jax.io.crs import frame_of

_WIDER_FORMAT = {0: 6, 1: 6, 2: 7, 3: 7, 4: 9, 5: 10}  # The LAS 1.4 format with the same fields and 8-bit classes.
_NAME_BYTES = 32


class _Fields(Mapping[str, np.ndarray]):
    """Unpacks a dimension only when it is asked for."""

    def __init__(self, points: laspy.ScaleAwarePointRecord) -> None:
        self.points = points
        self._names = [
            name.lower() if name in ("X", "Y", "Z") else name for name in points.point_format.dimension_names
        ]

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise KeyError(name)
        values = np.asarray(self.points[name]).view()
        values.flags.writeable = False  # An edit would be lost. `Cloud.with_fields` makes changes.
        return values

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class LasHeader(NamedTuple):
    header: laspy.LasHeader
    largest_class: int = 0  # That a later chunk may hold, so that the first can choose the point format.


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (laspy.LaspyException, lazrs.LazrsError, ValueError, EOFError, OverflowError, MemoryError) as error:
        raise UserError(f"{path} is not a readable LAS or LAZ file: {error}. Copy or export it again.") from None


def read_chunks(path: Path, size: int | None) -> Iterator[Cloud]:
    with _reading(path):
        _check_record_counts(path)
        with laspy.open(path) as reader:
            header, frame, done = reader.header, frame_of(reader.header), 0
            _check_point_count(path, header)
            while True:
                points = reader.read_points(size or -1)
                done += len(points)
                if not len(points) and done < header.point_count:
                    raise ValueError(f"it ends before the {header.point_count:,} points that its header promises")
                yield Cloud(_Fields(points), str(path), LasHeader(header), frame, header.point_count)
                if done >= header.point_count:
                    return


def _check_record_counts(path: Path) -> None:
    """laspy would loop over billions of records that a damaged header claims."""
    with path.open("rb") as file:
        start = file.read(247)
    counts = [start[100:104], start[243:247] if start[25:26] == b"\4" else b""]
    if (
        start.startswith(b"LASF")
        and 54 * sum(int.from_bytes(count, "little") for count in counts) > path.stat().st_size
    ):
        raise ValueError("its header promises more header records than the file could hold")


def _check_point_count(path: Path, header: laspy.LasHeader) -> None:
    """Refuses a false count before any memory is set aside for it."""
    room = (path.stat().st_size - header.offset_to_point_data) // header.point_format.size
    if header.are_points_compressed and header.point_count:
        with path.open("rb") as file:
            file.seek(header.offset_to_point_data)
            description = lazrs.LazVlr(header.vlrs[header.vlrs.index("LasZipVlr")].record_data)
            room = sum(points for points, _ in lazrs.read_chunk_table(file, description))
    if header.point_count > room:
        raise ValueError(f"it ends before the {header.point_count:,} points that its header promises")


def write_chunks(path: Path, first: Cloud, chunks: Iterable[Cloud]) -> None:
    header = _header_for(first)
    with laspy.open(path, "w", header=header, encoding_errors="ignore") as writer:
        for chunk in chunks:
            writer.write_points(_records(chunk, header))
        if header.evlrs:
            writer.write_evlrs(header.evlrs)


def _split_fields(cloud: Cloud) -> tuple[laspy.ScaleAwarePointRecord | None, dict[str, np.ndarray]]:
    """The LAS records behind a cloud, if any, and the fields to write over them, under LAS's names."""
    base, changes = cloud.fields, dict[str, np.ndarray]()
    while isinstance(base, ChainMap):
        changes, base = dict(base.maps[0]) | changes, base.maps[1]
    if isinstance(base, _Fields):
        return base.points, changes
    fields = cloud.numeric_fields("LAS")
    for name in "xyz":
        fields[name] = fields.pop(cloud.require(name))
    if cloud.rgb is not None:
        for name, channel in zip(("red", "green", "blue"), cloud.rgb.T, strict=True):
            own = fields.pop(cloud.find(name) or "", channel)
            fields[name] = own if own.dtype == np.uint16 and own.max(initial=0) > 255 else channel * np.uint16(257)
    standard = {dimension.name: dimension for dimension in laspy.PointFormat(8).dimensions}
    renamed = {}
    for name, values in single_columns(fields).items():
        own = standard.get(name.lower()) if name not in "xyz" else None
        # A field that LAS's own of that name cannot hold exactly goes beside it.
        name = name if own is None else own.name if _holds(own, values) else f"source_{name}"
        renamed[name] = values
    return None, renamed


def _holds(dimension: laspy.DimensionInfo, values: np.ndarray) -> bool:
    whole = dimension.kind == laspy.DimensionKind.FloatingPoint or (values == np.round(values)).all()
    return bool(whole and ((values >= dimension.min) & (values <= dimension.max)).all())


def _header_for(cloud: Cloud) -> laspy.LasHeader:
    points, fields = _split_fields(cloud)
    if points is None:
        header = _new_header(cloud, fields)
    else:
        source = cloud.header.header
        header = copy.copy(source)
        # COPC's index describes the input's bytes, and would be false of the output's.
        header._vlrs = laspy.vlrs.vlrlist.VLRList(copy.deepcopy([v for v in source.vlrs if v.user_id != "copc"]))
        header.evlrs = laspy.vlrs.vlrlist.VLRList(v for v in source.evlrs or () if v.user_id != "copc")
        header = copy.deepcopy(header)
        if header.version.minor == 0:  # laspy writes 1.1, which has the same layout.
            header.version = laspy.header.Version(1, 1)
        largest = max(
            cloud.header.largest_class, fields["classification"].max(initial=0) if "classification" in fields else 0
        )
        if largest > 31 and header.point_format.id in _WIDER_FORMAT:
            wider = laspy.PointFormat(_WIDER_FORMAT[header.point_format.id])
            wider.dimensions.extend(header.point_format.extra_dimensions)
            header.set_version_and_point_format(laspy.header.Version(1, 4), wider)
            if (
                source.vlrs.get("GeoKeyDirectoryVlr")
                and cloud.frame.crs
                and not source.vlrs.get("WktCoordinateSystemVlr")
            ):
                _state_crs(header, cloud.frame)  # The wider formats state it as WKT.
            fields = fields | {"scan_angle_rank": np.zeros(0, np.int8)}
    # An extra field that is being replaced, such as an earlier prediction, takes the new values' type.
    header.remove_extra_dims([name for name in header.point_format.extra_dimension_names if name in fields])
    own = {*header.point_format.dimension_names, "x", "y", "z"}
    if long := [name for name in fields if len(name.encode()) > _NAME_BYTES]:
        raise UserError(
            f"{cloud.name}: LAS field names have at most {_NAME_BYTES} bytes, unlike `{long[0]}`. Write a .ply file."
        )
    types = {
        name: np.dtype("u1") if values.dtype == bool else values.dtype
        for name, values in fields.items()
        if name not in own
    }
    header.add_extra_dims([laspy.ExtraBytesParams(name, dtype) for name, dtype in types.items()])
    return header


def _new_header(cloud: Cloud, fields: dict[str, np.ndarray]) -> laspy.LasHeader:
    header = laspy.LasHeader(version="1.4", point_format=8 if "nir" in fields else 7 if "red" in fields else 6)
    xyz = cloud.xyz[np.isfinite(cloud.xyz).all(axis=1)]
    if len(xyz):
        header.offsets = np.round((xyz.min(axis=0) + xyz.max(axis=0)) / 2)
        reach = max(np.abs(xyz - header.offsets).max(), 1.0)
        # As fine as 32 bits allow, less room for later chunks that lie further out.
        later = 1 if cloud.total in (None, len(cloud)) else 100
        header.scales = np.full(3, 10.0 ** np.ceil(np.log10(later * reach / 2**31)))
    if cloud.frame.crs:
        _state_crs(header, cloud.frame)
    return header


def _state_crs(header: laspy.LasHeader, frame: Frame) -> None:
    header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(frame.crs))
    header.global_encoding.wkt = True


def _records(cloud: Cloud, header: laspy.LasHeader) -> laspy.ScaleAwarePointRecord:
    points, fields = _split_fields(cloud)
    records = laspy.ScaleAwarePointRecord.zeros(len(cloud), header=header)
    if points is not None and points.point_format.id == header.point_format.id:
        kept = [
            name
            for name in points.array.dtype.names
            if name not in points.point_format.extra_dimension_names or name not in fields
        ]
        records.array[kept] = points.array[kept]
    elif points is not None:
        for name in set(points.point_format.dimension_names) - set(fields):
            if name in points.point_format.extra_dimension_names:
                records.array[name] = points.array[name]
            else:
                records[name] = np.asarray(points[name])
        records["scan_angle"] = np.rint(points["scan_angle_rank"] / 0.006).astype(np.int16)
    for name, values in fields.items():
        if name in ("x", "y", "z"):
            axis = "xyz".index(name)
            values, name = (
                np.rint((values.astype(np.float64) - header.offsets[axis]) / header.scales[axis]),
                name.upper(),
            )
        dimension = header.point_format.dimension_by_name(name)
        if dimension.is_standard and not _holds(dimension, values):
            problem = (
                "a position that is not finite, or too far out"
                if name in ("X", "Y", "Z")
                else f"these values of `{name}`"
            )
            raise UserError(f"{cloud.name}: LAS cannot hold {problem}. Write a .ply file, or choose another --field.")
        records[name] = values.astype(dimension.dtype or np.uint8)
    return records
