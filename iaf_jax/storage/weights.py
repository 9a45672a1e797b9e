"""Finding a model and reading its weights, from a run's checkpoints or from those that ship with the package.

A shipped model is a run folder with one file of arrays in place of its checkpoints.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from iaf_jax.errors import UserError
from iaf_jax.runtime.atomic import replacing
from iaf_jax.settings.configs import with_values
from iaf_jax.storage.run_folder import RunFolder

SHIPPED = Path(__file__).parent.parent / "pretrained"
_FILE = "weights.npz"
_RECORDED = ("stage", "step", "calibration", "usual")


class Weights(NamedTuple):
    variables: Any
    record: dict[str, Any]


def shipped_names() -> list[str]:
    return sorted(file.parent.name for file in SHIPPED.glob(f"*/{_FILE}"))


def find_run(name: str | Path) -> RunFolder:
    """The run folder of that name, or else the shipped model."""
    if (own := RunFolder(name)).manifest_file.exists() or str(name) not in shipped_names():
        return own
    return RunFolder(SHIPPED / name)


def is_shipped(folder: RunFolder) -> bool:
    return (folder.path / _FILE).is_file() and not folder.has_checkpoint()


def read_weights(folder: RunFolder, step: str | int) -> Weights:
    """`step` is "best", "latest", a number, or "backbone" for the end of the first of two stages."""
    if is_shipped(folder):
        return _read_shipped(folder, step)
    if not folder.has_checkpoint():
        raise UserError(f"{folder.path} has no checkpoint yet. Train it first, or wait for it to save one.")
    from iaf_jax.storage.checkpoints import Checkpoints  # Orbax is slow to import.

    with Checkpoints(folder.checkpoints) as checkpoints:
        restored = checkpoints.restore_weights(checkpoints.find(step))
    return Weights(restored.variables, restored.record)


def _read_shipped(folder: RunFolder, step: str | int) -> Weights:
    import jax
    from flax.traverse_util import unflatten_dict

    from iaf_jax.runtime import devices

    with np.load(folder.path / _FILE) as file:
        arrays = dict(file)
    record = json.loads(str(arrays.pop("record")))
    if str(step) not in ("best", "latest", str(record["step"])):
        raise UserError(f"The model `{folder.path.name}` has one set of weights. Leave out --step.")
    variables = unflatten_dict({name: values.astype(np.float32) for name, values in arrays.items()}, "/")
    return Weights(jax.device_put(variables, devices.replicated()), record)


def ship(workdir: str | Path, name: str, odds: dict[int, float] | None = None) -> None:
    """Keeps what labelling and fine-tuning need of a run, at half precision.

    `odds` has factors by class code, for the classes that a lean network gives too readily on real scans.
    """
    from flax.traverse_util import flatten_dict

    run, destination = RunFolder(workdir), RunFolder(SHIPPED / name)
    settings, manifest = run.read()
    variables, record = read_weights(run, settings.eval.checkpoint)
    arrays: dict[str, Any] = {key: np.array(x, np.float16) for key, x in flatten_dict(variables, sep="/").items()}
    for code, factor in (odds or {}).items():
        arrays["params/head/bias"][manifest.classes.codes.index(code)] += np.log(factor)
    destination.write(
        with_values(settings, {"data.root": "", "train.init_from": ""}), replace(manifest, chosen_keys=())
    )
    with replacing(destination.path / _FILE) as temporary:
        np.savez(temporary, record=json.dumps({key: record[key] for key in _RECORDED}), **arrays)
