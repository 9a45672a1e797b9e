"""Offers a Numba kernel to XLA as a custom call, which runs on XLA's threads and never takes the GIL.

The numbers are positions, in 64-bit words, in the structs of XLA's stable C interface (xla/ffi/api/c_api.h).
"""

import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numba
import numpy as np
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from iaf_jax.host.compiling import native
from iaf_jax.ops.cpu.pointers import arrays_at, call, count_up, free, malloc, words

_API_VERSION = 0 | 3 << 32  # Major, minor.
_EXTENSION, _API, _CONTEXT, _OPERANDS, _RESULTS, _FRAME_FUTURE = 1, 2, 3, 7, 12, 21  # In a call frame.
_DATA, _RANK, _DIMENSIONS = 3, 4, 5  # In a buffer.
_CREATE_ERROR, _SCHEDULE, _COUNT_THREADS = 6, 17, 18  # In the API.
_CREATE_FUTURE, _SET_AVAILABLE, _SET_ERROR = 19, 20, 21
# In a job, which is our own. It outlives the frame, so it ends with a copy of each buffer's address and shape.
_ENTRY, _PARTS, _STARTED, _FINISHED, _FAILED, _WORKERS, _FUTURE, _JOB_API, _BUFFERS = range(9)
_RESOURCE_EXHAUSTED, _OUT_OF_MEMORY = 8, np.frombuffer(b"A kernel ran out of memory.\0", np.uint8)

_compiled: list[Any] = []  # XLA holds bare addresses, so their code must never be collected.


@global_compiler_lock  # Or two threads might both register a name, which XLA refuses.
@cache
def register(kernel: Callable[..., None], layout: str) -> str:
    """Names a call of `kernel(part, parts, *arrays)` for every part. Its first operand is `parts`.

    `layout` is as in `arrays_at`.
    """

    def entry(buffers: int, part: int, parts: int) -> int:
        kernel(part, parts, *arrays_at(buffers, layout))
        return 1  # After an exception Numba returns 0. Only allocating can raise one.

    # Numba names its cache files after this, and would not notice a change to the kernel by itself.
    entry.__qualname__ = name = f"{kernel.__name__}_{zlib.crc32(layout.encode(), _source_checksum()):x}"
    run, serve, work = _address(entry), _address(_serve), _address(_work)
    handler = numba.cfunc("intp(intp)")(lambda frame: call(serve, (frame, run, work)))
    _compiled.append(handler)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler.ctypes), platform="cpu")
    return name


@cache
def _address(function: Callable[..., int]) -> int:
    signature = types.intp(*[types.intp] * function.__code__.co_argcount)
    _compiled.append(numba.cfunc(signature, cache=True)(function))
    return _compiled[-1].address


@cache
def _source_checksum() -> int:
    package = Path(__file__).parents[2]
    sources = sorted([*package.glob("ops/cpu/*.py"), *package.glob("host/**/*.py")])
    return zlib.crc32(b"".join(path.read_bytes() for path in sources))


def _serve(frame_address: int, entry: int, work: int) -> int:
    """Starts a job, and works on it too. Returns XLA's error, or 0."""
    frame = words(frame_address)
    if frame[_EXTENSION]:  # At registration, XLA asks only for the version and the traits.
        metadata = words(words(frame[_EXTENSION])[3])
        metadata[3], metadata[4] = _API_VERSION, 0
        return 0

    api, context, threads = frame[_API], frame[_CONTEXT], np.zeros(1, np.int64)
    error = _ask(api, _COUNT_THREADS, context, np.intp(threads.ctypes.data), 0)[0]
    if error:
        return error
    frame[_FRAME_FUTURE] = _ask(api, _CREATE_FUTURE, 0, 0, 0)[1]
    described = _describe_buffers(frame)
    address = malloc(8 * (_BUFFERS + len(described)))
    job = words(address)
    for at, word in enumerate(described):
        job[_BUFFERS + at] = word
    parts = arrays_at(address + 8 * _BUFFERS, "int32:0")[0]
    workers = min(threads[0], parts)
    job[_ENTRY], job[_PARTS], job[_STARTED], job[_FINISHED], job[_WORKERS] = entry, parts, 0, 0, workers
    job[_FAILED], job[_FUTURE], job[_JOB_API] = 0, frame[_FRAME_FUTURE], api
    for _ in range(workers - 1):
        _ask(api, _SCHEDULE, context, work, address)
    return call(work, (address,))


def _work(address: int) -> int:
    """Takes parts until none is left. Nobody waits: whoever finishes the last one tells XLA to go on."""
    job, last = words(address), False
    part = count_up(address + 8 * _STARTED, 1)
    while part < job[_PARTS]:
        if not call(job[_ENTRY], (address + 8 * (_BUFFERS + 1), part, job[_PARTS])):
            job[_FAILED] = 1
        last = count_up(address + 8 * _FINISHED, 1) == job[_PARTS] - 1
        part = count_up(address + 8 * _STARTED, 1)
    api, future, failed = job[_JOB_API], job[_FUTURE], last and job[_FAILED] > 0
    if count_up(address + 8 * _WORKERS, -1) == 1:
        free(address)
    if failed:
        error = _ask(api, _CREATE_ERROR, np.intp(_OUT_OF_MEMORY.ctypes.data), _RESOURCE_EXHAUSTED, 0)[0]
        _ask(api, _SET_ERROR, future, error, 0)
    elif last:
        _ask(api, _SET_AVAILABLE, future, 0, 0)
    return 0


@native
def _describe_buffers(frame: Any) -> list[int]:
    described = []
    for count in (_OPERANDS, _RESULTS):
        for number in range(frame[count]):
            buffer = words(words(frame[count + 2])[number])
            described.append(buffer[_DATA])
            for axis in range(buffer[_RANK]):
                described.append(words(buffer[_DIMENSIONS])[axis])
    return described


@native
def _ask(api: int, function: int, first: int, second: int, third: int) -> tuple[int, int]:
    """Calls one of XLA's functions on a struct with these fields. Returns its error and the first field."""
    struct = np.array([8 * 5, 0, first, second, third])
    return call(words(api)[function], (struct.ctypes.data,)), struct[2]
