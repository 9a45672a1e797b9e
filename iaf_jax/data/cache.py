"""Scenes on disk, ready to map into memory, filed under the state of the files they came from."""

import hashlib
import json
import logging
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from iaf_jax.data.cells import CellIndex
from iaf_jax.data.classes import LabelMap, Legend
from iaf_jax.data.scene import RawScene, Scene
from iaf_jax.data.surfaces import kind_of
from iaf_jax.data.tallies import Counts, state_of, tally_all
from iaf_jax.errors import UserError
from iaf_jax.runtime.atomic import replacing
from iaf_jax.runtime.caches import cache_folder

log = logging.getLogger(__name__)

_LISTS = ("notes", "no_class", "flagged", "label_rivals")
_IN_USE_SECONDS = 24 * 3600  # A run that began before a file changed may still be reading its old scene.


class InPlace(NamedTuple):
    """For scans so many, and so quick to read, that each is read whenever it is wanted and never copied."""

    tally: Callable[[tuple[Path, ...]], Counts]  # From the files.
    channels: tuple[str, ...]


@dataclass(frozen=True)
class Source:
    """Where one scene comes from."""

    name: str
    files: tuple[Path, ...]  # Every file that `reader` opens.
    reader: Callable[..., RawScene]  # Called with the files, then the arguments.
    arguments: tuple[Any, ...] = ()
    legend: Legend | None = None  # If it is not the data set's.
    in_place: InPlace | None = None


@dataclass(frozen=True, eq=False)
class StoredScene:
    name: str
    origin_file: Path
    size: int
    code_counts: dict[int, int]
    channels: tuple[str, ...]
    notes: tuple[str, ...]
    no_class: tuple[int, ...]
    flagged: tuple[int, ...]
    label_rivals: tuple[str, ...]
    label_field: str
    open: Callable[[], Scene]  # Maps it anew each time, so thousands of scenes hold no file open.
    labels: LabelMap = LabelMap({}, (), 0)  # Known once all of a data set has been read.  # noqa: RUF009
    is_in_place: bool = False  # Opening it reads its files.

    @cached_property
    def hidden(self) -> tuple[int, ...]:
        """The codes of the points that are kept from the network: those that are flagged, and have no class."""
        return tuple(code for code in self.flagged if code in self.code_counts and code not in self.labels.targets)

    @cached_property
    def is_indoors(self) -> bool:
        return kind_of(self.open()) == "indoor"

    @property
    def hidden_size(self) -> int:
        return sum(self.code_counts[code] for code in self.hidden)

    @cached_property
    def counts(self) -> Int[np.ndarray, " targets"]:
        """The points with each target."""
        counts = np.zeros(self.labels.size, int)
        for code, target in self.labels.targets.items():
            counts[target] += self.code_counts.get(code, 0)
        return counts


def store_all(sources: Sequence[Source], quietly: bool = False) -> list[StoredScene]:
    scenes = list(tqdm(_stored(sources), "Reading", len(sources), unit="scan", delay=2, leave=False, disable=None))
    for note in dict.fromkeys(note for scene in scenes for note in scene.notes if not quietly):
        log.warning(note)
    return scenes


def _stored(sources: Sequence[Source]) -> Iterator[StoredScene]:
    for (how, _), together in groupby(sources, lambda source: (source.in_place, source.files[0].parent)):
        if not how:
            yield from map(store, together)
            continue
        group = list(together)
        for source, counts in zip(group, tally_all([each.files for each in group], how.tally), strict=True):
            facts = source.name, source.files[0], sum(counts.values()), counts, how.channels
            yield StoredScene(*facts, (), (), (), (), "", partial(_read_in_place, source), is_in_place=True)


def _read_in_place(source: Source) -> Scene:
    return Scene.of(_read(source))


def _read(source: Source) -> RawScene:
    scan = source.reader(source.files, *source.arguments)
    if not np.isfinite(scan.xyz).all(axis=1).any():
        raise UserError(f"{source.files[0]} has no point with a finite position. Replace or remove it.")
    return scan


def store(source: Source) -> StoredScene:
    """Reads the source, unless neither it nor the code that reads it has changed since the last time."""
    points_file = _folder_of(source) / f"{_digest([state_of(source.files), _reader_code()])}.npy"
    try:
        return _load(source, points_file)
    except Exception:  # Missing or damaged, in any way: the source has it all.
        _save(source, points_file)
        return _load(source, points_file)


def forget(source: Source) -> None:
    """For a source that is about to be deleted."""
    shutil.rmtree(_folder_of(source), ignore_errors=True)


def _folder_of(source: Source) -> Path:
    files = [str(file.resolve()) for file in source.files]
    return cache_folder("scenes") / _digest([files, _describe(source.reader), *map(_describe, source.arguments)])


def hold(source: Source, labels: LabelMap) -> StoredScene:
    """Reads the source into memory, for a scene that will not be wanted again."""
    scan = source.reader(source.files, *source.arguments)
    scene = Scene.of(scan)
    codes, counts = np.unique(scene.points["code"], return_counts=True)
    facts = source.name, source.files[0], len(scene), dict(zip(codes.tolist(), counts.tolist(), strict=True))
    remarks = {key: getattr(scan, key) for key in (*_LISTS, "label_field")}
    return StoredScene(*facts, tuple(scan.channels), **remarks, open=lambda: scene, labels=labels)


def _save(source: Source, points_file: Path) -> None:
    scene = Scene.of(scan := _read(source))
    codes, counts = np.unique([] if scan.codes is None else scene.points["code"], return_counts=True)
    remarks = {key: getattr(scan, key) for key in (*_LISTS, "label_field")}
    summary = json.dumps({"channels": list(scan.channels), "digest": _spot_check(scene.points), **remarks})
    with replacing(points_file) as temporary:
        np.save(temporary, scene.points)
    with replacing(points_file.with_suffix(".npz")) as temporary:
        np.savez(
            temporary,
            codes=codes,
            counts=counts,
            summary=summary,
            box=[scene.origin, scene.extent],
            **scene.index._asdict(),
        )
    for outdated in points_file.parent.glob("*.npy"):
        with suppress(FileNotFoundError):
            if time.time() - outdated.stat().st_mtime > _IN_USE_SECONDS:
                outdated.unlink()
                outdated.with_suffix(".npz").unlink()


def _load(source: Source, points_file: Path) -> StoredScene:
    with np.load(points_file.with_suffix(".npz")) as saved:
        index, summary = (
            CellIndex(float(saved["size"]), saved["keys"], saved["starts"]),
            json.loads(str(saved["summary"])),
        )
        code_counts = dict(zip(saved["codes"].tolist(), saved["counts"].tolist(), strict=True))
        points = np.load(points_file, mmap_mode="r")
        reopen = partial(_map, points_file, (points.dtype, points.offset), index, saved["box"])
    if _spot_check(points) != summary["digest"]:
        raise ValueError(f"{points_file} is damaged.")
    lists: dict[str, Any] = {key: tuple(summary[key]) for key in ("channels", *_LISTS)}
    facts = source.name, source.files[0], len(points), code_counts
    return StoredScene(*facts, **lists, label_field=summary["label_field"], open=reopen)


def _spot_check(points: np.ndarray) -> int:
    """Reading every scene whole at each start would take too long. Damage comes in long stretches."""
    return zlib.crc32(points["xyz"][np.linspace(0, len(points) - 1, 256).astype(int)].tobytes())


def _map(points_file: Path, layout: tuple[np.dtype, int], index: CellIndex, box: np.ndarray) -> Scene:
    """Not `np.load`, which parses its header with `ast`: on Python 3.11 that fails now and then in threads."""
    os.utime(points_file)  # Marks it as in use.
    return Scene(np.asarray(np.memmap(points_file, layout[0], "r", layout[1])), index, *box)


@cache
def _reader_code() -> str:
    """Stands in for a format version that someone would have to remember to raise."""
    package = Path(__file__).parent.parent
    return _digest(
        [file.read_bytes() for folder in ("io", "data") for file in sorted(package.glob(f"{folder}/**/*.py"))]
    )


def _describe(argument: Any) -> Any:
    return f"{argument.__module__}.{argument.__name__}" if callable(argument) else argument


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]
