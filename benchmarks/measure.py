"""What a piece of work costs in time, memory and matrix products. Memory is read the Linux way."""

import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from benchmarks.timing import best_seconds
from iaf_jax.runtime.heap import release_freed_memory
from iaf_jax.runtime.huge_pages import TUNABLES

YARDSTICK_FLOPS = 2 * 2048**3


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # Of the host: a command's peak, or the most that a call adds to its process.


def cost_of(work: Callable[..., Any], *inputs: Any) -> Cost:
    def finish() -> None:
        jax.block_until_ready(work(*inputs))

    finish()
    release_freed_memory()  # Or memory freed by the warm-up would be reused unseen.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _peak_megabytes()
    return Cost(best_seconds(finish, warm_up=False), _peak_megabytes() - before)


def _peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def cost_of_command(*arguments: object, environment: Mapping[str, str] | None = None) -> Cost:
    """One whole `iaf-jax` process."""
    # A child's peak starts at its parent's, so a small process stands between.
    meter = "import resource as r, subprocess as s, sys; s.check_call(sys.argv[1:]); print(r.getrusage(-1).ru_maxrss)"
    command = [sys.executable, "-S", "-c", meter, sys.executable, "-m", "iaf_jax.main", *map(str, arguments)]
    start = time.perf_counter()
    untuned = {name: value for name, value in os.environ.items() if name != TUNABLES}  # So its restart is timed too.
    done = subprocess.run(command, env=untuned | dict(environment or {}), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return Cost(time.perf_counter() - start, int(done.stdout.split()[-1]) * 1024 / 1e6)


def yardstick(dtype: str = "float32") -> float:
    """G: the seconds for one 2048³ matrix product."""
    matrix = jax.numpy.ones((2048, 2048), dtype)
    return cost_of(jax.jit(lambda x: jax.numpy.matmul(x, x, preferred_element_type="float32")), matrix).seconds


def product_flops(function: Callable[..., Any], *inputs: Any) -> float:
    """The operations in a function's matrix products, except in loops whose length depends on the data."""
    return _count(jax.make_jaxpr(function)(*inputs).jaxpr)


def _count(jaxpr: Jaxpr) -> float:
    total = 0.0
    for step in jaxpr.eqns:
        inner, name = [_count(each) for each in jaxprs_in_params(step.params)], step.primitive.name
        if name == "dot_general":
            summed = (step.invars[0].aval.shape[axis] for axis in step.params["dimension_numbers"][0][0])
            total += 2 * math.prod(summed) * step.outvars[0].aval.size
        elif name != "while":
            total += max(inner, default=0) * (step.params["length"] if name == "scan" else 1)
    return total
