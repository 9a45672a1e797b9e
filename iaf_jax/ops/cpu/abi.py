"""The structures of XLA's C interface that the bridge uses, and a check of them against the header in jaxlib."""

import re
from pathlib import Path

import numpy as np

MAJOR, MINOR = 0, 3  # A later minor version may only add to it.
RESOURCE_EXHAUSTED = 8

# Names that differ between the versions of JAX that we support, with the same meaning and layout.
_RENAMED = {"InternalExtension": "Extension_Base", "GetDetails": "GetMessage", "InvokeContext": "ExecutionContext"}
_DECLARED: dict[str, tuple[np.dtype, bool]] = {}


def _struct(name: str, *fields: str | tuple[str, np.dtype | str], grows: bool = False) -> np.dtype:
    """A field with no type is a pointer or a size. One that `grows` may have more fields than we name."""
    layout = [(field, "i8") if isinstance(field, str) else field for field in fields]
    _DECLARED[name] = np.dtype(layout, align=True), grows
    return _DECLARED[name][0]


_HEAD = ("struct_size", "extension_start")
_VERSION = _struct("Api_Version", *_HEAD, ("major_version", "i4"), ("minor_version", "i4"))
_EXTENSION = _struct("Extension_Base", "struct_size", ("type", "i4"), "next")
_OPERANDS = _struct("Args", *_HEAD, "size", "types", "args")
_RESULTS = _struct("Rets", *_HEAD, "size", "types", "rets")
_ATTRIBUTES = _struct("Attrs", *_HEAD, "size", "types", "names", "attrs")
_FUNCTIONS = (
    "Error_Create Error_GetMessage Error_Destroy Handler_Register Stream_Get Type_Register ExecutionContext_Get "
    "State_Set State_Get DeviceMemory_Allocate DeviceMemory_Free ThreadPool_Schedule ThreadPool_NumThreads "
    "Future_Create Future_SetAvailable Future_SetError"
)

API = _struct("Api", *_HEAD, ("api_version", _VERSION), "internal_api", *_FUNCTIONS.split(), grows=True)
BUFFER = _struct("Buffer", *_HEAD, ("dtype", "i4"), "data", "rank", "dims", grows=True)
CALL_FRAME = _struct(
    "CallFrame",
    *(*_HEAD, "api", "ctx", ("stage", "i4"), ("args", _OPERANDS), ("rets", _RESULTS), ("attrs", _ATTRIBUTES), "future"),
    grows=True,
)
METADATA = _struct("Metadata", "struct_size", ("api_version", _VERSION), ("traits", "u4"), grows=True)
METADATA_EXTENSION = _struct("Metadata_Extension", ("extension_base", _EXTENSION), "metadata")

# The arguments of the API's functions.
CREATE_ERROR = _struct("Error_Create_Args", *_HEAD, "message", ("errc", "i4"))
SCHEDULE = _struct("ThreadPool_Schedule_Args", *_HEAD, "ctx", "task", "data")
COUNT_THREADS = _struct("ThreadPool_NumThreads_Args", *_HEAD, "ctx", "num_threads")
CREATE_FUTURE = _struct("Future_Create_Args", *_HEAD, "future")
SET_AVAILABLE = _struct("Future_SetAvailable_Args", *_HEAD, "future")
SET_ERROR = _struct("Future_SetError_Args", *_HEAD, "future", "error")


def check_interface(include_folder: Path) -> None:
    """Raises if XLA's differs from ours. It comes before any call, which a wrong layout would turn into a crash."""
    header = re.sub(r"//.*", "", (include_folder / "xla/ffi/api/c_api.h").read_text(encoding="utf-8"))
    header = re.sub("|".join(_RENAMED), lambda found: _RENAMED[found[0]], header)
    major, minor = map(int, re.findall(r"#define XLA_FFI_API_M\w+OR (\d+)", header))
    if major != MAJOR or minor < MINOR or np.dtype(np.intp).itemsize != 8:
        raise RuntimeError(f"XLA's C interface has version {major}.{minor}, and ours is {MAJOR}.{MINOR} on 64 bits")
    for name, (layout, grows) in _DECLARED.items():
        body = "".join(re.findall(rf"struct XLA_FFI_{name} {{(.*?)}}", header, re.DOTALL))
        theirs = tuple(re.findall(r"\b(?:XLA_FFI_)?(\w+)\)?;", body))
        if theirs[: len(layout.names or ()) if grows else None] != layout.names:
            raise RuntimeError(f"XLA's struct {name} has changed")
