"""PLY: ASCII and both byte orders in, binary little-endian out. Faces, other elements and comments are kept."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from jaxtyping import Bool, Int, UInt8

from iaf_jax.errors import UserError
from iaf_jax.io import ply_elements as layout
from iaf_jax.io.cloud import Cloud, Labelling, renamed, single_columns
from iaf_jax.io.ply_elements import TYPE_NAMES, Element, Property

_LABELLING = "comment iaf_jax "


class _Lists(NamedTuple):
    """The points' lists, if their lengths vary. They are no fields, and are written after those."""

    properties: list[Property]
    data: UInt8[np.ndarray, " bytes"]
    starts: Int[np.ndarray, " points+1"]


class PlyHeader(NamedTuple):
    comments: list[str]
    others: list[tuple[Element, np.ndarray]]  # The elements besides the points, with their little-endian rows.
    lists: _Lists | None = None


def read_chunks(path: Path, size: int | None, needs_positions: bool = True) -> Iterator[Cloud]:
    try:
        with path.open("rb") as file:
            order, comments, elements = layout.read_header(file)
            vertex = layout.points_of(elements)
            bodies = layout.read_binary(file, elements, order) if order else layout.read_ascii(file, elements)
            parts = list(zip(elements, bodies, strict=True))
        table, lists = next(body for element, body in parts if element is vertex), None
        if table.dtype.names is None:
            table, lists = _without_lists(table, vertex)
        marks = [line.removeprefix(_LABELLING) for line in comments if line.startswith(_LABELLING + "[")]
        labelling = msgspec.json.decode(marks[-1], type=Labelling) if marks else None
    except (ValueError, OverflowError, msgspec.DecodeError) as error:
        raise UserError(f"{path} is not a readable PLY file: {error}. Copy or export it again.") from None
    comments = [line for line in comments if not line.startswith(_LABELLING + "[")]
    header = PlyHeader(comments, [part for part in parts if part[0] is not vertex], lists)
    names = [prop.name for prop in vertex.properties if not (lists and prop.length_type)]
    for start in range(0, max(len(table), 1), size := size or max(len(table), 1)):
        rows = table[start : start + size]
        if isinstance(table, np.memmap):  # Read, not mapped, so that finished chunks leave memory.
            rows = np.fromfile(path, table.dtype, len(rows), offset=table.offset + start * table.itemsize)
        rows = rows.astype(rows.dtype.newbyteorder("<"), copy=False)
        cloud = Cloud({name: rows[name] for name in names}, str(path), header, total=len(table), labelling=labelling)
        for axis in "xyz" * needs_positions:
            cloud.require(axis)
        yield cloud


def write_chunks(path: Path, first: Cloud, chunks: Iterable[Cloud]) -> None:
    crs = [f"comment crs {' '.join(first.frame.crs.split())}"] if first.frame.crs else []
    header = first.header if isinstance(first.header, PlyHeader) else PlyHeader(crs, [])

    def fields_of(cloud: Cloud) -> dict[str, np.ndarray]:
        fields = cloud.numeric_fields("PLY")
        return renamed(fields if cloud.header is header else single_columns(fields), r"\s+")

    fields, count = fields_of(first), first.total or len(first)
    properties = [
        Property(name, _storable(values, len(first) == count), _length_type(values)) for name, values in fields.items()
    ]
    row_type = layout.type_of_row(properties, [values.shape[1] for values in fields.values() if values.ndim > 1], "<")
    vertex = Element("vertex", count, properties + (header.lists.properties if header.lists else []))
    with path.open("wb") as file:
        file.write(_header_text(header, vertex, first.labelling).encode("utf-8", "surrogateescape"))
        done = 0
        for chunk in chunks:
            table = np.empty(len(chunk), row_type)
            for prop, values in zip(properties, fields_of(chunk).values(), strict=True):
                table[prop.name] = values
                if (
                    values.dtype.kind in "iu"
                    and values.itemsize == 8
                    and (table[prop.name].astype(values.dtype) != values).any()
                ):
                    raise UserError(
                        f"{chunk.name}: PLY has no type for the large values of `{prop.name}`. Write a .laz file."
                    )
                if prop.length_type:
                    table[layout.length_of(prop)] = values.shape[1]
            file.write((_with_lists(table, header.lists, done) if header.lists else table).data)
            done += len(chunk)
        for _, body in header.others:
            file.write(body.tobytes())


def _header_text(header: PlyHeader, vertex: Element, labelling: Labelling | None) -> str:
    lines = ["ply", "format binary_little_endian 1.0", *header.comments]
    lines += [_LABELLING + json.dumps(labelling)] if labelling else []
    for element in (vertex, *(other for other, _ in header.others)):
        lines.append(f"element {element.name} {element.rows}")
        for name, code, length_type in element.properties:
            kind = f"list {TYPE_NAMES[length_type]} " if length_type else ""
            lines.append(f"property {kind}{TYPE_NAMES[code]} {name}")
    return "\n".join([*lines, "end_header\n"])


def _storable(values: np.ndarray, is_whole_file: bool) -> str:
    """PLY has no 64-bit integers. A double holds those that later chunks may bring."""
    if (code := values.dtype.str[1:]) in ("i8", "u8"):
        return "i4" if is_whole_file and (values.astype(np.int32) == values).all() else "f8"
    return {"b1": "u1", "f2": "f4"}.get(code, code)


def _length_type(values: np.ndarray) -> str | None:
    return None if values.ndim == 1 else "u1" if values.shape[1] < 256 else "u4"


def _without_lists(body: UInt8[np.ndarray, " bytes"], vertex: Element) -> tuple[np.ndarray, _Lists]:
    spans = layout.list_spans(body.tobytes(), 0, vertex)[0]
    in_list = _alternating(np.diff(np.r_[0, spans.ravel(), len(body)]))
    row_type = layout.type_of_row([prop for prop in vertex.properties if not prop.length_type], [], "<")
    starts = np.r_[0, np.diff(spans, axis=2).sum(axis=(1, 2)).cumsum()]
    return body[~in_list].view(row_type), _Lists([p for p in vertex.properties if p.length_type], body[in_list], starts)


def _with_lists(table: np.ndarray, lists: _Lists, first_row: int) -> UInt8[np.ndarray, " bytes"]:
    starts = lists.starts[first_row : first_row + len(table) + 1]
    in_list = _alternating(np.c_[np.full(len(table), table.itemsize), np.diff(starts)].ravel())
    body = np.empty(len(in_list), np.uint8)
    body[~in_list], body[in_list] = table.view(np.uint8), lists.data[starts[0] : starts[-1]]
    return body


def _alternating(lengths: Int[np.ndarray, " runs"]) -> Bool[np.ndarray, " total"]:
    """Runs of False and of True in turn."""
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
