"""Whether this machine's accelerator computes what a CPU does. The exit status is 1 if it does not."""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np

from benchmarks.inputs import Inputs
from benchmarks.networks import CLASSES, Bench
from iaf_jax import ops
from iaf_jax.inference.forward import forward
from iaf_jax.inputs.batches import Batcher
from iaf_jax.settings.presets import preset
from iaf_jax.training.step import update

MODELS = ("iaf_net", "refl_minkunet18", "point_transformer", "kpconv_deformable", "lean_iaf")
_TOLERANCE = 5e-3  # Of an array's largest value. Rounding may change which neighbour wins a maximum.


def searched(inputs: Inputs, on_host: bool) -> dict[str, np.ndarray]:
    """Distances stand for the neighbours and picks, as ties may go either way."""
    xyz, valid = inputs.uneven(20_000).astype(np.float32), np.ones(20_000, bool)
    given = xyz if on_host else jax.numpy.asarray(xyz)
    near, picks = (np.asarray(x.index) for x in (ops.knn(given, valid, k=16), ops.fps(given, valid, count=100)))
    voxels = ops.voxelize(ops.cells_at(given, valid, 0.05), valid, capacity=len(xyz))
    return {
        "knn": np.linalg.norm(xyz[near] - xyz[:, None], axis=-1),
        "fps": np.array([np.linalg.norm(xyz[picks[:turn]] - xyz[picks[turn]], axis=1).min() for turn in range(1, 100)]),
        "voxelize": np.asarray(voxels.cells),
        "kernel_map": np.asarray(ops.kernel_map(voxels.cells, voxels.valid, size=3)) < len(xyz),
    }


def computed(inputs: Inputs, name: str) -> dict[str, np.ndarray]:
    """A small model's forward pass and training step, on the host's geometry."""
    settings, (xyz, rows) = preset(f"{name}_small"), inputs.thinned(0.08, 4096)
    bench = Bench(settings, xyz[None], inputs.room.rgb[rows][None] / 255)
    rng, batch = np.random.default_rng(0), bench.batch(Batcher(bench.network, 3, "host"))

    def draw(x: jax.Array) -> np.ndarray:
        """In NumPy, as JAX's fast generator differs by platform. None is zero, which would hide a branch."""
        values = rng.uniform(-1, 1, x.shape) / np.sqrt(len(x)) if x.ndim > 1 else rng.uniform(0.1, 0.5, x.shape)
        return values.astype(x.dtype)

    state = bench.state._replace(variables=jax.tree.map(draw, bench.state.variables))
    with jax.default_matmul_precision("highest"):
        results = jax.jit(partial(forward, bench.network))(state.variables, batch)
        _, step = jax.jit(partial(update, bench.network, settings))(state, batch, np.ones(CLASSES, np.float32), 0)
    scores = results["log_probabilities"]
    return jax.device_get({"outputs": scores - scores.mean(), "loss": step.loss, "gradient norm": step.gradient_norm})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=("ops", *MODELS))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--save", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        inputs, file = Inputs(flags.data, Path(scratch)), Path(scratch, "cpu.npz")
        if flags.save:
            np.savez(flags.save, **computed(inputs, flags.subject))
            return
        if flags.subject == "ops":
            got, expected = searched(inputs, False), searched(inputs, True)
        else:
            command = [sys.executable, "-m", "benchmarks.parity", *sys.argv[1:], f"--save={file}"]
            with subprocess.Popen(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}):
                got = computed(inputs, flags.subject)
            expected = dict(np.load(file))
    errors = {key: np.abs(1.0 * got[key] - x).max() / np.abs(x).max() for key, x in expected.items()}
    agree = all(error <= _TOLERANCE for error in errors.values())
    listed = ", ".join(f"{key} {error:.1e}" for key, error in errors.items())
    print(f"- {flags.subject} on {jax.default_backend()} {'agrees' if agree else 'DIFFERS'}: {listed}")
    sys.exit(not agree)


if __name__ == "__main__":
    main()
