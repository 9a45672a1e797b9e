"""Handing a run's logs to the user's own code, such as an experiment tracker."""

import logging
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from iaf_jax.runtime.plugins import load_installed_plugins

log = logging.getLogger(__name__)

# Gets the kind of event ("config", "train", "validation" or "results"), the step, and its values as JSON has them.
Callback = Callable[[str, int, dict[str, Any]], object]

_registered: dict[str, Callback] = {}


def register_callback(name: str, callback: Callback) -> None:
    """For every run that this process trains from now on."""
    _registered[name] = callback


def all_callbacks(own: Callback | None) -> Callback:
    """The registered ones and `own`, as one. A tracker that fails is reported once, and costs no training."""
    load_installed_plugins()
    callbacks, failed = [*_registered.values(), *filter(None, [own])], set[int]()

    def notify(kind: str, step: int, values: dict[str, Any]) -> None:
        for number, callback in enumerate(callbacks):
            try:
                callback(kind, step, deepcopy(values))
            except Exception:
                if number not in failed:
                    log.exception("A callback failed at step %d. Training goes on.", step)
                failed.add(number)

    return notify
