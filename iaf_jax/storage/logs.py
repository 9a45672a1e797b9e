"""metrics.jsonl, validation.jsonl and TensorBoard events."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from iaf_jax.runtime import cluster
from iaf_jax.runtime.atomic import replacing
from iaf_jax.settings.schema import flatten_keys
from iaf_jax.storage.run_folder import RunFolder


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The whole rows of a log. A crash may have cut the last one short."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def is_whole_validation(row: dict[str, Any]) -> bool:
    return row.get("protocol", {}).get("name") not in (None, "sample")


class Logs:
    """Appends to a run's logs, less the rows after `step`, which the run is about to repeat.

    Of several processes, only the leader's writes anything.
    """

    def __init__(
        self, folder: RunFolder, step: int, validation_due: bool, notify: Callable[[str, int, dict[str, Any]], object]
    ) -> None:
        self._notify = notify
        self._files = {"train": folder.metrics_file, "validation": folder.validation_file}
        self._events: SummaryWriter | None = None
        if not cluster.is_leader():
            return
        for path in self._files.values():
            kept = [row for row in read_rows(path) if row["step"] <= step]
            if validation_due and kept and kept[-1]["step"] == step and is_whole_validation(kept[-1]):
                kept.pop()
            with replacing(path) as temporary:
                temporary.write_text("".join(json.dumps(row) + "\n" for row in kept))
        self._events = SummaryWriter(
            str(folder.tensorboard), purge_step=step + 1, flush_secs=10, filename_suffix=f".{os.getpid()}"
        )

    def __enter__(self) -> "Logs":
        return self

    def __exit__(self, *_: object) -> None:
        if self._events:
            self._events.close()

    def write(self, kind: str, step: int, values: dict[str, Any]) -> None:
        if not self._events:
            return
        with self._files[kind].open("a") as file:
            file.write(json.dumps({"step": step, **values}, allow_nan=False) + "\n")
        for name, value in flatten_keys(values).items():
            if isinstance(value, float):
                self._events.add_scalar(f"{kind}/{name.replace('.', '/', 1)}", value, step)
        self._notify(kind, step, values)
