"""Where caches live: never in a run folder, because compiled programs are code."""

import os
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("IAF_JAX_CACHE") or platformdirs.user_cache_dir("iaf_jax")) / name


def use_compilation_cache() -> None:
    """Keeps compiled programs in the user's cache folder, unless the user has chosen another."""
    import jax

    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)
