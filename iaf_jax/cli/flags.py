"""The commands' flags and their help."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from iaf_jax.cli import command_word
from iaf_jax.errors import UserError
from iaf_jax.io.frame import METRES_PER_UNIT, UP_AXES

_OVERRIDE = "--config."


def parse_flags(arguments: Sequence[str]) -> argparse.Namespace:
    """`command` is the command word, and `overrides` holds each --config.KEY=VALUE."""
    overrides, rest, remaining = {}, [], iter(arguments)
    for argument in remaining:
        if not argument.startswith(_OVERRIDE):
            rest.append(argument)
            continue
        key, equals, value = argument.removeprefix(_OVERRIDE).partition("=")
        overrides[key] = value if equals else next(remaining, "--")
        if not equals and overrides[key].startswith("--"):
            raise UserError(f"{argument} needs a value, as in {argument}=VALUE.")
    if command_word(rest) == "train" != rest[0]:
        rest.insert(0, "train")
    flags = _parser().parse_args(rest, argparse.Namespace(overrides=overrides))
    if overrides and not flags.configurable:
        raise UserError(f"`{flags.command}` takes no {_OVERRIDE}KEY flags. See: iaf-jax {flags.command} --help")
    if "coordinator" in flags:
        _check_cluster(flags)
    return flags


def _check_cluster(flags: argparse.Namespace) -> None:
    if flags.coordinator and getattr(flags, "follow", False):
        raise UserError("--follow runs in one process. Leave out --coordinator.")
    if flags.coordinator in (None, "auto"):
        complete = flags.processes is None and flags.process is None
    else:
        complete = bool(re.fullmatch(r".+:\d+", flags.coordinator)) and flags.process in range(flags.processes or 0)
    if not complete:
        raise UserError("Pass --coordinator=HOST:PORT --processes=N --process=0..N-1, or --coordinator=auto alone.")


def _numbers(text: str) -> list[float]:
    return [float(part) for part in text.strip("()[] ").split(",")]


def _codes(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def _natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("give a whole number, from 0")
    return int(text)


def _part(text: str) -> tuple[int, int]:
    part, parts = map(int, text.split("/"))
    if not 1 <= part <= parts:
        raise argparse.ArgumentTypeError("write it as I/N, with I from 1 to N")
    return part, parts


def _folder(text: str) -> Path:
    if "://" in text:  # As a path it would be a folder on this machine, and be lost with it.
        raise argparse.ArgumentTypeError(f"{text} is a URL. Mount the bucket, and name the folder in that mount.")
    return Path(text)


def _named_folder(text: str) -> tuple[str, str]:
    name, equals, folder = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write it as CONFIG=DIR, such as s3dis={text}")
    return name, folder


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="iaf-jax",
        description="Semantic segmentation of 3D point clouds. With no command word, it trains.",
        epilog="Examples: iaf-jax predict --model=aerial --output=labelled.laz scan.laz; "
        "iaf-jax --config=custom --config.data.root=DIR",
    )
    commands = parser.add_subparsers(title="commands", dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, keys: str = "") -> argparse.ArgumentParser:
        epilog = keys and f"--config.KEY=VALUE changes a key of the config, such as {keys}."
        added = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        added.set_defaults(configurable=bool(keys))
        return added

    train = command("train", "Train or resume, then evaluate.", "data.root, train.minutes or seed")
    evaluate = command("eval", "Score a checkpoint on labelled scenes.", "eval.augmentations or eval.ipbm.k")
    predict = command("predict", "Label scans.", "eval.votes or eval.memory_gb")
    complete = command("complete", "Label a scan from a few painted patches.")
    score = command("score", "Score any tool's predictions, with IPBM.")
    info = command("info", "Describe a scan.")
    simulate = command("simulate", "Write a simulated airborne survey, with its true classes.")
    report = command("report", "Write RUN/report.html, and PNGs.")
    export = command("export", "Write a run's network as jax.export programs.", "dtype")
    crossval = command("crossval", "Run S3DIS's 6-fold cross-validation.", "data.root or train.steps")
    submit = command("submit", "Write a submission to ScanNet, ScanNet200 or SemanticKITTI.", "eval.augmentations")
    sweep = command("sweep", "Run a grid of trials, and tabulate them.", "data.root, for every trial")
    importer = command("import-weights", "Make a run of a checkpoint of a paper's own code.", "model.stem_kernel")

    for each in (train, crossval):
        each.add_argument(
            "--config", required=True, metavar="CONFIG[:MODEL]", help="a file, or a shipped config's name"
        )
        each.add_argument("--workdir", type=_folder, metavar="RUN", help="the run folder (default: runs/CONFIG-MODEL)")
    for each in (evaluate, predict, report, export, submit):
        each.add_argument(
            "--model",
            "--workdir",
            dest="workdir",
            type=_folder,
            required=True,
            metavar="aerial|RUN",
            help="the shipped aerial model, or a run folder",
        )
    for each in (train, crossval, evaluate, predict, report, export, submit, sweep, complete):
        each.add_argument(
            "--plugin", dest="plugins", action="append", default=[], metavar="FILE", help="your own code, to run first"
        )
    train.add_argument("--no-eval", dest="evaluate", action="store_false", help="skip the final evaluation")
    train.add_argument("--profile", action="store_true", help="write a trace of ten steps to RUN/profile")
    one_checkpoint = evaluate.add_mutually_exclusive_group()
    one_checkpoint.add_argument("--follow", action="store_true", help="score each checkpoint until the run finishes")
    for each in (train, crossval, evaluate):
        several = each.add_argument_group("several machines")
        several.add_argument("--coordinator", metavar="HOST:PORT|auto", help="where process 0 listens")
        several.add_argument("--processes", type=int, metavar="N")
        several.add_argument("--process", type=int, metavar="I", help="this one's number, from 0")
    for choice in (one_checkpoint, predict, export, submit):
        choice.add_argument("--step", metavar="best|latest|backbone|N", help="the checkpoint (default: the config's)")
    for each in (evaluate, predict, submit):
        each.add_argument("--protocol", choices=("paper", "coverage"), help="where in a scene the network looks")
    for each in (evaluate, report, submit):
        each.add_argument("--data", type=Path, metavar="DIR", help="other data than the run's own")

    predict.add_argument("scans", type=Path, nargs="+", metavar="SCAN", help="a point file, or a folder of them")
    predict.add_argument("--output", required=True, metavar="FILE_OR_DIR")
    for each in (predict, complete):
        each.add_argument("--field", help="the field to write, such as classification (default: prediction)")
        each.add_argument("--picture", action="store_true", help="also write a PNG beside each output")
        each.add_argument("--overwrite", action="store_true", help="replace a file that is not an earlier output")
    predict.add_argument("--probabilities", action="store_true", help="add a field probability_CODE for each class")
    predict.add_argument("--features", action="store_true", help="add the network's last layer, as fields feature_N")
    predict.add_argument(
        "--no-check", dest="check", action="store_false", help="label a scan that looks unlike the training scans"
    )
    _add_job_flags(predict)
    _add_complete_flags(complete)
    _add_score_flags(score)
    _add_sweep_flags(sweep)
    _add_import_flags(importer)
    info.add_argument("scan", type=Path, metavar="SCAN")
    simulate.add_argument("--output", type=Path, required=True, metavar="FILE")
    simulate.add_argument("--seed", type=_natural, default=0, metavar="N", help="chooses the site and the sensor")
    simulate.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    report.add_argument("--compare", type=Path, metavar="RUN", help="a second run, to show beside the first")
    report.add_argument(
        "--scenes", type=int, default=6, choices=range(51), metavar="N", help="to show in 3D (default: 6)"
    )
    export.add_argument("--output", type=Path, required=True, metavar="FILE")
    submit.add_argument("--split", choices=("test", "val", "train"), default="test")
    submit.add_argument("--output", type=Path, required=True, metavar="ZIP_OR_DIR")

    for each in (train, crossval, evaluate, predict, complete, score, info):
        each.add_argument(
            "--columns", metavar="x,y,z,...", help="the columns of text, NPY or BIN scans; _ passes one over"
        )
    for each in (train, crossval, evaluate, predict, complete, score):
        each.add_argument(
            "--unit", choices=METRES_PER_UNIT, help="of the coordinates (default: the file's, or as in training, or m)"
        )
    for each in (train, crossval, evaluate, predict, complete):
        each.add_argument("--up-axis", choices=UP_AXES, help="default: as in training, or z")
    for each in (train, crossval, evaluate, complete, score, info, sweep):
        each.add_argument("--json", action="store_true", help="print one JSON object")
    for each in (evaluate, score):
        each.add_argument("--csv", type=Path, metavar="FILE", help="also write the scores by class and by scene")
    return parser


def _add_import_flags(importer: argparse.ArgumentParser) -> None:
    importer.add_argument("--config", required=True, metavar="s3dis|scannet:MODEL", help="what was trained, on what")
    importer.add_argument("--weights", type=Path, required=True, metavar="FILE", help="safetensors, or PyTorch's own")
    importer.add_argument("--workdir", type=_folder, required=True, metavar="RUN", help="the run folder to make")
    importer.add_argument(
        "--source",
        choices=("me", "sts"),
        help="of a MinkUNet: MinkowskiEngine's examples, or SpatioTemporalSegmentation (default: as the file suggests)",
    )


def _add_job_flags(predict: argparse.ArgumentParser) -> None:
    predict.add_argument(
        "--keep",
        type=lambda text: None if text == "none" else _codes(text),
        default=(),
        metavar="CODE,...|none",
        help="leave points of these classes as they are, besides LAS's noise, overlap and withheld ones",
    )
    job = predict.add_argument_group("many scans")
    job.add_argument("--skip-existing", action="store_true", help="pass over scans whose output exists, to resume")
    job.add_argument("--part", type=_part, default=(1, 1), metavar="I/N", help="label only part I of N, from 1")
    job.add_argument("--slurm", nargs="*", metavar="KEY=VALUE", help="submit the parts as an array; put it last")
    job.add_argument("--jobs", type=int, default=10, choices=range(1, 1025), metavar="N", help="parts (default: 10)")


def _add_complete_flags(complete: argparse.ArgumentParser) -> None:
    complete.add_argument("scan", type=Path, metavar="SCAN", help="a point file with some labelled points")
    complete.add_argument("--output", required=True, metavar="FILE")
    complete.add_argument("--label-field", help="the painted field (default: the one with a usual name)")
    complete.add_argument(
        "--unlabelled", type=_codes, metavar="CODE,...", help="besides negative codes (default: 0, and LAS's 1)"
    )
    complete.add_argument(
        "--model",
        type=_folder,
        metavar="aerial|RUN",
        help="a model to start from (default: aerial, for a survey from the air)",
    )
    complete.add_argument(
        "--workdir", type=_folder, metavar="RUN", help="keep a run there for other scans, or continue that one"
    )
    complete.add_argument("--minutes", type=float, help="the time to learn in, where a network is trained (default: 1)")


def _add_score_flags(score: argparse.ArgumentParser) -> None:
    score.add_argument("--truth", type=Path, required=True, metavar="FILE_OR_DIR")
    score.add_argument(
        "--prediction", type=Path, required=True, metavar="FILE_OR_DIR", help="point files, or labels in .npy or .txt"
    )
    score.add_argument("--truth-field", help="default: the label field")
    score.add_argument("--prediction-field", help="default: prediction, or else the label field")
    score.add_argument(
        "--classes", type=Path, metavar="JSON", help="a dataset.json or a benchmark's name (default: the truth's own)"
    )
    score.add_argument("--ignore", type=_codes, metavar="CODE,...", help="true codes not to score")
    score.add_argument("--any-positions", action="store_true", help="do not compare the two files' coordinates")
    score.add_argument("--errors", metavar="FILE_OR_DIR", help="write the points with each one's error kind")
    ipbm = score.add_argument_group("IPBM")
    ipbm.add_argument("--no-ipbm", dest="enabled", action="store_false")
    ipbm.add_argument("--k", type=int, help="neighbours (default: 500)")
    ipbm.add_argument(
        "--zeta", type=_numbers, metavar="A,B", help="the borders between error kinds (default: 0.33,0.66)"
    )
    ipbm.add_argument(
        "--rho", type=float, help="the share of neighbours that makes a category boundary (default: 0.002)"
    )
    ipbm.add_argument("--epsilon", type=float, help="the share of points on geometry boundaries (default: 0.25)")
    ipbm.add_argument("--spacing", type=float, metavar="METRES", help="first thin to this by farthest point sampling")
    ipbm.add_argument("--color-weight", type=float, help="metres per full range of colour (default: 1)")
    ipbm.add_argument("--squared", action="store_true", help="square the distances that rank geometry boundaries")
    ipbm.add_argument("--within-subset", action="store_true", help="search for neighbours inside each boundary subset")


def _add_sweep_flags(sweep: argparse.ArgumentParser) -> None:
    sweep.add_argument("file", type=Path, metavar="FILE", help="such as launch/sweeps/iaf_net_table5.py")
    sweep.add_argument("--workdir", type=_folder, metavar="DIR", help="for the runs and tables (default: runs/FILE)")
    sweep.add_argument("--config", default="", metavar="CONFIG", help="in place of the sweep's own, such as custom")
    sweep.add_argument(
        "--data", type=_named_folder, action="append", default=[], metavar="CONFIG=DIR", help="one config's data.root"
    )
    sweep.add_argument("--seeds", type=_codes, default=(), metavar="N,...", help="default: the sweep's own")
    sweep.add_argument("--small", type=float, metavar="MINUTES", help="train the small presets for this long instead")
    sweep.add_argument(
        "--jobs", type=int, choices=range(1, 1025), metavar="N", help="trials at once (default: one per accelerator)"
    )
    sweep.add_argument("--slurm", nargs="*", metavar="KEY=VALUE", help="submit an array, as in partition=gpu time=720")
    sweep.add_argument("--dry-run", action="store_true", help="print the unfinished trials and the table so far")
