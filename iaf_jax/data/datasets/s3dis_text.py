"""The text files of the raw S3DIS releases, which contain a few corrupt bytes."""

import re
import warnings
from io import BytesIO
from pathlib import Path

import numpy as np
from jaxtyping import Float64

_CONTROL_BYTES = bytes(set(range(0x20)) - set(b"\t\n\r"))
# Every known fault is the right character with bit 0x20 cleared.
_REPAIR = bytes.maketrans(_CONTROL_BYTES, bytes(byte | 0x20 for byte in _CONTROL_BYTES))
_MOST_LINES_NAMED = 10


def read_points(path: Path) -> tuple[Float64[np.ndarray, "n 6"], list[str]]:
    """Returns x y z r g b, and notes on the lines that were repaired in memory or dropped."""
    text, notes = path.read_bytes().removeprefix(b"\xef\xbb\xbf"), []
    repaired = text.translate(_REPAIR)
    if repaired != text:
        fault = re.compile(b"[" + re.escape(_CONTROL_BYTES) + b"]")
        lines = [number for number, line in enumerate(text.split(b"\n"), 1) if fault.search(line)]
        notes.append(f"{path}, {_name(lines)}: repaired a control byte in memory.")
    try:
        with warnings.catch_warnings(action="ignore"):  # NumPy warns of an empty file.
            table = np.loadtxt(BytesIO(repaired), comments=None, ndmin=2, encoding="latin-1")
        if table.shape[1] == 6 and _plausible(table).all():
            return table, notes
    except ValueError:
        pass
    rows = {number: _parse(line) for number, line in enumerate(repaired.splitlines(), 1) if line.strip()}
    table = np.array(list(rows.values())).reshape(-1, 6)
    kept = _plausible(table)
    if dropped := np.array(list(rows), int)[~kept].tolist():
        notes.append(f"{path}, {_name(dropped)}: dropped, as not x y z r g b.")
    return table[kept], notes


def _parse(line: bytes) -> list[float]:
    try:
        numbers = list(map(float, line.split()))
    except ValueError:
        numbers = []
    return numbers if len(numbers) == 6 else [np.nan] * 6


def _plausible(table: Float64[np.ndarray, "n 6"]) -> np.ndarray:
    return np.isfinite(table[:, :3]).all(axis=1) & ((table[:, 3:] >= 0) & (table[:, 3:] <= 255)).all(axis=1)


def _name(lines: list[int]) -> str:
    more = f" and {len(lines) - _MOST_LINES_NAMED:,} more" if len(lines) > _MOST_LINES_NAMED else ""
    return f"line{'s' if len(lines) > 1 else ''} {', '.join(map(str, lines[:_MOST_LINES_NAMED]))}{more}"
