"""A quick trial of the bridge, before any kernel is trusted."""

from pathlib import Path

import jax
import numpy as np

from iaf_jax.host.compiling import native
from iaf_jax.ops.cpu.abi import check_interface
from iaf_jax.ops.cpu.arithmetic import multiply
from iaf_jax.ops.cpu.calls import floats, integers, launch


def check() -> None:
    """Raises unless XLA has the interface that we know, and a kernel in several parts gives NumPy's answer."""
    check_interface(Path(jax.ffi.include_dir()))
    a, b = np.arange(105, dtype=np.float32).reshape(5, 7, 3), np.arange(57, dtype=np.float32).reshape(3, 19)
    program = jax.jit(lambda a, b: launch(_trial, len(a), (floats(5, 7, 19), integers(5)), a, b))
    products, parts = program(*jax.device_put((a, b), jax.local_devices(backend="cpu")[0]))
    if not (np.array_equal(products, a @ b) and np.array_equal(parts, np.arange(5) + 5)):
        raise RuntimeError("the self-test gave a wrong result")


@native
def _trial(part: int, parts: int, a: np.ndarray, b: np.ndarray, products: np.ndarray, seen: np.ndarray) -> None:
    multiply(products[part], a[part], b, False, None, None)
    seen[part] = part + parts
