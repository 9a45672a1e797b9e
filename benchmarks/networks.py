"""Each network's inference and training step, with its geometry found afresh each time."""

from collections.abc import Callable, Iterator
from functools import cache, cached_property, lru_cache, partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from msgspec.structs import replace

from benchmarks.inputs import Inputs
from benchmarks.measure import Cost, cost_of, product_flops, yardstick
from benchmarks.table import Case, Result
from iaf_jax import ops
from iaf_jax.data.scene import RawScene, Scene
from iaf_jax.inference.forward import forward
from iaf_jax.inputs.batches import Batch, Batcher
from iaf_jax.inputs.crops import Cropper
from iaf_jax.models import build_network
from iaf_jax.models.contract import Level
from iaf_jax.models.norm import Mode
from iaf_jax.models.regions.network import RegionModule
from iaf_jax.ops.arrays import on_cpu
from iaf_jax.runtime import devices
from iaf_jax.runtime.caches import use_compilation_cache
from iaf_jax.runtime.threads import prefetch
from iaf_jax.settings.presets import preset
from iaf_jax.settings.schema import Settings
from iaf_jax.training.step import compile_initial_state, compile_update

# By model: its data set, voxel and points. IAF-Net reads its paper's columns instead.
MODELS = {
    "iaf_net": ("s3dis", None, 8192),
    "minkunet34c": ("scannet", 0.02, 150_000),
    "point_transformer": ("s3dis", 0.04, 37_501),
    "kpconv": ("s3dis", 0.03, 20_000),
    "kpconv_deformable": ("s3dis", 0.03, 20_000),
    "lean": ("s3dis", 0.04, 30_000),
    "lean_small": ("s3dis", 0.05, 30_000),
}
# The IAF-Net authors' code is not a package. These are its costs per column on two AVX-512 cores, in G.
_AUTHORS = {"inference": 56, "training": 110}
CLASSES = 20


class Bench:
    def __init__(self, settings: Settings, clouds: np.ndarray, features: np.ndarray) -> None:
        use_compilation_cache()
        self.network, self._settings = build_network(settings.model, CLASSES, settings.dtype), settings
        self._batcher = Batcher(self.network, features.shape[-1], settings.geometry)
        self.clouds, self.features = clouds.astype(np.float32), features.astype(np.float32)
        self.state = compile_initial_state(self.network, settings)(self._batcher.template(), 0)

    def batch(self, batcher: Batcher | None = None) -> Batch:
        batcher = batcher or self._batcher

        def pad(cloud: tuple[np.ndarray, np.ndarray]) -> Batch:
            return batcher.pad(*cloud, batcher.sizes(cloud[0]), (cloud[0][:, 2] > 1).astype(np.int32))

        size = devices.round_up_to_devices(len(self.clouds))
        each = prefetch if len(self.clouds) > 1 else map  # A single cloud's searches use all the cores.
        return batcher.stack(list(each(pad, zip(self.clouds, self.features, strict=True))), size)

    @cached_property
    def inference(self) -> Cost:
        run = devices.map_forward(partial(forward, self.network))
        return cost_of(lambda: run(self.state.variables, devices.shard(self.batch())))

    @cached_property
    def training(self) -> Cost:
        """With the optimiser's update."""
        update, weights = compile_update(self.network, self._settings), np.ones(CLASSES, np.float32)

        def step() -> object:
            self.state, metrics = update(self.state, devices.shard(self.batch()), weights, 0)
            return self.state, metrics

        return cost_of(step)

    @cached_property
    def flops(self) -> float:
        """Of the forward pass, counting only the occupied taps of sparse convolutions."""
        batch = self.batch(Batcher(self.network, self.features.shape[-1], "host"))
        maps = [x for x in jax.tree.leaves(batch.geometry) if x.ndim == 3 and x.shape[2] in (27, 125)]
        pairs = {(x.shape[0] * x.shape[1], x.shape[2]): int((x < x.shape[1]).sum()) for x in maps}

        def on_pairs(x: jax.Array, weight: jax.Array, taps: jax.Array) -> jax.Array:
            return (jnp.zeros((pairs[taps.shape], x.shape[1])) @ weight[: x.shape[1]])[: len(x)]

        def on_fine_rows(x: jax.Array, weight: jax.Array, nesting: ops.Nesting, rows: int) -> jax.Array:
            messages = jnp.zeros((len(nesting.octants), x.shape[1])) @ weight[: x.shape[1]]
            return messages[:rows]

        with mock.patch.multiple(
            ops,
            submanifold_conv=on_pairs,
            strided_conv=lambda *given: on_fine_rows(*given, len(given[2].children) // 8),
            transposed_conv=lambda *given: on_fine_rows(*given, len(given[2].octants)),
        ):
            return product_flops(partial(forward, self.network), self.state.variables, batch)


def cases(inputs: Inputs) -> Iterator[Case]:
    bench_of = lru_cache(1)(partial(bench_for, inputs))

    @cache
    def peers_of(name: str) -> dict[str, dict[str, float]]:
        return inputs.run_peers("network", name=name, xyz=bench_of(name).clouds, rgb=bench_of(name).features)

    def measure(name: str, work: str) -> Result:
        bench = bench_of(name)
        cost, peers, remark = getattr(bench, work), peers_of(name).get(work, {}), ""
        if name == "iaf_net" and on_cpu() and inputs.shrink == 1:
            each = cost.seconds / len(bench.clouds) / yardstick()
            remark = f"{each:.1f} G a column, against the authors' {_AUTHORS[work]}"
        return Result(cost, peers, bench.flops * (3 if work == "training" else 1), remark)

    for name, (_, voxel, points) in MODELS.items():
        given = f"{'' if voxel else f'{_columns()} × '}{points // inputs.shrink:,}"
        for work in ("inference", "training"):
            yield Case(f"`{name}` {work}", given, partial(measure, name, work))
        if name == "minkunet34c":
            yield Case(
                "Region module on `minkunet34c`", given, partial(_region_module, inputs, partial(bench_of, name))
            )


def bench_for(inputs: Inputs, name: str) -> Bench:
    dataset, voxel, points = MODELS[name]
    settings, room = replace(preset(name, dataset), dtype=inputs.dtype), inputs.room
    if voxel:
        xyz, rows = inputs.thinned(voxel, points // inputs.shrink)
        return Bench(settings, xyz[None], room.rgb[rows][None] / 255)
    scene, rng = Scene.of(RawScene(room.xyz, room.channels)), np.random.default_rng(0)
    cropper = Cropper(replace(settings.crop, points=points // inputs.shrink), ("rgb",))
    centers = scene.points["xyz"][rng.choice(len(scene), _columns())]
    crops = [cropper.cut(scene, cropper.draw(cropper.rows_around(scene, at), rng), at, rng) for at in centers]
    return Bench(settings, np.stack([crop.xyz for crop in crops]), np.stack([crop.features for cut in crops]))


def _columns() -> int:
    return 2 if on_cpu() else 8


def _region_module(inputs: Inputs, backbone: Callable[[], Bench]) -> Result:
    """It runs on the true labels, so that it meets as many groups as after training."""
    xyz, rows = inputs.thinned(MODELS["minkunet34c"][1], backbone().clouds.shape[1])
    module = RegionModule(preset("refl_minkunet34c", "scannet").model, Mode(False, inputs.dtype, None))
    level = Level(xyz[None].astype(np.float32), np.ones((1, len(xyz)), bool), None, None)
    logits = np.eye(CLASSES, dtype=np.float32)[inputs.room.labels()[rows] % CLASSES]
    arrays = jax.device_put((np.ones((1, len(xyz), 96), np.float32), logits[None], level))
    arrays = (jax.jit(module.init)(jax.random.key(0), *arrays), *arrays)
    cost = cost_of(apply := jax.jit(lambda *given: module.apply(*given)[0]), *arrays)
    share = f"{cost.seconds / backbone().inference.seconds:.1%} of the backbone"
    return Result(cost, {}, product_flops(apply, *arrays), share)
