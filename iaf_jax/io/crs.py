"""The coordinate reference system (CRS) that a LAS header states, and its units."""

from typing import Any

import laspy
import numpy as np

from iaf_jax.io.cloud import Frame
from iaf_jax.io.las_records import WKT, Record

# GeoTIFF's record, keys and codes.
_GEO_KEYS = ("LASF_Projection", 34735)
_MODEL_TYPE, _DATUM, _PROJECTED, _LINEAR_UNIT, _VERTICAL, _VERTICAL_UNIT = 1024, 2048, 3072, 3076, 4096, 4099
_GEOGRAPHIC, _GEOCENTRIC = 2, 3
_UNITS = {9001: ("metre", 1.0), 9002: ("foot", 0.3048), 9003: ("US survey foot", 1200 / 3937)}


def frame_of(header: laspy.LasHeader, records: list[Record]) -> Frame:
    """A flag says whether the WKT or the GeoTIFF keys count. The other serves only a file that lacks those."""
    data = {record.kind: record.data for record in records}
    if not (data.get(WKT) or data.get(_GEO_KEYS)):
        return Frame()
    entries = np.frombuffer(raw := data.get(_GEO_KEYS, b""), "<u2", len(raw) // 8 * 4).reshape(-1, 4)[1:].tolist()
    keys = {key: value for key, elsewhere, _, value in entries if not elsewhere}
    from_wkt = _parsed(data.get(WKT, b"").partition(b"\0")[0].decode("utf-8", "replace"))
    if from_wkt and (header.global_encoding.wkt or header.point_format.id >= 6):  # These formats allow only WKT.
        keys = {}
    across, up = (_UNITS.get(keys.get(key, 0), ("", None))[1] for key in (_LINEAR_UNIT, _VERTICAL_UNIT))
    vertical = _from_key(keys, _VERTICAL, _VERTICAL_UNIT)
    vertical = vertical if vertical and vertical.is_vertical else None
    up = up or (vertical and vertical.axis_info[0].unit_conversion_factor)
    # With a projection of the file's own, the datum under it says nothing of the coordinates.
    crs = _from_key(keys, _PROJECTED, _LINEAR_UNIT) or (None if across else _from_key(keys, _DATUM))
    if crs and vertical:
        crs = (
            _parsed(
                {
                    "type": "CompoundCRS",
                    "name": f"{crs.name} + {vertical.name}",
                    "components": [crs.to_json_dict(), vertical.to_json_dict()],
                }
            )
            or crs
        )
    if not (crs := crs or from_wkt):
        metres = (across or 1.0, up or across or 1.0) if across or up else None
        return Frame(metres, keys.get(_MODEL_TYPE) in (_GEOGRAPHIC, _GEOCENTRIC))
    if crs.is_geographic or crs.is_geocentric:
        # Some writers put a default CRS on coordinates that cannot be degrees.
        possible = crs.is_geocentric or (np.abs([header.mins[:2], header.maxs[:2]]) <= (360, 90)).all()
        return Frame(angular=bool(possible), crs=crs.to_wkt())
    stated = {axis.direction == "up": axis.unit_conversion_factor for axis in crs.axis_info}
    across = across or stated.get(False, 1.0)
    return Frame((across, up or stated.get(True) or across), crs=crs.to_wkt())


def as_wkt1(wkt: str) -> str:
    """The version that LAS asks for, if the CRS can be put in it."""
    import pyproj

    try:
        return pyproj.CRS(wkt).to_wkt("WKT1_GDAL")
    except pyproj.exceptions.CRSError:
        return wkt


def _from_key(keys: dict[int, int], key: int, unit_key: int = 0) -> Any:
    """The CRS with that key's EPSG code, in the unit that another key may put in place of its own."""
    crs = _parsed(f"EPSG:{keys[key]}") if 1024 <= keys.get(key, 0) < 32767 else None
    name, metres = _UNITS.get(keys.get(unit_key, 0), ("", 0))
    if not (crs and metres) or np.isclose(crs.axis_info[0].unit_conversion_factor, metres, rtol=1e-9):
        return crs
    plain = {key: value for key, value in crs.to_json_dict().items() if key != "id"}
    for axis in plain.get("coordinate_system", {}).get("axis", ()):
        axis["unit"] = {"type": "LinearUnit", "name": name, "conversion_factor": metres}
    return _parsed(plain | {"name": f"{crs.name} ({name})"})


def _parsed(description: str | dict[str, Any]) -> Any:
    import pyproj  # It is slow to load, and many files state no CRS.

    try:
        return pyproj.CRS(description) if description else None
    except pyproj.exceptions.CRSError:
        return None
