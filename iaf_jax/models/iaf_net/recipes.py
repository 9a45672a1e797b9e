"""IAF-Net's keys, whose defaults are the paper's model, and its recipes."""

from typing import Literal

from msgspec.structs import replace

from iaf_jax.models.recipes import small_recipe
from iaf_jax.settings.fields import Count, NonNegative, Positive, Rate
from iaf_jax.settings.networks import NetworkOptions, check_levels
from iaf_jax.settings.registry import Recipe
from iaf_jax.settings.schema import Augment, Cropping, Data, Eval, Optimizer, Settings, Train


class IafNetOptions(NetworkOptions, frozen=True):
    kind: str = "iaf_net"
    widths: tuple[Count, ...] = (64, 128, 256, 512, 1024)
    neighbors: tuple[tuple[Count, ...], ...] = ((32, 64), (16, 32), (16, 32), (16, 24), (8,))  # K1, K2 by level.
    multi_scale: bool = True
    pooling: Literal["attentive", "max"] = "attentive"
    sort_eigenvalues: bool = True  # The authors leave them in the order that the solver finds them.
    focalisation: bool = True
    mu: tuple[NonNegative, NonNegative, NonNegative] = (0.0, 0.0, 1.0)
    tau: Positive = 4.0
    random_fraction: Rate = 0.2
    correlations: bool = True
    context_level: Count = 1  # The non-local correlation attends to the points of this level.
    aux_weights: tuple[NonNegative, ...] = (0.1, 0.1, 0.1, 0.1, 0.1)  # From the finest level up.
    dropout: Rate = 0.5
    spacing: Positive | None = None  # The first level's unit for offsets and eigenvalues, doubling at each level.

    def __post_init__(self) -> None:
        check_levels(self.widths, neighbors=self.neighbors, aux_weights=self.aux_weights)
        if self.context_level > len(self.widths):
            raise ValueError(f"`context_level` must be one of the {len(self.widths)} levels")
        if self.tau < 1:
            raise ValueError("`tau` must be at least 1, as one point in tau is mined")

    @property
    def scales(self) -> tuple[tuple[int, ...], ...]:
        """The neighbourhood sizes in use at each level."""
        return self.neighbors if self.multi_scale else tuple(sizes[:1] for sizes in self.neighbors)


def _paper(dataset: str) -> Settings:
    """200 epochs of 1000 steps, with the rate halved every 20. The schema's defaults are this recipe."""
    settings = Settings(model=IafNetOptions(), train=Train(steps=200_000), eval=Eval(protocol="paper"))
    if dataset != "scannet":
        return settings
    return replace(
        settings,
        data=Data(channels=()),
        crop=Cropping(size=1.5, replace="if_short", scenes="by_size", min_labelled=0.7, min_occupied=0.02),
        augment=Augment(rotate=False, color_jitter=0),
        optimizer=Optimizer(kind="sgd", decay=0.1, decay_every=0.25, weight_decay=1e-4),
        train=Train(steps=550_000),  # 200 passes over 1201 scans, reckoned at 150,000 points each.
        eval=Eval(protocol="paper", paper="blocks", stride=0.75, accuracy_voxel=0.0484),
    )


def _small(_: str) -> Settings:
    model = IafNetOptions(
        widths=(24, 48, 96, 128),
        neighbors=((6, 12), (8, 16), (8, 16), (8,)),
        aux_weights=(0.1,) * 4,
        context_level=3,
        tau=8,
        dropout=0,
        spacing=0.1,
    )
    return small_recipe(model, Cropping(points=2048, replace="never", origin="floor", scenes="by_size"), "columns")


RECIPES: dict[str, Recipe] = {"iaf_net": _paper, "iaf_net_small": _small}
