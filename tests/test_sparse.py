import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from iaf_jax import ops
from tests.helpers import assert_trees_close, with_padding

pytestmark = pytest.mark.usefixtures("lowering")
SIDE = 12
on_each_backend = pytest.mark.parametrize("place", [np.asarray, jnp.asarray], ids=["host", "jit"])


@on_each_backend
@pytest.mark.parametrize("apart", [0, 2000, 2e6], ids=["together", "2 km apart", "2000 km apart"])
def test_voxels_and_kernel_maps_equal_a_dictionary(place, apart):
    rng = np.random.default_rng(0)
    xyz, valid = with_padding(rng.normal(0, 0.04, (300, 3)) + apart * (rng.random((300, 1)) < 0.5), 340, rng)
    cells = np.floor(np.nan_to_num(xyz) / 0.02).astype(np.int32)
    voxels = jax.tree.map(np.asarray, ops.voxelize(place(cells), place(valid), capacity=310))
    want, firsts = np.unique(cells[valid], axis=0, return_index=True)
    assert voxels.needed == voxels.valid.sum() == len(want)
    np.testing.assert_array_equal(voxels.cells[voxels.valid], want)
    np.testing.assert_array_equal(voxels.first[voxels.valid], np.flatnonzero(valid)[firsts])
    np.testing.assert_array_equal(voxels.cells[voxels.rows[valid]], cells[valid])

    row_of = {tuple(cell): row for row, cell in enumerate(want)}
    for size in (3, 5):
        offsets = np.array(list(itertools.product(range(size), repeat=3))) - size // 2
        taps = np.asarray(ops.kernel_map(place(voxels.cells), place(voxels.valid), size=size))
        assert taps[: len(want)].tolist() == [
            [row_of.get(tuple(near), 310) for near in cell + offsets] for cell in want
        ]
        assert (taps[len(want) :] == 310).all()


@on_each_backend
def test_too_small_a_capacity_is_reported(place):
    voxels = ops.voxelize(place(np.arange(30, dtype=np.int32).reshape(10, 3)), place(np.ones(10, bool)), capacity=4)
    assert voxels.needed == 10 and voxels.rows.tolist() == [0, 1, 2, 3] + [4] * 6


@pytest.mark.parametrize("kind", ["submanifold 3", "submanifold 5", "strided", "transposed"])
def test_sparse_equals_dense_convolution_in_values_and_gradients(kind):
    rng = np.random.default_rng(1)
    fine = ops.voxelize(rng.integers(-SIDE // 2, SIDE // 2, (1000, 3), np.int32), np.ones(1000, bool), capacity=900)
    coarse, nesting = ops.coarsen(fine.cells, fine.valid, capacity=230)
    size = int(kind[-1]) if kind[-1].isdigit() else 2
    source, target = {"strided": (fine, coarse), "transposed": (coarse, fine)}.get(kind, (fine, fine))
    x = np.where(source.valid[:, None], rng.normal(size=(len(source.valid), 40)), np.nan).astype(np.float32)
    weight = rng.normal(0, 0.1, (size**3 * 40, 3)).astype(np.float32)

    def sparse(x, weight):
        x = jnp.where(source.valid[:, None], x, 0)
        if size > 2:
            taps = ops.kernel_map(fine.cells, fine.valid, size=size)
            return ops.submanifold_conv(x, weight, taps)[target.valid]
        return (ops.strided_conv if kind == "strided" else ops.transposed_conv)(x, weight, nesting)[target.valid]

    def dense(x, weight):
        def places(voxels):
            return (0, *(voxels.cells[voxels.valid] + (SIDE // 2 if voxels is fine else SIDE // 4)).T)

        grid = jnp.zeros((1, *[SIDE if source is fine else SIDE // 2] * 3, 40)).at[places(source)].set(x[source.valid])
        kernel, layout = weight.reshape(size, size, size, 40, 3), {"dimension_numbers": ("NXYZC", "XYZIO", "NXYZC")}
        if kind == "transposed":
            return jax.lax.conv_transpose(grid, kernel[::-1, ::-1, ::-1], (2, 2, 2), "VALID", **layout)[places(target)]
        stride, padding = ((1, 1, 1), "SAME") if size > 2 else ((2, 2, 2), "VALID")
        return jax.lax.conv_general_dilated(grid, kernel, stride, padding, **layout)[places(target)]

    probe = rng.normal(size=(target.valid.sum(), 3)).astype(np.float32)
    (got, pullback), (want, true_pullback) = (jax.vjp(conv, jnp.asarray(x), weight) for conv in (sparse, dense))
    assert_trees_close((got, pullback(probe)), (want, true_pullback(probe)), atol=2e-4)


def test_the_backward_pass_stores_no_gathered_array():
    shapes = [
        jax.ShapeDtypeStruct(*spec) for spec in (((50_000, 32), "f4"), ((27 * 32, 32), "f4"), ((50_000, 27), "i4"))
    ]
    gradient = jax.jit(jax.grad(lambda *arguments: jnp.square(ops.submanifold_conv(*arguments)).sum(), (0, 1)))
    assert gradient.lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 50_000 * 27 * 32 * 4 / 3
