"""From a window's voxels to its points, with edges finer than a voxel."""

import numpy as np
from jaxtyping import Float, Float32, Int32

from iaf_jax.data.scene import take_positions
from iaf_jax.host.compiling import kernel
from iaf_jax.inputs.crops import Crop
from iaf_jax.runtime.threads import in_parts, usable_cores


class Blend:
    """Each point mixes the probabilities of the voxels around it by distance, and adds them up over its windows."""

    def __init__(self, xyz: Float[np.ndarray, "n 3"], classes: int, voxel: float) -> None:
        self._xyz, self._softening = xyz, (0.6 * voxel) ** 2
        self._sums = np.zeros((len(xyz), classes), np.float32)

    def add(self, cut: Crop, results: dict[str, np.ndarray], weights: Float[np.ndarray, " n"]) -> None:
        chances, around = np.exp(results["log_probabilities"][: len(cut.rows)]), results["neighbors"]
        voxels = (take_positions(self._xyz, cut.rows).T, around, _disputed(around, _winners(chances)[0]))
        weights = weights.astype(np.float32)

        def add_part(part: slice) -> None:
            _blend(self._xyz, cut.members[part], cut.slots[part], voxels, chances, weights, self._softening, self._sums)

        # No point is a member twice, so threads never write the same row.
        in_parts(add_part, len(cut.members), -(-len(cut.members) // usable_cores()))

    def count(self) -> tuple[Int32[np.ndarray, " n"], Float32[np.ndarray, " n"]]:
        """Each point's class and its probability."""
        return _winners(self._sums)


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


@kernel
def _winners(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    labels, confidence = np.empty(len(sums), np.int32), np.empty(len(sums), np.float32)
    for row in range(len(sums)):
        best, most, total = 0, np.float32(0), np.float32(0)
        for column in range(sums.shape[1]):
            value = sums[row, column]
            best, most, total = column if value > most else best, max(most, value), total + value
        labels[row], confidence[row] = best, most / total
    return labels, confidence
