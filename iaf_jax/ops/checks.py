"""The one check of a public op's arguments. Kernels test no bounds, so nothing misshapen may reach them."""

from typing import Any

import jax.numpy as jnp
import numpy as np

_KINDS = {"float": jnp.floating, "int": jnp.integer, "bool": jnp.bool_, "number": jnp.number}


def check(**arrays: tuple[Any, str]) -> dict[str, int]:
    """Takes each array with a pattern such as "float n 3", and returns the lengths by name. None is skipped.

    A name stands for one length throughout, which is at least 1.
    """
    lengths: dict[str, int] = {}
    for name, (array, pattern) in arrays.items():
        if array is None:
            continue
        (kind, *axes), shape = pattern.split(), np.shape(array)
        known = [lengths.get(axis, axis) for axis in axes]
        wanted = [
            int(axis) if axis.isdecimal() else lengths.setdefault(axis, n) for axis, n in zip(axes, shape, strict=False)
        ]
        if len(shape) != len(axes) or list(shape) != wanted or 0 in shape:
            raise ValueError(
                f"`{name}` must have the shape [{', '.join(map(str, known))}] with no empty axis, not {list(shape)}."
            )
        if not jnp.issubdtype(dtype := getattr(array, "dtype", object), _KINDS[kind]):
            raise ValueError(f"`{name}` must be an array of {kind}s, not of {dtype}.")
    return lengths


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int | np.integer) and count >= 1):
            raise ValueError(f"`{name}` must be a whole number of at least 1, not {count}.")
