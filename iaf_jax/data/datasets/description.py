"""The optional dataset.json, of a data set or of one of its subfolders."""

from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from iaf_jax.data.classes import Legend
from iaf_jax.errors import UserError

NAME = "dataset.json"


class Description(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    classes: dict[int, str | tuple[str, ...]] | None = None
    ignore: tuple[int, ...] | None = None
    label_field: str | None = None
    columns: str | None = None
    unit: str | None = None
    up_axis: str | None = None

    def __post_init__(self) -> None:
        if self.classes == {} or not all(names and all(map(str.strip, names)) for names in self._names().values()):
            raise ValueError('"classes" must not be empty, and each code needs a name or a list of names')

    @property
    def legend(self) -> Legend:
        ignore = self.ignore or ()
        kept = {code: names for code, names in self._names().items() if code not in ignore}
        return Legend(None if self.classes is None else kept, ignore)

    def within(self, outer: "Description") -> "Description":
        """Takes the keys that it lacks from the folder above, but ignores no code that it names itself."""
        ignore = tuple(code for code in outer.ignore or () if code not in self._names())
        return replace(outer, **{"ignore": ignore} | {key: x for key, x in asdict(self).items() if x is not None})

    def _names(self) -> dict[int, tuple[str, ...]]:
        return {code: (x,) if isinstance(x, str) else x for code, x in sorted((self.classes or {}).items())}


def read_description(path: Path) -> Description:
    if not path.exists():
        return Description()
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=Description, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        example = '{"classes": {"2": "ground", "6": "building"}, "ignore": [0], "label_field": "label"}'
        raise UserError(f"{path} is not valid: {error}. It should be UTF-8 JSON like {example}") from None
