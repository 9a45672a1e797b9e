"""LAS files as other programs write them, made byte by byte where laspy would not."""

import struct

import laspy
import numpy as np
from laspy.vlrs.known import GeoKeyDirectoryVlr

XYZ = np.round(np.random.default_rng(0).uniform(0, 9, (200, 3)), 3)


def write_las(path, codes=2, version="1.4", point_format=6, records=(), extras=b"", xyz=XYZ, wkt=False, **fields):
    """`records` are (user, number, data). `extras` has each point's extra bytes, which only `records` describe."""
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.scales, header.global_encoding.wkt = np.full(3, 0.001), wkt
    header.vlrs.extend(laspy.VLR("?" + user[1:], number, "", data) for user, number, data in records)
    if size := len(extras) // len(xyz):
        header.point_format.add_extra_dimension(laspy.ExtraBytesParams("raw", f"({size},)u1"))
    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(xyz), header=header))
    las.xyz, las.classification = xyz, np.resize(codes, len(xyz))
    for name, values in fields.items():
        las[name] = values
    if size:
        las.points.array["raw"] = np.frombuffer(extras, "u1").reshape(len(xyz), size)
    path.parent.mkdir(parents=True, exist_ok=True)
    las.write(path)
    data = path.read_bytes()
    for user in {user for user, *_ in records}:  # Disguised until now, so that laspy left them alone.
        data = data.replace(f"?{user[1:]}\0".encode(), f"{user}\0".encode())
    path.write_bytes(data)
    return path


def descriptor(name, kind, options=0, no_data=0):
    return "LASF_Spec", 4, struct.pack("<2xBB32s4xq144x", kind, options, name.encode(), no_data)


def geo_keys(keys, padding=0):
    entries = [(1, 1, 0, len(keys)), *((key, 0, 1, value) for key, value in keys.items()), *[(0, 0, 0, 0)] * padding]
    return GeoKeyDirectoryVlr.official_user_id(), 34735, np.array(entries, "<u2").tobytes()


def patched(path, place, layout, *values):
    data = bytearray(path.read_bytes())
    struct.pack_into(layout, data, place, *values)
    path.write_bytes(data)
    return path
