"""Writing the run folder: the authors' weights, with their inputs and their order of classes."""

import logging
from functools import partial
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from msgspec.structs import replace

from iaf_jax.data.classes import Classes
from iaf_jax.data.datasets import s3dis, scannet
from iaf_jax.errors import UserError
from iaf_jax.importing import iaf_net, kpconv, minkunet, point_transformer
from iaf_jax.importing.files import Checkpoint, read_checkpoint
from iaf_jax.importing.translation import Port, translate
from iaf_jax.inference.model import Model
from iaf_jax.inputs.batches import initial_variables
from iaf_jax.inputs.buckets import Ladder, multiples
from iaf_jax.models.pyramid import fps_capacities
from iaf_jax.runtime.atomic import replacing
from iaf_jax.settings.configs import with_values
from iaf_jax.settings.inheritance import differences, with_defaults
from iaf_jax.settings.schema import Settings
from iaf_jax.storage.run_folder import Manifest, RunFolder

log = logging.getLogger(__name__)

_RECORD = '{"stage": "final", "step": 0}'
_SMALLEST_BUCKET = 1 / 32  # Of `crop.points`.


def import_weights(settings: Settings, weights: str | Path, workdir: str | Path, source: str | None = None) -> None:
    """`settings` name the model and its data set. `source` is "me" or "sts" for a MinkUNet, or None to work it out."""
    folder = RunFolder(workdir)
    if folder.has_checkpoint() or folder.weights_file.exists():
        raise UserError(f"{folder.path} holds a run, which would be replaced. Choose another --workdir.")
    if settings.data.kind not in ("s3dis", "scannet"):
        raise UserError("Name the data set that the checkpoint was trained on: --config=s3dis:MODEL or scannet:MODEL.")
    checkpoint = read_checkpoint(Path(weights).expanduser())
    port = _port(settings, checkpoint, source)
    theirs = with_defaults(settings, port.settings)
    channels = ("rgb",) if theirs.data.channels is None else theirs.data.channels
    classes = scannet.CLASSES if theirs.data.kind == "scannet" else _s3dis_classes(port.s3dis_order.split())
    model = Model.of(theirs, Manifest(classes, channels, {}, theirs.data.scale or 1.0))
    template = model.batcher.template()
    variables = flatten_dict(jax.eval_shape(partial(initial_variables, model.network), template, 0))
    shapes = {path: x.shape for path, x in variables.items()}
    arrays: dict = translate(checkpoint.tensors, shapes, port, f"{weights} does not fit {settings.name}.")
    manifest = replace(model.manifest, inference_ladder=_ladder(theirs, len(template.capacities)))
    with folder.claim():
        folder.write(with_values(theirs, {"data.root": str(Path(theirs.data.root).expanduser().absolute())}), manifest)
        with replacing(folder.weights_file) as temporary:
            np.savez(temporary, record=_RECORD, **arrays)
    if taken := differences(theirs, settings):
        log.info("As in the authors' code: %s.", ", ".join(f"{key}={value}" for key, value in taken.items()))
    log.info("Imported %d tensors. The run is in %s.", len(arrays), workdir)


def _port(settings: Settings, checkpoint: Checkpoint, source: str | None) -> Port:
    options = settings.model
    if options.kind == "minkunet":
        return minkunet.port(options, checkpoint, settings.data.kind, source)
    if source:
        raise UserError("--source is only for a MinkUNet.")
    match options.kind:
        case "iaf_net":
            return iaf_net.port(options, checkpoint)
        case "kpconv":
            return kpconv.port(options, checkpoint)
        case "point_transformer":
            return point_transformer.port()
    raise UserError(
        f"{settings.name} has no checkpoints to import. IAF-Net, KPConv, MinkUNet and Point Transformer do. For the "
        "region module, import its backbone and pass that run as --config.joint.backbone_run."
    )


def _s3dis_classes(order: list[str]) -> Classes:
    """The network's outputs keep their order, and each is written as the code that our S3DIS gives its name."""
    return Classes(tuple(s3dis.CLASSES.codes[s3dis.NAMES.index(name)] for name in order), tuple(order))


def _ladder(settings: Settings, levels: int) -> Ladder:
    """There are no scans to measure, so the buckets double in size, with the proportions of a room's surfaces."""
    crop = settings.crop
    if not crop.voxel:  # A random draw always fills up.
        return (fps_capacities(crop.points, levels),)
    shrinking = [1, *(0.45 / 3**level for level in range(levels - 1))]
    smallest = tuple(np.ceil(crop.points * _SMALLEST_BUCKET * np.array(shrinking)).astype(int).tolist())
    ladder = multiples(smallest, (2 if settings.eval.paper == "whole" else 1) / _SMALLEST_BUCKET, growth=2)
    is_sampled = settings.model.kind == "point_transformer"
    return tuple(fps_capacities(bucket[0], levels) for bucket in ladder) if is_sampled else ladder
