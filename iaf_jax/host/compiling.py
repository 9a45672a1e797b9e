"""The ways in which Numba compiles our loops. They are typed as Any because Numba does its own checking."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import extending
from numba.core.caching import FunctionCache

native: Any = extending.register_jitable(error_model="numpy", fastmath={"contract"})  # Called from other kernels.
inlined: Any = numba.njit(inline="always")
intrinsic: Any = extending.intrinsic  # Written in LLVM's own instructions.

# Numba tests a signed index for being negative, which can keep a loop from vectorising.
signed: Any = np.int64
unsigned: Any = np.uint64

_HOST = Path(__file__).parent


def kernel(function: Callable[..., Any]) -> Any:
    """For calling from Python. It may use code from its own file and from this package."""
    # Unless `fastmath` is given, its rounding would follow whichever caller compiled it first.
    compiled = numba.njit(nogil=True, error_model="numpy", fastmath=False)(function)
    return with_cache(compiled, function, Path(function.__code__.co_filename))


class _Cache(FunctionCache):
    """A cache is never a reason to fail."""

    def load_overload(self, *key: Any) -> Any:
        try:
            return super().load_overload(*key)
        except Exception:  # Damaged in any way, as by a full disk.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *entry: Any) -> None:
        with suppress(Exception):
            super().save_overload(*entry)


def with_cache(compiled: Any, function: Callable[..., Any], *sources: Path) -> Any:
    """Numba names its cache files after a function, and by itself notices no change to the code that it calls."""
    function.__qualname__ = f"{function.__qualname__}_{fingerprint(*sources)}"
    with suppress(RuntimeError):  # There is no folder that it can write to.
        compiled._cache = _Cache(function)
    return compiled


def fingerprint(*sources: Path) -> str:
    """Of these files and folders, and of this package."""
    return hashlib.sha256(b"".join(map(_digest, (_HOST, *sources)))).hexdigest()[:12]


@cache
def _digest(source: Path) -> bytes:
    files = sorted(source.rglob("*.py")) if source.is_dir() else [source]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()
