"""Finding the scans in a folder, and the files that belong with each."""

from collections.abc import Collection, Iterator
from pathlib import Path

TEXT_EXTENSIONS = (".xyz", ".txt", ".pts", ".csv", ".tsv", ".asc", ".xyzrgb", ".xyzn")
# The arrays that Pointcept keeps beside a scene's coord.npy, and their fields.
ARRAYS = {"color": ("red", "green", "blue"), "normal": ("nx", "ny", "nz"), "strength": ("intensity",)}
ARRAYS |= {"segment": ("segment",), "instance": ("instance",)}

_NOT_SCANS = ("readme", "license", "licence", "notes", "changelog")


def files_under(folder: Path, extensions: Collection[str], skipped: Collection[Path] = ()) -> Iterator[Path]:
    """At any depth and in order, less hidden files, the likes of README.txt, runs, and links that lead back up."""
    entries = [path for path in sorted(folder.iterdir()) if not path.name.startswith((".", "~$", "__"))]
    files = [path for path in entries if path.suffix.lower() in extensions and path.is_file()]
    if (folder / "coord.npy") in files:
        files = [path for path in files if path.suffix != ".npy" or path.stem == "coord"]
    if (folder / "velodyne").is_dir():  # A SemanticKITTI sequence, whose other files are poses and labels.
        entries, files = [folder / "velodyne"], []
    yield from (path for path in files if path.stem.lower() not in _NOT_SCANS)
    for path in filter(Path.is_dir, entries):
        is_loop, is_run = folder.resolve().is_relative_to(path.resolve()), (path / "run.json").exists()
        if not (is_loop or is_run or path.name == "lost+found" or path.resolve() in skipped):
            yield from files_under(path, extensions, skipped)


def companions(scan: Path) -> list[Path]:
    """The other files that hold a scan's fields: SemanticKITTI's and Semantic3D's labels, and Pointcept's arrays."""
    if scan.name == "coord.npy":
        return [path for name in ARRAYS if (path := scan.with_stem(name)).is_file()]
    places = [scan.with_suffix(".labels")] * (scan.suffix.lower() in TEXT_EXTENSIONS)
    if scan.suffix.lower() == ".bin":
        places = [scan.with_suffix(".label"), scan.absolute().parent.parent / "labels" / f"{scan.stem}.label"]
    return [path for path in places if path.is_file()][:1]
