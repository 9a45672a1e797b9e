"""Choosing output paths that harm no input."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from iaf_jax import io
from iaf_jax.errors import UserError
from iaf_jax.io.folders import companions, files_under
from iaf_jax.io.kitti import read_labels


def pair_outputs(scans: Sequence[Path], output: str, also_read: Sequence[Path] = ()) -> dict[Path, Path]:
    """The input of each output file. A folder among `scans` stands for the scans under it, and is mirrored."""
    inputs = list(_inputs(scans, Path(output)))
    if not inputs:
        raise UserError(f"{scans[0]} holds no scans. They must be {', '.join(io.EXTENSIONS)} files.")
    target = Path(output)
    to_folder = target.is_dir() or output.endswith(("/", os.sep)) or not target.suffix
    if not to_folder and len(inputs) > 1:
        if target.suffix.lower() in io.EXTENSIONS:
            raise UserError(f"--output={output} is one file, but there are {len(inputs)} scans. Name a folder.")
        to_folder = True
    if not to_folder:
        io.check_writable(target)
    read = (*also_read, *(each for file, _ in inputs for each in (file, *companions(file))))
    identities = {_identity(file) for file in read if file.exists()}
    pairs: dict[str, tuple[Path, Path]] = {}
    for file, name in inputs:
        destination = (
            target / (name.with_suffix(".laz") if name.suffix.lower() == ".e57" else name) if to_folder else target
        )
        for written in (destination, destination.with_suffix(".label"))[: 1 + (destination.suffix.lower() == ".bin")]:
            if written.exists() and _identity(written) in identities:
                raise UserError(f"{written} is an input, and inputs are never overwritten. Choose another output.")
        if clash := pairs.get(str(destination).casefold()):  # Some file systems ignore case.
            raise UserError(f"{clash[1]} and {file} would both be written to {destination}. Rename one of them.")
        pairs[str(destination).casefold()] = destination, file
    return dict(pairs.values())


def check_replaceable(path: Path, is_ours: Callable[[io.Cloud], object], remedy: str) -> None:
    """Refuses a file that holds anything but an earlier output."""
    if path.suffix.lower() in (".bin", ".label"):  # There is no room for a mark, but we write no instance ids.
        labels = path.with_suffix(".label")
        replaceable = not read_labels(labels)[1].any() if labels.exists() else not path.exists()
    else:
        replaceable = not (path.exists() and path.stat().st_size)
        with suppress(UserError):
            replaceable = replaceable or bool(is_ours(next(io.read_chunks(path, None, 1000))))
    if not replaceable:
        raise UserError(f"{path} exists and is not an earlier output, so it is not overwritten. {remedy}")


def _inputs(scans: Sequence[Path], output: Path) -> Iterator[tuple[Path, Path]]:
    """Each with its name in the output folder, which may itself lie among them."""
    for path in scans:
        if path.is_dir():
            yield from ((file, file.relative_to(path)) for file in files_under(path, io.EXTENSIONS, [output.resolve()]))
        else:
            yield path, Path(path.name)


def _identity(file: Path) -> tuple[int, int]:
    return file.stat().st_dev, file.stat().st_ino
