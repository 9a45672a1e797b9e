"""Every key of a config, with its type, range and default. docs/configuration.md explains them."""

import re
from typing import Any, Literal

import msgspec

from iaf_jax.errors import UserError
from iaf_jax.settings.fields import Count, Natural, NonNegative, Positive, Rate, Section, Share
from iaf_jax.settings.networks import NetworkOptions

Channel = Literal["rgb"]


class Data(Section, frozen=True):
    kind: Literal["s3dis", "folder", "generated"] = "folder"
    root: str = "data/custom"
    channels: tuple[Channel, ...] | None = None  # None: those that every scan has.
    test_area: Literal[1, 2, 3, 4, 5, 6] = 5
    class_order: tuple[str, ...] = ()  # Of preprocessed S3DIS labels, if it is not their layout's usual one.


class Crop(Section, frozen=True):
    size: Positive = 2.0  # The side of a column, in metres.
    points: Count = 8192
    replace: bool = True  # Draw with replacement. Otherwise a sparse column is padded.
    origin: Literal["mean", "floor"] = "mean"  # Where z = 0 lies.
    scenes: Literal["equally", "by_size"] = "equally"  # How often each scene is drawn.


class Augment(Section, frozen=True):
    rotate: bool = True
    flip: bool = False
    scale: Rate = 0.0  # Lengths are multiplied by 1 ± this.
    color_jitter: Share = 0.4  # Brightness, contrast and saturation are each multiplied by 1 ± this.


class Optimizer(Section, frozen=True):
    kind: Literal["adam", "sgd", "muon"] = "adam"
    rate: Positive = 1e-3
    schedule: Literal["step", "cosine"] = "step"
    decay: Positive = 0.5  # A step schedule multiplies the rate by this ...
    decay_every: Positive = 0.1  # ... after each such share of the run.
    warmup: Rate = 0.0  # A share of the run.
    momentum: Rate = 0.9
    weight_decay: NonNegative = 0.0


class Train(Section, frozen=True):
    batch_size: Count = 8
    steps: Count | None = None
    minutes: Positive | None = None
    log_every: Count = 20
    checkpoint_every: Count = 1000
    validations: Count = 10  # Evenly spread, the last at the end.
    label_smoothing: Rate = 0.0
    class_balance: Share = 0.0  # A class's loss is weighted by its frequency to the power of minus this.

    def __post_init__(self) -> None:
        if self.steps is None and self.minutes is None:
            raise ValueError("set `steps` or `minutes`, or the run would never end")


class Eval(Section, frozen=True):
    protocol: Literal["paper", "coverage"] = "coverage"
    stride: Positive = 0.1  # Between the paper protocol's columns, in metres.
    votes: Count = 2  # The coverage protocol puts each point near the middle of at least this many crops.
    fill: Count | None = None  # Each point reads this many nearest points that the network saw. None: by protocol.
    batch_size: Count | None = None  # Crops per call. None: by platform.
    checkpoint: Literal["best", "latest"] = "best"


class Settings(Section, frozen=True):
    name: str  # Of the preset.
    model: NetworkOptions
    train: Train
    data: Data = Data()
    crop: Crop = Crop()
    augment: Augment = Augment()
    optimizer: Optimizer = Optimizer()
    eval: Eval = Eval()
    seed: Natural = 0
    dtype: Literal["float32", "bfloat16"] = "float32"
    geometry: Literal["auto", "host", "device"] = "auto"  # Where searches run. auto: on the host if there is only a CPU.


def to_plain(section: Section) -> dict[str, Any]:
    return msgspec.to_builtins(section)


def from_plain(values: dict[str, Any], origin: str = "The config") -> Settings:
    try:
        return msgspec.convert(values, Settings)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        where = f" at `{key}" if key else ""
        raise UserError(f"{origin} is not valid{where}: {re.sub(r'^Object c', 'it c', problem)}.") from None


def flatten_keys(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as one dictionary with dotted keys."""
    flat = {}
    for key, value in values.items():
        flat |= flatten_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
