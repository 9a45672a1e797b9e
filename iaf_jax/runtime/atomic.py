"""Writing files so that a crash leaves the old content or the new, and nothing else for long."""

import json
import os
import re
import shutil
import socket
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from iaf_jax.errors import UserError

_ABANDONED_SECONDS = 7 * 24 * 3600  # For another machine's leftovers, whose process cannot be asked.
_NEARLY_FULL = 2**20


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path with the same extension, which takes the place of `path` if all goes well."""
    temporary = path.with_name(scratch_name() + path.suffix)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(path)
    except UserError:
        raise
    except Exception as error:  # NumPy and the LAZ encoder report a full disk without saying so.
        if temporary.exists() and shutil.disk_usage(temporary).free < _NEARLY_FULL:
            raise UserError(f"{path} could not be written, as the disk is full. Free some space.") from None
        if isinstance(error, OSError) or "IoError" in str(error):
            cause = getattr(error, "strerror", None) or f"{error}. The disk or its quota may be full"
            raise UserError(f"{path} could not be written: {cause}.") from None
        raise
    finally:
        with suppress(OSError):
            temporary.unlink()


def check_room(path: Path, size: int) -> None:
    """Refuses now what would fail after the work: a folder that cannot be written, or has under `size` bytes free."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}. Choose another place.") from None
    if (free := shutil.disk_usage(path.parent).free) < size:
        raise UserError(
            f"{path} needs about {size / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f}. Free some space."
        )


def scratch_name() -> str:
    """A hidden name that tells whose it is."""
    return f".iaf-jax-{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:12]}"


def remove_leftovers(folder: Path) -> None:
    """Deletes the scratch files and folders of processes that were killed."""
    for path in folder.glob(".iaf-jax-*"):
        with suppress(OSError):
            owner = re.match(r"\.iaf-jax-(\w{8})-(\d+)-\w{12}", path.name)
            is_old = time.time() - path.stat().st_mtime > _ABANDONED_SECONDS
            if owner and (is_old or (owner[1] == _machine() and _has_ended(int(owner[2])))):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _machine() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _has_ended(process: int) -> bool:
    try:
        if os.name == "posix":  # Elsewhere this would end it.
            os.kill(process, 0)
    except ProcessLookupError:
        return True
    return False


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")
