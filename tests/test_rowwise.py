"""The lean network's steps and their gradients, with and without the kernels, against formulas in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from iaf_jax.ops import rowwise
from tests.helpers import assert_same_with_gradients, normal


def by_size(x):
    return x / jnp.sqrt(jnp.mean(x**2, axis=1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize(("n", "a", "b"), [(1, 1, 1), (49, 19, 33), (3001, 48, 80)])
def test_dense_rows_of_any_shape(lowering, n, a, b, extras):
    fixed = normal((n, 6), seed=2)[0] if extras else None

    def formula(x, weight, bias):
        return jax.nn.relu(jnp.c_[by_size(x), fixed] @ weight + bias) if extras else x @ weight + bias

    layer = partial(rowwise.dense, fixed=fixed, dtype="float32", normalised=extras, rectified=extras)
    assert_same_with_gradients(jax.jit(layer), formula, normal((n, a), (a + 6 * extras, b), (b,)), 5e-4)
    assert_same_with_gradients(jax.jit(rowwise.normalise), by_size, normal((n, a)), 1e-4)


@pytest.mark.parametrize(("n", "k", "c"), [(1, 1, 1), (70, 5, 19), (2500, 13, 80)])
def test_pooled_rows_of_any_shape(lowering, n, k, c):
    index = np.random.default_rng(0).integers(n, size=(n, k), dtype=np.int32)
    x = np.random.default_rng(1).permutation(n * c).reshape(n, c).astype(np.float32) / (n * c)  # With no near ties.
    excess, largest = (jax.jit(partial(rowwise.pool, fixed=rows)) for rows in (index, index[: n // 2 + 1]))
    assert_same_with_gradients(excess, lambda x, scale: (x[index].max(1) - x) * scale, [x, *normal((c,))], 2e-4)
    assert_same_with_gradients(lambda x: largest(x, None), lambda x: x[index[: n // 2 + 1]].max(1), [x], 1e-5)
