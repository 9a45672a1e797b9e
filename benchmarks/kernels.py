"""What each CPU kernel saves: the work that uses it, timed in turns with that kernel and with plain XLA in its place.

A kernel that saves under a tenth everywhere is not worth its code.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from benchmarks.inputs import Inputs
from benchmarks.networks import CLASSES, Bench
from benchmarks.table import duration
from iaf_jax import ops
from iaf_jax.inference.forward import forward
from iaf_jax.ops.cpu.choice import SWITCH
from iaf_jax.runtime.huge_pages import restart_with_huge_pages
from iaf_jax.settings.presets import preset
from iaf_jax.training.step import update

Work = tuple[Callable, tuple]  # A function and its arguments.

# By kernel, the work in which it is likeliest to count.
_USES = {
    "rowwise": ("lean_small inference", "lean_small training"),
    "search": ("knn", "fps"),
    "ranking": ("top_k",),
    "attention": ("attention",),
    "convolution": ("minkunet18_small inference",),
    "small_products": ("kpconv_small inference", "kpconv_small training"),
    "pooling": ("point_transformer_small inference", "iaf_net_small training"),
    "norm": ("minkunet18_small training", "point_transformer_small training"),
}


def _work(inputs: Inputs, name: str) -> Work:
    if " " in name:
        return _network(inputs, *name.split())
    xyz, valid = inputs.tiled(100_000)[0].astype(np.float32), np.ones(100_000, bool)
    wide = np.random.default_rng(0).standard_normal((100_000, 32), np.float32)
    return {
        "knn": (partial(ops.knn, k=16), (xyz, valid)),
        "fps": (partial(ops.fps, count=25_000), (xyz, valid)),
        "top_k": (partial(ops.top_k, k=25_000), (wide[:, 0], valid)),
        "attention": (ops.attention, (wide, wide[:512], wide[:512], valid[:512])),
    }[name]


def _network(inputs: Inputs, name: str, task: str) -> Work:
    """A batch of the recipe's crops, or for inference in windows a full one. The host's searches are not timed."""
    settings = preset(name)
    whole = task == "inference" and settings.eval.window
    points, count = (
        (60_000, 1) if whole else (settings.crop.points, settings.train.batch_size if task == "training" else 1)
    )
    xyz, rows = inputs.thinned(settings.crop.voxel or 0.05, points)
    bench = Bench(settings, np.stack([xyz] * count), np.stack([inputs.room.rgb[rows] / 255] * count))
    if task == "inference":
        return partial(forward, bench.network), (bench.state.variables, bench.batch())
    return partial(update, bench.network, settings), (bench.state, bench.batch(), np.ones(CLASSES, np.float32), 0)


def compare(kernel: str, work: Work, turns: int) -> np.ndarray:
    """The median seconds with the kernel, and without."""
    function, arguments, programs = work[0], jax.device_put(work[1]), []
    for switch in ("", f"-{kernel}"):
        jax.clear_caches()
        with mock.patch.dict(os.environ, {SWITCH: switch}):
            programs.append(jax.jit(function).lower(*arguments).compile())

    def seconds(program: Callable) -> float:
        start = time.perf_counter()
        jax.block_until_ready(program(*arguments))
        return time.perf_counter() - start

    return np.median([list(map(seconds, programs)) for _ in range(turns + 1)][1:], axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="has val/, of rooms with colour")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("uses", nargs="*", metavar="KERNEL[=WORK]", help='such as "norm=kpconv training"')
    flags = parser.parse_args()
    print("| Kernel | Work | With it | Plain XLA | Saved |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Inputs(flags.data, Path(scratch))
        for kernel, _, own in (use.partition("=") for use in flags.uses or _USES):
            for name in [own] if own else _USES[kernel]:
                fast, plain = compare(kernel, _work(inputs, name), flags.turns)
                print(
                    f"| {kernel} | {name} | {duration(fast)} | {duration(plain)} | {1 - fast / plain:.0%} |", flush=True
                )


if __name__ == "__main__":
    restart_with_huge_pages()
    main()
