"""What a sweep file declares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from iaf_jax.errors import UserError
from iaf_jax.runtime.plugins import blamed_on, run_file


@dataclass(frozen=True)
class Row:
    """One line of the table, which is trained once for each seed."""

    name: str
    model: str
    keys: Mapping[str, Any] = field(default_factory=dict)  # Config keys to change.
    paper: Mapping[str, float] = field(default_factory=dict)  # Published figures, by column.
    config: str = ""  # In place of the sweep's.
    small: Mapping[str, Any] = field(default_factory=dict)  # Keys that differ again when the sweep is scaled down.


@dataclass(frozen=True)
class Sweep:
    title: str
    config: str
    rows: Sequence[Row]
    seeds: Sequence[int] = (0, 1, 2)
    columns: Sequence[str] = ("miou",)  # Keys of results.json, with dots for nesting.
    crossval: bool = False  # Each trial is S3DIS's 6-fold cross-validation.


def grid(model: str, choices: Mapping[str, Sequence[Any]]) -> list[Row]:
    """A row for every combination of the keys' values."""
    combinations = (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))
    return [Row(", ".join(f"{key}={value}" for key, value in keys.items()), model, keys) for keys in combinations]


def control(model: str, name: str = "control: no regions", config: str = "") -> Row:
    """What the region module has to beat: a `refl_` model's second stage and head, with no regions."""
    return Row(name, model, {"model.context": False}, config=config)


def load_sweep(path: Path) -> Sweep:
    if not path.is_file():
        raise UserError(f"There is no sweep file {path}. The shipped ones are in the repository's launch/sweeps/.")
    with blamed_on(f"{path} must define SWEEP = Sweep(...), but"):
        sweep = run_file(path).SWEEP
    if not isinstance(sweep, Sweep) or not sweep.rows or not all(isinstance(row, Row) for row in sweep.rows):
        raise UserError(f"{path} must define SWEEP = Sweep(...), with a list of one or more Row(...).")
    return sweep
