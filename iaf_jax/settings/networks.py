"""The `model` section of a config: one class per network. Defaults are the papers' models."""

from typing import Annotated, Literal

from msgspec import Meta

from iaf_jax.settings.fields import Count, Natural, NonNegative, Positive, Rate, Section


class IafNetOptions(Section, frozen=True, tag_field="kind", tag="iaf_net"):
    widths: tuple[Count, ...] = (64, 128, 256, 512, 1024)
    neighbors: tuple[tuple[Count, ...], ...] = ((32, 64), (16, 32), (16, 32), (16, 24), (8,))  # K1, K2 by level.
    multi_scale: bool = True
    pooling: Literal["attentive", "max"] = "attentive"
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
        _check_levels(self.widths, neighbors=self.neighbors, aux_weights=self.aux_weights)
        if self.context_level > len(self.widths):
            raise ValueError(f"`context_level` must be one of the {len(self.widths)} levels")
        if self.tau < 1:
            raise ValueError("`tau` must be at least 1, as one point in tau is mined")

    @property
    def scales(self) -> tuple[tuple[int, ...], ...]:
        """The neighbourhood sizes in use at each level."""
        return self.neighbors if self.multi_scale else tuple(sizes[:1] for sizes in self.neighbors)


class MinkUNetOptions(Section, frozen=True, tag_field="kind", tag="minkunet"):
    voxel: Positive = 0.05
    widths: tuple[Count, ...] = (32, 64, 128, 256, 256, 128, 96, 96)  # The stages down, then the stages up.
    blocks: tuple[Natural, ...] = (2, 3, 4, 6, 2, 2, 2, 2)
    stem_width: Count = 32
    stem_kernel: Literal[3, 5] = 5
    momentum: Rate = 0.98  # BatchNorm's.

    def __post_init__(self) -> None:
        if not self.widths or len(self.widths) % 2 or len(self.blocks) != len(self.widths):
            raise ValueError("`widths` and `blocks` need one entry for each stage down, and as many for the stages up")


class PointTransformerOptions(Section, frozen=True, tag_field="kind", tag="point_transformer"):
    widths: tuple[Count, ...] = (32, 64, 128, 256, 512)
    blocks: tuple[Natural, ...] = (1, 2, 3, 5, 2)  # In the encoder. The decoder has one at each level.
    neighbors: tuple[Count, ...] = (8, 16, 16, 16, 16)
    share: Count = 8  # The channels that share one attention weight.
    spacing: Positive | None = None  # As IAF-Net's.

    def __post_init__(self) -> None:
        _check_levels(self.widths, blocks=self.blocks, neighbors=self.neighbors)
        if any(width % self.share for width in self.widths):
            raise ValueError(f"`widths` must be multiples of `share`, {self.share}")


class KPConvOptions(Section, frozen=True, tag_field="kind", tag="kpconv"):
    voxel: Positive = 0.03  # The first level's grid, doubling at each level.
    widths: tuple[Count, ...] = (128, 256, 512, 1024, 2048)
    blocks: tuple[Count, ...] = (1, 2, 2, 2, 2)  # Besides each level's strided block.
    neighbors: tuple[Count, ...] = (28, 28, 32, 32, 32)  # The nearest few within the radius are read.
    deformable_levels: Natural = 0  # The coarsest few.
    kernel_points: Annotated[int, Meta(ge=2)] = 15
    momentum: Rate = 0.98  # BatchNorm's.

    def __post_init__(self) -> None:
        _check_levels(self.widths, blocks=self.blocks, neighbors=self.neighbors)
        if min(self.widths) < 4:
            raise ValueError("`widths` must be at least 4, as a block's convolution has a quarter of the width")


class LeanOptions(Section, frozen=True, tag_field="kind", tag="lean"):
    voxel: Positive = 0.04  # The first level's grid, doubling at each level.
    widths: tuple[Count, ...] = (64, 128, 256, 384, 512)
    blocks: tuple[Natural, ...] = (2, 4, 4, 8, 4)
    neighbors: tuple[Annotated[int, Meta(ge=2, le=27)], ...] = (16, 18, 18, 18, 18)
    drop_path: Rate = 0.0  # The chance that a training crop skips a block.
    focalisation: bool = False  # This and the rest are IAF-Net's.
    mu: tuple[NonNegative, NonNegative, NonNegative] = (0.0, 0.0, 1.0)
    tau: Annotated[float, Meta(ge=1)] = 64.0
    random_fraction: Rate = 0.2
    aux_weights: tuple[NonNegative, ...] = ()  # From the finest level up. Levels left out have no loss of their own.
    dropout: Rate = 0.0

    def __post_init__(self) -> None:
        _check_levels(self.widths, blocks=self.blocks, neighbors=self.neighbors)
        if len(self.aux_weights) > len(self.widths):
            raise ValueError(f"`aux_weights` has more entries than the {len(self.widths)} widths")


BackboneOptions = IafNetOptions | LeanOptions | MinkUNetOptions | PointTransformerOptions | KPConvOptions


class RegionOptions(Section, frozen=True, tag_field="kind", tag="refl"):
    backbone: BackboneOptions
    semantic: bool = True  # Group by predicted class.
    spatial: bool = True  # Split each group by farthest point sampling.
    given: bool = False  # Read regions from the scans' `region` channel instead.
    size: Count = 200  # The mean number of points in a region.
    layers: Natural = 3
    width: Count = 128
    heads: Count = 8
    positions: bool = True
    position_range: Positive = 2.0  # Metres.
    position_step: Positive = 0.02

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"`width` must be a multiple of `heads`, {self.heads}")
        if self.position_step > self.position_range:
            raise ValueError("`position_step` must not exceed `position_range`")


NetworkOptions = BackboneOptions | RegionOptions


def _check_levels(widths: tuple[int, ...], **lists: tuple) -> None:
    if len(widths) < 2 or min(widths) < 2:
        raise ValueError("`widths` needs two or more levels, each at least 2 wide")
    for name, entries in lists.items():
        if len(entries) != len(widths) or () in entries:
            raise ValueError(f"`{name}` needs one entry for each of the {len(widths)} widths")
