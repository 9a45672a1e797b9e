"""A point cloud as its file holds it, and what its fields mean."""

import re
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float64, Int32, Num, UInt8

from iaf_jax.errors import UserError
from iaf_jax.io.channels import CHANNELS, REGION, channel

NO_LABEL = np.iinfo(np.int32).min  # The code of a point whose file gives it none.

_HARMONIC = 0.5 / np.pi**0.5  # The spherical harmonic of degree 0.
_LABEL_FIELDS = (
    "label",
    "labels",
    "class",
    "classification",
    "semantic",
    "semantic_label",
    "sem_class",
    "class_id",
    "segment",
)


class Frame(NamedTuple):
    """What a file says of its coordinates."""

    metres: tuple[float, float] | None = None  # In one unit across, and in one unit up.
    angular: bool = False  # x and y are degrees, or the axes are the Earth's own.
    crs: str | None = None  # As WKT.


class Labelling(NamedTuple):
    """What `predict` has added to a cloud. LAS and PLY files keep it."""

    field: str
    names: dict[int, str]  # By code.


@dataclass(frozen=True, eq=False)
class Cloud:
    fields: Mapping[str, np.ndarray]  # One row per point, under the file's names and in its types; x, y and z too.
    name: str = "the cloud"  # For messages.
    header: Any = None  # What else the file holds, such as faces, for its own format's writer.
    frame: Frame = Frame()  # noqa: RUF009
    total: int | None = None  # The points in the whole file, if this is one chunk of it.
    labelling: Labelling | None = None

    def __len__(self) -> int:
        return len(next(iter(self.fields.values())))

    @cached_property
    def xyz(self) -> Float64[np.ndarray, "n 3"]:
        return np.stack([self.fields[self.require(axis)] for axis in "xyz"], axis=1, dtype=np.float64)

    @cached_property
    def rgb(self) -> UInt8[np.ndarray, "n 3"] | None:
        color = self.channel("rgb")
        return None if color is None else as_rgb8(color)

    def channel(self, name: str) -> Num[np.ndarray, "n *width"] | None:
        """A built-in channel or any numeric field, in the file's own scale."""
        for names in channel(name).fields:
            found = [self.fields[field] for part in names if (field := self.find(part))]
            if len(found) == len(names) and all(values.ndim == 1 and values.dtype.kind in "biuf" for values in found):
                return found[0] if len(found) == 1 else np.stack(found, axis=1)
        if name == "rgb" and all(parts := [self.find(f"f_dc_{axis}") for axis in range(3)]):  # A Gaussian splat's.
            return (0.5 + _HARMONIC * np.stack([self.fields[str(part)] for part in parts], axis=1)).clip(0, 1)
        if name == "rgb" and (field := self.find("rgb", "rgba")) and self.fields[field].dtype.itemsize == 4:
            packed = np.ascontiguousarray(self.fields[field]).view(np.uint8).reshape(len(self), -1)
            return packed[:, 2::-1].copy() if packed.shape[1] == 4 else None  # PCL's: blue in the lowest byte.
        return None

    @cached_property
    def channels(self) -> dict[str, np.ndarray]:
        return {name: values for name in (*CHANNELS, REGION) if (values := self.channel(name)) is not None}

    def find(self, *names: str) -> str | None:
        """The first of these that the cloud has, in any spelling and with or without CloudCompare's prefix."""
        own = list(self.fields)
        known = {_plain(field): field for field in reversed(own)}
        return next(filter(None, (name if name in own else known.get(_plain(name)) for name in names)), None)

    def require(self, name: str) -> str:
        if field := self.find(name):
            return field
        raise UserError(f"{self.name} has no field `{name}`. Its fields are: {', '.join(self.fields)}.")

    def label_field(self, name: str | None = None) -> str:
        """The named field, or else the one with a usual name for labels."""
        field = self.require(name) if name else self.find(*_LABEL_FIELDS)
        if field is None:
            raise UserError(
                f"{self.name} has no label field. Its fields are: {', '.join(self.fields)}. "
                'Name the right one as "label_field" in dataset.json, or name a text file\'s columns with --columns.'
            )
        return field

    def label_rivals(self, own: str) -> list[str]:
        """The other fields with a usual name for labels, unless they are constant or say the same."""
        others = dict.fromkeys(field for name in _LABEL_FIELDS if (field := self.find(name)))
        return [
            field
            for field in others
            if (values := self.fields[field]).dtype.kind in "iuf"
            and (values != values[:1]).any()
            and not np.array_equal(values, self.fields[own], equal_nan=True)
        ]

    def labels(self, field: str | None = None) -> Int32[np.ndarray, " n"]:
        """The class codes in `label_field`. NaN, and LAS's withheld points, become `NO_LABEL`."""
        field = self.label_field(field)
        codes = as_codes(self.fields[field], f"{self.name}: field `{field}`")
        if withheld := self.find("withheld"):
            codes[self.fields[withheld] != 0] = NO_LABEL
        return codes

    def with_fields(self, fields: dict[str, np.ndarray]) -> "Cloud":
        """Adds fields, or replaces those of the same name. To change the number of points, replace them all."""
        if (counts := {len(values) for values in fields.values()}) <= {len(self)}:
            return replace(self, fields=ChainMap(fields, self.fields))  # type: ignore[arg-type]
        if len(counts) > 1 or set(self.fields) - set(fields):
            raise UserError(f"{self.name} has {len(self):,} points, and each field needs a value for every one.")
        return replace(self, fields=fields).detached()

    def detached(self) -> "Cloud":
        """Without what is true only of its file's own points, such as their count and faces."""
        return replace(self, fields=dict(self.fields), header=None, total=None)

    def numeric_fields(self, format_name: str) -> dict[str, np.ndarray]:
        for name, values in self.fields.items():
            if values.dtype.kind not in "biuf":
                raise UserError(f"{self.name}: `{name}` is text, which {format_name} cannot hold. Write a .csv file.")
        return dict(self.fields)


def checked_lengths(cloud: Cloud) -> Cloud:
    """For a cloud that was put together from several files."""
    for name, values in cloud.fields.items():
        if len(values) != len(cloud):
            raise UserError(f"{cloud.name} has {len(cloud):,} points, but its `{name}` file has {len(values):,} rows.")
    return cloud


def concatenate(chunks: Iterable[Cloud]) -> Cloud:
    first, *rest = chunks
    if not rest:
        return first
    fields = {name: np.concatenate([chunk.fields[name] for chunk in (first, *rest)]) for name in first.fields}
    return replace(first, fields=fields, header=None, total=None)


def single_columns(fields: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Spreads each field of several numbers per point over as many fields."""
    spread: dict[str, np.ndarray] = {}
    for name, values in fields.items():
        spread |= {name: values} if values.ndim == 1 else {f"{name}_{n}": part for n, part in enumerate(values.T)}
    return spread


def unused_name(name: str, taken: Collection[str]) -> str:
    return next(each for each in chain([name], (f"{name}_{n}" for n in count(2))) if each not in taken)


def renamed(fields: Mapping[str, np.ndarray], forbidden: str) -> dict[str, np.ndarray]:
    """For a format whose names cannot have this pattern. No two fields end up with one name."""
    safe: dict[str, np.ndarray] = {}
    for name, values in fields.items():
        plain = re.sub(forbidden, "_", name) or "_"
        safe[name if plain == name else unused_name(plain, {*fields, *safe})] = values
    return safe


def as_table(fields: Mapping[str, np.ndarray]) -> np.ndarray:
    """One little-endian record per point."""
    layout = [(name, values.dtype.newbyteorder("<"), values.shape[1:]) for name, values in fields.items()]
    table = np.empty(len(next(iter(fields.values()))), layout)
    for name, values in fields.items():
        table[name] = values
    return table


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower().removeprefix("scalar_")))


def as_codes(values: Num[np.ndarray, " n"], origin: str) -> Int32[np.ndarray, " n"]:
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise UserError(f"{origin} does not hold one number per point, so it cannot be the labels. Use class codes.")
    with np.errstate(invalid="ignore"):
        codes = values.astype(np.int32)
    missing = np.isnan(values)
    if (wrong := (codes != values) & ~missing).any():
        raise UserError(f"{origin} holds {values[wrong][0]}, but class codes are whole numbers of up to 32 bits.")
    codes[missing] = NO_LABEL
    return codes


def color_peak(color: Num[np.ndarray, "n 3"]) -> float:
    return float(np.max(color, initial=0, where=np.isfinite(color)))


def as_rgb8(color: Num[np.ndarray, "n 3"], peak: float | None = None) -> UInt8[np.ndarray, "n 3"]:
    """Brings 8-bit, 16-bit and 0-to-1 colour to 8 bits. The largest value decides, as files misstate their depth.

    For part of a file, `peak` is the largest value in the whole file.
    """
    if color.dtype == np.uint8:
        return color
    is_float, peak = color.dtype.kind == "f", color_peak(color) if peak is None else peak
    color = np.nan_to_num(color, posinf=0, neginf=0) if is_float else color
    if peak > 256:
        color = color // 256  # Undoes both usual widenings, by 256 and by 257.
    elif is_float:
        color = np.rint(color * 255 if peak < 2 else color)  # Interpolation overshoots 1 a little.
    return color.clip(0, 255).astype(np.uint8)
