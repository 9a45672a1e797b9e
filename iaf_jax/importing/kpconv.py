"""Checkpoints of HuguesTHOMAS/KPConv-PyTorch."""

import re
from functools import partial

import numpy as np

from iaf_jax.importing.files import Checkpoint
from iaf_jax.importing.translation import Port, Shape, Tensor, in_layer
from iaf_jax.models.kpconv.convolution import RADIUS
from iaf_jax.models.kpconv.recipes import KPConvOptions

_ORDER = "ceiling floor wall beam column window door chair table bookcase sofa board clutter"
_INPUTS = {"lead": ("one",), "extras": ("z",), "colors": "unit", "grid": "scan", "average": True}
_UNARIES = {"in": "unary1", "out": "unary2", "shortcut": "unary_shortcut"}
_HEAD = {"head_hidden": "head_mlp", "head_out": "head_softmax"}
_KERNEL_REACH = 0.66 * RADIUS  # The kernel points' mean distance from the centre, in units of the grid.


def port(options: KPConvOptions, checkpoint: Checkpoint) -> Port:
    settings = {f"crop.{key}": value for key, value in _INPUTS.items()}
    grid = dict.fromkeys(("crop.voxel", "model.voxel"), _grid(checkpoint) or options.voxel)
    return Port(partial(_locate, options), settings | grid, _ORDER)


def _grid(checkpoint: Checkpoint) -> float | None:
    """The first level's, from its kernel points, which are stored in metres and with about 0.4% of noise."""
    kernels = [checkpoint.tensors.get(f"encoder_blocks.{block}.KPConv.kernel_points") for block in range(3)]
    grids = [np.linalg.norm(x[1:], axis=1).mean() / _KERNEL_REACH for x in kernels if x is not None and x.ndim == 2]
    return float(f"{np.mean(grids):.2g}") if grids and np.ptp(grids) < 0.05 * np.mean(grids) else None


def _locate(options: KPConvOptions, layer: str, name: str, shape: Shape) -> Tensor:
    if layer in _HEAD:  # The head has no BatchNorm, but keeps its bias in the place of one.
        return in_layer(f"{_HEAD[layer]}.{'mlp' if name == 'weight' else 'batch_norm'}", "", name, shape)
    if level := re.fullmatch(r"dec(\d+)_unary", layer):  # Each follows an upsampling, which counts as a block.
        return _in_unary(f"decoder_blocks.{2 * (len(options.widths) - int(level[1])) - 1}", name, shape)
    blocks = ["stem"]
    for number, count in enumerate(options.blocks, 1):
        blocks += [*(f"enc{number}_block{block}" for block in range(1, count + 1)), f"enc{number}_strided"]
    block, part = layer.replace("stem_", "stem/").split("/", 1)
    module = f"encoder_blocks.{blocks.index(block)}"
    if part in _UNARIES:
        return _in_unary(f"{module}.{_UNARIES[part]}", name, shape)
    if part == "conv_norm":
        return in_layer("", f"{module}.batch_norm{'_conv' * (block != 'stem')}.batch_norm", name, shape)
    module += ".KPConv.offset_conv" if part == "conv/shift" else ".KPConv"
    if name == "weight":
        return Tensor(f"{module}.weights", (options.kernel_points, shape[0] // options.kernel_points, shape[1]))
    return Tensor(f"{module}.{name.replace('shift', 'offset')}", shape)


def _in_unary(module: str, name: str, shape: Shape) -> Tensor:
    return in_layer(f"{module}.mlp", f"{module}.batch_norm.batch_norm", name, shape)
