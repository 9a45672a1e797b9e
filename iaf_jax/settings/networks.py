"""The `model` section of a config: one class per network. Defaults are the papers' models."""

from typing import Literal

from iaf_jax.settings.fields import Count, NonNegative, Positive, Rate, Section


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
        if len(self.widths) < 2 or min(self.widths) < 2:
            raise ValueError("`widths` needs two or more levels, each at least 2 wide")
        if not len(self.widths) == len(self.neighbors) == len(self.aux_weights) or not all(self.neighbors):
            raise ValueError(f"`neighbors` and `aux_weights` need one entry for each of the {len(self.widths)} widths")
        if self.context_level > len(self.widths):
            raise ValueError(f"`context_level` must be one of the {len(self.widths)} levels")
        if self.tau < 1:
            raise ValueError("`tau` must be at least 1, as one point in tau is mined")

    @property
    def scales(self) -> tuple[tuple[int, ...], ...]:
        """The neighbourhood sizes in use at each level."""
        return self.neighbors if self.multi_scale else tuple(sizes[:1] for sizes in self.neighbors)


NetworkOptions = IafNetOptions
