"""Reading a checkpoint's tensors, without running any code from it."""

import re
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16.
import numpy as np
from safetensors import SafetensorError, safe_open

from iaf_jax.errors import UserError

_WRAPPERS = ("state_dict", "model_state_dict")
_PREFIXES = re.compile(rf"^(({'|'.join(_WRAPPERS)}|module)\.)+")  # `module` is DataParallel's.
_NUMPY_NAMES = ("numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")


class Checkpoint(NamedTuple):
    tensors: dict[str, np.ndarray]  # By the keys of the bare network's `state_dict`.
    architecture: str = ""  # As the file names it, if it does.


def read_checkpoint(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{" or path.suffix == ".safetensors"
    tensors, architecture = _read_safetensors(path) if is_safetensors else _read_pytorch(path)
    used = {key: x for key, x in tensors.items() if not key.endswith(".num_batches_tracked")}
    return Checkpoint({_PREFIXES.sub("", key): x for key, x in used.items()}, architecture)


def _read_safetensors(path: Path) -> Checkpoint:
    try:
        with safe_open(path, "numpy") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118  It is no dictionary.
            return Checkpoint(tensors, (file.metadata() or {}).get("arch", ""))
    except SafetensorError as error:
        raise UserError(f"{path} is not a whole safetensors file: {error}.") from None


class _Ignored:
    """Takes the place of a NumPy number. Checkpoints hold their best score as one, which `weights_only` refuses."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _read_pytorch(path: Path) -> Checkpoint:
    try:
        import torch
    except ImportError:
        raise UserError(
            f"{path} is not a safetensors file, so it needs PyTorch. In a clone of iaf_jax, run: pip install '.[pth]'"
        ) from None
    if torch.__version__ < "2.10":  # It compares as a version.
        raise UserError(f"PyTorch {torch.__version__} cannot read {path} safely. Upgrade it to 2.10 or later.")
    try:
        with torch.serialization.safe_globals([(_Ignored, name) for name in _NUMPY_NAMES]):
            content: Any = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file raises many kinds.
        if isinstance(error, UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            raise UserError(
                f"{path} holds a {named[1]}, and reading that could run code. Save the network's state_dict alone."
            ) from None
        raise UserError(f"{path} is neither a safetensors file nor a whole PyTorch checkpoint.") from None
    content = content if isinstance(content, dict) else {}
    state = next((content[key] for key in _WRAPPERS if isinstance(content.get(key), dict)), content)
    if not (tensors := {str(key): x.detach().float().numpy() for key, x in state.items() if torch.is_tensor(x)}):
        raise UserError(f"{path} has no tensors, at its top or under `{'` or `'.join(_WRAPPERS)}`.")
    return Checkpoint(tensors, str(content.get("arch", "")))
