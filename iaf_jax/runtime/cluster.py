"""Several processes that share one run. Until `join` is called there is one, and nothing here touches the network."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from iaf_jax.errors import UserError

T = TypeVar("T")


def join(coordinator: str, processes: int | None, process: int | None) -> int:
    """Process 0 listens at `coordinator`, and only there. "auto" asks the TPU or Slurm environment instead.

    Returns this process's number.
    """
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
    if coordinator == "auto":
        jax.distributed.initialize()
    else:
        jax.distributed.initialize(
            coordinator, processes, process, cluster_detection_method="deactivate", coordinator_bind_address=coordinator
        )
    return jax.process_index()


def size() -> int:
    return jax.process_count()


def is_leader() -> bool:
    """The process that writes the logs and results, and whose clock counts."""
    return jax.process_index() == 0


def own_share(items: list[T]) -> list[T]:
    return items[jax.process_index() :: size()]


def gather(value: T) -> list[T]:
    """Every process's value, which must be JSON. All must call this."""
    if size() == 1:
        return [value]
    sent = np.frombuffer(json.dumps(value).encode(), np.uint8)
    lengths = multihost_utils.process_allgather(np.int32(len(sent)))
    width = 1 << max(10, int(lengths.max()).bit_length())  # Each width is compiled once.
    received = multihost_utils.process_allgather(np.pad(sent, (0, width - len(sent))))
    return [json.loads(row[:n].tobytes()) for row, n in zip(received, lengths, strict=True)]


def agree(share: float, stopping: bool) -> tuple[float, bool]:
    """The leader's progress by the clock, and whether any process was asked to stop."""
    if size() == 1:
        return share, stopping
    shares, stops = multihost_utils.process_allgather(np.array([share, stopping], np.float32)).T
    return float(shares[0]), bool(stops.any())


def on_leader(action: Callable[[], object]) -> None:
    """The others wait for it, and share its refusal."""
    refusal = None
    try:
        if is_leader():
            action()
    except (UserError, OSError) as error:
        refusal = str(error)
    if refusal := gather(refusal)[0]:
        raise UserError(refusal)


@contextmanager
def held_by_leader(resource: AbstractContextManager) -> Iterator[None]:
    with ExitStack() as stack:
        on_leader(lambda: stack.enter_context(resource))
        yield
