"""Trains every small model for the same time, times its labelling, and prints one table. Run it again to resume."""

import argparse
import logging
from pathlib import Path

from benchmarks.labelling import points_per_second
from iaf_jax.settings.presets import model_names
from iaf_jax.sweeps import Row, Sweep, table
from iaf_jax.sweeps.run import run_sweep
from iaf_jax.sweeps.trials import SweepOptions, plan

COMPARED = ("lean", "lean_iaf", "refl_lean")  # These get three seeds.
COLUMNS = ("miou", *(f"ipbm.original.{kind}" for kind in ("isa", "cba", "cia")), "minutes", "steps_trained", "points/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with train/ and val/")
    parser.add_argument("--workdir", type=Path, default=Path("runs/small-models"))
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--jobs", type=int, help="trials at once, which share the cores")
    parser.add_argument("--refl", action="store_true", help="also the region module on every other backbone")
    flags = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("iaf_jax.sweeps").setLevel(logging.INFO)

    names = [name for name in model_names() if "_small" not in name and (flags.refl or "refl_" not in name)]
    rows = [Row(f"{name}_small", name) for name in dict.fromkeys([*COMPARED, *names])]
    options = SweepOptions(overrides={"data.root": flags.data, "train.validations": 1}, small=flags.minutes)
    sweeps = [Sweep("", "custom", rows[: len(COMPARED)]), Sweep("", "custom", rows[len(COMPARED) :], seeds=(0,))]
    for sweep in sweeps:
        run_sweep(sweep, flags.workdir, options, jobs=flags.jobs)
    # Timed last, when nothing else is running.
    results: dict[str, list] = {row.name: [] for row in rows}
    for trial in (trial for sweep in sweeps for trial in plan(sweep, flags.workdir, options)):
        if (result := trial.results()) and not results[trial.row.name]:
            result["points/s"] = points_per_second(trial.folder, sorted(flags.data.glob("val/*"))[:3], 1)
        results[trial.row.name].append(result)
    lines = table.summarise(Sweep("", "custom", rows, columns=COLUMNS), results)
    table.write_tables(flags.workdir, markdown := table.as_markdown("Small models", lines), lines)
    print(markdown)


if __name__ == "__main__":
    main()
