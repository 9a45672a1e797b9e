"""Times each feature beside its peers, and prints a Markdown table for each section."""

import argparse
import os
import re
import tempfile
from pathlib import Path

import jax

from benchmarks import commands, files, metrics, networks, ops, pipeline
from benchmarks.inputs import Inputs
from benchmarks.measure import yardstick
from benchmarks.table import Table, duration
from iaf_jax.data.datasets.rooms import write_rooms
from iaf_jax.runtime.huge_pages import restart_with_huge_pages
from iaf_jax.runtime.threads import usable_cores

SECTIONS = {module.__name__.split(".")[-1]: module for module in (ops, networks, pipeline, metrics, files, commands)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--only", default="", help="a regular expression, searched for in `work, input`")
    parser.add_argument("--data", type=Path, help="train/ and val/ of coloured rooms in metres (default: generated)")
    parser.add_argument("--scans", type=Path, nargs="+", default=[], help="further clouds for the searches")
    parser.add_argument("--peers", type=os.path.abspath, help="the path of a Python that has the `peers` extra")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--shrink", type=int, default=1, help="divides every size, for a quick trial")
    flags = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        if flags.data is None:
            write_rooms(Path(scratch, "rooms"), train=4, validation=1, density=700)
        data = flags.data or Path(scratch, "rooms")
        inputs = Inputs(data, Path(scratch), tuple(flags.scans), flags.peers, flags.dtype, flags.shrink)
        table = Table(unit := yardstick(flags.dtype))
        machine = f"{jax.devices()[0].device_kind}, {usable_cores()} cores"
        print(f"jax {jax.__version__} on {machine}, in {flags.dtype}. G is {duration(unit)}.")
        for name in flags.sections:
            cases = [
                case for case in SECTIONS[name].cases(inputs) if re.search(flags.only, f"{case.work}, {case.given}")
            ]
            if cases:
                print(f"\n### {name.capitalize()}\n\n{table.HEAD}")
            for case in cases:
                print(table.row(case, case.measure()), flush=True)


if __name__ == "__main__":
    restart_with_huge_pages()  # As `iaf-jax` does. The peers inherit them.
    main()
