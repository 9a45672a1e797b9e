import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial import cKDTree
from scipy.special import softmax

from iaf_jax import ops
from iaf_jax.ops import packet_search, packets
from tests.helpers import assert_trees_close, cloud_of_kind, with_padding

pytestmark = pytest.mark.usefixtures("lowering")
KINDS = ["random", "duplicates", "identical", "planar", "collinear", "lattice", "uneven"]
on_each_backend = pytest.mark.parametrize("place", [np.asarray, jnp.asarray], ids=["host", "jit"])


def distances(queries, points):
    return np.linalg.norm(queries[:, None].astype(float) - points[None], axis=-1)


@on_each_backend
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("separate_queries", [False, True])
def test_knn_equals_brute_force(place, kind, separate_queries):
    rng, k = np.random.default_rng(0), 12
    for count in (0, 1, 5, 100, 1100):
        points, valid = with_padding(cloud_of_kind(kind, count, rng), 1200, rng)
        queries, asking = (
            with_padding(cloud_of_kind("uneven", 50, rng), 70, rng) if separate_queries else (points, valid)
        )
        given = {"queries": place(queries), "query_valid": place(asking)} if separate_queries else {}
        index, found = map(np.asarray, ops.knn(place(points), place(valid), k=k, **given))

        filled = min(k, count)
        np.testing.assert_array_equal(found, asking[:, None] & (np.arange(k) < count))
        assert not index[~found].any() and valid[index[found]].all()
        assert all(len(set(row)) == filled for row in index[asking, :filled])
        everything = distances(queries[asking], points)
        got = np.take_along_axis(everything, index[asking, :filled], axis=1)
        np.testing.assert_allclose(got, np.sort(everything[:, valid], axis=1)[:, :filled], rtol=1e-5)


@on_each_backend
def test_knn_is_exact_past_one_shortlist(place):
    rng = np.random.default_rng(1)
    points = cloud_of_kind("uneven", 3 * packet_search.SHORTLIST * packet_search.PACKET, rng)
    queries = cloud_of_kind("uneven", 900, rng)  # One block that spans the whole cloud.
    index = ops.knn(place(points), place(np.ones(len(points), bool)), k=5, queries=place(queries)).index
    got = np.linalg.norm(points[np.asarray(index)] - queries[:, None], axis=-1)
    np.testing.assert_allclose(got, cKDTree(points).query(queries, 5)[0], rtol=1e-5)


def test_knn_is_exact_as_accelerators_run_it(monkeypatch):
    monkeypatch.setattr(packet_search, "on_cpu", lambda: False)
    points = cloud_of_kind("uneven", 2100, np.random.default_rng(2))
    index = np.asarray(ops.knn(jnp.asarray(points), jnp.ones(2100, bool), k=3).index)
    got = np.linalg.norm(points[index] - points[:, None], axis=-1)
    np.testing.assert_allclose(got, cKDTree(points).query(points, 3)[0], rtol=1e-5)


def test_the_hilbert_order_steps_between_adjacent_cells():
    grid = np.stack(np.meshgrid(*[np.arange(8.0)] * 3), axis=-1).reshape(-1, 3)
    coarse, fine = packets._hilbert_position(jnp.asarray(grid), jnp.ones(512, bool))
    assert (np.abs(np.diff(grid[np.lexsort([fine, coarse])], axis=0)).sum(axis=1) == 1).all()


@on_each_backend
@pytest.mark.parametrize("kind", KINDS)
def test_fps_picks_distinct_farthest_points(place, kind):
    rng = np.random.default_rng(3)
    for count in (0, 1, 7, 300):
        points, valid = with_padding(cloud_of_kind(kind, count, rng), 320, rng)
        index, filled = map(np.asarray, ops.fps(place(points), place(valid), count=80))
        picks = index[filled]
        assert len(set(picks)) == min(count, 80) and valid[picks].all()
        assert list(picks[:1]) == list(np.flatnonzero(valid)[:1])
        for turn in range(1, len(picks)):
            gaps = distances(points, points[picks[:turn]]).min(axis=1)
            gaps[~valid], gaps[picks[:turn]] = -1, -1
            assert gaps[picks[turn]] == pytest.approx(gaps.max(), rel=1e-5)
            if kind in ("lattice", "identical"):  # Exact arithmetic, so ties are true ties.
                assert picks[turn] == gaps.argmax()


def test_fps_that_skips_packets_picks_what_the_kd_tree_does():
    """Whole numbers make the arithmetic exact, and give many ties and duplicates."""
    rng, sample = np.random.default_rng(4), jax.jit(jax.vmap(lambda *cloud: ops.fps(*cloud, count=2500)))
    sizes = {"uneven": 8000, "duplicates": 9000, "identical": 3000, "planar": 40, "random": 0}
    clouds = [with_padding(np.round(cloud_of_kind(kind, n, rng) * 4), 9001, rng) for kind, n in sizes.items()]
    for cloud, *got in zip(clouds, *sample(*map(np.stack, zip(*clouds, strict=True))), strict=True):
        np.testing.assert_array_equal(got, ops.fps(*cloud, count=2500))


@on_each_backend
def test_interpolation_keeps_the_order_of_several_fine_axes(place):
    rng = np.random.default_rng(5)
    values, index, weight = rng.random((7, 5)), rng.integers(7, size=(2, 4, 3)), rng.random((2, 4, 3))
    got = ops.interpolate(place(values), ops.Interpolation(place(index), place(weight)))
    np.testing.assert_allclose(got, np.einsum("abk,abkc->abc", weight, values[index]), rtol=1e-5)


def test_top_k_skips_padding_and_breaks_ties_by_index():
    scores = jnp.array([1, np.nan, 3, 9, 3, -np.inf])
    index, valid = ops.top_k(scores, jnp.array([True, False, True, False, True, True]), k=8)
    assert index.tolist() == [2, 4, 0, 5, 0, 0, 0, 0]
    assert valid.tolist() == [True] * 4 + [False] * 4


@pytest.mark.parametrize("k", [3, 1500, 5000])
def test_top_k_equals_a_stable_sort(k):
    rng = np.random.default_rng(8)
    scores = rng.choice(rng.normal(size=2000) * 10 ** rng.uniform(-30, 30, 2000), 5000).astype(np.float32)
    np.testing.assert_array_equal(
        ops.top_k(scores, np.ones(5000, bool), k=k).index, np.argsort(-scores, stable=True)[:k]
    )


@on_each_backend
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_eigenvalues_keep_their_digits_where_they_coincide(place, scale):
    rng = np.random.default_rng(4)
    spectra = np.array([[3, 2, 1], [1, 1, 0], [1, 0, 0], [1, 1, 1], [0, 0, 0], [1, 1 - 1e-4, 1e-4], [2, -1, -1]])
    spectra = np.repeat(spectra, 50, axis=0)
    turns = np.linalg.qr(rng.normal(size=(len(spectra), 3, 3)))[0]
    matrices = (turns * spectra[:, None] @ turns.swapaxes(1, 2) * scale).astype(np.float32)
    solve = jax.jit(ops.symmetric_eigenvalues) if place is jnp.asarray else ops.symmetric_eigenvalues
    np.testing.assert_allclose(np.asarray(solve(matrices)) / scale, spectra, atol=3e-6)


@on_each_backend
@pytest.mark.parametrize("kind", KINDS)
def test_neighborhood_eigenvalues_equal_lapack(place, kind):
    rng = np.random.default_rng(5)
    for count in (3, 90):
        points, valid = with_padding(cloud_of_kind(kind, count, rng), 100, rng)
        neighbors = ops.knn(points, valid, k=8)
        got = np.asarray(ops.neighborhood_eigenvalues(place(points), jax.tree.map(place, neighbors)))
        offsets = (points[neighbors.index[:, : min(8, count)]].astype(float) - points[:, None])[valid]
        want = np.linalg.eigvalsh(offsets.swapaxes(1, 2) @ offsets)[:, ::-1]
        assert (np.abs(got[valid] - want) <= 3e-6 * want[:, :1]).all() and not got[~valid].any()


@on_each_backend
@pytest.mark.parametrize("count", [1, 2, 30])
def test_interpolation_weights_by_inverse_squared_distance(place, count):
    rng = np.random.default_rng(6)
    coarse, coarse_valid = with_padding(cloud_of_kind("random", count, rng), 40, rng)
    fine, fine_valid = with_padding(np.r_[coarse[coarse_valid], cloud_of_kind("random", 20, rng)], 60, rng)
    values = coarse * 2 + 1
    got = np.asarray(
        ops.interpolate(place(values), ops.three_nearest(*map(place, (coarse, coarse_valid, fine, fine_valid))))
    )
    for row, gaps in zip(got[fine_valid], distances(fine[fine_valid], coarse[coarse_valid]), strict=True):
        nearest = np.argsort(gaps)[:3]
        want = np.average(values[coarse_valid][nearest], axis=0, weights=1 / np.maximum(gaps[nearest] ** 2, 1e-10))
        np.testing.assert_allclose(row, want, atol=1e-5)
    assert not got[~fine_valid].any()


def test_attention_equals_the_dense_formula_in_values_and_gradients():
    rng = np.random.default_rng(7)
    queries, keys, values, probe = (rng.normal(size=(rows, 6)).astype(np.float32) for rows in (700, 4000, 4000, 700))
    padded, valid = with_padding(np.c_[keys, values], 4200, rng)
    got, pullback = jax.vjp(lambda *x: ops.attention(*x, valid), queries, padded[:, :6], padded[:, 6:])
    np.testing.assert_allclose(got, softmax(queries.astype(float) @ keys.T, axis=1) @ values, atol=1e-5)
    d_queries, d_keys, d_values = pullback(probe)
    want = jax.vjp(lambda q, k, v: jax.nn.softmax(q @ k.T) @ v, queries, keys, values)[1](probe)
    assert_trees_close((d_queries, d_keys[valid], d_values[valid]), want, atol=1e-4)
    assert not d_keys[~valid].any()
    assert not ops.attention(queries, padded[:, :6], padded[:, 6:], np.zeros(4200, bool)).any()


def test_attention_never_holds_the_whole_map():
    rows = jax.ShapeDtypeStruct((16384, 16), jnp.float32)
    gradient = jax.grad(lambda q, k, v: ops.attention(q, k, v, jnp.ones(16384, bool)).sum(), (0, 1, 2))
    assert jax.jit(gradient).lower(rows, rows, rows).compile().memory_analysis().temp_size_in_bytes < 16384**2 * 4 / 10


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_every_op_refuses_arrays_that_do_not_fit(place):
    xyz, valid, cells = place(np.ones((9, 3), "f4")), place(np.ones(9, bool)), place(np.ones((9, 3), "i4"))
    for call in (
        lambda: ops.fps(xyz[:, :2], valid, count=2),
        lambda: ops.fps(xyz, valid, count=0),
        lambda: ops.knn(xyz, valid[:5], k=2),
        lambda: ops.knn(cells, valid, k=2),
        lambda: ops.knn(xyz[:0], valid[:0], k=2),
        lambda: ops.attention(xyz, xyz[:, :2], xyz, valid),
        lambda: ops.top_k(xyz[:, 0], valid[:1], k=2),
        lambda: ops.neighbor_max(xyz, xyz),
        lambda: ops.kernel_map(cells, valid, size=2),
        lambda: ops.voxelize(xyz, valid, capacity=4),
        lambda: ops.cells_at(xyz, valid, 0),
        lambda: ops.three_nearest(xyz, valid, xyz[:, :1], valid),
        lambda: ops.interpolate(xyz, ops.Interpolation(cells, xyz[:, :1])),
        lambda: ops.neighborhood_eigenvalues(xyz[:5], ops.Indices(cells, cells > 0)),
        lambda: ops.symmetric_eigenvalues(xyz),
        lambda: ops.submanifold_conv(xyz, xyz[:6], cells),
        lambda: ops.transposed_conv(xyz, place(np.ones((24, 1), "f4")), ops.Nesting(cells[:8, 0], cells[:, 0])),
    ):
        with pytest.raises(ValueError, match="must"):
            call()


@pytest.mark.parametrize("dtype", ["i4", "i2", "u1"])
def test_neighbor_max_takes_any_indices_that_numpy_does(dtype):
    rng = np.random.default_rng(0)
    x, index = rng.permutation(250 * 200).reshape(250, 200).astype("f4"), rng.integers(-1, 250, (300, 3)).astype(dtype)
    index[0] = 249 if dtype == "u1" else -1
    index = index.clip(max=249)
    value, backward = jax.vjp(lambda x: ops.neighbor_max(x, index), x)
    np.testing.assert_array_equal(value, x[index].max(axis=1))
    np.testing.assert_array_equal(backward(np.ones_like(value))[0], jax.grad(lambda x: x[index].max(axis=1).sum())(x))


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_a_kernel_map_of_voxels_in_any_order(place):
    rng = np.random.default_rng(0)
    cells, valid = rng.permutation(np.argwhere(rng.random((6, 6, 6)) < 0.4).astype("i4")), np.arange(70) % 5 > 0
    rows = {tuple(cell): row for row, cell in enumerate(cells[:70]) if valid[row]}
    offsets = np.argwhere(np.ones((3, 3, 3))) - 1
    want = [[rows.get(tuple(cells[row] + step), 70) if valid[row] else 70 for step in offsets] for row in range(70)]
    np.testing.assert_array_equal(ops.kernel_map(place(cells[:70]), place(valid), size=3), want)
