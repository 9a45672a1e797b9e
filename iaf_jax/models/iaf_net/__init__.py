"""IAF-Net (Xu et al., AAAI 2021). docs/models.md lists where it departs from the paper."""

from iaf_jax.models.iaf_net.network import IafNet
from iaf_jax.models.iaf_net.recipes import RECIPES, IafNetOptions
from iaf_jax.models.recipes import papers_second_stage
from iaf_jax.settings.registry import NetworkSpec

SPEC = NetworkSpec("iaf_net", IafNet, IafNetOptions, RECIPES, papers_second_stage)
