"""The layouts of data set that can be read, one file each, behind one table."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from iaf_jax.data.datasets import folder, rooms, s3dis, scannet, surveys
from iaf_jax.data.datasets.listing import Listing
from iaf_jax.errors import UserError
from iaf_jax.settings.schema import Data

KINDS: dict[str, Callable[[Data], Listing]] = {
    "s3dis": s3dis.list_rooms,
    "scannet": scannet.list_scans,
    "folder": folder.list_scans,
    "generated": rooms.list_generated,
    "surveys": surveys.list_surveys,
}


def list_dataset(data: Data) -> Listing:
    if data.kind not in KINDS:
        raise UserError(f"`data.kind` cannot be `{data.kind}`. Choose from {', '.join(KINDS)}.")
    return KINDS[data.kind](replace(data, root=str(Path(data.root).expanduser())))
