"""Taking a run through its stages, from the start or from its newest checkpoint."""

import logging
from functools import cache, partial
from typing import Any

import jax
import msgspec
from flax.traverse_util import flatten_dict, unflatten_dict
from msgspec.structs import replace

from iaf_jax.data.dataset import Dataset
from iaf_jax.inference.evaluation import score_scenes
from iaf_jax.inference.model import Model
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.runtime import cluster
from iaf_jax.settings.schema import Settings
from iaf_jax.storage.checkpoints import Checkpoints
from iaf_jax.storage.logs import Logs
from iaf_jax.storage.run_folder import Manifest, RunFolder
from iaf_jax.storage.weights import Weights, find_run, read_weights
from iaf_jax.training.callbacks import Callback
from iaf_jax.training.loop import Context, Trainer
from iaf_jax.training.progress import TICKS, Progress
from iaf_jax.training.step import State, compile_initial_state, initial_state
from iaf_jax.training.tally import Record
from iaf_jax.training.transfer import borrow_weights

log = logging.getLogger(__name__)


def count_parameters(variables: dict) -> int:
    return sum(weights.size for weights in jax.tree.leaves(variables["params"]))


def run_stages(
    settings: Settings,
    manifest: Manifest,
    dataset: Dataset,
    folder: RunFolder,
    started: float,
    *,
    notify: Callback,
    profile: bool,
    evaluate: bool,
) -> dict[str, Any]:
    """Trains what is left to train, and returns the run's results."""
    model_of = cache(partial(Model.of, settings, manifest))
    with Checkpoints(folder.checkpoints, writable=True, keep=settings.train.keep_checkpoints) as checkpoints:
        restored = checkpoints.restore_newest(lambda record: _state_shapes(model_of(record["stage"]))._asdict())
        state = restored and State(restored.variables, restored.optimizer)
        record = msgspec.convert(restored.record, Record) if restored else Record(stage="backbone")
        if restored:
            log.info("Checkpoint found: resumed from step %d.", record.step)
        progress = Progress(settings.train, started, record.seconds, record.share)
        boundary = progress.boundary(settings.backbone_share)
        if record.stage == "backbone" or record.validation_due or progress.ticks(record.step) < TICKS:
            cluster.on_leader(partial(folder.results_file.unlink, missing_ok=True))
            with Logs(folder, record.step, record.validation_due, notify) as logs:
                context = Context(dataset, record, progress, checkpoints, logs, folder, profile)
                if record.stage == "backbone" and boundary and record.backbone_scores is None:
                    log.info("Stage 1 of 2: the backbone alone.")
                    backbone = model_of("backbone")
                    trainer = Trainer(context, backbone, state or _fresh_state(backbone, borrow=True), (0, boundary))
                    trainer.run()
                    state = trainer.state
                if record.stage == "backbone":
                    state = _enter_final_stage(model_of("final"), state, context)
                assert state is not None
                Trainer(context, model_of("final"), state, (boundary, TICKS)).run()
        chosen = checkpoints.restore_weights(checkpoints.find(settings.eval.checkpoint))
    segmenter = Segmenter.of(model_of("final"), Weights(chosen.variables, chosen.record))
    return (score_scenes(segmenter, dataset) if evaluate else {}) | {
        "model": settings.name,
        "parameters": count_parameters(segmenter.variables),
        "step": segmenter.step,
        "steps_trained": record.step,
        "skipped_steps": record.skipped_steps,
        "minutes": record.seconds / 60,
        **({"backbone": record.backbone_scores} if record.backbone_scores else {}),
    }


def _enter_final_stage(model: Model, backbone_state: State | None, context: Context) -> State:
    joint, state = model.settings.joint, _fresh_state(model, borrow=backbone_state is None)
    context.record.stage, context.record.calibration, context.record.usual = "final", None, None
    learned = backbone_state and backbone_state.variables
    if joint and joint.backbone_run:
        backbone = _load_backbone(joint.backbone_run, model.manifest)
        learned, context.record.first_batch = backbone.variables, backbone.step
        context.record.backbone_scores = score_scenes(backbone, context.dataset) | {"step": backbone.step}
    if not learned:
        return state
    log.info("Stage 2 of 2: the backbone and the region module together.")
    nested = {(collection, "backbone", *path): x for (collection, *path), x in flatten_dict(learned).items()}
    return state._replace(variables=unflatten_dict(flatten_dict(state.variables) | nested))


def _load_backbone(name: str, ours: Manifest) -> Segmenter:
    """A run's model, or the first of its two stages, with its classes in our order."""
    settings, theirs = (run := find_run(name)).read()
    weights = read_weights(run, "backbone" if settings.joint else settings.eval.checkpoint)
    # The channels are the same, but for the regions that only one of the two may read.
    model = Model.of(settings, replace(theirs, channels=ours.channels, classes=ours.classes), "backbone")
    if theirs.classes.codes != ours.classes.codes:  # An imported run keeps its authors' order.
        weights = weights._replace(variables=borrow_weights(model, weights.variables, name))
    return Segmenter.of(model, weights)


def _state_shapes(model: Model) -> State:
    return jax.eval_shape(partial(initial_state, model.network, model.settings), model.batcher.template(), 0)


def _fresh_state(model: Model, borrow: bool) -> State:
    start = compile_initial_state(model.network, model.settings)
    state = start(model.batcher.template(), model.settings.seed % 2**31)
    if borrow and (run := model.settings.train.init_from):
        state = state._replace(variables=borrow_weights(model, state.variables, run))
    log.info("The network has %s parameters.", f"{count_parameters(state.variables):,}")
    return state
