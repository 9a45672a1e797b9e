"""The networks, each behind the contract in `contract.py`."""

from jax.typing import DTypeLike

from iaf_jax.models.contract import Network
from iaf_jax.models.iaf_net.network import IafNet
from iaf_jax.settings.networks import IafNetOptions, NetworkOptions

_NETWORKS: dict[type, type[Network]] = {IafNetOptions: IafNet}


def build_network(
    options: NetworkOptions, classes: int, dtype: DTypeLike = "float32", axis_name: str | None = None
) -> Network:
    return _NETWORKS[type(options)](options, classes, dtype, axis_name)
