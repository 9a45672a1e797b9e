"""A model's classes, and the label maps that take the codes in users' files to them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

import msgspec
import numpy as np
from jaxtyping import Bool, Int, Int32

from iaf_jax.errors import UserError

IGNORED = -1  # The target of a point that is neither trained on nor scored.

# A point's target is its class's number or, counting on from the last class, the number of one of these sets of
# classes, which stands for any of them.
Groups = tuple[tuple[int, ...], ...]


class Classes(msgspec.Struct, frozen=True):
    codes: tuple[int, ...]  # What each is written as.
    names: tuple[str, ...]
    ignore: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def unlabelled_code(self) -> int:
        """Marks points that cannot be labelled."""
        return min(0, *self.codes) - 1

    @property
    def legend(self) -> "Legend":
        return Legend({code: (name,) for code, name in zip(self.codes, self.names, strict=True)}, self.ignore)

    def in_order(self, codes: tuple[int, ...]) -> "Classes":
        """Numbered as a model with these codes has them, if it has the same ones."""
        names = dict(zip(self.codes, self.names, strict=True))
        return Classes(codes, tuple(map(names.__getitem__, codes)), self.ignore) if set(codes) == set(names) else self

    def numbers(self, codes: Int[np.ndarray, " n"]) -> Int32[np.ndarray, " n"]:
        """The class number of each code that the model writes, or `IGNORED`."""
        return _looked_up({code: number for number, code in enumerate(self.codes)}, codes)


class Legend(msgspec.Struct, frozen=True):
    """What the codes of some scans mean, as a dataset.json says."""

    names: dict[int, tuple[str, ...]] | None = None  # None: each code that is found is a class.
    ignore: tuple[int, ...] = ()


@dataclass(frozen=True)
class LabelMap:
    """From one scan's codes to targets."""

    targets: Mapping[int, int]
    ignore: tuple[int, ...]
    size: int  # The number of classes and groups.

    def __call__(self, codes: Int[np.ndarray, " n"]) -> Int32[np.ndarray, " n"]:
        return _looked_up(self.targets, codes)

    def check(self, codes: Iterable[int], origin: object) -> None:
        """A negative code always may mean that a point is unlabelled."""
        if unknown := sorted(code for code in set(codes) - {*self.targets, *self.ignore} if code >= 0):
            raise UserError(
                f"{origin} has the label codes {unknown[:10]}, which are neither classes {list(self.targets)} nor "
                f'ignored {list(self.ignore)}. Correct the file, or add them to "classes" or "ignore" in dataset.json.'
            )


def classes_of(legends: Sequence[Legend]) -> Classes:
    """Classes meet by name. Each is written as its lowest code that no other has taken.

    The first legend chooses first, and codes that stand for several classes come last.
    """
    spelling = {_plain(name): name for each in legends[::-1] for names in (each.names or {}).values() for name in names}
    claims = sorted(
        (len(names) > 1, place > 0, code, _plain(name))
        for place, legend in enumerate(legends)
        for code, names in (legend.names or {}).items()
        for name in names
    )
    owners: dict[int, str] = {}
    for *_, code, name in claims:
        if name not in owners.values():
            owners.setdefault(code, name)
    spare = count(max((code for *_, code, _ in claims), default=0) + 1)
    owners |= {next(spare): name for name in sorted(spelling.keys() - owners.values())}
    codes = tuple(sorted(owners))
    return Classes(codes, tuple(spelling[owners[code]] for code in codes), legends[0].ignore)


def label_maps(legends: Sequence[Legend], classes: Classes) -> tuple[list[LabelMap], Groups]:
    distinct = {id(legend): legend for legend in legends}  # Thousands of scans may share one.
    meanings = {key: _meanings(legend, classes) for key, legend in distinct.items()}
    groups = tuple(sorted({numbers for each in meanings.values() for numbers in each.values() if len(numbers) > 1}))
    targets = {numbers: target for target, numbers in enumerate([*zip(range(len(classes))), *groups])}
    maps = {
        key: LabelMap({code: targets[x] for code, x in meanings[key].items()}, _ignored(legend, classes), len(targets))
        for key, legend in distinct.items()
    }
    return [maps[id(legend)] for legend in legends], groups


def _ignored(legend: Legend, classes: Classes) -> tuple[int, ...]:
    return tuple(sorted({*legend.ignore, *classes.ignore} - set(legend.names or ())))


def _meanings(legend: Legend, classes: Classes) -> dict[int, tuple[int, ...]]:
    """Each code's class numbers. A name that the classes lack goes by its code, as a run's may have no names."""
    by_code: dict[int, tuple[int, ...]] = {
        code: (number,) for number, code in enumerate(classes.codes) if code not in legend.ignore
    }
    if legend.names is None:
        return by_code
    by_name, meanings = {_plain(name): number for number, name in enumerate(classes.names)}, {}
    for code, names in legend.names.items():
        numbers = tuple(sorted({by_name[name] for name in map(_plain, names) if name in by_name}))
        meanings[code] = numbers or by_code.get(code, ())
    return {code: numbers for code, numbers in meanings.items() if numbers}


def membership(classes: int, groups: Groups) -> Bool[np.ndarray, "targets classes"]:
    """The classes that are right for each target."""
    table = np.eye(classes + len(groups), classes, dtype=bool)
    for row, numbers in enumerate(groups, classes):
        table[row, list(numbers)] = True
    return table


def settled(
    targets: Int[np.ndarray, " n"], predicted: Int[np.ndarray, " n"], classes: int, groups: Groups
) -> Int[np.ndarray, " n"]:
    """The true class numbers to score against. That of a group is the predicted one if it fits, and else its first."""
    if not groups:
        return targets
    table = membership(classes, groups)
    fits = table[targets, predicted] & (predicted != IGNORED)
    return np.where(targets == IGNORED, IGNORED, np.where(fits, predicted, table.argmax(axis=1)[targets]))


def _plain(name: str) -> str:
    return name.strip().casefold()


def _looked_up(table: Mapping[int, int], codes: Int[np.ndarray, " n"]) -> Int32[np.ndarray, " n"]:
    keys, values = np.array(sorted(table.items()) or [(0, IGNORED)]).T
    place = np.searchsorted(keys, codes).clip(max=len(keys) - 1)
    return np.where(keys[place] == codes, values[place], IGNORED).astype(np.int32)
