"""Submissions to a benchmark's server."""

import logging
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from msgspec.structs import replace
from tqdm import tqdm

from iaf_jax.data.classes import Classes
from iaf_jax.data.datasets import BENCHMARKS, benchmark_of
from iaf_jax.data.datasets.benchmark import Benchmark
from iaf_jax.errors import UserError
from iaf_jax.inference.prediction import Request
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.runtime.atomic import replacing

log = logging.getLogger(__name__)


def write_submission(
    segmenter: Segmenter, output: Path, root: Path | None = None, split: str = "test", protocol: str | None = None
) -> None:
    """Writes a file of labels for each scan, as the run's benchmark wants them: into a .zip, or else into a folder."""
    data, benchmark = segmenter.model.settings.data, _benchmark_for(segmenter.classes)
    if not (entry := benchmark.entry):
        raise UserError(f"{benchmark.title} takes no submissions. Its test labels are public, and `eval` scores them.")
    root = Path(root or data.root).expanduser()
    splits, _ = benchmark.find_splits(replace(data, root=str(root)))
    if not (sources := splits[split]):
        found = ", ".join(f"{len(scans)} {name}" for name, scans in splits.items())
        raise UserError(
            f"{root} has no {split} scans of {benchmark.title} (it has {found}). Download them, or pass --data or "
            "--split."
        )
    if len(sources) != benchmark.sizes[split]:
        log.warning("%s has %d of the %d %s scans.", root, len(sources), benchmark.sizes[split], split)

    def label_scans() -> Iterator[tuple[str, bytes]]:
        for source in tqdm(sources, "Labelling", unit="scan", disable=None):
            scan = source.reader(source.files, *source.arguments)
            result = segmenter.predict_chunks([scan], str(source.files[0]), Request(protocol), None)
            yield entry(source.name, result.labels)

    if output.suffix.lower() == ".zip":
        _write_archive(output, label_scans())
    else:
        if output.resolve() in {folder.resolve() for folder in {source.files[0].parent for source in sources}}:
            raise UserError(f"{output} holds {benchmark.title}'s own files. Choose another --output.")
        for name, content in label_scans():
            with replacing(output / name) as temporary:
                temporary.write_bytes(content)
    log.info("Wrote %s.", output)


def _benchmark_for(classes: Classes) -> Benchmark:
    """A run on a plain folder may have some of a benchmark's codes, under any names."""
    if benchmark := benchmark_of(classes):
        return benchmark
    for benchmark in (BENCHMARKS["scannet"], BENCHMARKS["semantickitti"]):
        if set(classes.codes) <= set(benchmark.legend.names or ()):
            return benchmark
    raise UserError(
        f"The run predicts the codes {list(classes.codes)}, which are not ScanNet's, ScanNet200's or SemanticKITTI's. "
        "Train it on one of those."
    )


def _write_archive(path: Path, files: Iterable[tuple[str, bytes]]) -> None:
    """SemanticKITTI's check of a submission wants each folder to have an entry of its own."""
    folders = {PurePosixPath()}
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files:
            for folder in sorted(set(PurePosixPath(name).parents) - folders):
                archive.mkdir(str(folder), 0o755)
                folders.add(folder)
            archive.writestr(name, content)
