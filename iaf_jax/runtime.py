"""Process-wide settings."""

import ctypes
import platform

import jax

from iaf_jax.files import cache_folder


def use_compilation_cache() -> None:
    """Keeps compiled programs in the user's cache folder, unless the user has chosen another."""
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)


def reuse_freed_memory() -> None:
    """Each step on a CPU frees gigabytes. glibc would return them to the system, and fault them in again page by page."""
    if platform.libc_ver()[0] == "glibc":
        arena_max, mmap_max, trim_threshold = -8, -4, -1
        for option, value in ((arena_max, 1), (mmap_max, 0), (trim_threshold, -1)):
            ctypes.CDLL(None).mallopt(option, value)
