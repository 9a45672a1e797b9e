"""Calling a kernel from inside a compiled program."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from iaf_jax.ops.cpu.bridge import register


def launch(kernel: Callable[..., None], parts: int, results: Any, *operands: Any) -> Any:
    """Runs `kernel(part, parts, *operands, *results)` for each part, on several threads. Results start undefined.

    The number of parts must follow from the shapes alone, so that sums do not depend on the number of cores.
    """
    arrays = [jnp.asarray(x) for x in operands]
    layout = " ".join(f"{x.dtype}:{x.ndim}" for x in (*arrays, *jax.tree.leaves(results)))
    return jax.ffi.ffi_call(register(kernel, layout), results)(np.int32(max(parts, 1)), *arrays)


def parts_for(values: int) -> int:
    """Parts of about 50 µs each, which is worth waking a thread."""
    return -(-values // 2**16)


def add_up(few: jax.Array) -> jax.Array:
    """Over a short first axis, along which XLA's own reduction is slow."""
    return reduce(jax.lax.add, jnp.unstack(few))


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.int32)
