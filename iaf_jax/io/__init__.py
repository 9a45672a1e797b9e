"""Point files to `Cloud` and back, one module per format. Nothing here imports JAX."""

from pathlib import Path

from iaf_jax.errors import UserError
from iaf_jax.files import replacing
from iaf_jax.io import ply
from iaf_jax.io.cloud import Cloud

__all__ = ["Cloud", "check_format", "read", "scans_in", "write"]

EXTENSIONS = (".ply",)


def check_format(path: Path) -> None:
    if path.suffix.lower() not in EXTENSIONS:
        raise UserError(f"{path}: the extension is not one of {', '.join(EXTENSIONS)}. Use one of those formats.")


def scans_in(folder: Path) -> list[Path]:
    """The point files directly in a folder, by name, less hidden ones."""
    return sorted(p for p in folder.iterdir() if p.suffix.lower() in EXTENSIONS and not p.name.startswith("."))


def read(path: str | Path) -> Cloud:
    path = Path(path)
    check_format(path)
    return ply.read(path)


def write(path: str | Path, cloud: Cloud) -> None:
    """Writes all of a cloud's fields, atomically. The extension picks the format."""
    path = Path(path)
    check_format(path)
    with replacing(path) as temporary:
        ply.write(temporary, cloud)
