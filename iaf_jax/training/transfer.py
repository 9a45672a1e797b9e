"""Starting from another run's weights, for classes that may differ."""

import logging
from functools import partial
from typing import Any

import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from iaf_jax.errors import UserError
from iaf_jax.inference.model import Model
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.inputs.batches import initial_variables
from iaf_jax.models import build_network

log = logging.getLogger(__name__)


def borrow_weights(model: Model, fresh: Any, run: str) -> Any:
    """Takes every array that fits. Those that depend on the classes stay fresh, unless the classes are the same."""
    donor, own = Segmenter.load(run), flatten_dict(fresh)
    learned = flatten_dict(donor.variables)
    if donor.model.settings.joint and not model.settings.joint:
        learned = {(path[0], *path[2:]): x for path, x in learned.items() if path[1] == "backbone"}
    if donor.classes.codes != model.classes.codes or donor.classes.names != model.classes.names:
        wider = build_network(model.settings.model, len(model.classes) + 1)
        shapes = flatten_dict(jax.eval_shape(partial(initial_variables, wider), model.batcher.template(), 0))
        learned = {path: x for path, x in learned.items() if path in own and shapes[path].shape == own[path].shape}
    taken = {path: x for path, x in learned.items() if path in own and x.shape == own[path].shape}
    if 2 * len(taken) < len(own):
        raise UserError(
            f"{run} is a {donor.model.settings.name}, whose weights do not fit {model.settings.name}. "
            "Use the same model."
        )
    log.info("Took %d of %d arrays from %s.", len(taken), len(own), run)
    return unflatten_dict(own | taken)
