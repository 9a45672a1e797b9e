"""A point cloud as its file holds it, and what its fields mean."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float64, Int32, Num, UInt8

from iaf_jax.errors import UserError

NO_LABEL = np.iinfo(np.int32).min  # The code of a point whose file gives it none.

_LABEL_FIELDS = ("label", "labels", "class", "classification", "semantic", "segment")
_COLOR_FIELDS = (("red", "green", "blue"), ("r", "g", "b"), ("diffuse_red", "diffuse_green", "diffuse_blue"))


@dataclass(frozen=True, eq=False)
class Cloud:
    fields: dict[str, np.ndarray]  # One row per point, under the file's names and in its types; x, y and z too.
    name: str = "the cloud"  # For messages.
    header: Any = None  # What else the file holds, such as faces, for its own format's writer.

    def __len__(self) -> int:
        return len(next(iter(self.fields.values())))

    @cached_property
    def xyz(self) -> Float64[np.ndarray, "n 3"]:
        return np.stack([self.fields[self.require(axis)] for axis in "xyz"], axis=1, dtype=np.float64)

    @cached_property
    def rgb(self) -> UInt8[np.ndarray, "n 3"] | None:
        for names in _COLOR_FIELDS:
            found = [field for name in names if (field := self.find(name))]
            if len(found) == 3:
                return as_rgb8(np.stack([self.fields[field] for field in found], axis=1))
        return None

    def find(self, *names: str) -> str | None:
        """The first of these that the cloud has, in any case and with or without CloudCompare's prefix."""
        known = {_plain(field): field for field in reversed(self.fields)}
        matches = (name if name in self.fields else known.get(_plain(name)) for name in names)
        return next(filter(None, matches), None)

    def require(self, name: str) -> str:
        if field := self.find(name):
            return field
        raise UserError(f"{self.name} has no field `{name}`. Its fields are: {', '.join(self.fields)}.")

    def labels(self, field: str | None = None) -> Int32[np.ndarray, " n"]:
        """The class codes in `field`, or in the field with a usual name for labels. NaN becomes `NO_LABEL`."""
        field = self.require(field) if field else self.find(*_LABEL_FIELDS)
        if field is None:
            raise UserError(
                f"{self.name} has no label field. Its fields are: {', '.join(self.fields)}. "
                'Name the right one as "label_field" in dataset.json.'
            )
        return as_codes(self.fields[field], f"{self.name}: field `{field}`")

    def with_fields(self, fields: dict[str, np.ndarray]) -> "Cloud":
        """Adds fields, or replaces those of the same name."""
        return replace(self, fields=self.fields | fields)


def _plain(name: str) -> str:
    return name.lower().removeprefix("scalar_")


def as_codes(values: Num[np.ndarray, " n"], origin: str) -> Int32[np.ndarray, " n"]:
    if values.ndim != 1:
        raise UserError(f"{origin} holds several numbers per point, so it cannot be the labels.")
    with np.errstate(invalid="ignore"):
        codes = values.astype(np.int32)
    missing = np.isnan(values)
    if (wrong := (codes != values) & ~missing).any():
        raise UserError(f"{origin} holds {values[wrong][0]}, but class codes are whole numbers of up to 32 bits.")
    codes[missing] = NO_LABEL
    return codes


def as_rgb8(color: Num[np.ndarray, "n 3"]) -> UInt8[np.ndarray, "n 3"]:
    """Brings 8-bit, 16-bit and 0-to-1 colour to 8 bits. The values decide, as files misstate their depth."""
    if color.dtype == np.uint8:
        return color
    is_float = color.dtype.kind == "f"
    color = np.nan_to_num(color, posinf=0, neginf=0) if is_float else color
    peak = color.max(initial=0)
    if peak > 256:
        color = color // 256  # Undoes both usual widenings, by 256 and by 257.
    elif is_float:
        color = np.rint(color * 255 if peak < 2 else color)  # Interpolation overshoots 1 a little.
    return color.clip(0, 255).astype(np.uint8)
