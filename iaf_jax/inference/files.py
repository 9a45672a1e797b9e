"""Labelling scans from file to file."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from iaf_jax import io
from iaf_jax.data.folder import channels_of
from iaf_jax.data.scene import Scan
from iaf_jax.errors import UserError

if TYPE_CHECKING:
    from iaf_jax.inference.segmenter import Segmenter

log = logging.getLogger(__name__)


def pair_outputs(scans: Sequence[Path], output: str) -> dict[Path, Path]:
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
        io.check_format(target)
    identities = {_identity(file) for file in inputs if file.exists()}
    pairs: dict[str, tuple[Path, Path]] = {}
    for file in inputs:
        destination = target / file.name if to_folder else target
        if destination.exists() and _identity(destination) in identities:
            raise UserError(f"{destination} is an input, and inputs are never overwritten. Choose another --output.")
        # Some file systems ignore case.
        if clash := pairs.get(destination.name.casefold()):
            raise UserError(f"{clash[1]} and {file} would both be written to {destination}. Rename one of them.")
        pairs[destination.name.casefold()] = destination, file
    return dict(pairs.values())


def _identity(file: Path) -> tuple[int, int]:
    return file.stat().st_dev, file.stat().st_ino


def predict_files(
    segmenter: "Segmenter", pairs: dict[Path, Path], protocol: str = "coverage", picture: bool = False
) -> None:
    """Writes each scan with `prediction` and `confidence` added. A bad file does not stop the others."""
    failures = []
    for destination, source in pairs.items():
        try:
            cloud = io.read(source)
            result = segmenter.predict_scan(Scan(cloud.xyz, channels_of(cloud)), str(source), protocol)
            io.write(destination, cloud.with_fields({"prediction": result.labels, "confidence": result.confidence}))
        except (UserError, OSError) as error:
            failures.append(str(error))
            continue
        log.info("Wrote %s (%s points).", destination, f"{len(cloud):,}")
        if picture:
            from iaf_jax.report.pictures import save_prediction_picture

            save_prediction_picture(destination.with_suffix(".png"), cloud, result.labels, segmenter.classes)
            log.info("Wrote %s.", destination.with_suffix(".png"))
    if failures:
        summary = [f"{len(failures)} of {len(pairs)} scans were not labelled:"] * (len(pairs) > 1)
        raise UserError("\n".join(summary + failures))
