"""The label counts of scans that are read in place, remembered so that a start need not read them all again."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec

from iaf_jax.runtime.atomic import replacing
from iaf_jax.runtime.caches import cache_folder

Counts = dict[int, int]  # By code.
State = tuple[tuple[int, int, int], ...]


def state_of(files: Sequence[Path]) -> State:
    """The change time catches edits that keep the size and put the modification time back."""
    return tuple((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, files))


def tally_all(scans: Sequence[tuple[Path, ...]], count: Callable[[tuple[Path, ...]], Counts]) -> Iterator[Counts]:
    """For scans in one folder, each given by its files. What is new is saved after the last."""
    key = f"{scans[0][0].parent.resolve()} {count.__module__}".encode(errors="surrogateescape")
    memo = cache_folder("tallies") / f"{hashlib.sha256(key).hexdigest()[:24]}.json"
    try:
        known = msgspec.json.decode(memo.read_bytes(), type=dict[str, tuple[State, Counts]])
    except (OSError, msgspec.DecodeError):
        known = {}
    before = dict(known)
    for files in scans:
        if known.get(name := files[0].name, ((),))[0] != (state := state_of(files)):
            known[name] = state, count(files)
        yield known[name][1]
    if known != before:
        with replacing(memo) as temporary:
            temporary.write_bytes(msgspec.json.encode(known))
