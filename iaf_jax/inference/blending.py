"""From a window's voxels to its points, with edges finer than a voxel."""

import numpy as np
from jaxtyping import Float

from iaf_jax.data.scene import take_positions
from iaf_jax.host.compiling import kernel
from iaf_jax.inference.voting import Poll
from iaf_jax.inputs.crops import Crop
from iaf_jax.runtime.threads import in_parts, usable_cores


class Blend:
    """Each point mixes the probabilities of the voxels around it by distance, and adds them up over its windows."""

    def __init__(self, xyz: Float[np.ndarray, "n 3"], classes: int, voxel: float) -> None:
        self._xyz, self._softening = xyz, (0.6 * voxel) ** 2
        self._sums = np.zeros((len(xyz), classes), np.float32)

    def add(self, crop: Crop, results: dict[str, np.ndarray], weights: Float[np.ndarray, " n"]) -> None:
        chances, around = np.exp(results["log_probabilities"][: len(crop.rows)]), results["neighbors"]
        voxels = (take_positions(self._xyz, crop.rows).T, around, _disputed(around, Poll.of(chances).numbers))
        weights = weights.astype(np.float32)

        def add_part(part: slice) -> None:
            _blend(
                self._xyz, crop.members[part], crop.slots[part], voxels, chances, weights, self._softening, self._sums
            )

        # No point is a member twice, so threads never write the same row.
        in_parts(add_part, len(crop.members), -(-len(crop.members) // usable_cores()))

    def count(self) -> Poll:
        return Poll.of(self._sums)


@kernel
def _disputed(around: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Whether a voxel has a neighbour with another label. If not, mixing could not change its points' class."""
    disputed = np.zeros(len(labels), np.bool_)
    for slot in range(len(labels)):
        for place in range(around.shape[1]):
            disputed[slot] |= (around[slot, place] >= 0) & (labels[around[slot, place]] != labels[slot])
    return disputed


@kernel
def _blend(
    xyz: np.ndarray,
    members: np.ndarray,
    slots: np.ndarray,
    voxels: tuple[np.ndarray, np.ndarray, np.ndarray],
    chances: np.ndarray,
    weights: np.ndarray,
    softening: float,
    sums: np.ndarray,
) -> None:
    positions, around, disputed = voxels
    x, y, z, shares = positions[0], positions[1], positions[2], np.empty(around.shape[1], np.float32)
    for member in range(len(members)):
        row, slot, total = members[member], slots[member], np.float32(0)
        if not disputed[slot]:
            for column in range(sums.shape[1]):
                sums[row, column] += weights[slot] * chances[slot, column]
            continue
        for place in range(len(shares)):
            other = around[slot, place]
            gap = (xyz[row, 0] - x[other]) ** 2 + (xyz[row, 1] - y[other]) ** 2 + (xyz[row, 2] - z[other]) ** 2
            shares[place] = (other >= 0) * (softening / (softening + gap)) ** 2
            total += shares[place]
        for place in range(len(shares)):
            share, other = weights[slot] * shares[place] / total, around[slot, place]
            for column in range(sums.shape[1]):
                sums[row, column] += share * chances[other, column]
