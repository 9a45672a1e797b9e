"""Point Transformer's keys, whose defaults are the paper's model, and its recipes."""

from msgspec.structs import replace

from iaf_jax.models.recipes import SMALL_CROPPING, WHOLE_ROOM, small_recipe
from iaf_jax.settings.fields import Count, Natural, Positive
from iaf_jax.settings.networks import NetworkOptions, check_levels
from iaf_jax.settings.registry import Recipe
from iaf_jax.settings.schema import Augment, Cropping, Eval, Optimizer, Settings, Train


class PointTransformerOptions(NetworkOptions, frozen=True):
    kind: str = "point_transformer"
    widths: tuple[Count, ...] = (32, 64, 128, 256, 512)
    blocks: tuple[Natural, ...] = (1, 2, 3, 5, 2)  # In the encoder. The decoder has one at each level.
    neighbors: tuple[Count, ...] = (8, 16, 16, 16, 16)
    share: Count = 8  # The channels that share one attention weight.
    spacing: Positive | None = None  # As IAF-Net's.

    def __post_init__(self) -> None:
        check_levels(self.widths, blocks=self.blocks, neighbors=self.neighbors)
        if any(width % self.share for width in self.widths):
            raise ValueError(f"`widths` must be multiples of `share`, {self.share}")


def _paper(dataset: str) -> Settings:
    voxel = 0.02 if dataset == "scannet" else 0.04
    colors = {"auto_contrast": 0.2, "color_shift": 0.05, "color_noise": 0.005, "hue": 0.5, "saturation": 0.2}
    return Settings(
        model=PointTransformerOptions(),
        crop=Cropping(size=WHOLE_ROOM, voxel=voxel, points=80_000, keep="nearest", origin="corner"),
        augment=replace(Augment(rotate=False, scale=0.1, color_jitter=0), **colors),
        optimizer=Optimizer(kind="sgd", rate=0.5, schedule="milestones", decay=0.1, weight_decay=1e-4),
        train=Train(steps=38_250, batch_size=16),  # 100 epochs of 30 passes over 204 rooms.
        eval=Eval(protocol="paper", paper="passes", votes=1),
    )


def _small(_: str) -> Settings:
    model = PointTransformerOptions(
        widths=(24, 48, 96, 128), blocks=(0, 1, 1, 1), neighbors=(6, 12, 12, 12), share=4, spacing=0.07
    )
    return small_recipe(model, SMALL_CROPPING, "passes")


RECIPES: dict[str, Recipe] = {"point_transformer": _paper, "point_transformer_small": _small}
