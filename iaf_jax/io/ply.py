"""PLY: ASCII and both byte orders in, binary little-endian out. Faces, other elements and comments are kept."""

import mmap
import re
from collections.abc import Iterable, Iterator
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from iaf_jax.errors import UserError
from iaf_jax.io.cloud import Cloud, single_columns

_CLASSIC = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_CLASSIC |= {"float": "f4", "double": "f8"}
_TYPES = _CLASSIC | {np.dtype(code).name: code for code in (*_CLASSIC.values(), "i8", "u8")}
_TYPE_NAMES = {code: name for name, code in reversed(_TYPES.items())}
_BYTE_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
_HEADER = re.compile(rb"(?:\xef\xbb\xbf)?ply[ \t]*\r?\n(.*?)^end_header[ \t]*\r?(?:\n|\Z)", re.DOTALL | re.MULTILINE)
_HEADER_LIMIT = 1 << 20


class _Property(NamedTuple):
    name: str
    type: str
    length_type: str | None = None  # Set for a list.


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[_Property]


class PlyHeader(NamedTuple):
    comments: list[str]
    others: list[tuple[_Element, np.ndarray]]  # The elements besides the vertices, with their little-endian rows.


def read_chunks(path: Path, size: int | None) -> Iterator[Cloud]:
    try:
        with path.open("rb") as file:
            order, comments, elements = _read_header(file)
            bodies = _read_binary(file, elements, order) if order else _read_ascii(file, elements)
            parts = list(zip(elements, bodies, strict=True))
        vertex, table = next((part for part in parts if part[0].name == "vertex"), (None, None))
        if vertex is None or table is None:
            raise ValueError("it has no `vertex` element")
        if table.dtype.names is None:
            raise ValueError("its vertices hold lists of varying length")
    except (ValueError, OverflowError) as error:
        raise UserError(f"{path} is not a readable PLY file: {error}. Copy or export it again.") from None
    header = PlyHeader(comments, [part for part in parts if part[0] is not vertex])
    for start in range(0, max(len(table), 1), size := size or max(len(table), 1)):
        rows = table[start : start + size]
        if isinstance(table, np.memmap):  # Read, not mapped, so that finished chunks leave memory.
            rows = np.fromfile(path, table.dtype, len(rows), offset=table.offset + start * table.itemsize)
        rows = rows.astype(rows.dtype.newbyteorder("<"), copy=False)
        cloud = Cloud({prop.name: rows[prop.name] for prop in vertex.properties}, str(path), header, total=len(table))
        for axis in "xyz":
            cloud.require(axis)
        yield cloud


def write_chunks(path: Path, first: Cloud, chunks: Iterable[Cloud]) -> None:
    crs = [f"comment crs {' '.join(first.frame.crs.split())}"] if first.frame.crs else []
    header = first.header if isinstance(first.header, PlyHeader) else PlyHeader(crs, [])

    def fields_of(cloud: Cloud) -> dict[str, np.ndarray]:
        fields = cloud.numeric_fields("PLY")
        return fields if cloud.header is header else single_columns(fields)

    properties = [
        _Property("_".join(name.split()), _storable(values), "u1" if values.ndim > 1 else None)
        for name, values in fields_of(first).items()
    ]
    row_type = _row_type(properties, [values.shape[1] for values in fields_of(first).values() if values.ndim > 1], "<")
    lines = ["ply", "format binary_little_endian 1.0", *header.comments]
    for element in (_Element("vertex", first.total or len(first), properties), *(other for other, _ in header.others)):
        lines.append(f"element {element.name} {element.rows}")
        for name, code, length_type in element.properties:
            kind = f"list {_TYPE_NAMES[length_type]} " if length_type else ""
            lines.append(f"property {kind}{_TYPE_NAMES[code]} {name}")
    with path.open("wb") as file:
        file.write("\n".join([*lines, "end_header\n"]).encode("utf-8", "surrogateescape"))
        for chunk in chunks:
            table = np.empty(len(chunk), row_type)
            for prop, values in zip(properties, fields_of(chunk).values(), strict=True):
                table[prop.name] = values
                if prop.length_type:
                    table[_length_of(prop)] = values.shape[1]
            table.tofile(file)
        for _, body in header.others:
            body.tofile(file)


def _storable(values: np.ndarray) -> str:
    return {"b1": "u1", "f2": "f4"}.get(values.dtype.str[1:], values.dtype.str[1:])


def _read_header(file: BinaryIO) -> tuple[str, list[str], list[_Element]]:
    found = _HEADER.match(file.read(_HEADER_LIMIT))
    if not found:
        raise ValueError("it does not begin with a header that runs from `ply` to `end_header`")
    file.seek(found.end())
    order, comments = None, []
    elements: list[_Element] = []
    for line in (raw.decode("utf-8", "surrogateescape").strip() for raw in found[1].splitlines()):
        match line.split():
            case ["format", name, _] if name in _BYTE_ORDERS:
                order = _BYTE_ORDERS[name]
            case ["comment" | "obj_info", *_]:
                comments.append(line)
            case ["element", name, rows] if rows.isdecimal():
                elements.append(_Element(name, int(rows), []))
            case ["property", "list", length, kind, name] if elements and length in _TYPES and kind in _TYPES:
                elements[-1].properties.append(_Property(name, _TYPES[kind], _TYPES[length]))
            case ["property", kind, *words] if elements and kind in _TYPES and words:
                elements[-1].properties.append(_Property(" ".join(words), _TYPES[kind]))
            case [_, *_]:
                raise ValueError(f"the header line {line[:80]!r} is not understood")
    if order is None:
        raise ValueError("its header states no format")
    return order, comments, elements


def _length_of(prop: _Property) -> str:
    return f"length of {prop.name}"


def _row_type(properties: list[_Property], lengths: list[int], order: str) -> np.dtype:
    """The type of a row whose lists have these lengths."""
    columns: list[tuple] = []
    remaining = iter(lengths)
    for prop in properties:
        if prop.length_type:
            columns += [
                (_length_of(prop), order + prop.length_type),
                (prop.name, order + prop.type, (next(remaining),)),
            ]
        else:
            columns.append((prop.name, order + prop.type))
    return np.dtype(columns)


def _is_uniform(table: np.ndarray, element: _Element) -> bool:
    return all((table[_length_of(p)] == table[p.name].shape[1]).all() for p in element.properties if p.length_type)


def _no_rows(element: _Element) -> np.ndarray:
    return np.empty(0, _row_type(element.properties, [0] * len(element.properties), "<"))


def _cut_short(element: _Element) -> ValueError:
    return ValueError(f"it ends before the {element.rows:,} `{element.name}` rows that its header promises")


def _read_binary(file: BinaryIO, elements: list[_Element], order: str) -> Iterator[np.ndarray]:
    data, offset = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), file.tell()

    def row_type_at(start: int, element: _Element) -> np.dtype:
        lengths = []
        for prop in element.properties:
            length = 1
            if prop.length_type:
                size = int(prop.length_type[1])
                length = int.from_bytes(data[start : start + size], "little" if order == "<" else "big")
                start += size
                lengths.append(length)
            start += length * int(prop.type[1])
        if start > len(data):
            raise _cut_short(element)
        return _row_type(element.properties, lengths, order)

    def rows_at(start: int, row_type: np.dtype, rows: int) -> np.ndarray:
        return np.frombuffer(data, row_type, rows, start).astype(row_type.newbyteorder("<"))

    for element in elements:
        if not (element.rows and element.properties):
            yield _no_rows(element)
            continue
        if offset + element.rows * sum(int((p.length_type or p.type)[1]) for p in element.properties) > len(data):
            raise _cut_short(element)
        row_type = row_type_at(offset, element)
        end = offset + element.rows * row_type.itemsize
        if element.name == "vertex" and not any(p.length_type for p in element.properties):
            yield np.memmap(file, row_type, "r", offset, element.rows)
            offset = end
            continue
        if end <= len(data) and _is_uniform(table := rows_at(offset, row_type, element.rows), element):
            offset = end
            yield table
            continue
        body = BytesIO()  # Polygons of several sizes: row by row.
        for _ in range(element.rows):
            offset += body.write(rows_at(offset, row_type_at(offset, element), 1).tobytes())
        yield np.frombuffer(body.getvalue(), np.uint8)


def _read_ascii(file: BinaryIO, elements: list[_Element]) -> Iterator[np.ndarray]:
    lines = filter(bytes.strip, file)
    for element in elements:
        rows = list(islice(lines, element.rows if element.properties else 0))
        if element.properties and len(rows) < element.rows:
            raise _cut_short(element)
        if not rows:
            yield _no_rows(element)
        elif not any(p.length_type for p in element.properties):
            yield _parse_rows(rows, element, [])
        elif len(shapes := set(lengths := [_list_lengths(row, element) for row in rows])) == 1:
            yield _parse_rows(rows, element, list(shapes.pop()))
        else:
            parsed = (_parse_rows([row], element, list(shape)) for row, shape in zip(rows, lengths, strict=True))
            yield np.frombuffer(b"".join(row.tobytes() for row in parsed), np.uint8)
    if next(lines, None):
        raise ValueError("it has more rows than its header states")


def _list_lengths(row: bytes, element: _Element) -> tuple[int, ...]:
    words, lengths = row.split(), list[int]()
    for position, prop in enumerate(element.properties):
        if prop.length_type:
            length = b"".join(words[position + sum(lengths) :][:1])
            if not length.isdigit() or int(length) > len(words):
                raise ValueError(f"the `{element.name}` row {row[:80]!r} has no valid list length")
            lengths.append(int(length))
    return tuple(lengths)


def _parse_rows(rows: list[bytes], element: _Element, lengths: list[int]) -> np.ndarray:
    """Parses as doubles first, as some writers print whole numbers like 255.000000."""
    row_type = _row_type(element.properties, lengths, "<")
    names = row_type.names or ()
    wide = [(name, "f8" if row_type[name].base.str[1:] not in ("i8", "u8") else row_type[name].base) for name in names]
    try:
        parsed = np.loadtxt(rows, [(*column, row_type[column[0]].shape) for column in wide], comments=None, ndmin=1)
    except ValueError as error:
        raise ValueError(f"among its `{element.name}` rows, {str(error).split('; use')[0].rstrip('.')}") from None
    with np.errstate(invalid="ignore", over="ignore"):
        table = parsed.astype(row_type)
    for name in names:
        if row_type[name].base.kind != "f" and (wrong := table[name] != parsed[name]).any():
            raise ValueError(f"`{name}` is declared as {row_type[name].base} but holds {parsed[name][wrong][0]}")
    return table
