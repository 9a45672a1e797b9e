"""Scoring each checkpoint of a run while another process trains it."""

import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from iaf_jax.errors import UserError
from iaf_jax.inference.evaluation import evaluate
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


def follow(
    workdir: Path, overrides: dict[str, Any], root: Path | None = None, protocol: str | None = None
) -> Iterator[dict[str, Any]]:
    """Yields scores, oldest checkpoint first, until the run has finished. It only reads the folder."""
    folder, seen = RunFolder(workdir), set[int]()
    segmenter: Segmenter | None = None
    log.info("Following %s until it has finished. Ctrl-C stops.", folder.path)
    while True:
        finished = folder.results_file.exists()  # Asked first, so that the last checkpoint cannot slip by.
        if (step := min(set(folder.checkpoint_steps()) - seen, default=None)) is None:
            if finished:
                return
            time.sleep(_POLL_SECONDS)
            continue
        seen.add(step)
        try:
            segmenter = Segmenter.load(workdir, step, overrides, reuse=segmenter)
        except UserError:
            if step in folder.checkpoint_steps() and step == max(folder.checkpoint_steps()):
                raise
            log.warning("Checkpoint %d was gone before it could be read. Raise train.keep_checkpoints.", step)
            continue
        yield evaluate(segmenter, root, protocol)
