"""Running the user's own code: a file that they name, or a package that they have installed."""

import sys
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType

from iaf_jax.errors import UserError

ENTRY_POINTS = "iaf_jax.plugins"


def run_file(path: Path) -> ModuleType:
    """Runs it afresh, as a module that stays importable, since its classes are looked up there later."""
    module = ModuleType(f"iaf_jax_file_{zlib.crc32(bytes(path.resolve())):08x}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def load_plugin(plugin: str) -> None:
    """A Python file, or else the name of a module."""
    is_file = plugin.endswith(".py") or Path(plugin).is_file()
    if is_file and not Path(plugin).is_file():
        raise UserError(f"There is no plugin file {plugin}.")
    with blamed_on(f"The plugin {plugin} failed"):
        run_file(Path(plugin)) if is_file else import_module(plugin)


@cache
def load_installed_plugins() -> None:
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        with blamed_on(f"The installed plugin {entry.value} failed"):
            entry.load()


@contextmanager
def blamed_on(culprit: str) -> Iterator[None]:
    """Reports a failure of the user's code as their error, with the line that raised it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        is_theirs = not Path(place.filename).is_relative_to(Path(__file__).parents[1])
        raise UserError(f"{culprit}: {error!r}" + f" at {place.filename}:{place.lineno}" * is_theirs) from error
