"""Checks parity, times the ops and models in both precisions, and trains on real rooms, all within eight minutes.

Each part is a process with a deadline. One that is cut short keeps the rows that it has printed.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks.parity import MODELS
from iaf_jax.runtime.threads import usable_cores

_DTYPES = ("bfloat16", "float32")
_TIMED = ("iaf_net", "minkunet34c", "point_transformer", "kpconv", "lean")
_OPS = r"^`(knn|fps|extract_regions)`, jit, (8|1,0)|^`(attention|neighbor_max)`, jit, 1,0|submanifold_conv`, (153|8)"
_SHARES = {"Parity": 0.28, "Ops": 0.12, "Networks": 0.3, "Input pipeline": 0.08, "Training": 0.2}

Command = Sequence[object]


def run_until(deadline: float, shown: Sequence[Command], hidden: Sequence[Command] = ()) -> bool:
    """Runs Python modules at once. Says whether the shown ones all finished well."""
    sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if len(shown) + len(hidden) > 1 else {}
    children = [
        subprocess.Popen(
            [sys.executable, "-m", *map(str, command)],
            env=os.environ | sharing,
            stdout=None if command in shown else subprocess.DEVNULL,
            start_new_session=True,  # So that its peers end with it.
        )
        for command in (*shown, *hidden)
    ]
    try:
        for child in children:
            child.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        print("\nOut of time, so this part was cut short.", flush=True)
    finally:
        for child in children:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    return all([child.wait() == 0 for child in children][: len(shown)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="train/ and val/ of coloured rooms in metres")
    parser.add_argument("--peers", help="the path of a Python with PyTorch and fpsample, for the baselines")
    parser.add_argument("--minutes", type=float, default=8)
    flags = parser.parse_args()
    data, peers = f"--data={flags.data}", [f"--peers={flags.peers}"] * bool(flags.peers)

    def bench(section: str, only: str, dtype: str) -> list[str]:
        return ["benchmarks", data, f"--sections={section}", f"--only={only}", f"--dtype={dtype}"]

    with tempfile.TemporaryDirectory() as workdir:
        # Half of training's time is left for starting, validating and scoring.
        keys = {"data.root": flags.data, "dtype": "bfloat16", "train.minutes": flags.minutes * _SHARES["Training"] / 2}
        train = ["iaf_jax.main", "--config=custom", f"--workdir={workdir}", "--config.train.validations=1"]
        models = f"^`({'|'.join(_TIMED)})`"
        parts = {
            "Parity": [[("benchmarks.parity", subject, data) for subject in ("ops", *MODELS)]],
            "Ops": [[bench("ops", _OPS, "float32")], [bench("ops", "submanifold_conv`, (153|8)", "bfloat16")]],
            "Networks": [[bench("networks", models, "bfloat16")], [bench("networks", models, "float32") + peers]],
            "Input pipeline": [[bench("pipeline", "iaf_net` step", "bfloat16")]],
            "Training": [[train + [f"--config.{key}={value}" for key, value in keys.items()]]],
        }
        # Parity is not timed, so the cores fill the compilation cache meanwhile.
        compiling = [bench("networks", f"^`{name}`", dtype) for name in _TIMED for dtype in _DTYPES]
        deadline, failed = time.monotonic(), []
        for title, turns in parts.items():
            print(f"\n## {title}\n", flush=True)
            for commands in turns:
                deadline += 60 * flags.minutes * _SHARES[title] / len(turns)
                hidden = compiling[: max(0, usable_cores() - len(commands))] if title == "Parity" else []
                failed += [] if run_until(deadline, commands, hidden) else [title]
    sys.exit(f"Failed or unfinished: {', '.join(dict.fromkeys(failed))}." if failed else 0)


if __name__ == "__main__":
    main()
