"""How long a network takes on a scene, as in the REFL-Net paper's Tables I and VI."""

import dataclasses
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax
from msgspec.structs import replace

from iaf_jax.data.cache import StoredScene
from iaf_jax.inference.forward import forward
from iaf_jax.inference.model import Model
from iaf_jax.inference.protocols import Protocol
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.inputs.batches import Batch
from iaf_jax.inputs.crops import Crop
from iaf_jax.models.regions.attention import RegionBlock

_POINTS = 100_000  # The paper's scenes have about this many.
_MOST_SCENES = 8
_REPEATS = 5


def time_network(segmenter: Segmenter, scenes: Sequence[StoredScene], protocol: Protocol) -> dict[str, Any] | None:
    """Milliseconds for each 100,000 points that the network reads, on one crop at a time from a few of the scenes.

    `network_ms` has the searches and the copying to and from the device, but no cropping or voting.
    `attention_ms` is the region module's attention layers alone.
    """
    settings = segmenter.model.settings
    model = dataclasses.replace(segmenter.model, settings=replace(settings, eval=replace(settings.eval, batch_size=1)))
    scenes = [scene for scene in scenes if scene.size > scene.hidden_size]
    crops = [_first_crop(scene, protocol) for scene in scenes[:: -(-len(scenes) // _MOST_SCENES) or 1]]
    if not crops:
        return None

    def label(crop: Crop) -> object:
        return list(model.run(segmenter.variables, [lambda: [crop]]))

    seconds = {"network_ms": sum(least_seconds(partial(label, crop)) for crop in crops)}
    if settings.joint:
        batches = [model.batcher.stack([cloud], 1) for _, cloud in model.prepare(lambda: crops)]
        seconds["attention_ms"] = _attention_seconds(model, segmenter.variables, batches)
    points = sum(len(crop.rows) for crop in crops)
    scaled = {name: 1000 * taken * _POINTS / points for name, taken in seconds.items()}
    return scaled | {"crop_points": points / len(crops), "device": jax.local_devices()[0].device_kind}


def least_seconds(work: Callable[[], object]) -> float:
    """Of a few calls after the first, which compiles."""
    return min(timeit.repeat(lambda: jax.block_until_ready(work()), number=1, repeat=1 + _REPEATS)[1:])


def _first_crop(stored: StoredScene, protocol: Protocol) -> Crop:
    return next(crop for job in protocol.plan(stored.open().without(stored.hidden)) for crop in job())


def _attention_seconds(model: Model, variables: Any, batches: Sequence[Batch]) -> float:
    """Runs each layer as a program of its own, on what it is given inside the network."""
    layers: dict[tuple[str, ...], Callable[..., Any]] = {}

    @jax.jit
    def layer_inputs(variables: Any, batch: Batch) -> dict[tuple[str, ...], Any]:
        given = {}

        def intercept(call: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
            if isinstance(layer := context.module, RegionBlock) and context.method_name == "__call__":
                layers.setdefault(layer.path, jax.jit(layer.clone(parent=None).apply))
                given[layer.path] = (layer.variables, *args)
            return call(*args, **kwargs)

        with nn.intercept_methods(intercept):
            forward(model.network, variables, batch)
        return given

    variables = jax.device_put(variables, jax.local_devices()[0])
    calls = (each for batch in batches for each in layer_inputs(variables, batch).items())
    return sum(least_seconds(partial(layers[path], *inputs)) for path, inputs in calls)
