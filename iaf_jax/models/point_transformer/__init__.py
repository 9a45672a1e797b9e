"""Point Transformer (Zhao et al., ICCV 2021)."""

from iaf_jax.models.point_transformer.network import PointTransformer
from iaf_jax.models.point_transformer.recipes import RECIPES, PointTransformerOptions
from iaf_jax.models.recipes import papers_second_stage
from iaf_jax.settings.registry import NetworkSpec

SPEC = NetworkSpec("point_transformer", PointTransformer, PointTransformerOptions, RECIPES, papers_second_stage)
