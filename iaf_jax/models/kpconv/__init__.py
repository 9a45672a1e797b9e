"""KPConv (Thomas et al., ICCV 2019), rigid and deformable."""

from iaf_jax.models.kpconv.network import KPConvNet
from iaf_jax.models.kpconv.recipes import RECIPES, KPConvOptions
from iaf_jax.models.recipes import papers_second_stage
from iaf_jax.settings.registry import NetworkSpec

SPEC = NetworkSpec("kpconv", KPConvNet, KPConvOptions, RECIPES, papers_second_stage)
