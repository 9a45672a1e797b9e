"""Asking glibc for huge pages, which it grants only to a process that is starting."""

import os
import sys
from importlib.util import find_spec

TUNABLES = "GLIBC_TUNABLES"


def computes_on_cpu() -> bool:
    """Whether JAX will find no accelerator, as far as one can tell without importing it."""
    if chosen := os.environ.get("JAX_PLATFORMS"):
        return chosen.split(",")[0] == "cpu"
    return not any(map(find_spec, ("jax_plugins", "libtpu")))


def restart_with_huge_pages() -> None:
    """Runs this program again from its start, in the same process, unless the user has tuned glibc.

    XLA allocates each step's memory afresh on a CPU, and faulting it in 4 kB at a time takes a fifth of the step.
    """
    if sys.platform == "linux" and TUNABLES not in os.environ:
        os.execve(
            sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {TUNABLES: "glibc.malloc.hugetlb=1"}
        )
