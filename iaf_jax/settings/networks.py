"""The `model` section of a config. Each network declares its own keys, beside its code."""

from typing import Any

from iaf_jax.settings.fields import Count, Natural, Positive, Section


class NetworkOptions(Section, frozen=True, kw_only=True):
    kind: str = ""  # The network's registered name.


class RegionOptions(NetworkOptions, frozen=True, kw_only=True):
    """The region module, which wraps any network."""

    backbone: Any  # Its `NetworkOptions`.
    kind: str = "refl"
    context: bool = True  # False is the control: the same second stage and head, with no regions.
    semantic: bool = True  # Group by predicted class.
    spatial: bool = True  # Split each group by farthest point sampling.
    given: bool = False  # Read regions from the scans' `region` channel instead.
    size: Count = 200  # The mean number of points in a region.
    layers: Natural = 3
    width: Count = 128
    heads: Count = 8
    shapes: bool = False  # A region also reads its spread and its classes' odds, and a point its place in its region.
    fuse_norm: bool = True  # BatchNorm in the fusion.
    positions: bool = True
    position_range: Positive = 2.0  # Metres.
    position_step: Positive = 0.02

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"`width` must be a multiple of `heads`, {self.heads}")
        if self.position_step > self.position_range:
            raise ValueError("`position_step` must not exceed `position_range`")


def check_levels(widths: tuple[int, ...], **lists: tuple) -> None:
    if len(widths) < 2 or min(widths) < 2:
        raise ValueError("`widths` needs two or more levels, each at least 2 wide")
    for name, entries in lists.items():
        if len(entries) != len(widths) or () in entries:
            raise ValueError(f"`{name}` needs one entry for each of the {len(widths)} widths")
