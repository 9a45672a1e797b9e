"""Every key of a config, with its type, range and default. docs/configuration.md explains them."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from iaf_jax.errors import UserError
from iaf_jax.settings.fields import Count, Natural, NonNegative, Positive, Rate, Section, Share
from iaf_jax.settings.networks import RegionOptions

T = TypeVar("T")
Extra = Literal["one", "height", "elevation", "relief", "xyz", "z", "cell"]


class Data(Section, frozen=True):
    kind: str = "folder"  # One of `data.datasets.KINDS`.
    root: str = "data/custom"
    channels: tuple[str, ...] | None = None  # Built-in ones, or any numeric fields. None: the usual ones.
    holdout: Rate = 0.2  # The share of the labels set aside for validation, if the data has no split of its own.
    test_area: Literal[1, 2, 3, 4, 5, 6] = 5
    class_order: tuple[str, ...] = ()  # Of preprocessed S3DIS labels, if it is not their layout's usual one.
    merge_rooms: bool = False  # Make each S3DIS area one scene, where its rooms share a frame.
    scale: Positive | None = 1.0  # Multiplies every length in the recipe. None: worked out from the point spacing.
    label_field: str = ""  # This and the next three, if set, take the place of dataset.json's.
    columns: str = ""
    unit: str = ""
    up_axis: str = ""


class Cropping(Section, frozen=True):
    shape: Literal["column", "sphere"] = "column"
    size: Positive = 2.0  # A column's side or a sphere's diameter, in metres.
    voxel: Positive | None = None  # Keep one point in each voxel of this size.
    grid: Literal["anywhere", "corner", "scan"] = "anywhere"  # Or from the scene's corner, or from the scan's zero.
    average: bool = False  # A voxel's point has the mean position and channels of all in it.
    snap: bool = False  # It is moved to the voxel's centre.
    spacings: Positive = 2.0  # A worked-out scale makes the resolution about this many times the point spacing.
    points: Count = 8192  # At most.
    keep: Literal["random", "nearest"] = "random"  # Which points stay when there are more.
    replace: Literal["always", "if_short", "never"] = "always"  # When a random draw may repeat points.
    origin: Literal["mean", "floor", "corner"] = "mean"
    align: bool = False  # Turn a crop so that its walls, if it has any, run along x and y.
    lead: tuple[Extra, ...] = ()  # Features before the channels ...
    extras: tuple[Extra, ...] = ()  # ... and after them.
    colors: Literal["centred", "unit", "chroma"] = "centred"  # From -0.5 to 0.5, from 0 to 1, or as grey and tints.
    scenes: Literal["equally", "by_size"] = "equally"  # How often each scene is drawn.
    rare: Share = 0.0  # The chance that a training crop is instead centred on a class, with rare ones favoured.
    min_labelled: Share = 0.0  # Training tries again, up to 10 times, for a crop with this share labelled ...
    min_occupied: Share = 0.0  # ... and this share of a 31 x 31 x 62 grid occupied.
    buckets: Annotated[int, msgspec.Meta(ge=1, le=4)] = 4  # The most buffer sizes to compile for.

    def __post_init__(self) -> None:
        if not self.voxel and (self.average or self.snap or "cell" in self.lead + self.extras):
            raise ValueError("`average`, `snap` and the feature `cell` need a `voxel`")
        if "relief" in self.lead:
            raise ValueError("`relief` belongs in `extras`")


class Augment(Section, frozen=True):
    rotate: bool = True  # By any angle about z.
    askew: Share = 0.0  # The chance that an aligned crop is turned so too. Otherwise it is turned by right angles.
    tilt: NonNegative = 0.0  # Up to this many radians about x and y.
    flip: bool = False
    scale: Rate = 0.0  # Lengths are multiplied by 1 ± this ...
    stretch: bool = False  # ... separately for each axis.
    noise: NonNegative = 0.0  # The deviation of each position, in metres.
    elastic: tuple[tuple[Positive, NonNegative], ...] = ()  # Pairs of cell size and magnitude.
    point_drop: Share = 0.0  # The chance of losing a fifth of the points.
    mix: Share = 0.0  # The chance of being overlaid with a crop from elsewhere.
    storeys: Share = 0.0  # The chance that an indoor crop instead gets another above it, or beside it on another level.
    slope: Share = 0.0  # The chance that an outdoor crop is instead laid on a hillside.
    density: Share = 0.0  # The chance of being made sparser or denser.
    strays: Share = 0.0  # The chance of stray points above and below.
    color_jitter: Share = 0.4  # Brightness, contrast and saturation are each multiplied by 1 ± this.
    repaint: Share = 0.0  # The chance that the class on which a crop is centred (see `crop.rare`) gets another colour.
    auto_contrast: Share = 0.0  # A chance.
    color_shift: Share = 0.0
    color_noise: Share = 0.0
    hue: Share = 0.0
    saturation: Share = 0.0
    channel_drop: Share = 0.0  # The chance that a crop loses a channel. The model can then label scans without it.


class Optimizer(Section, frozen=True):
    kind: Literal["adam", "sgd", "muon"] = "adam"
    rate: Positive = 1e-3
    rate_scales: tuple[tuple[str, NonNegative], ...] = ()  # Parameters with this in their name get this factor.
    schedule: Literal["step", "smooth", "milestones", "poly", "cosine"] = "step"
    decay: Positive = 0.5  # Step, smooth and milestone schedules multiply the rate by this ...
    decay_every: Positive = 0.1  # ... over each such share of the run ...
    milestones: tuple[Share, ...] = (0.6, 0.8)  # ... or at these.
    warmup: Rate = 0.0  # A share of the run.
    momentum: Rate = 0.9
    weight_decay: NonNegative = 0.0
    average: Rate = 0.0  # Keep a moving average of the weights, of which a step retains this share.
    clip: Positive | None = None  # Gradients are clipped to ± this, value by value ...
    clip_norm: Positive | None = None  # ... and then scaled down to at most this norm, all together.


class Train(Section, frozen=True):
    batch_size: Count = 8
    steps: Count | None = None
    minutes: Positive | None = None
    log_every: Count = 20
    checkpoint_every: Count = 1000
    keep_checkpoints: Annotated[int, msgspec.Meta(ge=2)] = 2  # The latest few, besides the best.
    validations: Count = 10  # Evenly spread, the last at the end.
    curve_points: Natural = 0  # How often to score a small sample of the validation scenes too.
    label_smoothing: Rate = 0.0
    focal: NonNegative = 0.0  # Each point's cross-entropy is multiplied by (1 - its true class's probability) ** this.
    cross_entropy: NonNegative = 1.0  # This and the next two are the weights of the losses.
    dice: NonNegative = 0.0
    lovasz: NonNegative = 0.0
    own_loss: str = ""  # The name of one from `register_loss`, to add to them.
    init_from: str = ""  # A run whose weights to start from.
    class_balance: Share = 0.0  # A class's loss is weighted by its frequency to the power of minus this.
    unbiased: bool = False  # Those weights shape what is learned, but do not tilt predictions towards rare classes.

    def __post_init__(self) -> None:
        if self.steps is None and self.minutes is None:
            raise ValueError("set `steps` or `minutes`, or the run would never end")
        if not (self.cross_entropy or self.dice or self.lovasz or self.own_loss):
            raise ValueError("every loss is off. Set `cross_entropy`, `dice`, `lovasz` or `own_loss`")


class Joint(Section, frozen=True):
    """The second stage of a model with the region module, which trains it together with the backbone."""

    optimizer: Optimizer
    augment: Augment
    share: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1 / 3  # Of the run's steps or minutes.
    batch_size: Count = 4
    widen: Count = 1  # Its crops have this many times the points and the area, so that they hold whole rooms.
    backbone_run: str = ""  # A run of the backbone alone, to take the place of the first stage.


class Ipbm(Section, frozen=True):
    enabled: bool = True
    k: Annotated[int, msgspec.Meta(ge=1, le=100_000)] = 500
    zeta: tuple[Share, Share] = (0.33, 0.66)
    rho: Share = 0.002
    epsilon: Share = 0.25
    spacing: Positive | None = None  # First thin the scene to this many metres, by farthest point sampling.
    color_weight: NonNegative = 1.0  # Metres per full range of colour, in ranking geometry boundaries ...
    squared: bool = False  # ... by plain or by squared distances.
    within_subset: bool = False  # Search for neighbours inside each boundary subset, not the whole scene.

    def __post_init__(self) -> None:
        if self.zeta[0] > self.zeta[1]:
            raise ValueError("`zeta` must be in ascending order")


class Eval(Section, frozen=True):
    protocol: Literal["paper", "coverage"] = "coverage"
    paper: str = "columns"  # What the model's paper does: one of `inference.protocols.PAPERS`.
    stride: Positive = 0.1  # Between columns or blocks, in metres.
    votes: Count = 2  # Coverage puts each point near the middle of at least this many crops.
    window: Positive | None = None  # Coverage instead reads each square of this side once ...
    margin: Share = 0.125  # ... with this share of it added on each side.
    sphere_votes: Count = 10  # The same for the spheres protocol.
    fill: Count | None = None  # Each point reads this many nearest points that the network saw. None: by protocol.
    augmentations: Count = 1  # Passes over each scene. All but the first are turned and scaled as in training.
    by_height: bool = False  # Settle ASPRS ground and vegetation by the height above the ground, and write that too.
    ipbm: Ipbm = Ipbm()
    memory_gb: Positive = 1.5  # For a scan's points while it is labelled. A larger scan is tiled.
    accuracy_voxel: Positive | None = None  # Also report the accuracy over voxels of this size.
    timed: bool = False  # Also measure how long the network takes.
    batch_size: Count | None = None  # Crops per call. None: by platform.
    checkpoint: Literal["best", "latest"] = "best"


class Settings(Section, frozen=True, kw_only=True):
    name: str = ""  # Of the preset.
    model: Any  # The `NetworkOptions` of a registered network.
    train: Train
    data: Data = Data()
    crop: Cropping = Cropping()
    augment: Augment = Augment()
    optimizer: Optimizer = Optimizer()
    joint: Joint | None = None
    eval: Eval = Eval()
    seed: Natural = 0
    dtype: Literal["float32", "bfloat16"] = "float32"
    geometry: Literal["auto", "host", "device"] = (
        "auto"  # Where searches run. auto: on the host if there is only a CPU.
    )
    chosen: tuple[str, ...] = ()  # The keys that overrides have named. It is not itself a key, nor is the next.
    open_config: str = ""  # The shipped config that these come from, if nobody named its model.

    def __post_init__(self) -> None:
        if isinstance(self.model, RegionOptions) != (self.joint is not None):
            raise ValueError("a model has a `joint` section exactly if it has the region module")
        if "relief" in self.crop.extras and self.augment.slope:
            raise ValueError("`relief` is measured before a crop is laid on a slope, so set `augment.slope` to 0")
        if self.eval.window and (self.crop.shape != "column" or self.crop.origin == "corner" or not self.crop.voxel):
            raise ValueError(
                "`eval.window` needs crops that are columns with a `crop.voxel`, and an origin other than `corner`"
            )

    @property
    def needs_regions(self) -> bool:
        """Whether the scans must come with regions."""
        return isinstance(self.model, RegionOptions) and self.model.given

    @property
    def drops_channels(self) -> bool:
        """Whether the finished model has learned to do without a channel."""
        return bool((self.joint.augment if self.joint else self.augment).channel_drop)

    @property
    def backbone_share(self) -> float:
        """The share of the run that trains the backbone alone."""
        return 0.0 if self.joint is None or self.joint.backbone_run else 1 - self.joint.share

    def for_stage(self, stage: str) -> "Settings":
        """As the stage "backbone" or "final" uses them. Only a model with the region module has two."""
        if not (joint := self.joint):
            return self
        if stage == "backbone":
            return replace(self, model=self.model.backbone, joint=None)
        train = replace(self.train, batch_size=joint.batch_size)
        crop = replace(self.crop, size=self.crop.size * joint.widen**0.5, points=self.crop.points * joint.widen)
        return replace(self, optimizer=joint.optimizer, augment=joint.augment, train=train, crop=crop)


def to_plain(section: Section) -> dict[str, Any]:
    return {key: value for key, value in msgspec.to_builtins(section).items() if key not in ("chosen", "open_config")}


def checked(values: dict[str, Any], section: type[T], origin: str, prefix: str = "") -> T:
    """`prefix` is the section's own dotted key."""
    try:
        return msgspec.convert(values, section)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        key = ".".join(filter(None, [prefix, key.removesuffix("`")]))
        where = f" at `{key}`" if key else ""
        raise UserError(f"{origin} is not valid{where}: {re.sub(r'^Object c', 'it c', problem)}.") from None


def flatten_keys(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as one dictionary with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
