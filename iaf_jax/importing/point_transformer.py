"""Checkpoints of POSTECH-CVLab/point-transformer."""

import re

from iaf_jax.data.datasets.s3dis import NAMES
from iaf_jax.importing.translation import Port, Shape, Tensor, in_layer

# Each layer's linear map and BatchNorm, inside its block or transition.
_LAYERS = {
    "down": ("linear", "bn"),
    "down/norm": ("", "bn"),
    "in": ("linear1", "bn1"),
    "query": ("transformer2.linear_q", ""),
    "key": ("transformer2.linear_k", ""),
    "value": ("transformer2.linear_v", ""),
    "position1": ("transformer2.linear_p.0", "transformer2.linear_p.1"),
    "position2": ("transformer2.linear_p.3", ""),
    "relation": ("", "transformer2.linear_w.0"),
    "score1": ("transformer2.linear_w.2", "transformer2.linear_w.3"),
    "score2": ("transformer2.linear_w.5", ""),
    "attended": ("", "bn2"),
    "out": ("linear3", "bn3"),
    **dict.fromkeys(("join", "skip"), ("linear1.0", "linear1.1")),
    **dict.fromkeys(("mean", "coarse"), ("linear2.0", "linear2.1")),
}
_HEAD = {"head/hidden": ("cls.0", "cls.1"), "head/out": ("cls.3", "")}


def port() -> Port:
    return Port(_locate, {"crop.colors": "unit", "crop.grid": "corner"}, " ".join(NAMES))


def _locate(layer: str, name: str, shape: Shape) -> Tensor:
    if not (parts := re.fullmatch(r"(\w+\d)_(?:block(\d+)/)?(.+)", layer)):
        return in_layer(*_HEAD[layer], name, shape)
    level, block, part = parts.groups("0")  # A level's transition comes before its blocks.
    linear, norm = (f"{level}.{block}.{module}" for module in _LAYERS[part])
    return in_layer(linear, norm, name, shape)
