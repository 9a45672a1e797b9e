"""ScanNet v2: the raw download, and the layouts that other tools preprocess it into."""

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from iaf_jax import io
from iaf_jax.data.cache import Source
from iaf_jax.data.classes import Classes
from iaf_jax.data.datasets.arrays import read_arrays
from iaf_jax.data.datasets.listing import DEMO_HINT, Listing
from iaf_jax.data.scene import RawScene
from iaf_jax.errors import UserError
from iaf_jax.io.cloud import NO_LABEL
from iaf_jax.settings.schema import Data

_NAMES = (
    "wall,floor,cabinet,bed,chair,sofa,table,door,window,bookshelf,picture,counter,desk,curtain,refrigerator,"
    "shower curtain,toilet,sink,bathtub,otherfurniture"
)
CLASSES = Classes((*range(1, 13), 14, 16, 24, 28, 33, 34, 36, 39), tuple(_NAMES.split(",")))  # Codes are NYU40 ids.
SCANS_PER_SPLIT = {"train": 1201, "val": 312, "test": 100}

_SCAN_ID = re.compile(r"scene\d{4}_\d{2}")
_FIRST_TEST_SCAN = "scene0707"
_META_FOLDERS = (".", "meta", "meta_data", "tasks", "Tasks/Benchmark")
_LABEL_TABLE = "scannetv2-labels.combined.tsv"


def list_scans(data: Data) -> Listing:
    splits, notes = find_splits(Path(data.root))
    train, validation = splits["train"], splits["val"]
    if not (train or validation):
        raise UserError(
            f"No labelled ScanNet scans were found in {data.root}. Request the data at http://www.scan-net.org, and "
            "pass the folder that holds scans/<id>/<id>_vh_clean_2.ply with its .labels.ply as "
            f"--config.data.root=DIR. docs/data.md lists the preprocessed layouts. {DEMO_HINT}"
        )
    if (len(train), len(validation)) != (SCANS_PER_SPLIT["train"], SCANS_PER_SPLIT["val"]):
        notes.append(
            "This is not the complete ScanNet, so scores are not comparable with published ones: it has "
            f"{len(train)} of 1201 training and {len(validation)} of 312 validation scans."
        )
    return Listing(train, validation, CLASSES.legend, notes, place_of=lambda name: name.split("_")[0])


def find_splits(root: Path) -> tuple[dict[str, list[Source]], list[str]]:
    """The scans of train, val and test, and notes."""
    if root.name in ("scans", "scans_test"):
        root = root.parent
    lists = {split: _meta_file(root, f"scannetv2_{split}.txt") for split in ("train", "val")}
    listed = {
        name: split
        for split, file in lists.items()
        if file
        for name in _SCAN_ID.findall(file.read_text("utf-8-sig", "replace"))
    }
    splits: dict[str, list[Source]] = {split: [] for split in SCANS_PER_SPLIT}
    notes, unlisted = list[str](), 0
    found = {source.name: (source, split) for source, split in _find_scans(root, notes)}
    for name, (source, split) in sorted(found.items()):
        split = split or ("test" if name >= _FIRST_TEST_SCAN else listed.get(name))
        unlisted += split is None
        splits[split or "train"].append(source)
    if unlisted and not lists["val"]:
        notes.append(f"{root} has no scannetv2_val.txt. It is in Tasks/Benchmark of github.com/ScanNet/ScanNet.")
    return splits, notes


def _meta_file(root: Path, name: str) -> Path | None:
    return next((root / folder / name for folder in _META_FOLDERS if (root / folder / name).is_file()), None)


def _find_scans(root: Path, notes: list[str]) -> Iterator[tuple[Source, str | None]]:
    for file in root.glob("points/scene*.bin"):  # mmdetection3d
        labels = root / "semantic_mask" / file.name
        yield (
            Source(file.stem, (file, labels) if labels.exists() else (file,), _read_arrays, (labels.exists(), False)),
            None,
        )
    for split in SCANS_PER_SPLIT:  # Pointcept
        for folder in root.glob(f"{split}/scene*"):
            parts = ("coord", "color") if split == "test" else ("coord", "color", "segment20")
            files = tuple(folder / f"{part}.npy" for part in parts)
            yield Source(folder.name, files, _read_arrays, (split != "test", True)), split
    table = _meta_file(root, _LABEL_TABLE)
    for folder in (*root.glob("scans/scene*"), *root.glob("scans_test/scene*"), *root.glob("scene*")):
        if not _SCAN_ID.fullmatch(folder.name):
            continue
        suffixes = ("_vh_clean_2.ply", "_vh_clean_2.labels.ply", "_vh_clean_2.0.010000.segs.json", ".aggregation.json")
        mesh, labels, segments, objects = (folder / f"{folder.name}{suffix}" for suffix in suffixes)
        files = tuple(file for file in (mesh, labels, segments) if file.exists())
        if not labels.exists() and segments.exists() and objects.exists() and table:
            files = (*files, objects, table)
        is_test = folder.parent.name == "scans_test" or folder.name >= _FIRST_TEST_SCAN
        if mesh.exists() and (is_test or labels in files or objects in files):
            yield Source(folder.name, files, _read_raw), "test" if is_test else None
        else:
            notes.append(
                f"{folder} is left out: it needs {mesh.name}, and its .labels.ply or its JSON files and {_LABEL_TABLE}."
            )


def _benchmark_codes(nyu40: np.ndarray) -> np.ndarray:
    """Every id outside the 20 classes is ignored, including the few above 40 in the download."""
    return np.where(np.isin(nyu40, CLASSES.codes), nyu40, NO_LABEL).astype(np.int32)


def _read_arrays(files: tuple[Path, ...], labelled: bool, numbered: bool) -> RawScene:
    scan = read_arrays(files, labelled)
    if scan.codes is None:
        return scan
    in_range = (scan.codes >= 0) & (scan.codes < len(CLASSES))
    codes = np.where(in_range, np.take(CLASSES.codes, scan.codes, mode="clip"), 0) if numbered else scan.codes
    return scan._replace(codes=_benchmark_codes(codes))


def _read_raw(files: tuple[Path, ...]) -> RawScene:
    def file_ending(suffix: str) -> Path | None:
        return next((file for file in files if file.name.endswith(suffix)), None)

    mesh, codes = io.read(files[0]), None
    channels = {} if mesh.rgb is None else {"rgb": mesh.rgb}  # Never the label file's colours, which are a palette.
    if labels := file_ending(".labels.ply"):
        codes = _same_length(io.read(labels).labels(), mesh, labels)
    try:
        if segments := file_ending(".segs.json"):
            channels["region"] = _same_length(
                np.array(json.loads(segments.read_bytes())["segIndices"], np.int32), mesh, segments
            )
        if objects := file_ending(".aggregation.json"):
            with files[-1].open(encoding="utf-8-sig", newline="") as table:
                nyu40 = {row["raw_category"]: int(row["nyu40id"]) for row in csv.DictReader(table, delimiter="\t")}
            codes = np.zeros(len(mesh), np.int32)
            for group in json.loads(objects.read_bytes())["segGroups"]:
                codes[np.isin(channels["region"], group["segments"])] = nyu40.get(group["label"], 0)
    except (KeyError, TypeError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UserError(
            f"A JSON file of {files[0].parent}, or the label table, is damaged: {error!r}. Download it again."
        ) from None
    return RawScene(mesh.xyz, channels, None if codes is None else _benchmark_codes(codes))


def _same_length(values: np.ndarray, mesh: io.Cloud, file: Path) -> np.ndarray:
    if len(values) != len(mesh):
        raise UserError(f"{file} has {len(values):,} entries for {len(mesh):,} vertices. Download the scan again.")
    return values
