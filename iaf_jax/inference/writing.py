"""Writing a scan again, with its labels added."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from iaf_jax import io
from iaf_jax.errors import UserError
from iaf_jax.io.cloud import Labelling, unused_name
from iaf_jax.io.outputs import check_replaceable
from iaf_jax.runtime.atomic import check_room, replacing

log = logging.getLogger(__name__)


def check_field_name(field: str, *also_written: str) -> None:
    if field.lower() in ("x", "y", "z", "confidence", *also_written) or not field.strip():
        raise UserError(f"--field={field} would replace the positions or another result. Choose another name.")


def check_codes(name: str, field: str, codes: Sequence[int], destination: Path) -> None:
    if field == "classification" and _is_las(destination) and not 0 <= min(codes) <= max(codes) <= 255:
        raise UserError(
            f"{name}: LAS's classification holds 0 to 255, unlike the codes {list(codes)}. Use another --field."
        )


def check_destination(source: Path, destination: Path, field: str, overwrite: bool) -> None:
    """Refuses before the work is done, rather than after."""
    if not overwrite:
        check_replaceable(destination, partial(_is_labelled, field=field), "Pass --overwrite to replace it.")
    check_room(destination, source.stat().st_size * (destination.suffix == source.suffix))


def write_labelled(
    source: Path, chunks: Iterator[io.Cloud], destination: Path, fields: dict[str, np.ndarray], labelling: Labelling
) -> None:
    """`chunks` are the source's, and `fields` have a value for each of its points."""
    if (waveforms := source.with_suffix(".wdp")).is_file() and _is_las(destination):
        with replacing(destination.with_suffix(".wdp")) as temporary:
            shutil.copyfile(waveforms, temporary)
    shown = with_progress(chunks, len(fields[labelling.field]), "Writing")
    io.write_chunks(destination, _labelled(shown, fields, labelling))
    if destination.name.lower().endswith(".copc.laz"):
        log.info("%s is plain LAZ. For tools that go by the name, rename it without `.copc`.", destination)


def with_progress(chunks: Iterator[io.Cloud], total: int | None, task: str) -> Iterator[io.Cloud]:
    with tqdm(desc=task, total=total, unit="pt", unit_scale=True, leave=False, delay=2, disable=None) as bar:
        for chunk in chunks:
            yield chunk
            bar.update(len(chunk))


def _is_las(path: Path) -> bool:
    return path.suffix.lower() in (".las", ".laz")


def _is_labelled(cloud: io.Cloud, field: str) -> bool:
    """Whether it is an output of ours. Only LAS and PLY have room to say so."""
    marks = Path(cloud.name).suffix.lower() in (".las", ".laz", ".ply")
    return bool(cloud.labelling or ("confidence" in cloud.fields and cloud.find("prediction" if marks else field)))


def _labelled(chunks: Iterator[io.Cloud], fields: dict[str, np.ndarray], labelling: Labelling) -> Iterator[io.Cloud]:
    start = 0
    for chunk in chunks:
        rows = slice(start, start := start + len(chunk))
        # The input's own fields of these names are kept, except for one that the user has asked to have replaced.
        asked = {labelling.field} - {"prediction"}
        theirs = (
            () if _is_labelled(chunk, labelling.field) else [n for n in fields if n in chunk.fields and n not in asked]
        )
        kept = {unused_name(f"source_{name}", chunk.fields): chunk.fields[name] for name in theirs}
        added = {name: np.ascontiguousarray(values[rows]) for name, values in fields.items()}
        yield replace(chunk, labelling=labelling).with_fields(kept | added)
