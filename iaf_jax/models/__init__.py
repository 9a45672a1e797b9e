"""The networks, each behind the contract in `contract.py`."""

from jax.typing import DTypeLike

from iaf_jax.models.contract import Network
from iaf_jax.models.iaf_net.network import IafNet
from iaf_jax.models.kpconv.network import KPConvNet
from iaf_jax.models.lean.network import LeanNet
from iaf_jax.models.minkunet import MinkUNet
from iaf_jax.models.point_transformer import PointTransformer
from iaf_jax.models.regions.network import RegionNetwork
from iaf_jax.settings import networks

_BACKBONES: dict[type, type[Network]] = {
    networks.IafNetOptions: IafNet,
    networks.KPConvOptions: KPConvNet,
    networks.LeanOptions: LeanNet,
    networks.MinkUNetOptions: MinkUNet,
    networks.PointTransformerOptions: PointTransformer,
}


def build_network(
    options: networks.NetworkOptions, classes: int, dtype: DTypeLike = "float32", axis_name: str | None = None
) -> Network:
    if isinstance(options, networks.RegionOptions):
        backbone = build_network(options.backbone, classes, dtype, axis_name)
        return RegionNetwork(options, classes, dtype, axis_name, backbone=backbone)
    return _BACKBONES[type(options)](options, classes, dtype, axis_name)
