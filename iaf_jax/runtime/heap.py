"""Giving freed memory back to the system, which glibc does not do by itself for the middle of a heap."""

import ctypes
import gc


def release_freed_memory() -> None:
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
