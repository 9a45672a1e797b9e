"""Reading LAS, LAZ and COPC. laspy decodes the points."""

import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, NamedTuple

import laspy
import lazrs
import msgspec
import numpy as np

from iaf_jax.errors import UserError
from iaf_jax.io import las_extras, las_records
from iaf_jax.io.cloud import Cloud
from iaf_jax.io.crs import frame_of

_BEST_COMPRESSION = 200  # Points to a byte.


class LasFields(Mapping[str, np.ndarray]):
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
    records: list[las_records.Record]
    descriptors: las_extras.Descriptors


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        laspy.LaspyException,
        lazrs.LazrsError,
        ValueError,
        EOFError,
        OverflowError,
        MemoryError,
        struct.error,
        msgspec.DecodeError,
    ) as error:
        raise UserError(f"{path} is not a readable LAS or LAZ file: {error}. Copy or export it again.") from None


def read_chunks(path: Path, size: int | None) -> Iterator[Cloud]:
    with _reading(path), path.open("rb") as file:
        reader, own = _open(file, path.stat().st_size)
        count, done = own.header.point_count, 0
        frame, labelling = frame_of(own.header, own.records), las_records.labelling_of(own.records)
        while True:
            points = reader.read_points(size or -1)
            done += len(points)
            if not len(points) and done < count:
                raise _cut_short(count)
            yield Cloud(LasFields(points), str(path), own, frame, count, labelling)
            if done >= count:
                return


def _open(file: BinaryIO, size: int) -> tuple[laspy.LasReader, LasHeader]:
    """laspy gets a copy of the header in which it finds no extra fields, as it loses some and trips over others."""
    if not (start := file.read(375)).startswith(b"LASF"):
        raise ValueError("it does not begin with LASF")
    records = las_records.read_records(file, start, size)
    file.seek(0)
    head = bytearray(file.read(min(size, struct.unpack_from("<HI", start, las_records.HEADER_SIZE)[1])))
    extras = [record for record in records if record.kind == las_records.EXTRA_BYTES]
    for record in extras:
        if not record.extended:
            head[record.start + 2] = ord("?")  # The first letter of its owner.
    reader = laspy.LasReader(BytesIO(head), read_evlrs=False)
    header, reader._source = reader.header, file
    header.point_count = header.point_count or struct.unpack_from("<I", head, las_records.LEGACY_COUNTS)[0]
    number, room = header.point_format.id, header.point_format.num_extra_bytes
    descriptors = las_extras.read_descriptors((record.data for record in extras), number, room)
    described = las_extras.point_format_with(number, descriptors, 0).num_extra_bytes
    header._point_format = las_extras.point_format_with(number, descriptors, room - described)
    if header.point_count > _room_for_points(file, size, reader):  # Before any memory is set aside for them.
        raise _cut_short(header.point_count)
    reader._source.seek(header.offset_to_point_data)
    return reader, LasHeader(header, records, descriptors)


def _room_for_points(file: BinaryIO, size: int, reader: laspy.LasReader) -> int:
    header = reader.header
    if not (header.are_points_compressed and header.point_count):
        return (size - header.offset_to_point_data) // header.point_format.size
    file.seek(header.offset_to_point_data)
    try:
        description = lazrs.LazVlr(header.vlrs[header.vlrs.index("LasZipVlr")].record_data)
        return sum(points for points, _ in lazrs.read_chunk_table(file, description))
    except lazrs.LazrsError:  # A writer that streams leaves no table of chunks. They can still be read in order.
        file.seek(0)
        data = BytesIO(file.read() + bytes(16))  # An empty table, which the decoder insists on.
        data.seek(header.offset_to_point_data)
        data.write(struct.pack("<q", size))
        reader.laz_backend, reader._source = (laspy.LazBackend.Lazrs,), data
        return _BEST_COMPRESSION * size


def _cut_short(count: int) -> ValueError:
    return ValueError(f"it ends before the {count:,} points that its header promises")
