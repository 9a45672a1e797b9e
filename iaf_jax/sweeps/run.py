"""The `sweep` command: run what is not finished, then write the table."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from iaf_jax.runtime.locks import exclusively
from iaf_jax.sweeps import table
from iaf_jax.sweeps.definition import Sweep
from iaf_jax.sweeps.local import divide_machine, find_devices, run_locally
from iaf_jax.sweeps.trials import SweepOptions, Trial, leaders, plan

log = logging.getLogger(__name__)


def run_sweep(
    sweep: Sweep,
    workdir: Path,
    options: SweepOptions,
    *,
    jobs: int | None = None,
    slurm: Sequence[str] | None = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Returns the table's `rows` and `markdown`, and the `commands` and `logs` of the trials that are unfinished.

    With `slurm`, a list of resources, it submits those trials and does not wait for them.
    """
    trials = plan(sweep, workdir, options)
    waiting = [trial for trial in trials if not trial.results()]
    log.info("%d of %d trials are finished.", len(trials) - len(waiting), len(trials))
    if waiting and slurm is not None:
        _submit(waiting, workdir, slurm, dry_run)
    elif waiting and not dry_run:
        with exclusively(workdir, f"Another sweep is running in {workdir}. Stop it, or choose another --workdir."):
            run_locally(waiting, divide_machine(*find_devices(), jobs))
    results = {row.name: [trial.results() for trial in trials if trial.row is row] for row in sweep.rows}
    rows = table.summarise(sweep, results)
    markdown = table.as_markdown(sweep.title, rows, _remark(sweep, options, results))
    if not dry_run or len(waiting) < len(trials):
        table.write_tables(workdir, markdown, rows)
    waiting = [trial for trial in waiting if not trial.results()]
    commands = [shlex.join(["iaf-jax", *trial.arguments]) for trial in waiting]
    return {"rows": rows, "markdown": markdown, "commands": commands, "logs": [str(t.log_file) for t in waiting]}


def _submit(trials: Sequence[Trial], workdir: Path, pairs: Sequence[str], dry_run: bool) -> None:
    from iaf_jax.sweeps import slurm

    resources = slurm.parse_resources(pairs)
    log.info("Each trial asks Slurm for: %s.", ", ".join(f"{key}={value}" for key, value in resources.items()))
    if dry_run:
        return
    waits_for, ids = leaders(trials), dict[Path, str]()
    for leader in (None, *dict.fromkeys(waits_for.values())):
        array = [trial for trial in trials if waits_for.get(trial.folder) == leader]
        jobs = [slurm.Job(t.arguments, t.log_file, t.record_as_finished, t.share_first_stage) for t in array]
        submitted = slurm.submit(jobs, workdir / "slurm", slurm.after(ids[leader], resources) if leader else resources)
        ids |= zip((trial.folder for trial in array), submitted, strict=True)
        log.info("Submitted %s%s.", ", ".join(submitted), f", to follow {ids[leader]}" if leader else "")
    log.info("For the table, repeat this command with --dry-run.")


def _remark(sweep: Sweep, options: SweepOptions, results: dict[str, list[dict[str, Any] | None]]) -> str:
    """Says so wherever the figures were not made as the paper's were."""
    notes = [note for row in results.values() for result in row if result for note in result["notes"]]
    changes = [f"{key}={value}" for key, value in options.overrides.items() if key != "data.root"]
    changes += [f"the config {options.config}"] * bool(options.config)
    changes += [f"small presets trained for at most {options.small or 0:g} minutes"] * (options.small is not None)
    changes += ["incomplete data"] * any("not the complete" in note for note in notes)
    caution = " These scores are not comparable with the paper's." * any(row.paper for row in sweep.rows)
    return f"Run with {'; '.join(changes)}.{caution}" if changes else ""
