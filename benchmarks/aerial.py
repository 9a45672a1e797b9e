"""The aerial model's scores on LAS or LAZ surveys that have ASPRS classes, beside those of PDAL's SMRF filter.

Producers disagree about unclassified points and low vegetation, so those are left out, unless a survey has only
ground and unclassified points.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import iaf_jax
from iaf_jax.io.frame import to_metres

_SCORED = {"ground": (2,), "vegetation": (4, 5), "building": (6,)}
_FEWEST = 0.01  # A class with a smaller share of a survey has no score.


def scores(truth: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """In percent: the points on the wrong side of ground and not ground, and each class's IoU."""
    if set(np.unique(truth)) <= {1, 2}:
        return {"ground error": 100 * np.mean((truth == 2) != (labels == 2))}
    kept = np.isin(truth, sum(_SCORED.values(), ()))
    truth, labels = truth[kept], np.where(labels == 3, 4, labels)[kept]
    found = {"ground error": 100 * np.mean((truth == 2) != (labels == 2))}
    for name, codes in _SCORED.items():
        if (actual := np.isin(truth, codes)).mean() >= _FEWEST:
            found[name] = 100 * (actual & np.isin(labels, codes)).sum() / (actual | np.isin(labels, codes)).sum()
    return found


def smrf(pdal: str, source: Path, target: Path) -> None:
    """With its defaults, on a scan whose classes are wiped first."""
    wipe = "--filters.assign.value=Classification=0"
    subprocess.run([pdal, "translate", source, target, "assign", "smrf", wipe], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="aerial")
    parser.add_argument("--pdal", help="the program")
    parser.add_argument("scans", type=Path, nargs="+")
    flags = parser.parse_args()
    segmenter = iaf_jax.load(flags.model)
    for scan in flags.scans:
        cloud = iaf_jax.read(scan)
        found = scores(cloud.labels(), segmenter.predict(to_metres(cloud), **cloud.channels).labels)
        if flags.pdal:
            with tempfile.TemporaryDirectory() as scratch:
                smrf(flags.pdal, scan, target := Path(scratch, "smrf.las"))
                found["SMRF's error"] = scores(cloud.labels(), iaf_jax.read(target).labels())["ground error"]
        print(f"{scan.stem}: " + ", ".join(f"{name} {value:.2f}" for name, value in found.items()), flush=True)


if __name__ == "__main__":
    main()
