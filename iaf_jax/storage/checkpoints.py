"""Orbax checkpoints: the latest few and the best. The only module that knows Orbax."""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers as policies

from iaf_jax.errors import UserError
from iaf_jax.runtime import cluster, devices

log = logging.getLogger(__name__)


def _score(metrics: dict[str, float]) -> float:
    return metrics["miou"]


def _cause(error: Exception) -> str:
    """TensorStore's messages go through several quoted paths before they come to it."""
    return str(error).splitlines()[0].rsplit('": ', 1)[-1][:200] if str(error) else repr(error)


class Checkpoints:
    """Each holds `variables` (enough to predict), `optimizer`, and a JSON `record` of where the run stood."""

    def __init__(self, folder: Path, *, writable: bool = False, keep: int = 2) -> None:
        best = policies.BestN(get_metric_fn=_score, n=1, keep_checkpoints_without_metrics=False)
        options = ocp.CheckpointManagerOptions(
            best_fn=_score,
            preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(keep), best]),
            create=writable,
            cleanup_tmp_directories=writable,
        )
        handlers = {name: ocp.StandardCheckpointHandler() for name in ("variables", "optimizer")}
        self._folder = folder
        self._manager = ocp.CheckpointManager(
            folder, options=options, item_handlers=handlers | {"record": ocp.JsonCheckpointHandler()}
        )

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, *_: object) -> None:
        with self._saving():
            self._manager.close()  # Waits for the save in flight.

    @contextmanager
    def _saving(self) -> Iterator[None]:
        """Saves go on in the background, so the failure of one comes to light in a later call."""
        try:
            yield
        except Exception as error:
            raise UserError(
                f"A checkpoint could not be saved in {self._folder} ({_cause(error)}). If the disk is full, free some "
                "space. The same command then resumes from the last whole checkpoint."
            ) from None

    def find(self, which: str | int) -> int:
        """The step of "best", "latest" or a number. Before any validation, the best is the latest."""
        with self._saving():
            self._manager.wait_until_finished()
        steps = sorted(self._manager.all_steps())
        if which == "latest" or (which == "best" and self._manager.best_step() is None):
            return steps[-1]
        step = self._manager.best_step() if which == "best" else int(which) if str(which).isdecimal() else None
        if step is None or step not in steps:
            raise UserError(f"{self._folder} has no checkpoint `{which}`. Choose best, latest or one of {steps}.")
        return step

    def save(self, step: int, variables: Any, optimizer: Any, record: dict[str, Any], miou: float | None) -> None:
        items = ocp.args.Composite(
            variables=ocp.args.StandardSave(devices.across_processes(variables)),
            optimizer=ocp.args.StandardSave(devices.across_processes(optimizer)),
            record=ocp.args.JsonSave(record),
        )
        with self._saving():
            self._manager.save(step, args=items, metrics=None if miou is None else {"miou": miou}, force=True)

    def restore(self, step: int, **shapes: Any) -> Any:
        """The record, and the named items in the given shapes, on this process's devices whichever saved them."""
        placed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=devices.replicated()), shapes)
        items = {name: ocp.args.StandardRestore(tree) for name, tree in placed.items()}
        with self._reading(step):
            return self._manager.restore(step, args=ocp.args.Composite(record=ocp.args.JsonRestore(), **items))

    def restore_weights(self, step: int) -> Any:
        """The `record` and `variables`. Reading their shapes is far quicker than tracing the network for them."""
        with self._reading(step):
            shapes = self._manager.metadata(step).item_metadata["variables"].tree
        return self.restore(step, variables=shapes)

    @contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many kinds, some of them bare.
            raise UserError(
                f"{self._folder / str(step)} cannot be read ({_cause(error)}). Restore it, or choose another --step."
            ) from None

    def restore_newest(self, shapes_of: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
        """Like `restore`, with shapes that depend on the record, or None if there is no checkpoint.

        It falls back past damaged checkpoints, and sets them aside.
        """
        steps = sorted(self._manager.all_steps(), reverse=True)
        for position, step in enumerate(steps):
            try:
                restored = self.restore(step, **shapes_of(self.restore(step).record))
            except UserError:
                if step == steps[-1]:
                    raise
                continue
            for damaged in steps[:position]:
                log.warning("Checkpoint %d is damaged, so the run goes back to step %d.", damaged, step)
                aside = self._folder.with_name(f"damaged-checkpoint-{damaged}")
                cluster.on_leader(partial(shutil.copytree, self._folder / str(damaged), aside, dirs_exist_ok=True))
                self._manager.delete(damaged)
            return restored
        return None
