"""Timing a network as training and prediction run it, with its geometry found afresh each time."""

from functools import partial

import jax
import numpy as np

from benchmarks.timing import best_seconds
from iaf_jax import parallel
from iaf_jax.batching import Batch, Batcher
from iaf_jax.inference.forward import forward
from iaf_jax.models import build_network
from iaf_jax.prefetch import prefetch
from iaf_jax.runtime import use_compilation_cache
from iaf_jax.settings.schema import Settings
from iaf_jax.training.step import compile_update, initial_state


class Bench:
    def __init__(self, settings: Settings, clouds: np.ndarray, features: np.ndarray, classes: int = 13) -> None:
        use_compilation_cache()
        self.network, self._settings = build_network(settings.model, classes, settings.dtype), settings
        self._batcher = Batcher(self.network, features.shape[-1])
        self._clouds = list(zip(clouds.astype(np.float32), features.astype(np.float32), strict=True))
        start = jax.jit(partial(initial_state, self.network, settings), out_shardings=parallel.replicated())
        self.state, self._weights = start(self._batcher.template(), 0), np.ones(classes, np.float32)

    def batch(self) -> Batch:
        def pad(cloud: tuple[np.ndarray, np.ndarray]) -> Batch:
            return self._batcher.pad(*cloud, self._batcher.sizes(cloud[0]), (cloud[0][:, 2] > 0).astype(np.int32))

        size = parallel.round_up_to_devices(len(self._clouds))
        return parallel.shard(self._batcher.stack(list(prefetch(pad, self._clouds)), size))

    def inference_seconds(self, repeats: int = 3) -> float:
        run = parallel.map_forward(partial(forward, self.network))
        return best_seconds(lambda: jax.block_until_ready(run(self.state.variables, self.batch())), repeats)

    def training_seconds(self, repeats: int = 2) -> float:
        """With the optimiser's update."""
        update = compile_update(self.network, self._settings)

        def step() -> None:
            self.state, _ = jax.block_until_ready(update(self.state, self.batch(), self._weights, 0))

        return best_seconds(step, repeats)
