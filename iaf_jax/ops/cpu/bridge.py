"""Offers a Numba kernel to XLA as a custom call, which runs on XLA's threads and never takes the GIL."""

import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numba
import numpy as np
from numba import types
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock

from iaf_jax.host.compiling import fingerprint, native, with_cache
from iaf_jax.ops.cpu import abi
from iaf_jax.ops.cpu.pointers import arrays_at, call, count_up, free, malloc, pointer, words

# Our own. It outlives the call frame, so a copy of each buffer's address and shape follows it in memory.
_JOB = np.dtype([(name, "i8") for name in "entry parts started finished failed workers future api".split()])
_STARTED, _FINISHED, _WORKERS = (_JOB.fields[name][1] for name in ("started", "finished", "workers"))  # type: ignore[index]
_BUFFERS = _JOB.itemsize
_OUT_OF_MEMORY = np.frombuffer(b"A kernel ran out of memory.\0", np.uint8)
_SOURCES = Path(__file__).parent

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

    entry.__qualname__ = f"{kernel.__name__}_{zlib.crc32(layout.encode()):x}"
    name = f"{entry.__qualname__}_{fingerprint(_SOURCES)}"  # XLA's cache of programs goes by this.
    run, serve, work = _address(entry), _address(_serve), _address(_work)
    handler = numba.cfunc("intp(intp)")(lambda frame: call(serve, (frame, run, work)))
    _compiled.append(handler)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler.ctypes), platform="cpu")
    return name


@cache
def _address(function: Callable[..., int]) -> int:
    signature = (types.intp,) * function.__code__.co_argcount, types.intp
    _compiled.append(with_cache(CFunc(function, signature, {}, {}), function, _SOURCES))
    _compiled[-1].compile()
    return _compiled[-1].address


def _serve(frame_address: int, entry: int, work: int) -> int:
    """Starts a job, and works on it too. Returns XLA's error, or 0."""
    frame = _struct_at(frame_address, abi.CALL_FRAME)
    if frame.extension_start:  # At registration, XLA asks only for the version and the traits.
        metadata = _struct_at(_struct_at(frame.extension_start, abi.METADATA_EXTENSION).metadata, abi.METADATA)
        metadata.api_version.major_version, metadata.api_version.minor_version = abi.MAJOR, abi.MINOR
        metadata.traits = 0
        return 0

    api, threads = _struct_at(frame.api, abi.API), np.zeros(1, np.int64)
    counting, creating, scheduling = _new(abi.COUNT_THREADS), _new(abi.CREATE_FUTURE), _new(abi.SCHEDULE)
    counting[0].ctx, counting[0].num_threads = frame.ctx, threads.ctypes.data
    error = _ask(api.ThreadPool_NumThreads, counting)
    if error:
        return error
    _ask(api.Future_Create, creating)
    frame.future = creating[0].future
    described = _describe(frame.args.args, frame.args.size) + _describe(frame.rets.rets, frame.rets.size)
    address = malloc(_BUFFERS + 8 * len(described))
    for at, word in enumerate(described):
        words(address + _BUFFERS)[at] = word
    job, parts = _struct_at(address, _JOB), arrays_at(address + _BUFFERS, "int32:0")[0]
    workers = min(threads[0], parts)
    job.entry, job.parts, job.workers, job.future, job.api = entry, parts, workers, frame.future, frame.api
    job.started = job.finished = job.failed = 0
    scheduling[0].ctx, scheduling[0].task, scheduling[0].data = frame.ctx, work, address
    for _ in range(workers - 1):
        _ask(api.ThreadPool_Schedule, scheduling)
    return call(work, (address,))


def _work(address: int) -> int:
    """Takes parts until none is left. Nobody waits: whoever finishes the last one tells XLA to go on."""
    job, last = _struct_at(address, _JOB), False
    part = count_up(address + _STARTED, 1)
    while part < job.parts:
        if not call(job.entry, (address + _BUFFERS + 8, part, job.parts)):  # The first buffer is `parts` itself.
            job.failed = 1
        last = count_up(address + _FINISHED, 1) == job.parts - 1
        part = count_up(address + _STARTED, 1)
    api, future, failed = _struct_at(job.api, abi.API), job.future, last and job.failed > 0
    if count_up(address + _WORKERS, -1) == 1:
        free(address)
    if failed:
        creating, failing = _new(abi.CREATE_ERROR), _new(abi.SET_ERROR)
        creating[0].message, creating[0].errc = _OUT_OF_MEMORY.ctypes.data, abi.RESOURCE_EXHAUSTED
        failing[0].future, failing[0].error = future, _ask(api.Error_Create, creating)
        _ask(api.Future_SetError, failing)
    elif last:
        finishing = _new(abi.SET_AVAILABLE)
        finishing[0].future = future
        _ask(api.Future_SetAvailable, finishing)
    return 0


@native
def _describe(buffers: int, count: int) -> list[int]:
    """Each buffer's address, and then its shape."""
    described = []
    for number in range(count):
        buffer = _struct_at(words(buffers)[number], abi.BUFFER)
        described.append(buffer.data)
        for axis in range(buffer.rank):
            described.append(words(buffer.dims)[axis])
    return described


@native
def _struct_at(address: int, layout: np.dtype) -> Any:
    return numba.carray(pointer(address), 1, layout)[0]


@native
def _new(layout: np.dtype) -> Any:
    """An array of one, which owns the memory."""
    arguments = np.zeros(1, layout)
    arguments[0].struct_size = arguments.itemsize
    return arguments


@native
def _ask(function: int, arguments: np.ndarray) -> int:
    """Calls one of XLA's functions, and returns its error."""
    return call(function, (arguments.ctypes.data,))
