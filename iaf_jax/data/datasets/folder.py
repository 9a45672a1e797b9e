"""A user's folder of labelled scans."""

from functools import cache
from pathlib import Path

from iaf_jax import io
from iaf_jax.data.cache import Source
from iaf_jax.data.classes import Legend
from iaf_jax.data.datasets.description import NAME, Description, read_description
from iaf_jax.data.datasets.listing import DEMO_HINT, Listing
from iaf_jax.data.scans import informative_channels, to_raw_scene, with_rgb8
from iaf_jax.data.scene import RawScene
from iaf_jax.errors import UserError
from iaf_jax.io.channels import own_fields
from iaf_jax.io.cloud import NO_LABEL
from iaf_jax.io.conventions import LAS_FLAGGED, is_las_classification, never_classified
from iaf_jax.io.folders import companions, files_under
from iaf_jax.settings.schema import Data

_LAYOUT = "Expected train/ and val/ with labelled scans, or labelled scans alone"


def stated_frame(data: Data) -> tuple[str | None, str | None]:
    """The unit and the up axis that the config or a folder's dataset.json gives, if any."""
    description = read_description(Path(data.root).expanduser() / NAME) if data.kind == "folder" else Description()
    return data.unit or description.unit, data.up_axis or description.up_axis


def list_scans(data: Data) -> Listing:
    root = Path(data.root)
    if not root.is_dir():
        raise UserError(f"There is no folder {root}. {_LAYOUT}; name it with --config.data.root=DIR. {DEMO_HINT}")
    named = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    validation = named.get("val") or named.get("validation")

    @cache
    def description_of(folder: Path) -> Description:
        """With what it takes from the folders above."""
        own = read_description(folder / NAME)
        return own if folder == root else own.within(description_of(folder.parent))

    sides: dict[bool, list[Source]] = {False: [], True: []}
    legend, legends = description_of(root).legend, dict[str, Legend]()
    for top in filter(None, (named.get("train", root), validation)):
        for file in files_under(top, io.EXTENSIONS, [validation.resolve()] if validation and top == root else ()):
            place, description = file.parent.relative_to(root), description_of(file.parent)
            # With no train/ at the top, each producer's folder may have a split of its own.
            parts = {part.lower() for part in place.parts} if top == root else set()
            if "test" not in parts:
                legends |= {} if description.legend == legend else {place.as_posix(): description.legend}
                is_held_out = top == validation or bool({"val", "validation"} & parts)
                sides[is_held_out].append(_source(file, top, description, data))
    if not any(sides.values()):
        raise UserError(f"{root} holds no scans. {_LAYOUT}, as {', '.join(io.EXTENSIONS)} files. {DEMO_HINT}")
    return Listing(sides[False], sides[True], legend, local_legends=legends)


def _source(file: Path, top: Path, description: Description, data: Data) -> Source:
    reading = [getattr(data, key) or getattr(description, key) for key in ("label_field", "columns", "unit", "up_axis")]
    name = Path(*(part for part in file.relative_to(top).parts if part != "velodyne")).as_posix()
    arguments = (*reading, own_fields(data.channels or ()))
    return Source(name, (file, *companions(file)), read_labelled, arguments, description.legend)


def read_labelled(
    files: tuple[Path, ...],
    label_field: str | None,
    columns: str | None,
    unit: str | None,
    up_axis: str | None,
    fields: tuple[str, ...],
) -> RawScene:
    scans, rivals = [], set[str]()
    for cloud in io.read_chunks(files[0], columns):
        scans.append(to_raw_scene(cloud, unit, up_axis, fields)._replace(codes=cloud.labels(label_field)))
        rivals.update(() if label_field else cloud.label_rivals(cloud.label_field()))
    if cloud.label_field(label_field) in map(cloud.find, fields):
        raise UserError(
            f"`data.channels` names the labels of {files[0]}, `{cloud.label_field(label_field)}`. Remove it."
        )
    scan = with_rgb8(RawScene.joined(scans))
    scan = scan._replace(channels={name: scan.channels[name] for name in informative_channels(scan)})
    field = cloud.label_field(label_field)
    return scan._replace(
        no_class=never_classified(files[-1], field),
        flagged=(*LAS_FLAGGED, NO_LABEL) * is_las_classification(files[0], field),
        label_rivals=tuple(sorted(rivals)),
        label_field=field,
    )
