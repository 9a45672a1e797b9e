"""The input pipeline: what a batch costs the host, and how much of a training step goes to it."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from functools import partial

import jax

from benchmarks.inputs import Inputs
from benchmarks.measure import Cost, cost_of
from benchmarks.table import Case, Result
from iaf_jax.data.dataset import open_dataset
from iaf_jax.inference.model import Model
from iaf_jax.inputs.feed import Feed
from iaf_jax.inputs.sampler import Sampler
from iaf_jax.ops.arrays import on_cpu
from iaf_jax.runtime.threads import prefetch
from iaf_jax.settings.configs import load_settings
from iaf_jax.storage.run_folder import Manifest
from iaf_jax.training.ladders import with_ladders
from iaf_jax.training.step import compile_initial_state, compile_update

_MODELS = ("lean_small", "lean", "iaf_net", "minkunet34c", "point_transformer", "kpconv")
_STEPS = 30


def cases(inputs: Inputs) -> Iterator[Case]:
    for name in _MODELS:
        yield Case(f"`{name}` batch", "Its recipe's", partial(_batch, inputs, name))
    for name in _MODELS[: 1 if on_cpu() else 3]:
        yield Case(f"`{name}` step, fed", "Its recipe's", partial(_fed_step, inputs, name))


def _open(inputs: Inputs, name: str) -> tuple[Model, Feed]:
    keys = {"data.root": str(inputs.data), "crop.buckets": 1, "dtype": inputs.dtype}
    settings = load_settings(f"custom:{name}", keys)
    dataset = open_dataset(settings.data)
    manifest = with_ladders(Manifest(dataset.classes, dataset.channels, {}, 1.0), settings, dataset)
    model = Model.of(settings, manifest)
    sampler = Sampler(dataset, settings, model.cropper)
    return model, Feed(sampler, model.batcher, manifest.training_ladder, settings.train.batch_size)


def _batch(inputs: Inputs, name: str) -> Result:
    model, feed = _open(inputs, name)
    size = f"{model.settings.train.batch_size} × {model.manifest.training_ladder[0][0]:,} points"
    return Result(cost_of(lambda: feed.batch(0)[0]), remark=size)


def _fed_step(inputs: Inputs, name: str) -> Result:
    model, feed = _open(inputs, name)
    network, settings = model.network, model.settings
    start = compile_initial_state(network, settings)
    state, update = start(model.batcher.template(), 0), compile_update(network, settings)
    weights = jax.numpy.ones(len(model.classes))

    def per_step(batches: Iterator) -> Cost:
        def steps() -> object:
            nonlocal state
            running = None
            for batch, _ in itertools.islice(batches, _STEPS):
                before, (state, running) = running, update(state, batch, weights, 0)
                jax.block_until_ready(before)  # As training does, with one step queued.
            return running

        seconds, megabytes = cost_of(steps)
        return Cost(seconds / _STEPS, megabytes)

    alone = per_step(itertools.repeat(feed.batch(0)))
    with closing(prefetch(feed.batch, itertools.count())) as batches:
        fed = per_step(batches)
    return Result(fed, remark=f"{max(0, 1 - alone.seconds / fed.seconds):.0%} of it lost to feeding")
