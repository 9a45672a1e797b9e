"""From the tensors of a PyTorch network to our variables."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Float32

from iaf_jax.errors import UserError

Shape = tuple[int, ...]
_NORM = {"scale": "weight", "offset": "bias", "mean": "running_mean", "variance": "running_var"}
_MOST_NAMED = 12  # Of each kind of fault.


class Tensor(NamedTuple):
    """Where one of our arrays is in a checkpoint."""

    key: str
    shape: Shape  # Theirs. Axes of length 1 are passed over, as 1 x 1 convolutions have them and linear layers do not.
    convert: Callable[[Float[np.ndarray, "..."]], Float[np.ndarray, "..."]] = np.asarray


class Port(NamedTuple):
    """What the authors' code does with a network, as far as we must follow it."""

    locate: Callable[[str, str, Shape], Tensor]  # From our layer, the array's name in it, and its shape.
    settings: dict[str, Any]  # Dotted keys.
    s3dis_order: str  # The names of the classes.
    unused: str = "(?!)"  # Matches the keys that cannot affect the output.


def in_layer(linear: str, norm: str, name: str, shape: Shape) -> Tensor:
    """An array of a linear layer, or of the BatchNorm after it."""
    if name in _NORM:
        return Tensor(f"{norm}.{_NORM[name]}", shape)
    return Tensor(f"{linear}.{name}", shape[::-1], np.transpose)


def translate(
    tensors: Mapping[str, np.ndarray], shapes: Mapping[tuple[str, ...], Shape], port: Port, refusal: str
) -> dict[str, Float32[np.ndarray, "..."]]:
    """`shapes` is by the paths of our variables, and the result by those paths joined with slashes."""
    places = {path: port.locate("/".join(path[1:-1]), path[-1], shape) for path, shape in shapes.items()}
    wanted = {place.key: place.shape for place in places.values()}
    found = {key: tensors[key].astype(np.float32) for key in wanted if key in tensors}
    faults = {
        "Missing": [key for key in wanted if key not in found],
        "Extra": [key for key in tensors if key not in wanted and not re.fullmatch(port.unused, key)],
        "Misshapen": [
            f"{key} is {list(x.shape)}, not {list(wanted[key])}"
            for key, x in found.items()
            if x.squeeze().shape != tuple(length for length in wanted[key] if length != 1)
        ],
        "Not finite": [key for key, x in found.items() if not np.isfinite(x).all()],
    }
    if lines := [f"  {kind}: {_listed(keys)}" for kind, keys in faults.items() if keys]:
        raise UserError("\n".join([refusal, *lines, "docs/importing.md has the model and keys for each checkpoint."]))
    return {
        "/".join(path): np.ascontiguousarray(convert(found[key].reshape(shape))).reshape(shapes[path])
        for path, (key, shape, convert) in places.items()
    }


def _listed(faults: list[str]) -> str:
    return "; ".join(faults[:_MOST_NAMED]) + f"; and {len(faults) - _MOST_NAMED} more" * (len(faults) > _MOST_NAMED)
