"""S3DIS's 6-fold cross-validation."""

import logging
from pathlib import Path
from typing import Any

from iaf_jax.data.datasets import s3dis
from iaf_jax.errors import UserError
from iaf_jax.metrics.scoreboard import pool_results
from iaf_jax.runtime import cluster
from iaf_jax.runtime.atomic import write_json
from iaf_jax.settings.configs import override
from iaf_jax.settings.schema import Settings
from iaf_jax.storage.run_folder import RunFolder
from iaf_jax.training.run import train_and_evaluate

log = logging.getLogger(__name__)


def cross_validate(settings: Settings, workdir: Path) -> dict[str, Any]:
    """Trains or resumes one run per test area, under `workdir`, and pools their counts. Limits apply to each run."""
    if settings.data.kind != "s3dis":
        raise UserError("Cross-validation holds out each area of S3DIS in turn. Use --config=s3dis.")
    if RunFolder(workdir).manifest_file.exists():
        raise UserError(f"{workdir} is a single run, whose results would be replaced. Choose another --workdir.")
    folds = {area: override(settings, {"data.test_area": area}) for area in s3dis.ROOMS_PER_AREA}
    listings = {area: s3dis.list_rooms(fold.data) for area, fold in folds.items()}
    areas = [area for area, listing in listings.items() if listing.train and listing.validation]
    if not areas:
        raise UserError(f"{settings.data.root} has only one area, and cross-validation needs at least two.")
    results: dict[str, dict[str, Any]] = {}
    for area in areas:
        log.info("Fold %d of %d: testing on Area %d.", len(results) + 1, len(areas), area)
        results[f"Area_{area}"] = train_and_evaluate(folds[area], workdir / f"Area_{area}")
    pooled = pool_results(list(results.values()), settings.eval.ipbm) | {"model": settings.name}
    pooled["folds"] = {
        name: {key: fold[key] for key in ("oa", "macc", "miou", "step")} for name, fold in results.items()
    }
    cluster.on_leader(lambda: write_json(workdir / "results.json", pooled))
    return pooled
