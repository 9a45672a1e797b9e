"""The layout of a run folder. It holds JSON and arrays only, so opening one never runs code from it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from iaf_jax.data.classes import Classes, Legend
from iaf_jax.data.experience import Experience
from iaf_jax.errors import UserError
from iaf_jax.inputs.buckets import Ladder
from iaf_jax.io.channels import FieldScale
from iaf_jax.runtime.atomic import write_json
from iaf_jax.runtime.locks import exclusively
from iaf_jax.settings.configs import from_plain
from iaf_jax.settings.schema import Settings, flatten_keys, to_plain

FORMAT_VERSION = 1

# Keys that may differ on resuming: they change when a run stops or how it is watched, not what a step does.
_FREE_KEYS = (
    "chosen_keys",
    "data.root",
    "eval.",
    "experience",
    "field_scales",
    "geometry",
    "inference_ladder",
    "joint.backbone_run",
    "training_ladder",
    "train.init_from",
    "scale",
    "train.checkpoint_every",
    "train.curve_points",
    "train.keep_checkpoints",
    "train.log_every",
    "train.minutes",
    "train.steps",
    "train.validations",
)


class Manifest(msgspec.Struct, frozen=True):
    """What the data told the run."""

    classes: Classes
    channels: tuple[str, ...]
    train_scenes: dict[str, str]  # By name, a summary of each one's points and labels.
    scale: float = 1.0
    unit: str | None = None  # What the user said of the training scans, and so the default for new ones.
    up_axis: str | None = None
    training_ladder: Ladder = ()
    inference_ladder: Ladder = ()
    experience: Experience | None = None
    field_scales: dict[str, FieldScale] = {}
    legends: dict[str, Legend] = {}  # As `Dataset.legends`.
    chosen_keys: tuple[str, ...] = ()  # Those that the command named.
    format_version: int = FORMAT_VERSION


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config_file = self.path / "config.json"
        self.manifest_file = self.path / "run.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.validation_file = self.path / "validation.jsonl"
        self.results_file = self.path / "results.json"
        self.checkpoints = self.path / "checkpoints"
        self.weights_file = self.path / "weights.npz"  # A shipped or imported model has it in place of checkpoints.
        self.mined = self.path / "mined"
        self.profile = self.path / "profile"
        self.report_files = self.path / "report"
        self.tensorboard = self.path / "tensorboard"

    def read(self) -> tuple[Settings, Manifest]:
        if not self.manifest_file.is_file():
            raise UserError(
                f"{self.path} is not a run folder: it has no run.json. Pass the --workdir of a training run."
            )
        stored = _read_object(self.manifest_file)
        if stored.get("format_version") != FORMAT_VERSION:
            raise UserError(
                f"{self.manifest_file} has format version {stored.get('format_version')}, and this release reads "
                f"version {FORMAT_VERSION}. Upgrade iaf_jax."
            )
        try:
            manifest = msgspec.convert(stored, Manifest, str_keys=True)
        except msgspec.ValidationError as error:
            raise UserError(f"{self.manifest_file} is damaged: {error}. Restore it from a copy.") from None
        return from_plain(_read_object(self.config_file), str(self.config_file)), manifest

    def checkpoint_steps(self) -> list[int]:
        return saved_steps(self.checkpoints)

    def has_checkpoint(self) -> bool:
        return bool(self.checkpoint_steps())

    def final_scores(self) -> dict[str, Any] | None:
        """None if the run has not finished, or skipped its final evaluation."""
        results = _read_object(self.results_file) if self.results_file.exists() else {}
        return results if "per_scene" in results else None

    def write(self, settings: Settings, manifest: Manifest) -> None:
        write_json(self.manifest_file, msgspec.to_builtins(manifest))
        write_json(self.config_file, to_plain(settings))

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Holds the folder for one training process."""
        ours = (self.config_file, self.metrics_file, self.validation_file, self.results_file, self.checkpoints)
        is_run = self.manifest_file.exists() and "format_version" in _read_object(self.manifest_file)
        if not is_run and (taken := next((path for path in (self.manifest_file, *ours) if path.exists()), None)):
            raise UserError(
                f"{taken} exists but is not part of a run, and would be replaced. Choose another --workdir."
            )
        if self.weights_file.exists() and not self.has_checkpoint():
            raise UserError(
                f"{self.path} holds a finished model, which would be replaced. Choose another --workdir. To train "
                f"that model further, pass --config.train.init_from={self.path}."
            )
        with exclusively(
            self.path, f"Another process is training in {self.path}. Stop it, or choose another --workdir."
        ):
            yield

    def check_same_run(self, settings: Settings, manifest: Manifest) -> Manifest:
        """Refuses to continue the stored run as another one. Returns the stored manifest, which has the buckets."""
        stored = self.read()
        old, new = (
            flatten_keys(to_plain(config) | msgspec.to_builtins(data, str_keys=True))
            for config, data in (stored, (settings, manifest))
        )
        changed = [key for key in old | new if old.get(key) != new.get(key) and not key.startswith(_FREE_KEYS)]
        if changed:
            lines = [f"  {key}: {old.get(key)} -> {new.get(key)}" for key in changed[:8]]
            lines += [f"  and {len(changed) - 8} more"] * (len(changed) > 8)
            lines += [f"Its model is chosen by --config=CONFIG:{old['name']}."] * ("name" in changed)
            raise UserError(
                "\n".join([f"{self.path} holds a run with another model, recipe or data:", *lines])
                + "\nUndo that to resume it, or choose another --workdir to start afresh."
            )
        return stored[1]


def saved_steps(checkpoints: Path) -> list[int]:
    """In order. Where folders cannot be renamed, a checkpoint has its final name before it is whole."""

    def is_whole(step: Path) -> bool:
        with suppress(OSError, ValueError):
            return bool(json.loads((step / "_CHECKPOINT_METADATA").read_bytes()).get("commit_timestamp_nsecs"))
        return (step / "commit_success.txt").exists()

    return sorted(int(step.name) for step in checkpoints.glob("*") if step.name.isdecimal() and is_whole(step))


def _read_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged: {error}. Restore it from a copy.") from None
