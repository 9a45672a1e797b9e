"""ScanNet v2: the raw download, and the layouts that other tools preprocess it into."""

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Int32

from iaf_jax import io
from iaf_jax.data.cache import Source
from iaf_jax.data.classes import Classes
from iaf_jax.data.datasets.arrays import read_arrays
from iaf_jax.data.datasets.benchmark import Benchmark, Splits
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


class Vocabulary(NamedTuple):
    """The classes into which a benchmark sorts the annotators' categories."""

    classes: Classes
    column: str  # Of the label table, with each category's code.

    @property
    def is_nyu40(self) -> bool:
        """Only these ids come ready in the download's .labels.ply."""
        return self.column == "nyu40id"

    def find_splits(self, data: Data) -> Splits:
        return find_splits(Path(data.root), self)

    def scored(self, codes: Int[np.ndarray, " n"]) -> Int32[np.ndarray, " n"]:
        """Every id outside the classes is ignored, including the few NYU40 ids above 40 in the download."""
        return np.where(np.isin(codes, self.classes.codes), codes, NO_LABEL).astype(np.int32)


_NYU40 = Vocabulary(CLASSES, "nyu40id")


def find_splits(root: Path, vocabulary: Vocabulary = _NYU40) -> Splits:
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
    found = {source.name: (source, split) for source, split in _find_scans(root, vocabulary, notes)}
    for name, (source, split) in sorted(found.items()):
        split = split or ("test" if name >= _FIRST_TEST_SCAN else listed.get(name))
        unlisted += split is None
        splits[split or "train"].append(source)
    if unlisted and not lists["val"]:
        notes.append(f"{root} has no scannetv2_val.txt. It is in Tasks/Benchmark of github.com/ScanNet/ScanNet.")
    return splits, notes


def _meta_file(root: Path, name: str) -> Path | None:
    return next((root / folder / name for folder in _META_FOLDERS if (root / folder / name).is_file()), None)


def _find_scans(root: Path, vocabulary: Vocabulary, notes: list[str]) -> Iterator[tuple[Source, str | None]]:
    for file in root.glob("points/scene*.bin") if vocabulary.is_nyu40 else ():  # mmdetection3d
        labelled = (labels := root / "semantic_mask" / file.name).exists()
        yield Source(file.stem, (file, labels)[: 1 + labelled], _read_arrays, (vocabulary, labelled, False)), None
    for split in SCANS_PER_SPLIT:
        for path in root.glob(f"{split}/scene*"):
            if path.is_dir():  # Pointcept
                parts = ("coord", "color", f"segment{len(vocabulary.classes)}")[: 2 if split == "test" else 3]
                files = tuple(path / f"{part}.npy" for part in parts)
                yield Source(path.name, files, _read_arrays, (vocabulary, split != "test", True)), split
            elif path.suffix == ".ply" and not vocabulary.is_nyu40:  # By ScanNet200's own script.
                yield Source(path.stem, (path,), _read_labelled_mesh, (vocabulary, split != "test")), split
    table = _meta_file(root, _LABEL_TABLE)
    for folder in (*root.glob("scans/scene*"), *root.glob("scans_test/scene*"), *root.glob("scene*")):
        if not _SCAN_ID.fullmatch(folder.name):
            continue
        suffixes = ("_vh_clean_2.ply", "_vh_clean_2.labels.ply", "_vh_clean_2.0.010000.segs.json", ".aggregation.json")
        mesh, labels, segments, objects = (folder / f"{folder.name}{suffix}" for suffix in suffixes)
        files = tuple(file for file in (mesh, *[labels] * vocabulary.is_nyu40, segments) if file.exists())
        if labels not in files and segments.exists() and objects.exists() and table:
            files = (*files, objects, table)
        is_test = folder.parent.name == "scans_test" or folder.name >= _FIRST_TEST_SCAN
        if mesh.exists() and (is_test or labels in files or objects in files):
            yield Source(folder.name, files, _read_raw, (vocabulary,)), "test" if is_test else None
        else:
            notes.append(
                f"{folder} is left out: it needs {mesh.name}, and {'its .labels.ply or ' * vocabulary.is_nyu40}"
                f"its .segs.json and .aggregation.json, with {_LABEL_TABLE} in {root}."
            )


def _read_arrays(files: tuple[Path, ...], vocabulary: Vocabulary, labelled: bool, numbered: bool) -> RawScene:
    scan, classes = read_arrays(files, labelled), vocabulary.classes
    if scan.codes is None:
        return scan
    in_range = (scan.codes >= 0) & (scan.codes < len(classes))
    codes = np.where(in_range, np.take(classes.codes, scan.codes, mode="clip"), 0) if numbered else scan.codes
    return scan._replace(codes=vocabulary.scored(codes))


def _read_labelled_mesh(files: tuple[Path, ...], vocabulary: Vocabulary, labelled: bool) -> RawScene:
    mesh = io.read(files[0])
    return RawScene(mesh.xyz, _color_of(mesh), vocabulary.scored(mesh.labels()) if labelled else None)


def _color_of(mesh: io.Cloud) -> dict[str, np.ndarray]:
    return {} if mesh.rgb is None else {"rgb": mesh.rgb}


def _read_table(file: Path, vocabulary: Vocabulary) -> dict[str, int]:
    """Each category's code."""
    with file.open(encoding="utf-8-sig", newline="") as table:
        rows = [row for row in csv.DictReader(table, delimiter="\t") if row["raw_category"]]
    codes = {row["raw_category"]: int(row[vocabulary.column]) for row in rows}
    for code, name in (
        () if vocabulary.is_nyu40 else zip(vocabulary.classes.codes, vocabulary.classes.names, strict=True)
    ):
        if codes.get(name, code) != code:
            raise UserError(
                f"{file} gives `{name}` the id {codes[name]}, and ScanNet200 gives it {code}. The table was revised "
                "for that benchmark, so download it again."
            )
    return codes


def _read_raw(files: tuple[Path, ...], vocabulary: Vocabulary) -> RawScene:
    def file_ending(suffix: str) -> Path | None:
        return next((file for file in files if file.name.endswith(suffix)), None)

    mesh, codes = io.read(files[0]), None
    channels = _color_of(mesh)  # Never the label file's colours, which are a palette.
    if labels := file_ending(".labels.ply"):
        codes = _same_length(io.read(labels).labels(), mesh, labels)
    try:
        if segments := file_ending(".segs.json"):
            channels["region"] = _same_length(
                np.array(json.loads(segments.read_bytes())["segIndices"], np.int32), mesh, segments
            )
        if objects := file_ending(".aggregation.json"):
            table, codes = _read_table(files[-1], vocabulary), np.zeros(len(mesh), np.int32)
            for group in json.loads(objects.read_bytes())["segGroups"]:
                codes[np.isin(channels["region"], group["segments"])] = table.get(group["label"], 0)
    except UserError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"A JSON file of {files[0].parent}, or the label table, is damaged: {error!r}. Download it again."
        ) from None
    return RawScene(mesh.xyz, channels, None if codes is None else vocabulary.scored(codes))


def _same_length(values: np.ndarray, mesh: io.Cloud, file: Path) -> np.ndarray:
    if len(values) != len(mesh):
        raise UserError(f"{file} has {len(values):,} entries for {len(mesh):,} vertices. Download the scan again.")
    return values


def _entry(name: str, codes: Int[np.ndarray, " n"]) -> tuple[str, bytes]:
    codes = np.maximum(codes, 1)  # The benchmark has no code for a vertex with no position.
    return f"{name}.txt", "".join(f"{code}\n" for code in codes.tolist()).encode()


BENCHMARK = Benchmark(
    "ScanNet",
    CLASSES,
    SCANS_PER_SPLIT,
    _NYU40.find_splits,
    "Request the data at http://www.scan-net.org, and pass the folder that holds scans/<id>/<id>_vh_clean_2.ply with "
    "its labels as --config.data.root=DIR. docs/data.md lists the layouts.",
    place_of=lambda name: name.split("_")[0],
    other_codes=range(1358),  # The ids of the label table.
    entry=_entry,
)
