"""Starting from another run's weights, for classes that may differ."""

import logging
from functools import partial
from typing import Any

import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from iaf_jax.errors import UserError
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.inputs.batches import initial_variables
from iaf_jax.models import build_network

log = logging.getLogger(__name__)


def borrow_weights(segmenter: Segmenter, fresh: Any, run: str) -> Any:
    """Takes every array that fits. Those that depend on the classes stay fresh, unless the classes are the same."""
    donor, own = Segmenter.load(run), flatten_dict(fresh)
    learned = flatten_dict(donor.variables)
    if donor.settings.joint and not segmenter.settings.joint:
        learned = {(path[0], *path[2:]): x for path, x in learned.items() if path[1] == "backbone"}
    if donor.classes.codes != segmenter.classes.codes or donor.classes.names != segmenter.classes.names:
        wider = build_network(segmenter.settings.model, len(segmenter.classes) + 1)
        shapes = flatten_dict(jax.eval_shape(partial(initial_variables, wider), segmenter.batcher.template(), 0))
        learned = {path: x for path, x in learned.items() if path in own and shapes[path].shape == own[path].shape}
    taken = {path: x for path, x in learned.items() if path in own and x.shape == own[path].shape}
    if 2 * len(taken) < len(own):
        raise UserError(
            f"{run} is a {donor.settings.name}, whose weights do not fit {segmenter.settings.name}. Use the same model."
        )
    log.info("Took %d of %d arrays from %s.", len(taken), len(own), run)
    return unflatten_dict(own | taken)
