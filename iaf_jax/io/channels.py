"""The one table of channels: what a network can read of a point besides its position."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import msgspec
import numpy as np
from jaxtyping import Float, Num

REGION = "region"  # It is read like a channel, but numbers the points' regions and is no feature.

_KNOTS = 33


def _all_zero(values: np.ndarray) -> bool:
    return not np.nan_to_num(values[:: len(values) // 100_000 + 1]).any()


class Channel(NamedTuple):
    fields: tuple[tuple[str, ...], ...]  # Each of the sets of names that files give its fields.
    width: int  # In features.
    encode: Callable[[np.ndarray], Float[np.ndarray, "n width"]]  # One crop's values, to about 0 to 1.
    is_blank: Callable[[np.ndarray], bool] = _all_zero  # A format may demand a field that the scanner did not fill.
    is_direction: bool = False  # It turns with the scan.

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one point's values."""
        return () if (count := len(self.fields[0])) == 1 else (count,)


def contrast(values: Num[np.ndarray, " n"], usual: Float[np.ndarray, " m"] | None = None) -> Float[np.ndarray, "n 1"]:
    """Scanners share no scale of intensity, so only the contrast within the crop is kept, or against the `usual`."""
    values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    usual = values if usual is None else usual
    return ((values - usual.mean()) / max(usual.std(), 1e-30)).clip(-3, 3)[:, None] / 4 + 0.5


def _pulse(values: Num[np.ndarray, "n 2"]) -> Float[np.ndarray, "n 2"]:
    """Whether the pulse went on, and how often it split."""
    number, count = values.T.astype(np.float32)
    return np.stack([number < count, (count.clip(1, 5) - 1) / 4], axis=1)


def _tilt(normals: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, "n 1"]:
    """A normal's sign is arbitrary and its heading turns with the crop, but its tilt is neither."""
    return np.abs(normals[:, 2:])


_COLORS = (("red", "green", "blue"), ("r", "g", "b"), ("diffuse_red", "diffuse_green", "diffuse_blue"))
CHANNELS = {
    "rgb": Channel((*_COLORS, ("rf", "gf", "bf")), 3, lambda rgb: rgb / np.float32(255)),
    "intensity": Channel((("intensity",), ("reflectance",), ("remission",), ("i",)), 1, contrast),
    "returns": Channel((("return_number", "number_of_returns"),), 2, _pulse, lambda x: x.max(initial=0) <= 1),
    "normals": Channel((("nx", "ny", "nz"), ("normal_x", "normal_y", "normal_z")), 1, _tilt, is_direction=True),
}


class FieldScale(msgspec.Struct, frozen=True):
    """The rising curve that takes a field of the user's to 0 to 1. Every scan gets the same one."""

    values: tuple[float, ...] = (0.0, 1.0)
    levels: tuple[float, ...] = (0.0, 1.0)

    @staticmethod
    def of(sample: Num[np.ndarray, " n"]) -> "FieldScale":
        """Half rank, which no outlier or no-data value can squash, and half linear, which keeps gaps wide."""
        finite = sample[np.isfinite(sample)].astype(np.float64)
        values = np.unique(np.quantile(finite, np.linspace(0, 1, _KNOTS), method="nearest") if len(finite) else [0.0])
        body = values[1:-1] if len(values) > _KNOTS // 2 else values
        levels = (np.linspace(0, 1, len(values)) + np.interp(values, body[[0, -1]], [0, 1])) / 2
        return FieldScale(tuple(values.tolist()), tuple(levels.tolist()))

    def __call__(self, values: Num[np.ndarray, " n"]) -> Float[np.ndarray, "n 1"]:
        return np.interp(values, self.values, self.levels)[:, None]


def channel(name: str, scales: Mapping[str, FieldScale] | None = None) -> Channel:
    """A built-in channel, or else the field of that name."""
    return CHANNELS.get(name) or Channel(((name,),), 1, (scales or {}).get(name, FieldScale()), lambda _: False)


def own_fields(names: Iterable[str]) -> tuple[str, ...]:
    """Those that name a field of the user's."""
    return tuple(name for name in names if name not in (*CHANNELS, REGION))


def indispensable(names: Iterable[str], drops_channels: bool) -> tuple[str, ...]:
    """Training drops only built-in channels. A field is named because the classes depend on it."""
    return tuple(name for name in names if not (drops_channels and name in CHANNELS))
