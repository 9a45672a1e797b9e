"""From a sweep and the user's options to the runs that it takes."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from iaf_jax.errors import UserError
from iaf_jax.runtime.atomic import write_json
from iaf_jax.settings.configs import find_config, load_settings
from iaf_jax.settings.inheritance import as_resumed, differences
from iaf_jax.settings.schema import Settings, flatten_keys, to_plain
from iaf_jax.storage.run_folder import RunFolder
from iaf_jax.sweeps.definition import Row, Sweep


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
    return [_trial(sweep, row, seed, workdir.expanduser().absolute(), options) for seed in seeds for row in sweep.rows]


def _trial(sweep: Sweep, row: Row, seed: int, workdir: Path, options: SweepOptions) -> Trial:
    config, model, keys = options.config or row.config or sweep.config, row.model, dict(options.overrides)
    if config in options.roots:
        keys["data.root"] = options.roots[config]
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
        if run := next(
            (each for each in map(RunFolder, (folder, *folder.glob("Area_*"))) if each.has_checkpoint()), None
        ):
            stored, manifest = run.read()
            # A key that the row no longer sets goes back to the preset's value, or the table would misname the run.
            keys |= {key: str(x) for key, x in differences(settings, stored).items() if key in manifest.chosen_keys}
            settings = as_resumed(load_settings(spec, keys), stored)
    except UserError as error:
        raise UserError(f"Row `{row.name}`: {error}") from None
    flags = [f"--config={spec}", f"--workdir={folder}", *(f"--config.{key}={value}" for key, value in keys.items())]
    flags += [f"--plugin={Path(each).absolute() if Path(each).is_file() else each}" for each in options.plugins]
    return Trial(row, settings, folder, ("crossval" if sweep.crossval else "train", *flags))
