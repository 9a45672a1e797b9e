"""Orbax checkpoints: the latest two and the best. The only module that knows Orbax."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers as policies

from iaf_jax import parallel
from iaf_jax.errors import UserError

log = logging.getLogger(__name__)


def _score(metrics: dict[str, float]) -> float:
    return metrics["miou"]


class Checkpoints:
    """Each holds `variables` (enough to predict), `optimizer`, and a JSON `record` of where the run stood."""

    def __init__(self, folder: Path, *, writable: bool = False) -> None:
        best = policies.BestN(get_metric_fn=_score, n=1, keep_checkpoints_without_metrics=False)
        options = ocp.CheckpointManagerOptions(
            best_fn=_score,
            preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(2), best]),
            create=writable,
            cleanup_tmp_directories=writable,
        )
        self._folder, self._manager = folder, ocp.CheckpointManager(folder, options=options)

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()  # Waits for the save in flight.

    def find(self, which: str | int) -> int:
        """The step of "best", "latest" or a number. Before any validation, the best is the latest."""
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
            variables=ocp.args.StandardSave(variables),
            optimizer=ocp.args.StandardSave(optimizer),
            record=ocp.args.JsonSave(record),
        )
        self._manager.save(step, args=items, metrics=None if miou is None else {"miou": miou}, force=True)

    def restore(self, step: int, **shapes: Any) -> Any:
        """The record, and the named items in the given shapes, on this process's devices whichever saved them."""
        placed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=parallel.replicated()), shapes)
        items = {name: ocp.args.StandardRestore(tree) for name, tree in placed.items()}
        try:
            return self._manager.restore(step, args=ocp.args.Composite(record=ocp.args.JsonRestore(), **items))
        except Exception as error:  # Orbax and TensorStore raise many kinds, some of them bare.
            cause = str(error).splitlines()[0][:200] if str(error) else repr(error)
            raise UserError(
                f"{self._folder / str(step)} cannot be read ({cause}). Restore it, or choose another --step."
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
                shutil.copytree(self._folder / str(damaged), aside, dirs_exist_ok=True)
                self._manager.delete(damaged)
            return restored
        return None
