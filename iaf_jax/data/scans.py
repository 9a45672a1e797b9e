"""From a file's cloud to what a network reads: metres with z up, and the channels it has."""

from collections.abc import Iterable, Mapping

import numpy as np

from iaf_jax.data.scene import RawScene
from iaf_jax.errors import UserError
from iaf_jax.io import Cloud
from iaf_jax.io.channels import CHANNELS, REGION, channel, own_fields
from iaf_jax.io.cloud import as_rgb8
from iaf_jax.io.frame import to_metres, turn_upright


def to_raw_scene(
    cloud: Cloud, unit: str | None = None, up_axis: str | None = None, fields: Iterable[str] = ()
) -> RawScene:
    """Colour is left at the file's depth, which only the whole file can tell. See `with_rgb8`."""
    channels, up_axis = dict(cloud.channels), up_axis or "z"
    for name in fields:
        if (values := cloud.channel(name)) is None:
            raise UserError(
                f"{cloud.name} has no numeric field `{name}`, which `data.channels` names for the model to read. "
                f"Its fields are: {', '.join(cloud.fields)}."
            )
        channels[name] = values
    for name in channels:
        if channel(name).is_direction:
            channels[name] = turn_upright(channels[name], up_axis).astype(np.float32)
    return RawScene(to_metres(cloud, unit, up_axis), channels)


def checked_arrays(xyz: np.ndarray, channels: Mapping[str, np.ndarray | None], fields: Iterable[str]) -> RawScene:
    """A scan from a caller's arrays. `fields` may be given besides the built-in channels."""
    xyz = np.asarray(xyz)
    if xyz.ndim != 2 or xyz.shape[1] != 3:
        raise UserError(f"`xyz` must have the shape [n, 3], not {list(xyz.shape)}.")
    given = {name: np.asarray(values) for name, values in channels.items() if values is not None}
    known = dict.fromkeys((*CHANNELS, REGION, *fields))
    for name, values in given.items():
        if name not in known:
            raise UserError(f"There is no channel `{name}`. Choose from: {', '.join(known)}.")
        if values.shape != (shape := (len(xyz), *channel(name).shape)):
            raise UserError(f"`{name}` must have the shape {list(shape)}, not {list(values.shape)}.")
    return RawScene(xyz, given)


def with_rgb8(scan: RawScene, peak: float | None = None) -> RawScene:
    if "rgb" not in scan.channels:
        return scan
    return scan._replace(channels=scan.channels | {"rgb": as_rgb8(scan.channels["rgb"], peak)})


def informative_channels(scan: RawScene) -> tuple[str, ...]:
    """Leaves out what a format demands but the scanner did not fill in, such as LAS's all-black colour."""
    return tuple(name for name, values in scan.channels.items() if not channel(name).is_blank(values))


def require_channels(needed: tuple[str, ...], present: tuple[str, ...], origin: object) -> None:
    if missing := [name for name in needed if name not in present]:
        remedy = f"In Python, pass it to predict as {missing[0]}=VALUES. " * bool(own_fields(missing[:1]))
        raise UserError(
            f"{origin} has no `{missing[0]}` channel, which the model reads. {remedy}Use scans that have it, or a "
            "model trained without it (--config.data.channels)."
        )
