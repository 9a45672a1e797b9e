"""Where caches live: never in a run folder, because compiled programs are code."""

import atexit
import logging
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

import platformdirs

log = logging.getLogger(__name__)


def cache_folder(name: str) -> Path:
    return _usable(Path(os.environ.get("IAF_JAX_CACHE") or platformdirs.user_cache_dir("iaf_jax"))) / name


@cache
def _usable(folder: Path) -> Path:
    """The folder, or a private one that lasts as long as this process."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        log.warning("Nothing is cached, as %s cannot be written (%s). Set IAF_JAX_CACHE.", folder, error.strerror)
        atexit.register(shutil.rmtree, folder := Path(tempfile.mkdtemp()), ignore_errors=True)
    return folder


def use_compilation_cache() -> None:
    """Keeps compiled programs in the user's cache folder, unless the user has chosen another."""
    import jax

    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)
