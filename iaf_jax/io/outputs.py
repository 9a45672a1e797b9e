"""Choosing output paths that harm no input."""

import os
from collections.abc import Sequence
from pathlib import Path

from iaf_jax import io
from iaf_jax.errors import UserError
from iaf_jax.io.kitti import label_file


def pair_outputs(scans: Sequence[Path], output: str, also_read: Sequence[Path] = ()) -> dict[Path, Path]:
    """The input of each output file. A folder among `scans` stands for the scans in it."""
    inputs = [file for path in scans for file in (io.scans_in(path) if path.is_dir() else [path])]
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
    companions = filter(None, (label_file(file) for file in inputs if file.suffix.lower() == ".bin"))
    identities = {_identity(file) for file in (*inputs, *companions, *also_read) if file.exists()}
    pairs: dict[str, tuple[Path, Path]] = {}
    for file in inputs:
        destination = target / _writable_name(file) if to_folder else target
        for written in (destination, destination.with_suffix(".label"))[: 1 + (destination.suffix.lower() == ".bin")]:
            if written.exists() and _identity(written) in identities:
                raise UserError(f"{written} is an input, and inputs are never overwritten. Choose another output.")
        if clash := pairs.get(destination.name.casefold()):  # Some file systems ignore case.
            raise UserError(f"{clash[1]} and {file} would both be written to {destination}. Rename one of them.")
        pairs[destination.name.casefold()] = destination, file
    return dict(pairs.values())


def _writable_name(file: Path) -> str:
    return f"{file.stem}.laz" if file.suffix.lower() == ".e57" else file.name


def _identity(file: Path) -> tuple[int, int]:
    return file.stat().st_dev, file.stat().st_ino
