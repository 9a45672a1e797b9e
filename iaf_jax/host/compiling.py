"""The ways in which Numba compiles our loops. They are typed as Any because Numba does its own checking."""

from typing import Any

import numba
import numpy as np
from numba import extending

# Called from Python. Unless `fastmath` is given, its rounding would follow whichever caller compiled it first.
kernel: Any = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=False)
native: Any = extending.register_jitable(error_model="numpy", fastmath={"contract"})  # Called from other kernels.
inlined: Any = numba.njit(inline="always")
intrinsic: Any = extending.intrinsic  # Written in LLVM's own instructions.

# Numba tests a signed index for being negative, which can keep a loop from vectorising.
signed: Any = np.int64
unsigned: Any = np.uint64
