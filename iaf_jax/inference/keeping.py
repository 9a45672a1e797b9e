"""The points whose own class stands: LAS's noise, overlap and withheld ones, and those that the user names."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from iaf_jax.data.classes import Classes
from iaf_jax.data.scene import RawScene
from iaf_jax.inference.prediction import Prediction
from iaf_jax.io import Cloud
from iaf_jax.io.cloud import as_codes
from iaf_jax.io.conventions import LAS_FLAGGED, is_las_classification


@dataclass
class Keeper:
    label_field: str | None
    codes: tuple[int, ...]
    visible: tuple[int, ...]
    withholds: bool
    _seen: int = 0
    _kept: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # Rows and their codes.

    @staticmethod
    def of(cloud: Cloud, classes: Classes, named: Sequence[int] | None, standard: bool) -> "Keeper":
        """Unless its classes are the `standard` ones, a model decides those of LAS's flagged codes that it has."""
        is_las = named is not None and is_las_classification(cloud.name, "classification")
        visible = tuple(code for code in classes.codes if not (standard and code in LAS_FLAGGED))
        codes = (*(named or ()), *(code for code in LAS_FLAGGED * is_las if code not in visible))
        return Keeper("classification" if is_las else cloud.label_field() if codes else None, codes, visible, is_las)

    def hide(self, chunk: Cloud, scan: RawScene) -> RawScene:
        """Takes their positions away. A class that the model knows stays in view, as context for the rest."""
        first, self._seen = self._seen, self._seen + len(chunk)
        if not self.label_field:
            return scan
        codes = as_codes(chunk.fields[self.label_field], chunk.name)
        withheld = chunk.fields["withheld"] != 0 if self.withholds else np.zeros(len(codes), bool)
        if not len(rows := np.flatnonzero(np.isin(codes, self.codes) | withheld)):
            return scan
        self._kept.append((first + rows, codes[rows]))
        xyz = scan.xyz.copy()
        xyz[rows[withheld[rows] | ~np.isin(codes[rows], self.visible)]] = np.nan
        return scan._replace(xyz=xyz)

    def restore(self, result: Prediction) -> int:
        """Gives them their own codes, with no confidence of the model's, and counts them."""
        for rows, codes in self._kept:
            result.labels[rows], result.confidence[rows] = codes, 0
        return sum(len(rows) for rows, _ in self._kept)
