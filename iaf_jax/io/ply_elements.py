"""The layout of a PLY file: its header, and the rows of each element."""

import mmap
import re
from array import array
from collections.abc import Iterator
from io import BytesIO
from itertools import islice
from typing import BinaryIO, NamedTuple

import numpy as np
from jaxtyping import Int

_CLASSIC = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_CLASSIC |= {"float": "f4", "double": "f8"}
_TYPES = _CLASSIC | {np.dtype(code).name: code for code in (*_CLASSIC.values(), "i8", "u8")}
TYPE_NAMES = {code: name for name, code in reversed(_TYPES.items())}
_BYTE_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
_HEADER = re.compile(rb"(?:\xef\xbb\xbf)?ply[ \t]*\r?\n(.*?)^end_header[ \t]*\r?(?:\n|\Z)", re.DOTALL | re.MULTILINE)
_HEADER_LIMIT = 1 << 20


class Property(NamedTuple):
    name: str
    type: str
    length_type: str | None = None  # Set for a list.


class Element(NamedTuple):
    name: str
    rows: int
    properties: list[Property]


def read_header(file: BinaryIO) -> tuple[str, list[str], list[Element]]:
    found = _HEADER.match(file.read(_HEADER_LIMIT))
    if not found:
        raise ValueError("it does not begin with a header that runs from `ply` to `end_header`")
    file.seek(found.end())
    order, comments = None, []
    elements: list[Element] = []
    for line in (raw.decode("utf-8", "surrogateescape").strip() for raw in found[1].splitlines()):
        match line.split():
            case ["format", name, _] if name in _BYTE_ORDERS:
                order = _BYTE_ORDERS[name]
            case ["comment" | "obj_info", *_]:
                comments.append(line)
            case ["element", name, rows] if rows.isdecimal():
                elements.append(Element(name, int(rows), []))
            case ["property", "list", length, kind, name] if elements and length in _TYPES and kind in _TYPES:
                elements[-1].properties.append(Property(name, _TYPES[kind], _TYPES[length]))
            case ["property", kind, *words] if elements and kind in _TYPES and words:
                elements[-1].properties.append(Property(" ".join(words), _TYPES[kind]))
            case [_, *_]:
                raise ValueError(f"the header line {line[:80]!r} is not understood")
    if order is None:
        raise ValueError("its header states no format")
    return order, comments, elements


def points_of(elements: list[Element]) -> Element:
    """The one named `vertex`, or else the first with an x, or else the first."""
    if not elements:
        raise ValueError("it has no `vertex` element")
    return max(elements, key=lambda each: (each.name == "vertex", "x" in (p.name.lower() for p in each.properties)))


def length_of(prop: Property) -> str:
    return f"length of {prop.name}"


def type_of_row(properties: list[Property], lengths: list[int], order: str) -> np.dtype:
    """The type of a row whose lists have these lengths."""
    columns: list[tuple] = []
    remaining = iter(lengths)
    for prop in properties:
        if prop.length_type:
            columns += [
                (length_of(prop), order + prop.length_type),
                (prop.name, order + prop.type, (next(remaining),)),
            ]
        else:
            columns.append((prop.name, order + prop.type))
    return np.dtype(columns)


def _is_uniform(table: np.ndarray, element: Element) -> bool:
    return all((table[length_of(p)] == table[p.name].shape[1]).all() for p in element.properties if p.length_type)


def _no_rows(element: Element) -> np.ndarray:
    return np.empty(0, type_of_row(element.properties, [0] * len(element.properties), "<"))


def _cut_short(element: Element) -> ValueError:
    return ValueError(f"it ends before the {element.rows:,} `{element.name}` rows that its header promises")


def read_binary(file: BinaryIO, elements: list[Element], order: str) -> Iterator[np.ndarray]:
    data, offset = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), file.tell()

    def row_type_at(start: int, element: Element) -> np.dtype:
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
        return type_of_row(element.properties, lengths, order)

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
        if element is points_of(elements) and not any(p.length_type for p in element.properties):
            yield np.memmap(file, row_type, "r", offset, element.rows)
            offset = end
            continue
        if end <= len(data) and _is_uniform(table := rows_at(offset, row_type, element.rows), element):
            offset = end
            yield table
            continue
        if order == "<":  # Lists of several lengths.
            start, offset = offset, list_spans(data, offset, element)[1]
            yield np.frombuffer(data[start:offset], np.uint8)
            continue
        body = BytesIO()
        for _ in range(element.rows):
            offset += body.write(rows_at(offset, row_type_at(offset, element), 1).tobytes())
        yield np.frombuffer(body.getvalue(), np.uint8)


def read_ascii(file: BinaryIO, elements: list[Element]) -> Iterator[np.ndarray]:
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


def _list_lengths(row: bytes, element: Element) -> tuple[int, ...]:
    words, lengths = row.split(), list[int]()
    for position, prop in enumerate(element.properties):
        if prop.length_type:
            length = b"".join(words[position + sum(lengths) :][:1])
            if not length.isdigit() or int(length) > len(words):
                raise ValueError(f"the `{element.name}` row {row[:80]!r} has no valid list length")
            lengths.append(int(length))
    return tuple(lengths)


def _parse_rows(rows: list[bytes], element: Element, lengths: list[int]) -> np.ndarray:
    """Parses as doubles first, as some writers print whole numbers like 255.000000."""
    row_type = type_of_row(element.properties, lengths, "<")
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


def list_spans(data: bytes | mmap.mmap, start: int, element: Element) -> tuple[Int[np.ndarray, "rows lists 2"], int]:
    """Where each list of little-endian rows begins and ends, with its length, and where the last row ends."""
    sizes = [(int(p.length_type[1]) if p.length_type else 0, int(p.type[1])) for p in element.properties]
    edges = array("q")
    for _ in range(element.rows):
        for head, item in sizes:
            if head:
                edges.append(start)
                start += head + item * int.from_bytes(data[start : start + head], "little")
                edges.append(start)
            else:
                start += item
        if start > len(data):
            raise _cut_short(element)
    return np.frombuffer(edges, np.int64).reshape(element.rows, -1, 2), start
