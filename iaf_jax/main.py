"""The command line. Each command imports what it needs when it runs, so that `--help` is instant."""

import argparse
import io
import json
import logging
import os
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from iaf_jax.errors import UserError
from iaf_jax.runtime.huge_pages import restart_with_huge_pages

if TYPE_CHECKING:
    from iaf_jax.inference.segmenter import Segmenter
    from iaf_jax.settings.schema import Settings

log = logging.getLogger("iaf_jax")


def train(flags: argparse.Namespace) -> None:
    from iaf_jax.training.run import train_and_evaluate

    settings, workdir = _new_run(flags)
    _print_scores(train_and_evaluate(settings, workdir, flags.started), flags)
    log.info("The run is in %s.", workdir)


def crossval(flags: argparse.Namespace) -> None:
    from iaf_jax.training.crossval import cross_validate

    _print_scores(cross_validate(*_new_run(flags, "-crossval")), flags)


def evaluate(flags: argparse.Namespace) -> None:
    from iaf_jax.inference import evaluation, following

    if not flags.follow:
        _print_scores(evaluation.evaluate(_load(flags, _data_overrides(flags)), flags.data, flags.protocol), flags)
        return
    for scores in following.follow(flags.workdir, flags.overrides | _data_overrides(flags), flags.data, flags.protocol):
        _print_scores(scores, flags)


def predict(flags: argparse.Namespace) -> None:
    from iaf_jax.io.outputs import pair_outputs

    pairs = pair_outputs(flags.scans, flags.output)
    from iaf_jax.inference.labelling import PredictOptions, predict_files

    predict_files(_load(flags), pairs, PredictOptions(**_given(flags, PredictOptions)))


def score(flags: argparse.Namespace) -> None:
    from iaf_jax.metrics.scoring import ScoreOptions, score_files
    from iaf_jax.settings.schema import Ipbm, checked

    chosen = {name: value for name in Ipbm.__struct_fields__ if (value := getattr(flags, name)) is not None}
    options = ScoreOptions(**_given(flags, ScoreOptions), ipbm=checked(chosen, Ipbm, "An IPBM option"))
    _print_scores(score_files(flags.truth, flags.prediction, options), flags)


def info(flags: argparse.Namespace) -> None:
    from iaf_jax.io.info import describe, format_description

    facts = describe(flags.scan, flags.columns)
    print(json.dumps(facts) if flags.json else format_description(facts))


def report(flags: argparse.Namespace) -> None:
    from iaf_jax.report.page import write_report

    write_report(flags.workdir, flags.compare, flags.data, flags.scenes)


def export(flags: argparse.Namespace) -> None:
    from iaf_jax.inference.export import write_export

    write_export(_load(flags), flags.output)


def submit(flags: argparse.Namespace) -> None:
    from iaf_jax.inference.submission import write_submission

    write_submission(_load(flags), flags.output, flags.data, flags.split, flags.protocol)


def sweep(flags: argparse.Namespace) -> None:
    from iaf_jax.sweeps.definition import load_sweep
    from iaf_jax.sweeps.run import run_sweep
    from iaf_jax.sweeps.trials import SweepOptions

    options = SweepOptions(flags.config, flags.overrides, dict(flags.data), flags.seeds, flags.small)
    how = {name: getattr(flags, name) for name in ("jobs", "slurm", "dry_run")}
    outcome = run_sweep(load_sweep(flags.file), flags.workdir or Path("runs", flags.file.stem), options, **how)
    shown = [*outcome["commands"], ""] * flags.dry_run + [outcome["markdown"]]
    print(json.dumps(outcome) if flags.json else "\n".join(shown))
    if outcome["logs"] and not flags.dry_run and flags.slurm is None:
        raise UserError(f"{len(outcome['logs'])} trials failed. The first one's log is {outcome['logs'][0]}.")


_COMMANDS = {each.__name__: each for each in (train, crossval, predict, score, info, report, export, submit, sweep)}
_COMMANDS["eval"] = evaluate


def _join_cluster(flags: argparse.Namespace) -> None:
    from iaf_jax.runtime import cluster

    # Gloo, which connects CPU processes, prints to standard output. Only our results may go there.
    sys.stdout = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    os.dup2(2, 1)
    flags.process = cluster.join(flags.coordinator, flags.processes, flags.process)
    log.setLevel(logging.ERROR if flags.process else logging.INFO)


def _new_run(flags: argparse.Namespace, suffix: str = "") -> tuple["Settings", Path]:
    from iaf_jax.settings.configs import load_settings, split_spec

    settings = load_settings(flags.config, flags.overrides | _data_overrides(flags))
    return settings, flags.workdir or Path("runs", f"{Path(split_spec(flags.config)[0]).stem}-{settings.name}{suffix}")


def _load(flags: argparse.Namespace, overrides: dict[str, Any] | None = None) -> "Segmenter":
    from iaf_jax.inference.segmenter import Segmenter

    return Segmenter.load(flags.workdir, flags.step, flags.overrides | (overrides or {}))


def _data_overrides(flags: argparse.Namespace) -> dict[str, str]:
    return {f"data.{key}": value for key in ("columns", "unit", "up_axis") if (value := getattr(flags, key))}


def _given(flags: argparse.Namespace, options: type) -> dict[str, Any]:
    """The flags that the user set, among the fields of a dataclass."""
    return {field.name: value for field in fields(options) if (value := getattr(flags, field.name, None)) is not None}


def _print_scores(scores: dict[str, Any], flags: argparse.Namespace) -> None:
    from iaf_jax.report.text import format_scores, write_scores_csv

    if getattr(flags, "process", None):  # The leader speaks for all.
        return
    print(json.dumps(scores) if flags.json else format_scores(scores), flush=True)
    if getattr(flags, "csv", None):
        write_scores_csv(flags.csv, scores)


def main(arguments: Sequence[str] | None = None) -> int:
    from iaf_jax.cli.flags import parse_flags

    started = time.monotonic()
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may not have a class name's letters.
    for name in ("absl", "asyncio"):  # Orbax's running commentary, and its traceback for each array of a failed save.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        flags = parse_flags(sys.argv[1:] if arguments is None else arguments)
        flags.started = started
        if getattr(flags, "coordinator", None):
            _join_cluster(flags)
        _COMMANDS[flags.command](flags)
    except KeyboardInterrupt:
        return 130
    except (UserError, OSError) as error:
        log.error("error: %s", error)
        return 1
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        log.error(
            "error: Out of memory. Lower --config.train.batch_size, .crop.points, .eval.batch_size or .eval.memory_gb."
        )
        return 1
    return 0


def run() -> None:
    """The program. A process that fails must not wait for the rest of its cluster, which is waiting for it."""
    restart_with_huge_pages()
    status = 1
    try:
        status = main()
    except Exception:
        traceback.print_exc()
    if status not in (0, 130) and "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        os._exit(status)
    sys.exit(status)


if __name__ == "__main__":
    run()
