"""Trains or resumes one run as a Slurm job, on one node or several, and requeues it when it is pre-empted.

    python launch/slurm.py nodes=2 gpus_per_node=4 partition=gpu --config=s3dis --config.data.root=DIR --workdir=RUN

Leading KEY=VALUE pairs are Slurm's resources. The flags after them are iaf-jax's. DRY_RUN=1 only prints.
"""

import os
import shlex
import sys
from itertools import takewhile

from iaf_jax.cli.flags import parse_flags
from iaf_jax.errors import UserError
from iaf_jax.runtime.plugins import load_plugin
from iaf_jax.settings.configs import load_settings


def launch(arguments: list[str]) -> None:
    from iaf_jax.sweeps import slurm

    pairs = list(takewhile(lambda word: "=" in word and not word.startswith("-"), arguments))
    resources, command = slurm.parse_resources(pairs), arguments[len(pairs) :]
    flags = parse_flags(command)
    if flags.command not in ("train", "crossval") or not flags.workdir:
        raise UserError("Give the flags of a training run, with a --workdir that every node can reach.")
    for plugin in flags.plugins:
        load_plugin(plugin)
    load_settings(flags.config, flags.overrides)  # A mistake should not wait in the queue first.
    print(" ".join(f"{key}={value}" for key, value in resources.items()))
    print(shlex.join(["iaf-jax", *command]))
    if not os.environ.get("DRY_RUN"):
        print("Submitted job", *slurm.submit([slurm.Job(command)], flags.workdir / "slurm", resources))


if __name__ == "__main__":
    try:
        launch(sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
    except UserError as error:
        sys.exit(f"error: {error}")
