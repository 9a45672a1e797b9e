"""The command line. Each command imports what it needs when it runs, so that `--help` is instant."""

import argparse
import json
import logging
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from iaf_jax.errors import UserError

if TYPE_CHECKING:
    from iaf_jax.inference.segmenter import Segmenter

log = logging.getLogger("iaf_jax")

_OVERRIDE = "--config."


def _train(flags: argparse.Namespace) -> None:
    from iaf_jax.settings.configs import load_settings, split_spec
    from iaf_jax.training.run import train_and_evaluate

    settings = load_settings(flags.config, flags.overrides)
    workdir = flags.workdir or Path("runs", f"{Path(split_spec(flags.config)[0]).stem}-{settings.name}")
    _print_scores(train_and_evaluate(settings, workdir, flags.started), flags.json)
    log.info("The run is in %s.", workdir)


def _evaluate(flags: argparse.Namespace) -> None:
    from iaf_jax.inference.evaluation import evaluate

    _print_scores(evaluate(_load(flags), flags.data, flags.protocol), flags.json)


def _predict(flags: argparse.Namespace) -> None:
    from iaf_jax.inference.files import pair_outputs, predict_files

    pairs = pair_outputs(flags.scans, flags.output)
    predict_files(_load(flags), pairs, flags.protocol or "coverage", flags.picture)


def _submit(flags: argparse.Namespace) -> None:
    from iaf_jax.inference.submission import write_submission

    write_submission(_load(flags), flags.output, flags.data, flags.split, flags.protocol)


def _load(flags: argparse.Namespace) -> "Segmenter":
    from iaf_jax.inference.segmenter import Segmenter

    return Segmenter.load(flags.workdir, flags.step, flags.overrides)


def _print_scores(scores: dict[str, Any], as_json: bool) -> None:
    from iaf_jax.report.text import format_scores

    print(json.dumps(scores) if as_json else format_scores(scores))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="iaf-jax",
        description="Semantic segmentation of 3D point clouds. With no command word, it trains.",
        epilog="Example: iaf-jax --config=custom:iaf_net_small --config.data.root=DIR --config.train.minutes=20",
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    def command(name: str, run: Any, summary: str, keys: str = "") -> argparse.ArgumentParser:
        epilog = keys and f"--config.KEY=VALUE changes a key of the config, such as {keys}."
        added = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        added.set_defaults(run=run)
        return added

    train = command("train", _train, "Train or resume, then evaluate.", "data.root, train.minutes or seed")
    train.add_argument("--config", required=True, metavar="CONFIG[:MODEL]", help="a file, or a shipped config's name")
    train.add_argument("--workdir", type=Path, metavar="RUN", help="the run folder (default: runs/CONFIG-MODEL)")
    evaluate = command("eval", _evaluate, "Score a checkpoint on labelled scenes.", "eval.votes")
    evaluate.add_argument("--data", type=Path, metavar="DIR", help="other data than the run's own")
    predict = command("predict", _predict, "Label scans.", "eval.batch_size")
    predict.add_argument("scans", type=Path, nargs="+", metavar="SCAN", help="a point file, or a folder of them")
    predict.add_argument("--output", required=True, metavar="FILE_OR_DIR")
    predict.add_argument("--picture", action="store_true", help="also write a PNG beside each output")
    submit = command("submit", _submit, "Write a submission to the ScanNet benchmark.", "eval.votes")
    submit.add_argument("--data", type=Path, metavar="DIR", help="a ScanNet folder (default: the run's data)")
    submit.add_argument("--split", choices=("test", "val", "train"), default="test")
    submit.add_argument("--output", type=Path, required=True, metavar="ZIP_OR_DIR")
    for reader in (evaluate, predict, submit):
        reader.add_argument("--workdir", type=Path, required=True, metavar="RUN")
        reader.add_argument("--step", metavar="best|latest|N", help="the checkpoint (default: the config's choice)")
        reader.add_argument("--protocol", choices=("paper", "coverage"), help="where in a scene the network looks")
    for scorer in (train, evaluate):
        scorer.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    overrides, rest, remaining = {}, [], iter(arguments)
    for argument in remaining:
        if not argument.startswith(_OVERRIDE):
            rest.append(argument)
            continue
        key, equals, value = argument.removeprefix(_OVERRIDE).partition("=")
        overrides[key] = value if equals else next(remaining, "--")
        if not equals and overrides[key].startswith("--"):
            raise UserError(f"{argument} needs a value, as in {argument}=VALUE.")
    if rest and rest[0].startswith("-") and rest[0] not in ("-h", "--help"):
        rest.insert(0, "train")
    return _parser().parse_args(rest, argparse.Namespace(overrides=overrides, started=time.monotonic()))


def main(arguments: Sequence[str] | None = None) -> int:
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax's running commentary.
    try:
        flags = _parse(sys.argv[1:] if arguments is None else arguments)
        flags.run(flags)
    except KeyboardInterrupt:
        return 130
    except (UserError, OSError) as error:
        log.error("error: %s", error)
        return 1
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        log.error("error: Out of memory. Lower --config.train.batch_size, .eval.batch_size or .crop.points.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
