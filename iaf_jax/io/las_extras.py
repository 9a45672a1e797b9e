"""The descriptors of a LAS file's extra fields, kept as the file has them."""

import struct
from collections.abc import Iterable, Mapping

import laspy
import numpy as np

from iaf_jax.io.cloud import unused_name

UNDESCRIBED = "ExtraBytes"  # laspy's name for bytes with no descriptor. They come last.
DESCRIPTOR = np.dtype(
    [
        *(("reserved", "<u2"), ("type", "u1"), ("options", "u1"), ("name", "S32"), ("unused", "<u4")),
        *((key, "V24") for key in ("no_data", "min", "max")),
        *(("scale", "<f8", 3), ("offset", "<f8", 3), ("description", "S32")),
    ]
)

_TYPES = "u1 i1 u2 i2 u4 i4 u8 i8 f4 f8".split()  # Numbered from 1. Then come their pairs, and their triples.
_HAS_NO_DATA, _HAS_RANGE, _HAS_SCALE, _HAS_OFFSET = 1, 2 | 4, 8, 16
_MOST_RAW_BYTES = 7  # Type 0 has its size in `options`, where laspy takes a larger one for flags.

Descriptors = dict[str, np.ndarray]  # By field name, each an array of no axis.


def read_descriptors(records: Iterable[bytes], point_format: int, room: int) -> Descriptors:
    """Each program may have added a record of its own, and may have repeated the fields before it."""
    found = [np.array(each) for data in records for each in np.frombuffer(data, DESCRIPTOR, len(data) // 192)]
    if sum(_dtype(each).itemsize for each in found) > room:
        found = list({each["name"].item(): each for each in found}.values())
    taken, descriptors = {*laspy.PointFormat(point_format).dimension_names, "x", "y", "z", UNDESCRIBED}, {}
    for descriptor in (piece for each in found for piece in _pieces(each)):
        if (room := room - _dtype(descriptor).itemsize) < 0:
            break
        stated = descriptor["name"].item().partition(b"\0")[0].decode("utf-8", "replace")
        if (name := unused_name(stated or "unnamed", taken)) != stated:
            name = unused_name(name.encode("ascii", "replace")[:28].decode(), taken)
            descriptor["name"] = name
        descriptors[name] = descriptor
        taken.add(name)
    return descriptors


def new_descriptor(name: str, dtype: np.dtype) -> np.ndarray:
    descriptor = np.zeros((), DESCRIPTOR)
    descriptor["name"] = name.encode()
    descriptor["type"] = 1 + _TYPES.index({"b1": "u1", "f2": "f4"}.get(dtype.str[1:], dtype.str[1:]))
    return descriptor


def point_format_with(number: int, descriptors: Descriptors, undescribed: int) -> laspy.PointFormat:
    point_format = laspy.PointFormat(number)
    for name, descriptor in descriptors.items():
        dtype, options = _dtype(descriptor), descriptor["options"] if descriptor["type"] else 0
        scales = offsets = None
        if options & (_HAS_SCALE | _HAS_OFFSET):
            count = dtype.itemsize // dtype.base.itemsize
            scales = descriptor["scale"][:count] if options & _HAS_SCALE else np.ones(count)
            offsets = descriptor["offset"][:count] if options & _HAS_OFFSET else np.zeros(count)
        point_format.add_extra_dimension(laspy.ExtraBytesParams(name, dtype, scales=scales, offsets=offsets))
    if undescribed:
        point_format.add_extra_dimension(laspy.ExtraBytesParams(UNDESCRIBED, _array_of("u1", undescribed)))
    return point_format


class Ranges:
    """Follows the points that are written, so that the least and greatest values in the descriptors are true."""

    def __init__(self, descriptors: Descriptors) -> None:
        self._descriptors, self._ends = descriptors, dict[str, np.ndarray]()

    def add(self, points: Mapping[str, np.ndarray]) -> None:
        for name, descriptor in self._descriptors.items():
            if 0 < descriptor["type"] <= len(_TYPES) and descriptor["options"] & _HAS_RANGE:
                wide = f"<{_dtype(descriptor).kind}8"
                values = np.r_[self._ends.get(name, np.zeros(0, wide)), points[name].astype(wide)]
                no_data = np.frombuffer(descriptor["no_data"].tobytes(), wide, 1).astype(_dtype(descriptor))
                values = values[~np.isnan(values) & ((values != no_data) | (not descriptor["options"] & _HAS_NO_DATA))]
                if len(values):
                    self._ends[name] = np.array([values.min(), values.max()], wide)

    def as_bytes(self) -> bytes:
        descriptors = {name: descriptor.copy() for name, descriptor in self._descriptors.items()}
        for name, (low, high) in self._ends.items():
            descriptors[name]["min"], descriptors[name]["max"] = (struct.pack("24s", x.tobytes()) for x in (low, high))
        return b"".join(descriptor.tobytes() for descriptor in descriptors.values())


def _dtype(descriptor: np.ndarray) -> np.dtype:
    if not descriptor["type"]:
        return _array_of("u1", int(descriptor["options"]))
    count, number = divmod(int(descriptor["type"]) - 1, len(_TYPES))
    return _array_of(_TYPES[number], count + 1)


def _array_of(code: str, count: int) -> np.dtype:
    return np.dtype(code if count == 1 else (code, (count,)))


def _pieces(descriptor: np.ndarray) -> list[np.ndarray]:
    if descriptor["type"]:
        return [descriptor]
    size, pieces = int(descriptor["options"]), []
    for start in range(0, size, _MOST_RAW_BYTES):
        pieces.append(descriptor.copy())
        pieces[-1]["options"] = min(_MOST_RAW_BYTES, size - start)
    return pieces
