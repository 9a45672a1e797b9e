"""Checkpoints of MingyeXu/IAF-Net."""

import re
from functools import partial

from iaf_jax.importing.translation import Port, Shape, Tensor, in_layer
from iaf_jax.models.iaf_net.recipes import IafNetOptions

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


def port(options: IafNetOptions) -> Port:
    return Port(partial(_locate, len(options.widths)), {}, _ORDER, _UNUSED)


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
