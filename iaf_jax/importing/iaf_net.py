"""Checkpoints of MingyeXu/IAF-Net."""

import logging
import re
from functools import partial

import numpy as np

from iaf_jax.importing.files import Checkpoint
from iaf_jax.importing.translation import Port, Shape, Tensor, in_layer
from iaf_jax.models.iaf_net.recipes import IafNetOptions

log = logging.getLogger(__name__)

_ORDER = "clutter ceiling floor wall beam column door window table chair sofa bookcase board"
# A BatchNorm that is never called, an MLP whose output is dropped, and two gates that always come to a half.
_UNUSED = r"(bng|(self_cor|AFA_[12])\.mlp_(convs|bns)[12]?\.\d)\.(weight|bias|running_mean|running_var)"
# Each layer's linear map and BatchNorm, inside its module.
_LAYERS = {
    "mlp1": ("mlp_convs.0", "mlp_bns.0"),
    "mlp2": ("mlp_convs.1", "mlp_bns.1"),
    "mined": ("H_mlp.0", "H_mlp.1"),
    "out": ("out_mlp.0", "out_mlp.1"),
    "score": ("mlp_convs", "mlp_bns"),
    "query": ("theta", ""),
    "key": ("phi", ""),
    "value": ("g", ""),
    "project": ("W.0", "W.1"),
}
_HEAD = {"hidden": ("conv5", "bn5"), "out": ("conv6", "")}
_COARSEST_HEAD = {"hidden": ("conv_decoder5", "bn_decoder5"), "out": ("conv_decoder5_2", "")}
_FIRST_LAYER = "mlp_convs_layer1_scale1.0"
_EDGE_WIDTH, _EIGENVALUES = 15, slice(9, 12)  # Of its input.
_UNEXPLAINED = 0.3  # Of its mean outputs. Made-up ones leave about 0.7.
_SORTED_RATIO = 0.2  # Of the mean third eigenvalue to the first. In rooms it is under 0.1 sorted, and about 1 unsorted.


def port(options: IafNetOptions, checkpoint: Checkpoint) -> Port:
    if not (unsorted := _learned_unsorted(checkpoint)):
        log.info("The checkpoint shows no sign of training on unsorted eigenvalues, so they are sorted by default.")
    return Port(partial(_locate, len(options.widths)), {"model.sort_eigenvalues": not unsorted}, _ORDER, _UNUSED)


def _learned_unsorted(checkpoint: Checkpoint) -> bool:
    """The first BatchNorm holds a linear map of the mean input in training, from which that input is solved."""
    stored = (checkpoint.tensors.get(f"{_FIRST_LAYER}.{key}", np.zeros(0)) for key in ("0.weight", "1.running_mean"))
    weight, mean = (np.nan_to_num(x.ravel().astype(np.float32)) for x in stored)
    if len(mean) < 2 * _EDGE_WIDTH or len(weight) != len(mean) * _EDGE_WIDTH:
        return False
    weight = weight.reshape(-1, _EDGE_WIDTH)
    inputs = np.linalg.lstsq(weight, mean)[0]
    first, _, third = inputs[_EIGENVALUES]
    is_trained = np.linalg.norm(weight @ inputs - mean) < _UNEXPLAINED * np.linalg.norm(mean)
    return bool(is_trained and third > _SORTED_RATIO * first)


def _locate(levels: int, layer: str, name: str, shape: Shape) -> Tensor:
    if name == "edge1_weight":
        layer, name = f"{layer}/edge1", "weight"
    module, (linear, norm) = _modules(levels, re.sub(r"/local/(out|norm)", "/local/project", layer))
    return in_layer(module + linear, module + norm, name, shape)


def _modules(levels: int, layer: str) -> tuple[str, tuple[str, str]]:
    """Their decoder's steps are named for the level that they start from, and ours for the one that they reach."""
    first, *middle, part = re.split(r"[/_]", layer)
    level = int(first[-1]) if first[-1].isdecimal() else 0
    if part == "score":
        return f"attpool_layer{level}_s{middle[0][-1]}.", _LAYERS[part]
    if first.startswith(("enc", "global")):
        mlp = f"{level}_{middle[0]}" if level else f"{levels}_groupAll"
        return f"mlp_convs_layer{mlp}.{int(part[-1]) - 1}.", ("0", "1")
    if first.startswith("head"):
        return ("", _COARSEST_HEAD[part]) if level == levels else (f"fp{level + 1}." * (level > 0), _HEAD[part])
    if first == "correlations":
        return f"{middle[0]}_cor.", _LAYERS[part]
    return f"fp{level + 1}." + "nonlocal_block." * bool(middle), _LAYERS[part]
