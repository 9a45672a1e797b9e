"""Submissions to the ScanNet benchmark."""

import logging
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from iaf_jax.data.datasets import scannet
from iaf_jax.errors import UserError
from iaf_jax.inference.prediction import Request
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.runtime.atomic import replacing

log = logging.getLogger(__name__)


def write_submission(
    segmenter: Segmenter, output: Path, root: Path | None = None, split: str = "test", protocol: str | None = None
) -> None:
    """Writes <id>.txt for each scan, with one NYU40 id per vertex: into a .zip, or else into a folder."""
    root = root or Path(segmenter.model.settings.data.root)
    if foreign := set(segmenter.classes.codes) - set(scannet.CLASSES.codes):
        raise UserError(f"The run predicts the codes {sorted(foreign)}, which are not ScanNet's. Train it on ScanNet.")
    splits, _ = scannet.find_splits(root)
    if not splits[split]:
        found = ", ".join(f"{len(scans)} {name}" for name, scans in splits.items())
        raise UserError(
            f"{root} has no {split} scans (it has {found}). Download scans_test/, or pass --data or --split."
        )
    if len(splits[split]) != scannet.SCANS_PER_SPLIT[split]:
        log.warning("%s has %d of the %d %s scans.", root, len(splits[split]), scannet.SCANS_PER_SPLIT[split], split)

    def label_scans() -> Iterator[tuple[str, str]]:
        for source in tqdm(splits[split], "Labelling", unit="scan", disable=None):
            scan = source.reader(source.files, *source.arguments)
            labels = segmenter.predict_chunks([scan], str(source.files[0]), Request(protocol), None).labels
            labels = np.maximum(labels, 1)  # The benchmark has no code for a vertex with no position.
            yield f"{source.name}.txt", "".join(f"{label}\n" for label in labels.tolist())

    if output.suffix.lower() == ".zip":
        with replacing(output) as temporary, zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, text in label_scans():
                archive.writestr(name, text)
    else:
        if own := next(
            (source for source in splits[split] if source.files[0].parent.resolve() == output.resolve()), None
        ):
            raise UserError(f"{output} holds ScanNet's own {own.name}.txt. Choose another --output.")
        for name, text in label_scans():
            with replacing(output / name) as temporary:
                temporary.write_text(text)
    log.info("Wrote %s.", output)
