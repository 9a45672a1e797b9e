"""Class colours: those in which each benchmark is usually shown, if the names are its own."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from matplotlib import colormaps
from matplotlib.colors import to_rgb

from iaf_jax.data.datasets import s3dis, scannet
from iaf_jax.io.conventions import Asprs

_S3DIS = "00ff00 0000ff 00ffff ffff00 ff00ff 6464ff c8c864 aa78c8 ff0000 c86464 0ac864 c8c8c8 323232"
_SCANNET = (
    "aec7e8 98df8a 1f77b4 ffbb78 bcbd22 8c564b ff9896 d62728 c5b0d5 9467bd "
    "c49c94 17becf f7b6d2 dbdb8d ff7f0e 9edae5 2ca02c 708090 e377c2 5254a3"
)
_AERIAL = "aaaaaa aa7733 b5e08a 4cb140 1a6b24 e03c31 5b2c83 3a7bd5 f2c40f 17becf e377c2"
_AERIAL_NAMES = tuple(each.title for each in Asprs)
_ALIASES = {str(each.value): each.title for each in Asprs} | {"other": "unclassified", "vegetation": "high vegetation"}
_USUAL = ((s3dis.NAMES, _S3DIS), (scannet.CLASSES.names, _SCANNET), (_AERIAL_NAMES, _AERIAL))


def class_colors(names: Sequence[str]) -> Float[np.ndarray, "classes 3"]:
    """From 0 to 1."""
    names = [_ALIASES.get(plain := name.lower().replace("_", " "), plain) for name in names]
    for known, colors in _USUAL:
        if set(names) <= set(known) and len(set(names)) == len(names):
            return np.array([to_rgb(f"#{colors.split()[known.index(name)]}") for name in names])
    if len(names) > 20:
        return colormaps["turbo"](np.linspace(0, 1, len(names)))[:, :3]
    return colormaps["tab10" if len(names) <= 10 else "tab20"](np.arange(len(names)))[:, :3]
