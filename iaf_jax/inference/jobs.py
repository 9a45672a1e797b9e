"""Labelling many scans, so that one bad file, or an interruption, costs only its own work."""

import logging
import time
from pathlib import Path

from tqdm import tqdm

from iaf_jax.errors import UserError
from iaf_jax.inference.labelling import Draw, PredictOptions, label_file
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.inference.writing import check_field_name
from iaf_jax.runtime.atomic import remove_leftovers

log = logging.getLogger(__name__)


def label_files(
    segmenter: Segmenter, pairs: dict[Path, Path], options: PredictOptions, draw: Draw | None = None
) -> None:
    """`pairs` has the input of each output. Raises at the end if any failed."""
    check_field_name(options.field)
    for folder in {destination.parent for destination in pairs}:
        remove_leftovers(folder)
    waiting = {output: scan for output, scan in pairs.items() if not (options.skip_existing and output.exists())}
    sizes = [scan.stat().st_size if scan.is_file() else 0 for scan in waiting.values()]
    started, skipped, done, left = time.monotonic(), len(pairs) - len(waiting), 0, sum(sizes)
    failures: list[str] = []
    total = left
    try:
        for number, ((destination, source), size) in enumerate(zip(waiting.items(), sizes, strict=True), skipped + 1):
            try:
                outcome = f"Wrote {destination} ({label_file(segmenter, source, destination, options, draw):,} points)."
                done += 1
            except Exception as error:
                if len(pairs) == 1:
                    raise
                cause = str(error) if isinstance(error, UserError | OSError) else repr(error)
                failures.append(cause if str(source) in cause else f"{source}: {cause}")
                outcome = f"Failed: {source}."
            left -= size
            seconds = (time.monotonic() - started) * left / max(total - left, 1)
            ahead = f" About {tqdm.format_interval(seconds)} left." * (number < len(pairs))
            log.info("%s", f"{number} of {len(pairs)}. {outcome}{ahead}" if len(pairs) > 1 else outcome)
    except KeyboardInterrupt:
        log.info("Stopped after %d scans. The same command with --skip-existing resumes.", done)
        raise
    summary = f"Of {len(pairs)} scans, {done} were labelled, {skipped} skipped and {len(failures)} failed"
    if failures:
        raise UserError("\n".join([f"{summary}:", *failures]))
    if len(pairs) > 1 or skipped:
        log.info("%s.", summary)
