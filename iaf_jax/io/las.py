"""LAS and LAZ. A LAS input's points and header records pass to a LAS output untouched."""

import copy
import struct
from collections import ChainMap
from collections.abc import Iterable
from pathlib import Path

import laspy
import numpy as np

from iaf_jax.errors import UserError
from iaf_jax.io import las_extras, las_records
from iaf_jax.io.cloud import Cloud, single_columns, unused_name
from iaf_jax.io.crs import as_wkt1
from iaf_jax.io.las_reading import LasFields, LasHeader, read_chunks
from iaf_jax.io.las_records import Record

__all__ = ["read_chunks", "write_chunks"]

_WIDER_FORMAT = {0: 6, 1: 6, 2: 7, 3: 7, 4: 9, 5: 10}  # The LAS 1.4 format with the same fields and 8-bit classes.
_NAME_BYTES = 32
_MOST_EXTRAS = 341  # The descriptors that fit one record.
_REWRITTEN = ("copc", "laszip encoded")  # These records describe the input's bytes, and would be false of the output's.


def write_chunks(path: Path, first: Cloud, chunks: Iterable[Cloud]) -> None:
    header, records, descriptors = _header_for(first)
    ranges = las_extras.Ranges(descriptors)
    extras = [Record.new(las_records.EXTRA_BYTES, ranges.as_bytes(), "Extra Bytes")] * bool(descriptors)
    header._vlrs = las_records.VerbatimList(record for record in extras + records if not record.extended)
    with laspy.open(path, "w", header=header, encoding_errors="ignore") as writer:
        for chunk in chunks:
            writer.write_points(points := _points(chunk, header))
            ranges.add(points.array)
        if extras:
            writer.header.vlrs[0] = extras[0]._replace(data=ranges.as_bytes())
    with path.open("r+b") as file:
        las_records.append_extended(file, [record for record in records if record.extended], header.version.minor)
        if header.point_format.id in _WIDER_FORMAT and writer.header.point_count < 2**32:  # For older readers.
            file.seek(las_records.LEGACY_COUNTS)
            file.write(struct.pack("<6I", writer.header.point_count, *writer.header.number_of_points_by_return[:5]))


def _split_fields(cloud: Cloud) -> tuple[laspy.ScaleAwarePointRecord | None, dict[str, np.ndarray]]:
    """The LAS records behind a cloud, if any, and the fields to write over them, under LAS's names."""
    base, changes = cloud.fields, dict[str, np.ndarray]()
    while isinstance(base, ChainMap):
        changes, base = dict(base.maps[0]) | changes, base.maps[1]
    if isinstance(base, LasFields):
        return base.points, changes
    fields = cloud.numeric_fields("LAS")
    for name in "xyz":
        fields[name] = fields.pop(cloud.require(name))
    if cloud.rgb is not None:
        for name, channel in zip(("red", "green", "blue"), cloud.rgb.T, strict=True):
            own = fields.pop(cloud.find(name) or "", channel)
            fields[name] = own if own.dtype == np.uint16 and own.max(initial=0) > 255 else channel * np.uint16(257)
    standard = {dimension.name: dimension for dimension in laspy.PointFormat(8).dimensions}
    renamed = dict.fromkeys(("return_number", "number_of_returns"), np.ones(len(cloud), np.uint8))
    for name, values in (fields := single_columns(fields)).items():
        own = standard.get(name.lower()) if name not in ("x", "y", "z") else None
        if own and not _holds(own, values):  # It goes beside LAS's own field of that name.
            if own.name == "intensity" and ((values >= 0) & (values <= 1)).all():
                renamed["intensity"] = np.rint(values * 65535.0)
            name, own = unused_name(f"source_{name}", fields), None
        renamed[own.name if own else name] = values
    return None, renamed


def _holds(dimension: laspy.DimensionInfo, values: np.ndarray) -> bool:
    whole = dimension.kind == laspy.DimensionKind.FloatingPoint or (values == np.round(values)).all()
    return bool(whole and ((values >= dimension.min) & (values <= dimension.max)).all())


def _header_for(cloud: Cloud) -> LasHeader:
    points, fields = _split_fields(cloud)
    source, records, descriptors = LasHeader(_new_header(cloud, fields), [], {}) if points is None else cloud.header
    header, number = copy.deepcopy(source), source.point_format.id
    records = [each for each in records if each.kind[0] not in _REWRITTEN and each.kind != las_records.EXTRA_BYTES]
    if number in _WIDER_FORMAT and _largest_class(cloud, fields) > 31:
        number, fields = _WIDER_FORMAT[number], fields | {"scan_angle_rank": np.zeros(0, np.int8)}
    if number not in _WIDER_FORMAT and not header.global_encoding.wkt:  # These formats state their CRS as WKT.
        records, header.global_encoding.wkt = _with_wkt(records, cloud), True
    if long := [name for name in fields if len(name.encode()) > _NAME_BYTES]:
        raise UserError(
            f"{cloud.name}: LAS field names have at most {_NAME_BYTES} bytes, unlike `{long[0]}`. Write a .ply file."
        )
    # An extra field that is being replaced, such as an earlier prediction, takes the new values' type.
    own = {*laspy.PointFormat(number).dimension_names, "x", "y", "z"}
    descriptors = descriptors | {n: las_extras.new_descriptor(n, x.dtype) for n, x in fields.items() if n not in own}
    if len(descriptors) > _MOST_EXTRAS:
        raise UserError(f"{cloud.name}: LAS holds at most {_MOST_EXTRAS} extra fields. Write a .ply file.")
    raw = (each for each in source.point_format.extra_dimensions if each.name not in descriptors)
    point_format = las_extras.point_format_with(number, descriptors, sum(each.num_bits // 8 for each in raw))
    # Extra fields are part of the standard only from 1.4 on, and PDAL looks for them in no earlier version.
    minor = max(header.version.minor, 4 if descriptors or number not in _WIDER_FORMAT else 1)
    header._version, header._point_format = laspy.header.Version(1, minor), point_format
    return LasHeader(
        header, las_records.with_labelling(records, cloud.labelling) if cloud.labelling else records, descriptors
    )


def _largest_class(cloud: Cloud, fields: dict[str, np.ndarray]) -> int:
    """That any chunk may hold, as the first one chooses the point format."""
    named = cloud.labelling.names if cloud.labelling and cloud.labelling.field == "classification" else ()
    return max([*named, fields["classification"].max(initial=0)]) if "classification" in fields else 0


def _with_wkt(records: list[Record], cloud: Cloud) -> list[Record]:
    has_wkt = any(record.kind == las_records.WKT and record.data.strip(b"\0 '") for record in records)
    if has_wkt and cloud.header.header.point_format.id not in _WIDER_FORMAT:  # Only the flag was missing.
        return records
    if not cloud.frame.crs:
        if records and cloud.frame.metres and cloud.header.header.point_format.id in _WIDER_FORMAT:
            raise UserError(
                f"{cloud.name} has a CRS of its own making, which the LAS 1.4 format that codes above 31 need cannot "
                "state. Choose another --field."
            )
        return records
    wkt = Record.new(las_records.WKT, as_wkt1(cloud.frame.crs).encode() + b"\0", "OGC Transformation Record")
    return [*(record for record in records if record.kind[0] != las_records.WKT[0]), wkt]


def _new_header(cloud: Cloud, fields: dict[str, np.ndarray]) -> laspy.LasHeader:
    header = laspy.LasHeader(version="1.4", point_format=8 if "nir" in fields else 7 if "red" in fields else 6)
    xyz = cloud.xyz[np.isfinite(cloud.xyz).all(axis=1)]
    if len(xyz):
        header.offsets = np.round((xyz.min(axis=0) + xyz.max(axis=0)) / 2)
        reach = max(np.abs(xyz - header.offsets).max(), 1.0)
        # As fine as 32 bits allow, less room for later chunks that lie further out.
        later = 1 if cloud.total in (None, len(cloud)) else 100
        header.scales = np.full(3, 10.0 ** np.ceil(np.log10(later * reach / 2**31)))
    return header


def _points(cloud: Cloud, header: laspy.LasHeader) -> laspy.ScaleAwarePointRecord:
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
