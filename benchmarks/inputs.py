"""What the benchmarks run on: the user's scans, made larger, thinner or less even."""

import json
import logging
import os
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from iaf_jax import io
from iaf_jax.data.cells import cell_of, group_cells

log = logging.getLogger(__name__)

# Without these, page faults make PyTorch over twice as slow on virtual machines.
_FAIR_TO_PYTORCH = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}


@dataclass(frozen=True)
class Inputs:
    data: Path  # Has train/ and val/, of labelled rooms with colour, in metres.
    scratch: Path
    scans: tuple[Path, ...] = ()  # Further clouds, of any kind.
    peers: str | None = None  # The Python that has them.
    dtype: str = "float32"
    shrink: int = 1

    @cached_property
    def room_file(self) -> Path:
        return max(sorted((self.data / "val").iterdir()), key=lambda path: path.stat().st_size)

    @cached_property
    def room(self) -> io.Cloud:
        return io.read(self.room_file)

    def tiled(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """`count` points from copies of the room laid side by side: their positions, and the rows they copy."""
        xyz = self.room.xyz
        copies, rows = np.divmod(np.arange(count), len(xyz))
        side = int(np.ceil((copies[-1] + 1) ** 0.5))
        offsets = np.stack([copies % side, copies // side, 0 * copies], axis=1) * np.ptp(xyz, axis=0) * 1.02
        return xyz[rows] + offsets, rows

    def thinned(self, voxel: float, count: int) -> tuple[np.ndarray, np.ndarray]:
        """As `tiled`, with one point per voxel."""
        per_copy = len(group_cells(cell_of(self.room.xyz, voxel))[0])
        xyz, rows = self.tiled(len(self.room) * (2 + count // per_copy))
        kept = group_cells(np.floor(xyz / voxel).astype(np.int64))[0][:count]
        return xyz[kept], rows[kept]

    def uneven(self, count: int) -> np.ndarray:
        """The room as a tripod scanner sees it, densest nearby. The draws repeat, so many points are duplicates."""
        xyz = self.room.xyz
        density = 1 / (np.square(xyz - np.percentile(xyz, 10, axis=0)).sum(axis=1) + 0.01)
        return np.random.default_rng(0).choice(xyz, count, p=density / density.sum())

    def labelled(self, count: int) -> io.Cloud:
        """`tiled`, with colour, labels and a prediction that is wrong in blobs over about a sixth of it."""
        xyz, rows = self.tiled(count)
        truth = self.room.labels()[rows].astype(np.uint8)
        columns = (*np.round(xyz, 3).T, *self.room.rgb[rows].T, truth, truth + (np.sin(3 * xyz).sum(axis=1) > 1.2))
        return io.Cloud(dict(zip("x y z red green blue label prediction".split(), columns, strict=True)))

    def run_peers(self, task: str, **arrays: Any) -> dict[str, dict[str, float]]:
        """Seconds by work and then by peer, from a task of benchmarks/peers/run.py."""
        if self.peers is None:
            return {}
        np.savez(file := self.scratch / "peers.npz", **arrays)
        environment = os.environ | _FAIR_TO_PYTORCH | {"PYTHONPATH": str(Path(__file__).absolute().parent.parent)}
        command = [self.peers, "-m", "benchmarks.peers.run", task, file]
        # In the scratch folder, as Open3D-ML writes where it runs.
        done = subprocess.run(command, env=environment, cwd=self.scratch, stdout=subprocess.PIPE, check=False)
        if done.returncode:
            log.warning("The peers failed at %s.", task)
            return {}
        return json.loads(done.stdout.splitlines()[-1])
