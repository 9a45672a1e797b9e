"""The layouts of data set that can be read, one file each, behind one table."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from iaf_jax.data.classes import Classes
from iaf_jax.data.datasets import dales, folder, rooms, s3dis, scannet, scannet200, semantickitti, surveys
from iaf_jax.data.datasets.benchmark import Benchmark
from iaf_jax.data.datasets.listing import Listing
from iaf_jax.errors import UserError
from iaf_jax.settings.schema import Data

BENCHMARKS = {
    "scannet": scannet.BENCHMARK,
    "scannet200": scannet200.BENCHMARK,
    "semantickitti": semantickitti.BENCHMARK,
    "dales": dales.BENCHMARK,
}
KINDS: dict[str, Callable[[Data], Listing]] = {
    "s3dis": s3dis.list_rooms,
    **{kind: benchmark.list_scans for kind, benchmark in BENCHMARKS.items()},
    "folder": folder.list_scans,
    "generated": rooms.list_generated,
    "surveys": surveys.list_surveys,
}


def benchmark_of(classes: Classes) -> Benchmark | None:
    """The one that has just these classes. Its rules then hold wherever the scans come from."""
    own = classes.codes, classes.names
    return next((each for each in BENCHMARKS.values() if (each.classes.codes, each.classes.names) == own), None)


def list_dataset(data: Data) -> Listing:
    if data.kind not in KINDS:
        raise UserError(f"`data.kind` cannot be `{data.kind}`. Choose from {', '.join(KINDS)}.")
    return KINDS[data.kind](replace(data, root=str(Path(data.root).expanduser())))
