import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.measure import YARDSTICK_FLOPS, Cost, cost_of, product_flops
from benchmarks.table import Case, Result, Table
from tests.helpers import REPOSITORY


def test_products_are_counted_through_loops_and_branches():
    def layers(x, weight):
        x = jax.lax.map(lambda rows: jax.jit(jnp.matmul)(rows, weight), x)
        return jax.lax.cond(x.sum() > 0, lambda: jnp.einsum("abc,adc->abd", x, x), lambda: jnp.zeros((2, 3, 3)))

    assert product_flops(layers, jnp.ones((2, 3, 5)), jnp.ones((5, 7))) == 2 * (6 * 5 * 7 + 2 * 3 * 3 * 7)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_memory_is_the_calls_own_peak():
    np.ones(400_000_000, np.uint8)
    assert cost_of(lambda: np.ones(100_000_000, np.uint8).max()).megabytes == pytest.approx(100, abs=20)


def test_a_row_has_its_ratios():
    table = Table(yardstick=0.1)
    table.row(Case("work", "10", None), Result(Cost(0.05, 10)))
    row = table.row(Case("work", "100", None, "10"), Result(Cost(0.6, 90), {"peer": 1.8}, 2 * YARDSTICK_FLOPS))
    assert row == "| work | 100 | 600 ms | 90 | 3.0 | 12.0, 9.0 | peer 3.0 |"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_each_section_runs_on_generated_rooms():
    chosen = "^`knn`, host, 163|^`lean_small` (inference|batch)|^`ipbm`, 2,000$|^Reading PLY, 4,000$|^`info`, Warm$"
    command = [sys.executable, "-m", "benchmarks", "--shrink=50", f"--only={chosen}"]
    printed = subprocess.check_output(command, cwd=REPOSITORY, text=True)
    assert printed.count("\n### ") == printed.count(" s | ") + printed.count(" ms | ") == 6
