"""Between the class codes in users' files and the network's class numbers."""

from collections.abc import Iterable

import msgspec
import numpy as np
from jaxtyping import Int, Int32

from iaf_jax.errors import UserError
from iaf_jax.io.cloud import NO_LABEL

IGNORED = -1  # The class number of a point that is neither trained on nor scored.


class Classes(msgspec.Struct, frozen=True):
    codes: tuple[int, ...]
    names: tuple[str, ...]
    ignore: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def unlabelled_code(self) -> int:
        """Marks points that cannot be labelled."""
        return min(0, *self.codes) - 1

    def check(self, codes: Iterable[int], origin: object) -> None:
        if unknown := sorted(set(codes) - {*self.codes, *self.ignore, NO_LABEL}):
            raise UserError(
                f"{origin} has the label codes {unknown[:10]}, which are neither classes {list(self.codes)} nor "
                f'ignored {list(self.ignore)}. Correct the file, or add them to "classes" or "ignore" in dataset.json.'
            )

    def numbers(self, codes: Int[np.ndarray, " n"]) -> Int32[np.ndarray, " n"]:
        """The class number of each code, or `IGNORED`."""
        order = np.argsort(self.codes).astype(np.int32)
        ascending = np.array(self.codes)[order]
        place = np.searchsorted(ascending, codes).clip(max=len(self) - 1)
        return np.where(ascending[place] == codes, order[place], IGNORED)
