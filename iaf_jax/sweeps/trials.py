"""From a sweep and the user's options to the runs that it takes."""

import json
import logging
import re
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from iaf_jax.errors import UserError
from iaf_jax.runtime.atomic import write_json
from iaf_jax.settings.configs import find_config, load_settings
from iaf_jax.settings.inheritance import as_resumed, differences
from iaf_jax.settings.schema import Settings, flatten_keys, to_plain
from iaf_jax.sweeps.definition import Row, Sweep
from iaf_jax.sweeps.sharing import adopt_first_stage, finished_first_stage, first_stage, runs_in

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepOptions:
    config: str = ""  # In place of every row's.
    overrides: Mapping[str, Any] = field(default_factory=dict)  # For every trial. A row's own keys win.
    roots: Mapping[str, str] = field(default_factory=dict)  # `data.root` by config name.
    seeds: Sequence[int] = ()
    small: float | None = None  # Train each model's small preset for this many minutes.
    plugins: Sequence[str] = ()


@dataclass(frozen=True)
class Trial:
    row: Row
    settings: Settings
    folder: Path
    arguments: tuple[str, ...]  # Of the iaf-jax command that trains or resumes it.
    relatives: tuple[Path, ...] = ()  # The folders of the other trials that train its first stage.

    @property
    def log_file(self) -> Path:
        return self.folder.with_suffix(".log")

    def results(self) -> dict[str, Any] | None:
        """None unless it has finished with the settings that it has now."""
        if not (receipt := self.folder.with_suffix(".json")).exists():
            return None
        stored, keys = json.loads(receipt.read_bytes()), self._keys()
        # Only the stored keys count, so that one added by a later release makes no finished trial stale.
        return stored["results"] if all(keys.get(key) == x for key, x in stored["settings"].items()) else None

    def can_share(self) -> bool:
        """Whether a relative has finished the first stage. Cross-validation's have one for each fold, in turn."""
        runs = [run for folder in self.relatives for run in runs_in(folder) if run.path == folder]
        return any(finished_first_stage(run, self.settings) for run in runs)

    def share_first_stage(self) -> None:
        """Takes it from a relative. With none to take, the trial will train its own."""
        for folder in self.relatives:
            try:
                adopt_first_stage(folder, self.folder, self.settings)
            except (UserError, OSError) as error:
                log.warning("The first stage in %s could not be shared: %s", folder, error)

    def record_as_finished(self) -> None:
        results = json.loads((self.folder / "results.json").read_bytes())
        write_json(self.folder.with_suffix(".json"), {"settings": self._keys(), "results": results})

    def _keys(self) -> dict[str, Any]:
        keys = flatten_keys(json.loads(json.dumps(to_plain(self.settings))))
        return keys | {"data.root": str(Path(keys["data.root"]).expanduser().absolute())}


def plan(sweep: Sweep, workdir: Path, options: SweepOptions) -> list[Trial]:
    """Checks every trial's config. Seeds vary slowest, so that a sweep cut short has something in each row."""
    if twice := [name for name, count in Counter(row.name for row in sweep.rows).items() if count > 1]:
        raise UserError(f"Two rows of the sweep are named `{twice[0]}`. Give each its own name.")
    if "seed" in options.overrides or any("seed" in row.keys for row in sweep.rows):
        raise UserError("A sweep sets each trial's seed itself. Choose them with --seeds=0,1,2.")
    configs = {options.config or row.config or sweep.config for row in sweep.rows}
    if unused := set(options.roots) - configs:
        raise UserError(f"--data names `{unused.pop()}`, but this sweep's configs are: {', '.join(sorted(configs))}.")
    if len(configs) > 1 and "data.root" in options.overrides:
        raise UserError(
            f"This sweep reads several data sets. Pass {' '.join(f'--data={c}=DIR' for c in sorted(configs))}."
        )
    seeds = dict.fromkeys(options.seeds or sweep.seeds)
    workdir = workdir.expanduser().absolute()
    trials = [_trial(sweep, row, seed, workdir, options) for seed in seeds for row in sweep.rows]
    stages = {trial.folder: first_stage(trial.settings) for trial in trials}

    def relatives(folder: Path) -> tuple[Path, ...]:
        return tuple(other for other, stage in stages.items() if stage and stage == stages[folder] and other != folder)

    return [replace(trial, relatives=relatives(trial.folder)) if trial.settings.joint else trial for trial in trials]


def leaders(unfinished: Sequence[Trial]) -> dict[Path, Path]:
    """By folder: for each trial that should wait for its first stage, the trial that trains it."""
    # A backbone's own row needs training anyway, and a trial that has begun is ahead.
    ranked = sorted(unfinished, key=lambda trial: (trial.settings.joint is not None, not runs_in(trial.folder)))
    waits = {}
    for place, trial in enumerate(ranked):
        ahead = [other.folder for other in ranked[:place] if other.folder in trial.relatives]
        if ahead and not runs_in(trial.folder) and not trial.can_share():
            waits[trial.folder] = ahead[0]
    return waits


def _trial(sweep: Sweep, row: Row, seed: int, workdir: Path, options: SweepOptions) -> Trial:
    config, model, keys = options.config or row.config or sweep.config, row.model, dict(options.overrides)
    if config in options.roots:
        keys["data.root"] = options.roots[config]
    if any(column.startswith(("time.", "backbone.time.")) for column in sweep.columns):
        keys.setdefault("eval.timed", True)
    keys |= row.keys
    if options.small is not None:
        model, keys = model.removesuffix("_small") + "_small", {"train.minutes": options.small, **keys, **row.small}
    keys = {key: str(value) for key, value in keys.items()} | {"seed": str(seed)}
    spec = f"{find_config(config).absolute()}:{model}"
    # The checksum tells apart names that differ only in case or punctuation.
    slug = f"{re.sub(r'[^a-z0-9]+', '-', row.name.lower())[:60].strip('-')}-{zlib.crc32(row.name.encode()):08x}"
    folder = workdir / slug.lstrip("-") / f"seed{seed}"
    try:
        settings = load_settings(spec, keys)
        if runs := runs_in(folder):
            stored, manifest = runs[0].read()
            # A key that the row no longer sets goes back to the preset's value, or the table would misname the run.
            keys |= {key: str(x) for key, x in differences(settings, stored).items() if key in manifest.chosen_keys}
            settings = as_resumed(load_settings(spec, keys), stored)
    except UserError as error:
        raise UserError(f"Row `{row.name}`: {error}") from None
    flags = [f"--config={spec}", f"--workdir={folder}", *(f"--config.{key}={value}" for key, value in keys.items())]
    flags += [f"--plugin={Path(each).absolute() if Path(each).is_file() else each}" for each in options.plugins]
    return Trial(row, settings, folder, ("crossval" if sweep.crossval else "train", *flags))
