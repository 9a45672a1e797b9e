"""Labelling with a trained run: from arrays once compiled, and from file to file as a whole process."""

import argparse
import tempfile
from pathlib import Path

import iaf_jax
from benchmarks.measure import cost_of_command
from benchmarks.table import duration
from benchmarks.timing import best_seconds
from iaf_jax.runtime.huge_pages import restart_with_huge_pages


def points_per_second(workdir: Path, scans: list[Path], repeats: int = 3) -> float:
    segmenter, clouds = iaf_jax.load(workdir), [iaf_jax.read(scan) for scan in scans]
    arrays = [(cloud.xyz, cloud.channels) for cloud in clouds]
    seconds = best_seconds(lambda: [segmenter.predict(xyz, **channels) for xyz, channels in arrays], repeats)
    return sum(map(len, clouds)) / seconds


if __name__ == "__main__":
    restart_with_huge_pages()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("scans", type=Path, nargs="+", help="in metres")
    flags = parser.parse_args()
    print(f"From arrays to labels: {points_per_second(flags.workdir, flags.scans, 5):,.0f} points a second")
    with tempfile.TemporaryDirectory() as scratch:
        largest = max(flags.scans, key=lambda scan: scan.stat().st_size)
        command = ("predict", f"--workdir={flags.workdir}", f"--output={scratch}", largest)
        seconds = min(cost_of_command(*command).seconds for _ in range(3))
        print(f"A later `predict` process, {largest.name}: {duration(seconds)}")
