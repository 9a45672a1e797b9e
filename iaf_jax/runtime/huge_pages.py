"""Asking glibc for huge pages, which it grants only to a process that is starting."""

import os
import sys

TUNABLES = "GLIBC_TUNABLES"


def restart_with_huge_pages() -> None:
    """Runs this program again from its start, in the same process, unless the user has tuned glibc.

    XLA allocates each step's memory afresh on a CPU, and faulting it in 4 kB at a time takes a fifth of the step.
    """
    if sys.platform == "linux" and TUNABLES not in os.environ:
        os.execve(
            sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {TUNABLES: "glibc.malloc.hugetlb=1"}
        )
