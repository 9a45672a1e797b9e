"""The units that a LAS header's coordinate reference system states."""

import laspy

from iaf_jax.io.cloud import Frame

# GeoTIFF's keys and unit codes.
_MODEL_TYPE, _LINEAR_UNIT, _VERTICAL_UNIT = 1024, 3076, 4099
_GEOGRAPHIC, _GEOCENTRIC = 2, 3
_METRES = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937}


def frame_of(header: laspy.LasHeader) -> Frame:
    if not any(record.user_id == "LASF_Projection" for record in (*header.vlrs, *(header.evlrs or ()))):
        return Frame()
    import pyproj

    keys = {key.id: key.value_offset for record in header.vlrs.get("GeoKeyDirectoryVlr") for key in record.geo_keys}
    try:
        crs = header.parse_crs()
    except pyproj.exceptions.CRSError:
        crs = None
    across, up = _METRES.get(keys.get(_LINEAR_UNIT, 0)), _METRES.get(keys.get(_VERTICAL_UNIT, 0))
    if across and crs and crs.is_geographic:
        crs = None  # A projection of the file's own. All that laspy found is the datum under it.
    if crs is None:
        return Frame((across, up or across) if across else None, keys.get(_MODEL_TYPE) in (_GEOGRAPHIC, _GEOCENTRIC))
    if crs.is_geographic or crs.is_geocentric:
        # Some writers put a default CRS on coordinates that cannot be degrees.
        possible = (
            crs.is_geocentric or (abs(header.mins[:2]) <= (360, 90)).all() & (abs(header.maxs[:2]) <= (360, 90)).all()
        )
        return Frame(angular=bool(possible), crs=crs.to_wkt())
    stated = {axis.direction == "up": axis.unit_conversion_factor for axis in crs.axis_info}
    across = across or stated.get(False, 1.0)
    return Frame((across, stated.get(True) or up or across), crs=crs.to_wkt())
