"""Orbax checkpoints: the latest few, the best, and the end of a first stage. The only module that knows Orbax."""

import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint.options import AtomicityMode, AtomicityOptions

from iaf_jax.errors import UserError
from iaf_jax.runtime import cluster, devices
from iaf_jax.runtime.atomic import write_json
from iaf_jax.storage.run_folder import saved_steps

log = logging.getLogger(__name__)


_RECORD, _SCORE = "record/metadata", "metrics/metrics"  # Where Orbax keeps them in a checkpoint.
_SEALS = ("_CHECKPOINT_METADATA", "commit_success.txt")  # Either says that a checkpoint is whole.


def read_record(folder: Path, step: int) -> dict[str, Any]:
    return dict(json.loads((folder / str(step) / _RECORD).read_bytes()))


def first_stage_step(folder: Path) -> int | None:
    """Of the checkpoint that ended the first of two stages."""
    for step in saved_steps(folder):
        with suppress(OSError, ValueError):
            if (record := read_record(folder, step)).get("stage") == "backbone" and record.get("backbone_scores"):
                return step
    return None


def copy_checkpoint(source: Path, destination: Path, step: int, record: dict[str, Any]) -> None:
    """To another run's checkpoints, with this record and no score. Until it is whole, it does not count as saved."""
    original, copy = source / str(step), destination / str(step)
    left_out = shutil.ignore_patterns(*_SEALS, Path(_SCORE).parent.name)
    try:
        shutil.copytree(original, copy, ignore=left_out, dirs_exist_ok=True)
        write_json(copy / _RECORD, record)
        for seal in _SEALS:
            if (original / seal).exists():
                shutil.copyfile(original / seal, copy / seal)
    except BaseException:
        shutil.rmtree(copy, ignore_errors=True)
        raise


def _renames_folders(folder: Path) -> bool:
    """A mounted bucket may not."""
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as probe:
        Path(probe, "a").mkdir()
        Path(probe, "a", "file").touch()
        try:
            Path(probe, "a").rename(Path(probe, "b"))
        except OSError:
            return False
    return True


def _cause(error: Exception) -> str:
    """TensorStore's messages go through several quoted paths before they come to it."""
    return str(error).splitlines()[0].rsplit('": ', 1)[-1][:200] if str(error) else repr(error)


class Checkpoints:
    """Each holds `variables` (enough to predict), `optimizer`, and a JSON `record` of where the run stood."""

    def __init__(self, folder: Path, *, writable: bool = False, keep: int = 2) -> None:
        self._folder, self._keep, self._cleanup = folder, keep, ExitStack()
        self._unchecked: int | None = None  # The newest save, until it has been read back.
        if writable:
            folder.mkdir(parents=True, exist_ok=True)
        in_place = AtomicityOptions(AtomicityMode.COMMIT_FILE, allow_legacy_atomic_rename=True)
        options = ocp.CheckpointManagerOptions(
            best_fn=itemgetter("miou"),
            create=writable,
            cleanup_tmp_directories=writable,
            atomicity_options=in_place if writable and not _renames_folders(folder) else None,
        )
        handlers = {name: ocp.StandardCheckpointHandler() for name in ("variables", "optimizer")}
        self._manager = ocp.CheckpointManager(
            self._plain_path(), options=options, item_handlers=handlers | {"record": ocp.JsonCheckpointHandler()}
        )

    def _plain_path(self) -> Path:
        """Orbax and TensorStore read brackets and the like as patterns, so such a folder is reached by a link."""
        if os.name != "posix" or re.fullmatch(r"[\w ./,=+-]+", str(self._folder)):
            return self._folder
        link = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()), "checkpoints")
        link.symlink_to(self._folder.absolute())
        return link

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._cleanup:
            if failure is None:
                self.settle()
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

    def settle(self) -> None:
        """Waits for the save in flight. Only once it reads back are older checkpoints deleted."""
        with self._saving():
            self._manager.wait_until_finished()
        if self._unchecked is not None:
            step, self._unchecked = self._unchecked, None
            self.restore_weights(step)
            steps = sorted(self._manager.all_steps())
            for outdated in sorted(set(steps[: -self._keep]) - {self._best(steps), first_stage_step(self._folder)}):
                self._manager.delete(outdated)

    def find(self, which: str | int) -> int:
        """The step of "best", "latest", "backbone" or a number. Before any validation, the best is the latest."""
        self.settle()
        steps = saved_steps(self._folder)
        if which in ("best", "latest"):
            return (which == "best" and self._best(steps)) or steps[-1]
        if which == "backbone" and (step := first_stage_step(self._folder)) is not None:
            return step
        if not str(which).isdecimal() or int(which) not in steps:
            raise UserError(f"{self._folder} has no checkpoint `{which}`. Choose best, latest or one of {steps}.")
        return int(which)

    def _best(self, steps: list[int]) -> int | None:
        scores = {}
        for step in steps[::-1]:
            with suppress(OSError, ValueError):
                scores[step] = json.loads((self._folder / str(step) / _SCORE).read_bytes())["miou"]
        return max(scores, key=scores.__getitem__, default=None)

    def save(self, step: int, variables: Any, optimizer: Any, record: dict[str, Any]) -> None:
        self.settle()
        items = ocp.args.Composite(
            variables=ocp.args.StandardSave(devices.across_processes(variables)),
            optimizer=ocp.args.StandardSave(devices.across_processes(optimizer)),
            record=ocp.args.JsonSave(record),
        )
        with self._saving():
            self._manager.save(step, args=items, force=True)
        self._unchecked = step

    def amend(self, step: int, record: dict[str, Any], miou: float | None) -> None:
        """Adds what validation found to a checkpoint, which was saved before it. With a score, it competes for best."""
        files = ({} if miou is None else {_SCORE: {"miou": miou}}) | {_RECORD: record}
        for name, content in files.items():
            cluster.on_leader(partial(write_json, self._folder / str(step) / name, content))
        self._unchecked = step  # The best may have changed.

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
