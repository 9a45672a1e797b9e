"""MinkUNet (Choy et al., CVPR 2019)."""

from iaf_jax.models.minkunet.network import MinkUNet
from iaf_jax.models.minkunet.recipes import RECIPES, MinkUNetOptions, second_stage
from iaf_jax.settings.registry import NetworkSpec

SPEC = NetworkSpec("minkunet", MinkUNet, MinkUNetOptions, RECIPES, second_stage)
