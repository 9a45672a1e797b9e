"""Refusing a scan that is plainly on its side, in another unit or of another kind, and warning of an unusual one."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from iaf_jax.data.experience import Experience, Impression, misfit
from iaf_jax.data.scale import Dimensions, measure
from iaf_jax.data.scene import OWN_COLUMNS, RawScene, Scene
from iaf_jax.data.surfaces import Kind, kind_of, storey_height
from iaf_jax.errors import UserError
from iaf_jax.io.channels import channel
from iaf_jax.io.frame import METRES_PER_UNIT, UP_AXES, turn_upright

log = logging.getLogger(__name__)

_ENOUGH_POINTS = 2000  # To tell a wrong scan from a small sample.
_TOO_SPARSE = 12  # A spacing of this many times the network's resolution leaves it nothing to read.
_UNUSUALLY_SPARSE = 6  # Times the training scans' spacing. Training thins crops to about 5.
_UNUSUALLY_UNSURE = 0.08
_LEAST_RESEMBLANCE = 0.45  # A model that finds its own validation scans less familiar has learned too little to judge.
_MOST_PROBED = 400_000
_UNITS = ("m", "ft", "in", "cm", "mm", "km")
_DESCRIPTIONS = {"indoor": "an interior", "aerial": "a survey from the air"}
_OVERRULE = "--no-check (check_scale=False in Python) labels it as it is."


class Reading(NamedTuple):
    """How a scan's coordinates were taken, and which of that is beyond doubt."""

    metres: float = 1.0  # In the file's unit.
    up_axis: str = "z"
    unit_stated: bool = False  # By the user.
    axis_stated: bool = False  # By the user, or by a CRS.
    unit_in_file: bool = False  # That is believed too, unless it is absurd.


class _Guess(NamedTuple):
    """Another way to read the scan."""

    flags: str
    matrix: Float[np.ndarray, "3 3"]
    factor: float


@dataclass(frozen=True)
class Vetting:
    name: str
    reading: Reading
    resolution: float  # The network's, in metres.
    experience: Experience | None
    usual: Impression | None  # Of the validation scans.
    probe: Callable[[Scene], Impression]  # Runs the network on a few crops.

    def before_labelling(self, scene: Scene) -> None:
        """Goes by shape alone. A glance clears most scans, and only the full measure can refuse one."""
        if len(scene) < _ENOUGH_POINTS:
            return
        if self._is_foreign(kind_of(scene, _ENOUGH_POINTS)) and self._is_foreign(kind := kind_of(scene)):
            self._check_kind(scene, kind)
        glance = measure(scene, places=1)
        if self._absurdity(glance) or self._is_sparse(glance):
            self._check_scale(measure(scene))

    def after_labelling(self, scene: Scene, numbers: Int[np.ndarray, " n"], chances: Float[np.ndarray, " n"]) -> None:
        """If the network did not find the scan familiar, asks whether it would in another frame."""
        if len(scene) < _ENOUGH_POINTS or not (self.experience and self.usual):
            return
        own, usual = self.experience.impression(numbers, chances), self.usual
        doubt = usual.probability - own.probability
        familiarity, odd_height = (
            own.resemblance / max(usual.resemblance, 1e-9),
            self._height_misfit(scene.extent[2]) > 0.3,
        )
        if (familiarity < 0.88 and doubt > 0.07) or (familiarity < 1 and odd_height):
            self._check_frame(scene, max(usual.resemblance, _LEAST_RESEMBLANCE))
        if doubt > _UNUSUALLY_UNSURE:
            log.warning(
                "%s is unlike the training scans: the model gives its labels a mean probability of %.2f, against its "
                "usual %.2f. Check the result, and expect `confidence` to be too high.",
                *(self.name, own.probability, usual.probability),
            )

    def _is_foreign(self, kind: Kind) -> bool:
        """A scan of no plain kind is at home anywhere, except that it may be an aerial one on its side."""
        kinds = self.experience.kinds if self.experience else ("other",)
        return kind not in kinds and (kinds == ("aerial",) or (kinds == ("indoor",) and kind == "aerial"))

    def _check_kind(self, scene: Scene, kind: Kind) -> None:
        assert self.experience
        home, sample = self.experience.kinds[0], _middle(scene)
        turns = [guess for guess in self._guesses() if guess.factor == 1 and home == "aerial"]
        if upright := {g.flags: each for g in turns if kind_of(each := _reread(sample, g)) == home}:
            self._refuse_frame(max(upright, key=lambda flags: self.probe(upright[flags]).resemblance))
        if kind != "other":
            raise UserError(
                f"{self.name} looks like {_DESCRIPTIONS[kind]}, but each scan that the model was trained on is "
                f"{_DESCRIPTIONS[home]}. Use a model trained on such scans. {_OVERRULE}"
            )

    def _absurdity(self, dimensions: Dimensions) -> str | None:
        if dimensions.spacing > _TOO_SPARSE * self.resolution:
            return f"its points lie {dimensions.spacing:.3g} m apart"
        return f"it is only {dimensions.extent:.3g} m across" if 0 < dimensions.extent < self.resolution else None

    def _is_sparse(self, dimensions: Dimensions) -> bool:
        return self.experience is not None and dimensions.spacing > _UNUSUALLY_SPARSE * self.experience.spacing[1]

    def _check_scale(self, dimensions: Dimensions) -> None:
        if (problem := self._absurdity(dimensions)) and not self.reading.unit_stated:
            raise UserError(
                f"{self.name}: {problem}, but the model reads detail of {self.resolution:.3g} m. If the file is in "
                f"another unit, pass it: --unit={self._likeliest_unit(dimensions)} fits best. Otherwise use a model "
                f"trained on such scans. {_OVERRULE}"
            )
        if self._is_sparse(dimensions):
            log.warning(
                "%s is far sparser than the training scans, with points %.2g m apart. Check the result.",
                *(self.name, dimensions.spacing),
            )

    def _likeliest_unit(self, dimensions: Dimensions) -> str:
        def oddness(unit: str) -> float:
            spacing, extent, height = np.multiply(dimensions, METRES_PER_UNIT[unit] / self.reading.metres)
            if not (known := self.experience):
                return misfit(spacing, (self.resolution / 2, self.resolution))
            return misfit(spacing, known.spacing) + misfit(extent, known.extent) + misfit(height, known.height)

        return min((unit for unit in _UNITS if METRES_PER_UNIT[unit] != self.reading.metres), key=oddness)

    def _height_misfit(self, height: float) -> float:
        """Rooms are much alike in height. Outdoors, it depends on the hills."""
        return misfit(height, self.experience.height) if self.experience and self.experience.kinds == ("indoor",) else 0

    def _check_frame(self, scene: Scene, usual: float) -> None:
        """Another frame must make the scan both more familiar, and familiar. A likelier height lowers both bars."""
        assert self.experience
        kind, candidates = kind_of(scene), []
        oddness = min(map(self._height_misfit, (scene.extent[2], storey_height(scene))))  # Storeys may be stacked.
        for guess in self._guesses():
            extent = scene.extent @ np.abs(guess.matrix)
            support = np.clip(oddness - self._height_misfit(extent[2]), -1, 1)
            stays_level = abs(guess.matrix[2, 2]) > 0
            if (guess.factor == 1 or support > 0.5) and (stays_level or kind != "aerial"):
                candidates.append((guess, support, self._height_misfit(extent[2])))
        if not candidates:
            return
        sample, closest = _middle(scene), min(error for *_, error in candidates)
        own, found = self.probe(Scene.of(sample)).resemblance / usual, {}
        for guess, support, error in candidates:
            if guess.factor == 1 or error < closest + 0.7:
                theirs = self.probe(_reread(sample, guess)).resemblance / usual
                if theirs - own + 0.1 * support > 0.1 and theirs > 0.86 - 0.3 * support:
                    found[guess.flags] = theirs + 0.1 * support
        if found:
            self._refuse_frame(max(found, key=found.__getitem__))

    def _guesses(self) -> Iterator[_Guess]:
        reading = self.reading
        axes = [reading.up_axis] if reading.axis_stated else UP_AXES
        units = {"": 1.0}
        if not (reading.unit_stated or reading.unit_in_file):
            others = {unit: METRES_PER_UNIT[unit] / reading.metres for unit in _UNITS}
            units |= {f"--unit={unit}": factor for unit, factor in others.items() if factor != 1}
        undo = turn_upright(np.eye(3), reading.up_axis).T
        for axis, (unit, factor) in product(axes, units.items()):
            if flags := " ".join(filter(None, [unit, f"--up-axis={axis}" * (axis != reading.up_axis)])):
                yield _Guess(flags, factor * turn_upright(undo, axis), factor)

    def _refuse_frame(self, flags: str) -> None:
        faults = ["in another unit"] * ("--unit" in flags) + ["not upright"] * ("--up-axis" in flags)
        raise UserError(
            f"{self.name} seems to be {' and '.join(faults)}: it looks much more like the training scans with {flags}. "
            f"Pass that. {_OVERRULE}"
        )


def _middle(scene: Scene) -> RawScene:
    """All of a small scene, and the points around the middle of a large one."""
    points = scene.points
    if len(points) > _MOST_PROBED:
        distance = np.abs(points["xyz"] - np.median(points["xyz"][::100], axis=0)).max(axis=1)
        points = points[np.argpartition(distance, _MOST_PROBED)[:_MOST_PROBED]]
    names = [name for name in points.dtype.names or () if name not in OWN_COLUMNS]
    return RawScene(points["xyz"], {name: points[name] for name in names})


def _reread(scan: RawScene, guess: _Guess) -> Scene:
    turned = {name: x @ guess.matrix / guess.factor for name, x in scan.channels.items() if channel(name).is_direction}
    return Scene.of(RawScene(scan.xyz @ guess.matrix, scan.channels | turned))
