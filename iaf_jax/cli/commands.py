"""One function per command. Each imports what it needs when it runs, so that `--help` is instant."""

import argparse
import json
import logging
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from iaf_jax import io
from iaf_jax.errors import UserError

if TYPE_CHECKING:
    from iaf_jax.inference.segmenter import Segmenter
    from iaf_jax.settings.schema import Settings

log = logging.getLogger(__name__)


def train(flags: argparse.Namespace) -> None:
    from iaf_jax.training.run import train_and_evaluate

    settings, workdir = _new_run(flags)
    results = train_and_evaluate(settings, workdir, flags.started, profile=flags.profile, evaluate=flags.evaluate)
    if flags.evaluate or flags.json:
        _print_scores(results, flags)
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
    if flags.slurm is not None:
        _submit_parts(flags, min(flags.jobs, len(pairs)))
        return
    from iaf_jax.inference.jobs import label_files
    from iaf_jax.inference.labelling import PredictOptions

    draw = None
    if flags.picture:  # Matplotlib is slow to import.
        from iaf_jax.report import labelled_scan

        draw = labelled_scan.save_picture
    (part, parts), options = flags.part, PredictOptions(**_given(flags, PredictOptions) | {"keep": flags.keep})
    label_files(_load(flags), dict(list(pairs.items())[part - 1 :: parts]), options, draw)


def _submit_parts(flags: argparse.Namespace, parts: int) -> None:
    """One Slurm job for each part of the scans, each running this command."""
    from iaf_jax.storage.weights import find_run
    from iaf_jax.sweeps import slurm

    find_run(flags.workdir).read()  # A mistake should not wait in the queue first.
    resources, logs = slurm.parse_resources(flags.slurm), Path(flags.output).absolute() / ".slurm"
    if Path(flags.output).suffix.lower() in io.EXTENSIONS:
        raise UserError("With --slurm, --output must be a folder.")
    words = [word for word in flags.arguments if word not in flags.slurm and word.partition("=")[0] != "--slurm"]
    jobs = [slurm.Job([*words, f"--part={n}/{parts}"], logs / f"part{n}.log") for n in range(1, parts + 1)]
    log.info("Submitted %s. The logs are in %s.", ", ".join(slurm.submit(jobs, logs, resources)), logs)


def complete(flags: argparse.Namespace) -> None:
    from iaf_jax.completion.files import CompleteOptions, complete_file, format_places
    from iaf_jax.io.outputs import pair_outputs

    if flags.scan.is_dir():
        raise UserError(
            f"{flags.scan} is a folder. Complete one of its scans with --workdir=RUN, and label the others with "
            "`iaf-jax predict --workdir=RUN`."
        )
    draw = None
    if flags.picture:
        from iaf_jax.report import completed_scan

        draw = completed_scan.save_picture
    [(destination, source)] = pair_outputs([flags.scan], flags.output).items()
    places = complete_file(source, destination, CompleteOptions(**_given(flags, CompleteOptions)), flags.started, draw)
    print(json.dumps(places) if flags.json else format_places(places))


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


def simulate(flags: argparse.Namespace) -> None:
    from iaf_jax.data.datasets.surveys import write_survey

    if flags.output.exists() and not flags.overwrite:
        raise UserError(f"{flags.output} exists. Pass --overwrite to replace it.")
    log.info("Wrote %s (%s points).", flags.output, f"{write_survey(flags.output, flags.seed):,}")


def report(flags: argparse.Namespace) -> None:
    from iaf_jax.report.page import write_report

    write_report(flags.workdir, flags.compare, flags.data, flags.scenes)


def export(flags: argparse.Namespace) -> None:
    from iaf_jax.inference.export import write_export

    write_export(_load(flags), flags.output)


def import_weights(flags: argparse.Namespace) -> None:
    from iaf_jax import importing
    from iaf_jax.settings.configs import load_settings

    importing.import_weights(load_settings(flags.config, flags.overrides), flags.weights, flags.workdir, flags.source)


def submit(flags: argparse.Namespace) -> None:
    from iaf_jax.inference.submission import write_submission

    write_submission(_load(flags), flags.output, flags.data, flags.split, flags.protocol)


def sweep(flags: argparse.Namespace) -> None:
    from iaf_jax.sweeps.definition import load_sweep
    from iaf_jax.sweeps.run import run_sweep
    from iaf_jax.sweeps.trials import SweepOptions

    options = SweepOptions(flags.config, flags.overrides, dict(flags.data), flags.seeds, flags.small, flags.plugins)
    how = {name: getattr(flags, name) for name in ("jobs", "slurm", "dry_run")}
    outcome = run_sweep(load_sweep(flags.file), flags.workdir or Path("runs", flags.file.stem), options, **how)
    shown = [*outcome["commands"], ""] * flags.dry_run + [outcome["markdown"]]
    print(json.dumps(outcome) if flags.json else "\n".join(shown))
    if outcome["logs"] and not flags.dry_run and flags.slurm is None:
        raise UserError(f"{len(outcome['logs'])} trials failed. The first one's log is {outcome['logs'][0]}.")


COMMANDS = {each.__name__: each for each in (train, crossval, predict, score, info, report, export, submit, sweep)}
COMMANDS |= {"eval": evaluate, "complete": complete, "simulate": simulate, "import-weights": import_weights}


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
