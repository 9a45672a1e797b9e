"""Starting from another run's weights, for classes that may differ."""

import logging
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from iaf_jax.data.classes import Classes
from iaf_jax.errors import UserError
from iaf_jax.inference.model import Model
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.inputs.batches import initial_variables
from iaf_jax.models import build_network

log = logging.getLogger(__name__)


def borrow_weights(model: Model, fresh: Any, run: str) -> Any:
    """Takes every array that fits. Of those that depend on the classes, it takes the classes that both have."""
    donor, own = Segmenter.load(run), flatten_dict(fresh)
    learned = flatten_dict(donor.variables)
    if donor.model.settings.joint and not model.settings.joint:
        learned = {(path[0], *path[2:]): x for path, x in learned.items() if path[1] == "backbone"}
    shared = _shared_classes(donor.classes, model.classes)
    if shared != dict(enumerate(range(len(donor.classes)))) or len(shared) < len(model.classes):
        wider = build_network(model.settings.model, len(model.classes) + 1)
        shapes = flatten_dict(jax.eval_shape(partial(initial_variables, wider), model.batcher.template(), 0))
        for path in learned.keys() & own.keys():
            if shapes[path].shape != own[path].shape:
                axis = int(np.argmax(np.not_equal(shapes[path].shape, own[path].shape)))
                ours, theirs = (jnp.moveaxis(x, axis, 0) for x in (own[path], learned.pop(path)))
                others = len(ours) - len(model.classes)  # An IAF block reads features, and then the classes.
                if shared and theirs.shape == (others + len(donor.classes), *ours.shape[1:]):
                    to, of = (np.r_[:others, others + np.array([*rows])] for rows in (shared, shared.values()))
                    learned[path] = jnp.moveaxis(ours.at[to].set(theirs[of]), 0, axis)
    taken = {path: x for path, x in learned.items() if path in own and x.shape == own[path].shape}
    if 2 * len(taken) < len(own):
        raise UserError(
            f"{run} is a {donor.model.settings.name}, whose weights do not fit {model.settings.name}. "
            "Use the same model."
        )
    layers = dict.fromkeys("/".join(path[1:-1]) for path in own if path not in taken)
    classes = [f"the class `{name}`" for number, name in enumerate(model.classes.names) if number not in shared]
    afresh = ", ".join([*classes, *layers]) or "nothing"
    log.info("Took %d of %d arrays from %s. Starting afresh: %s.", len(taken), len(own), run, afresh)
    return unflatten_dict(own | taken)


def _shared_classes(theirs: Classes, own: Classes) -> dict[int, int]:
    """For each class's number, the donor's. Classes meet by name, and one with no name by its code."""
    names, codes, shared = [name.casefold() for name in theirs.names], theirs.codes, {}
    for number, (code, name) in enumerate(zip(own.codes, own.names, strict=True)):
        if name.casefold() in names:
            shared[number] = names.index(name.casefold())
        elif code in codes and str(code) in (name, names[codes.index(code)]):
            shared[number] = codes.index(code)
    return shared
