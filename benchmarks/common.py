"""What the benchmarks share: flags, inputs, the yardstick, and running peers and commands."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import best_seconds
from iaf_jax import io
from iaf_jax.data.rooms import generate_room

# Without these, page faults make PyTorch over twice as slow on virtual machines.
_FAIR_TO_PYTORCH = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--peers", help="the Python of an environment with benchmarks/peers/requirements.txt")
    flags.add_argument("--scan", type=Path, help="a labelled room with colour (default: a generated one)")
    return flags


def load_room(scan: Path | None) -> io.Cloud:
    return io.read(scan) if scan else generate_room(np.random.default_rng(0), 700)


def tiled(room: io.Cloud, count: int, gap: float = 1.02) -> tuple[np.ndarray, np.ndarray]:
    """`count` points from copies of a room laid side by side: their positions, and the rows they copy."""
    copies, rows = np.divmod(np.arange(count), len(room))
    side = int(np.ceil((copies[-1] + 1) ** 0.5))
    offsets = np.stack([copies % side, copies // side, 0 * copies], axis=1) * np.ptp(room.xyz, axis=0) * gap
    return room.xyz[rows] + offsets, rows


def yardstick() -> float:
    """G: the seconds for one 2048³ float32 matrix product in JAX."""
    import jax

    matrix, multiply = jax.numpy.ones((2048, 2048)), jax.jit(jax.numpy.matmul)
    return best_seconds(lambda: multiply(matrix, matrix).block_until_ready(), 5)


def run_peer(python: str | None, task: str, **arrays: Any) -> dict[str, float]:
    """The seconds that a task of benchmarks/peers/run.py reports, or nothing if there are no peers."""
    if python is None:
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(Path(scratch, "input.npz"), **arrays)
        command = [python, "-m", "benchmarks.peers.run", task, str(Path(scratch, "input.npz"))]
        return json.loads(subprocess.check_output(command, env=os.environ | _FAIR_TO_PYTORCH).splitlines()[-1])


def run_command(*arguments: object) -> tuple[float, float, str]:
    """The seconds, peak GB and output of one whole `iaf-jax` process."""
    # A child's peak starts at its parent's, so a small process stands between.
    meter = "import resource as r, subprocess as s, sys; s.check_call(sys.argv[1:]); print(r.getrusage(-1).ru_maxrss)"
    command = [sys.executable, "-c", meter, sys.executable, "-m", "iaf_jax.main", *map(str, arguments)]
    start = time.perf_counter()
    *output, peak = subprocess.check_output(command, text=True).splitlines()
    return time.perf_counter() - start, int(peak) * 1024 / 1e9, "\n".join(output)


def show(work: str, seconds: float, peers: dict[str, float | None] | None = None, remarks: Sequence[str] = ()) -> None:
    beside = [f"{name} {theirs:.3g} s ({theirs / seconds:.2f}x)" for name, theirs in (peers or {}).items() if theirs]
    print(f"{work}: " + "; ".join([f"{seconds:.3g} s", *remarks, *beside]), flush=True)
