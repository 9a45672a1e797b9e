"""A LAS file's header records as the bytes that they are. laspy would rewrite those that it knows."""

import json
import struct
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple

import laspy
import msgspec

from iaf_jax.io.cloud import Labelling

EXTRA_BYTES, CLASS_NAMES, WAVEFORMS = ("LASF_Spec", 4), ("LASF_Spec", 0), ("LASF_Spec", 65535)
WKT, LABELLING = ("LASF_Projection", 2112), ("iaf_jax", 1)
# Places in the file's header.
MINOR_VERSION, HEADER_SIZE, LEGACY_COUNTS, WAVEFORM_START, EXTENDED_START, POINT_COUNT = 25, 94, 107, 227, 235, 247

_HEADS = {False: struct.Struct("<H16sHH32s"), True: struct.Struct("<H16sHQ32s")}
_LONGEST = 0xFFFF  # Of a record before the points.


class Record(NamedTuple):
    user: bytes
    number: int
    data: bytes
    description: bytes = b""
    extended: bool = False  # It lies after the points.
    reserved: int = 0
    start: int = 0  # In the file that it was read from.

    @staticmethod
    def new(kind: tuple[str, int], data: bytes, description: str) -> "Record":
        return Record(kind[0].encode(), kind[1], data, description.encode(), len(data) > _LONGEST)

    @property
    def kind(self) -> tuple[str, int]:
        return self.user.partition(b"\0")[0].decode("latin-1"), self.number

    def as_bytes(self) -> bytes:
        head = _HEADS[self.extended].pack(self.reserved, self.user, self.number, len(self.data), self.description)
        return head + self.data


class VerbatimList(laspy.vlrs.vlrlist.VLRList):
    """Lets laspy write our records beside its own."""

    def write_to(self, stream: BinaryIO, **options: Any) -> None:
        for record in self:
            if isinstance(record, Record):
                stream.write(record.as_bytes())
            else:
                laspy.vlrs.vlrlist.VLRList([record]).write_to(stream, **options)


def read_records(file: BinaryIO, head: bytes, size: int) -> list[Record]:
    """`head` is the start of a file of `size` bytes. A count that the file cannot hold ends in an error, and soon."""
    start, _, count = struct.unpack_from("<HII", head, HEADER_SIZE)
    runs = [(start, count, False)]
    if head[MINOR_VERSION] >= 4:
        start, count = struct.unpack_from("<QI", head, EXTENDED_START)
        runs.append((start, count, True))
    waveforms = struct.unpack_from("<Q", head, WAVEFORM_START)[0] if head[MINOR_VERSION] >= 3 else 0
    records: list[Record] = []
    for start, count, extended in runs:
        if start + count * _HEADS[extended].size > size and count:
            raise ValueError("its header promises more header records than the file could hold")
        file.seek(start)
        records += [_read_record(file, extended, size) for _ in range(count)]
    if waveforms and WAVEFORMS not in (record.kind for record in records):  # LAS 1.3 does not count this one.
        file.seek(waveforms)
        if file.read(20)[2:] == b"LASF_Spec".ljust(16, b"\0") + b"\xff\xff":
            file.seek(waveforms)
            records.append(_read_record(file, True, size))
    return records


def _read_record(file: BinaryIO, extended: bool, size: int) -> Record:
    start = file.tell()
    reserved, user, number, length, description = _HEADS[extended].unpack(file.read(_HEADS[extended].size))
    if file.tell() + length > size:
        raise ValueError("it ends within a header record")
    return Record(user, number, file.read(length), description, extended, reserved, start)


def append_extended(file: BinaryIO, records: list[Record], minor_version: int) -> None:
    """Adds them to a finished file, and points its header at them."""
    first, waveforms = file.seek(0, 2), 0
    for record in records:
        waveforms = file.tell() if record.kind == WAVEFORMS else waveforms
        file.write(record.as_bytes())
    file.seek(WAVEFORM_START)
    file.write(struct.pack("<Q", waveforms) * (minor_version >= 3))
    file.write(struct.pack("<QI", first * bool(records), len(records)) * (minor_version >= 4))


def labelling_of(records: Iterable[Record]) -> Labelling | None:
    return next((msgspec.json.decode(each.data, type=Labelling) for each in records if each.kind == LABELLING), None)


def with_labelling(records: list[Record], labelling: Labelling) -> list[Record]:
    """Whole names go in a record of our own. LAS's table, of 15 letters a name, is for `classification` alone."""
    added = [Record.new(LABELLING, json.dumps(labelling).encode(), "Class names, as JSON")]
    if labelling.field == "classification":
        tables = (each.data[: len(each.data) // 16 * 16] for each in records if each.kind == CLASS_NAMES)
        names = {code: name for table in tables for code, name in struct.iter_unpack("<B15s", table) if any(name)}
        names |= {code: name.encode("ascii", "replace") for code, name in labelling.names.items()}
        table = b"".join(struct.pack("<B15s", code, names.get(code, b"")) for code in range(256))
        added.append(Record.new(CLASS_NAMES, table, "Classification"))
    return [each for each in records if each.kind not in (new.kind for new in added)] + added
