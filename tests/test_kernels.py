"""The CPU's kernels at awkward shapes, and their bridge to XLA. The ops' own tests run with and without them."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest
from scipy.special import softmax

from iaf_jax import ops
from iaf_jax.host.compiling import native
from iaf_jax.ops.cpu import abi, arithmetic
from iaf_jax.ops.cpu.calls import floats, launch
from iaf_jax.ops.products import row_products
from tests.helpers import REPOSITORY, assert_same_with_gradients, assert_trees_close, normal


def test_exp_is_right_to_a_few_roundings():
    exp = numba.njit(lambda values: [arithmetic.exp(x) for x in values])
    x = np.linspace(-87, 80, 20_001, dtype=np.float32)
    np.testing.assert_allclose(exp(x), np.exp(x.astype(float)), rtol=2e-7)
    np.testing.assert_array_equal(exp(np.float32([-np.inf, -1e30, -90, 0, np.nan])), [0, 0, 0, 1, np.nan])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("a", "b", "c"), [(1, 1, 1), (5, 3, 15), (6, 7, 32), (13, 40, 71)])
def test_row_products_of_any_shape(a, b, c, transposed):
    inputs = normal((90, a, b), (90, c, b) if transposed else (90, b, c))
    formula = partial(jnp.einsum, "nab,ncb->nac" if transposed else "nab,nbc->nac")
    assert_same_with_gradients(partial(row_products, transposed=transposed), formula, inputs, 3e-5)


@pytest.mark.parametrize(("n", "m", "d", "c"), [(1, 1, 1, 1), (63, 97, 5, 33), (300, 200, 48, 7), (1100, 96, 16, 16)])
def test_attention_of_any_shape(n, m, d, c):
    valid = np.arange(m) >= m // 2  # In the third case, the whole first block of keys is padding.

    def formula(queries, keys, values):
        return jax.nn.softmax(queries @ keys[valid].T) @ values[valid]

    assert_same_with_gradients(partial(ops.attention, key_valid=valid), formula, normal((n, d), (m, d), (m, c)), 2e-4)


@pytest.mark.parametrize(("n", "a", "b"), [(1, 1, 1), (257, 3, 16), (600, 33, 70), (9000, 2, 5)])
def test_convolution_of_any_shape(n, a, b):
    cells = np.argwhere(np.random.default_rng(0).random((30, 30, 30)) < 0.4)[:n].astype(np.int32)
    taps = ops.kernel_map(cells, np.ones(n, bool), size=3)

    def formula(x, weight):
        return jnp.pad(x, ((0, 1), (0, 0)))[taps].reshape(n, -1) @ weight

    assert_same_with_gradients(partial(ops.submanifold_conv, taps=taps), formula, normal((n, a), (27 * a, b)), 5e-4)


def test_bad_rows_cannot_reach_outside_their_arrays():
    taps = jnp.array([[-1, 0, 2**31 - 1], [5, 1, -(2**31)]])
    assert ops.submanifold_conv(jnp.array([[2.0], [3.0]]), jnp.ones((3, 1)), taps).tolist() == [[2], [3]]
    xyz, valid = jnp.asarray(*normal((500, 3))).at[::3, 0].set(jnp.nan).at[::7, 1].set(jnp.inf), jnp.ones(500, bool)
    for index in (ops.knn(xyz, valid, k=9, queries=xyz).index, ops.fps(xyz, valid, count=500).index):
        assert index.min() >= 0 and index.max() < 500


def test_arrays_that_do_not_match_never_reach_a_kernel():
    xyz, valid = jnp.asarray(*normal((50, 3))), jnp.ones(50, bool)
    for call in (
        lambda: ops.knn(xyz, valid[:9], k=3),
        lambda: ops.knn(xyz, valid, k=3, queries=xyz[:9], query_valid=valid),
        lambda: ops.fps(xyz[:, :2], valid, count=5),
        lambda: ops.fps(xyz, valid[:9], count=5),
        lambda: ops.extract_regions(xyz, jnp.zeros(9, int), valid[:9], size=5, groups=2),
        lambda: ops.attention(xyz, xyz, xyz[:9], valid),
        lambda: ops.submanifold_conv(xyz, jnp.ones((80, 4)), jnp.zeros((50, 27), int)),
    ):
        with pytest.raises((ValueError, TypeError), match="shape"):
            call()


def attend(queries):
    return ops.attention(queries, queries[:40], queries[:40], jnp.ones(40, bool))


def dense_attention(queries):
    return softmax(queries @ queries[..., :40, :].mT, axis=-1) @ queries[..., :40, :]


def test_kernels_run_on_a_cpu_but_stay_out_of_exports():
    (x,) = normal((100, 8))
    assert "custom_call @_attend" in jax.jit(attend).lower(x).as_text()
    exported = jax.export.export(jax.jit(attend), platforms=("cpu", "cuda", "tpu"))(x)
    assert "custom_call @_attend" not in exported.mlir_module()
    assert_trees_close((attend(x), exported.call(x)), [dense_attention(x)] * 2, atol=1e-5)


@pytest.mark.parametrize("transform", [jax.vmap, jax.pmap, lambda f: jax.vmap(lambda x: jax.vmap(f, 1)(x[:, None])[0])])
def test_kernels_can_be_mapped(transform):
    (x,) = normal((4, 100, 8))
    np.testing.assert_allclose(transform(attend)(x), dense_attention(x), atol=1e-5)


def test_kernels_have_second_derivatives():
    def curvature(function, x):
        return jax.grad(lambda x: jnp.square(jax.grad(lambda x: jnp.sin(function(x)).sum())(x)).sum())(x)

    (x,) = normal((50, 3))
    want = curvature(lambda x: jax.nn.softmax(x @ x[:40].T) @ x[:40], x)
    np.testing.assert_allclose(curvature(attend, x), want, rtol=1e-3, atol=1e-3)


def test_many_threads_get_their_own_results():
    clouds = normal(*[(700, 8)] * 8)
    alone = [np.asarray(attend(x)) for x in clouds]
    with ThreadPoolExecutor(8) as pool:
        assert_trees_close(list(pool.map(lambda x: np.asarray(attend(x)), clouds * 100)), alone * 100, rtol=0)


@native
def allocate_too_much(part, parts, out):
    out[0] = np.ones(2**58 * part + 1)[-1]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_kernel_that_runs_out_of_memory_fails_the_program():
    with pytest.raises(RuntimeError, match="RESOURCE_EXHAUSTED"):
        jax.jit(lambda: launch(allocate_too_much, 2, floats(1)))().block_until_ready()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It sets the process's cores.")
def test_results_do_not_depend_on_the_number_of_cores():
    program = """
import os, sys, zlib
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax, numpy as np
from iaf_jax import ops
x, valid = np.round(np.random.default_rng(0).normal(0, 9, (20_000, 3))).astype("f4"), np.ones(20_000, bool)
gradients = jax.vjp(lambda *given: ops.attention(*given, valid[:99]), x / 9, x[:99] / 9, x[:99])[1](x)
searches = [ops.knn(place(x), valid, k=8).index for place in (np.asarray, jax.numpy.asarray)]
print([zlib.crc32(np.asarray(result)) for result in (*gradients, *searches)])
"""
    command = [sys.executable, "-c", program]
    one, many = (subprocess.check_output([*command, str(cores)], cwd=REPOSITORY) for cores in (1, os.cpu_count()))
    assert one == many


def in_a_new_process(prelude="", **environment):
    """Whether kernels were used and whether they were loaded, with the log. The results must be right either way."""
    program = f"""
import sys, jax, numpy as np
from iaf_jax import ops
assert "iaf_jax.ops.cpu.bridge" not in sys.modules
{prelude}
x = np.random.default_rng(0).random(500, "f4")
best = jax.jit(lambda x: ops.top_k(x, x > 0, k=len(x) // 2).index)
assert all((best(x[:n]) == np.argsort(-x[:n])[: n // 2]).all() for n in (500, 400))
print("custom_call @_first" in best.lower(x).as_text(), "iaf_jax.ops.cpu.ranking" in sys.modules)
"""
    command = [sys.executable, "-c", program]
    done = subprocess.run(
        command, cwd=REPOSITORY, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr


@pytest.mark.parametrize(("switch", "used"), [("", "True True"), ("0", "False False"), ("-ranking", "False False")])
def test_the_switch(switch, used):
    assert in_a_new_process(IAF_JAX_KERNELS=switch) == (used, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("from iaf_jax.ops.cpu import abi; abi.MAJOR = 7", "version"),
        ("sys.modules['iaf_jax.ops.cpu.bridge'] = None", "bridge"),
        ("from iaf_jax.ops.cpu import selftest as s; s.launch = lambda *given: given[-2:]", "wrong result"),
        ("from iaf_jax.ops.cpu import ranking; ranking.unsigned = None", "nopython"),
    ],
)
def test_any_fault_is_told_once_and_plain_xla_takes_over(fault, cause, tmp_path):
    cache = {"NUMBA_CACHE_DIR": str(tmp_path)} if "ranking" in fault else {}
    used, log = in_a_new_process(fault, **cache)
    assert used.startswith("False") and log.count("kernels are off") == 1 and cause in log


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("XLA_FFI_API_MAJOR 0", "XLA_FFI_API_MAJOR 1", r"version 1\."),
        ("  int64_t rank;", "  int64_t added;\n  int64_t rank;", "Buffer"),
        ("* next;", "* next;\n  void* added;", "Extension_Base"),
        ("  _XLA_FFI_API_STRUCT_FIELD(XLA_FFI_Stream_Get);", "", "Api"),
    ],
)
def test_a_changed_interface_is_noticed(tmp_path, old, new, cause):
    header = tmp_path / "xla/ffi/api/c_api.h"
    header.parent.mkdir(parents=True)
    header.write_text(Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text())
    abi.check_interface(tmp_path)
    header.write_text(header.read_text().replace(old, new))
    with pytest.raises(RuntimeError, match=cause):
        abi.check_interface(tmp_path)


@pytest.mark.slow
def test_numbas_cache_notices_a_change_to_code_that_a_kernel_calls(tmp_path):
    package = shutil.copytree(REPOSITORY / "iaf_jax", tmp_path / "iaf_jax", ignore=shutil.ignore_patterns("*.nb?"))
    (tmp_path / "caller.py").write_text(
        "from iaf_jax.host import called, compiling\n@compiling.kernel\ndef f(): return called.g()\nprint(f())"
    )
    printed = []
    for value in (1, 2):
        called = f"from iaf_jax.host.compiling import native\n@native\ndef g(): return {value}"
        (package / "host/called.py").write_text(called)
        printed.append(int(subprocess.check_output([sys.executable, "-B", "caller.py"], cwd=tmp_path)))
    assert printed == [1, 2] and len(list(tmp_path.glob("__pycache__/*.nbi"))) == 2


def test_a_damaged_or_impossible_cache_stops_nothing(tmp_path):
    (tmp_path / "caller.py").write_text(
        "from iaf_jax.host.compiling import kernel\nfrom iaf_jax.runtime.caches import cache_folder\n"
        "@kernel\ndef f(): return 7\ncache_folder('a').mkdir(exist_ok=True)\nprint(f())"
    )

    def run(place):
        homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "IAF_JAX_CACHE"), str(place))
        return int(subprocess.check_output([sys.executable, "caller.py"], cwd=tmp_path, env=os.environ | homes))

    assert run(tmp_path) == 7
    (index := next(tmp_path.glob("__pycache__/*.nbi"))).write_bytes(b"")
    assert run(tmp_path) == 7 and index.stat().st_size > 100
    shutil.rmtree(index.parent)
    index.parent.touch()  # No folder can be made there or below it, even by root.
    assert run(index.parent) == 7
