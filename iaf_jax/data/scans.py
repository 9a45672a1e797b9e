"""From a file's cloud to what a network reads: metres with z up, and the channels it has."""

import numpy as np

from iaf_jax.data.scene import RawScene
from iaf_jax.io import Cloud
from iaf_jax.io.cloud import as_rgb8
from iaf_jax.io.frame import to_metres, turn_upright


def to_scan(cloud: Cloud, unit: str | None = None, up_axis: str | None = None) -> RawScene:
    """Colour is left at the file's depth, which only the whole file can tell. See `with_rgb8`."""
    channels, up_axis = dict(cloud.channels), up_axis or "z"
    if "normals" in channels:
        channels["normals"] = turn_upright(channels["normals"], up_axis).astype(np.float32)
    return RawScene(to_metres(cloud, unit, up_axis), channels)


def with_rgb8(scan: RawScene, peak: float | None = None) -> RawScene:
    if "rgb" not in scan.channels:
        return scan
    return scan._replace(channels=scan.channels | {"rgb": as_rgb8(scan.channels["rgb"], peak)})


def informative_channels(scan: RawScene) -> tuple[str, ...]:
    """Leaves out what a format demands but the scanner did not fill in, such as LAS's all-black colour."""
    blank = {
        name for name, values in scan.channels.items() if not np.nan_to_num(values[:: len(values) // 100_000 + 1]).any()
    }
    if "returns" in scan.channels and scan.channels["returns"].max(initial=0) <= 1:
        blank.add("returns")
    return tuple(name for name in scan.channels if name not in blank or name == "region")
