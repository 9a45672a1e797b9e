"""A long training run, watched for growing memory and late compilations. Linux only.

Flags that it does not know go to `iaf-jax`, as in --config=custom --config.data.root=DIR.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from threading import Thread

import numpy as np

_PARTS = 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=30)
    flags, others = parser.parse_known_args()
    seconds, memory, compilations = 60 * flags.minutes, [], []
    with tempfile.TemporaryDirectory() as workdir:
        keys = {"train.minutes": flags.minutes, "train.validations": 4 * _PARTS, "eval.ipbm.enabled": False}
        command = [sys.executable, "-m", "iaf_jax.main", f"--workdir={workdir}", *others]
        command += [f"--config.{key}={value}" for key, value in keys.items()]
        run = subprocess.Popen(command, env=os.environ | {"JAX_LOG_COMPILES": "1"}, stderr=subprocess.PIPE, text=True)
        start = time.monotonic()

        def listen() -> None:
            for line in run.stderr or ():
                if "Finished XLA compilation" in line:
                    compilations.append(time.monotonic() - start)
                elif line.startswith(("Step", "error")):
                    print(line, end="", flush=True)

        Thread(target=listen).start()
        while run.poll() is None:
            pages = int(Path(f"/proc/{run.pid}/statm").read_text().split()[1])
            memory.append((time.monotonic() - start, pages * os.sysconf("SC_PAGE_SIZE") / 1e6))
            time.sleep(1)
    if run.returncode:
        sys.exit(f"The run failed with status {run.returncode}.")
    times, megabytes = np.transpose(memory)
    for part in range(_PARTS):
        begin, end = part * seconds / _PARTS, (part + 1) * seconds / _PARTS
        held, compiled = megabytes[(begin <= times) & (times < end)], sum(begin <= x < end for x in compilations)
        print(f"Minutes {begin / 60:g} to {end / 60:g}: median {np.median(held):.0f} MB, ", end="")
        print(f"peak {held.max():.0f} MB, {compiled} compilations")


if __name__ == "__main__":
    main()
