"""Height above the ground or floor nearby, which means the same in a small crop, a whole hall and on a hillside."""

import numpy as np
from jaxtyping import Float

from iaf_jax import kdtree
from iaf_jax.data.cells import cell_centers, cell_of, group_cells

_CELL = 0.5
_CELLS_ASKED = 37  # A disc 3.5 units wide, in which some floor nearly always shows between the furniture.
_RANK = 0.15  # Not the lowest of them, which may be a reflection or a stray return.


def elevation(xyz: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, " n"]:
    cells = cell_of(xyz[:, :2], _CELL)
    firsts, owners = group_cells(cells)
    lows = np.full(len(firsts), np.inf, xyz.dtype)
    np.minimum.at(lows, owners, xyz[:, 2])
    tree = kdtree.build(np.pad(cell_centers(cells[firsts], _CELL), ((0, 0), (0, 1))))
    around = np.sort(lows[kdtree.nearest(tree, None, min(_CELLS_ASKED, len(firsts)))], axis=1)
    return xyz[:, 2] - around[owners, int(_RANK * around.shape[1])]
