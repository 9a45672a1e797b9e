"""Checkpoints of NVIDIA/MinkowskiEngine's examples ("me") and of chrischoy/SpatioTemporalSegmentation ("sts").

Their keys are the same, but they number the taps of a block's kernel differently.
"""

import logging
import re
from functools import partial

import numpy as np
from jaxtyping import Int

from iaf_jax.importing.files import Checkpoint
from iaf_jax.importing.translation import Port, Shape, Tensor, in_layer
from iaf_jax.models.minkunet.recipes import MinkUNetOptions

log = logging.getLogger(__name__)

_ORDER = "clutter beam board bookcase ceiling chair column door floor sofa table wall window"
_X, _Y, _Z = np.indices((3, 3, 3)).reshape(3, -1) - 1
_RINGS = 3 * (np.abs(_X) + np.abs(_Y)) + _Z + 1  # Taps that a quarter turn about z takes to each other.
_UNEXPLAINED = 0.25  # Of the variance among the taps. Random weights, or the wrong order, leave about 0.7.


def port(options: MinkUNetOptions, checkpoint: Checkpoint, dataset: str, source: str | None) -> Port:
    if not source:
        source, reason = _guess_source(options, checkpoint)
        log.info("Reading the kernels as --source=%s, since %s.", source, reason)
    settings: dict = {"crop.grid": "scan", "crop.snap": True, "crop.size": 1000.0}  # They label a room in one piece.
    if dataset == "s3dis":  # Only "sts" has a loader for it.
        settings |= {"crop.origin": "corner", "crop.extras": ("cell",)}
    else:
        settings |= {"crop.origin": "corner"} if source == "sts" else {"crop.average": True}
    return Port(partial(_locate, options, source), settings, _ORDER)


def _guess_source(options: MinkUNetOptions, checkpoint: Checkpoint) -> tuple[str, str]:
    """Training turns the scans about z, so the taps of a ring end up with weights of the same size."""
    kernels = [x for key, x in checkpoint.tensors.items() if key.startswith("block") and x.shape[:-2] == (27,)]
    if energies := [np.square(x, dtype=np.float64).mean(axis=(1, 2)) for x in kernels if x.any()]:
        energy = np.sum([each / each.mean() for each in energies], axis=0)
        for source in ("me", "sts"):
            by_tap = energy[_tap_numbers(3, centre_first=source == "sts")]
            by_ring = np.bincount(_RINGS, by_tap) / np.bincount(_RINGS)
            if np.var(by_tap - by_ring[_RINGS]) < _UNEXPLAINED * np.var(by_tap):
                return source, "the weights are symmetric in that order"
    if checkpoint.architecture.startswith("Res16UNet") or options.widths[-1] == 256:
        return "sts", "only that code has this network"
    return "me", "nothing in the file says otherwise"


def _tap_numbers(size: int, centre_first: bool) -> Int[np.ndarray, " taps"]:
    """Their number for each of our taps, which run along z fastest."""
    if not centre_first:
        return np.arange(size**3).reshape(size, size, size).T.ravel()
    # The middle, and then for each axis in turn, a step down and a step up from every tap so far.
    numbers = np.zeros((1, 1, 1), int)
    for axis in range(3):
        down = numbers.size + 2 * numbers
        numbers = np.concatenate([down, numbers, down + 1], axis)
    return numbers.ravel()


def _locate(options: MinkUNetOptions, source: str, layer: str, name: str, shape: Shape) -> Tensor:
    convolution, norm, size = _modules(options, layer)
    if name != "weight":
        return in_layer(convolution, f"{norm}.bn", name, shape)
    taps = _tap_numbers(size, centre_first=source == "sts" and "_block" in layer and size == 3)
    theirs = (len(taps), shape[0] // len(taps), shape[1]) if size > 1 else shape
    return Tensor(f"{convolution}.kernel", theirs, lambda kernel: kernel[taps] if size > 1 else kernel)


def _modules(options: MinkUNetOptions, layer: str) -> tuple[str, str, int]:
    """The convolution, its BatchNorm and its kernel's size."""
    if not (parts := re.fullmatch(r"(enc|dec)(\d+)_(?:block(\d+)/)?(\w+)", layer)):
        return ("final", "", 1) if layer == "head_out" else ("conv0p1s1", "bn0", options.stem_kernel)
    side, level, block, part = parts.groups()
    depth = int(level) - 1
    stage = depth if side == "enc" else len(options.widths) - depth
    if part == "down":  # The names have the stride of the level that is read.
        return f"conv{stage}p{2 ** (depth - 1)}s2", f"bn{stage}", 2
    if part == "up":
        return f"convtr{stage - 1}p{2 ** (depth + 1)}s2", f"bntr{stage - 1}", 2
    module = f"block{stage}.{int(block) - 1}"
    if part == "shortcut":
        return f"{module}.downsample.0", f"{module}.downsample.1", 1
    return f"{module}.{part}", f"{module}.norm{part[-1]}", 3
