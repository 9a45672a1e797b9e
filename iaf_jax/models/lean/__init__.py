"""Our own network, built for accuracy per second. docs/models.md credits its sources."""

from iaf_jax.models.lean.network import LeanNet
from iaf_jax.models.lean.recipes import RECIPES, LeanOptions
from iaf_jax.settings.registry import NetworkSpec

SPEC = NetworkSpec("lean", LeanNet, LeanOptions, RECIPES)
