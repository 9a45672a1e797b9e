"""A trained network as `jax.export` programs, which run with JAX alone."""

import json
import logging
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import msgspec
from jaxtyping import Array, Bool, Float

from iaf_jax.errors import UserError
from iaf_jax.inference.forward import forward
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.inputs.batches import NO_KEY, Batch
from iaf_jax.inputs.buckets import Bucket
from iaf_jax.inputs.colors import as_chroma
from iaf_jax.io.channels import REGION
from iaf_jax.runtime.atomic import replacing
from iaf_jax.settings.schema import to_plain

log = logging.getLogger(__name__)

PLATFORMS = ("cpu", "cuda", "tpu")


def export_bucket(segmenter: Segmenter, bucket: Bucket) -> jax.export.Exported:
    """The searches and the network for one padded crop, with the weights built in."""
    variables, network = jax.device_get(segmenter.variables), segmenter.model.network
    width = segmenter.model.batcher.feature_width  # Supplied regions come after these, in one more column.
    cropper = segmenter.model.cropper

    def label(xyz: Float[Array, "n 3"], features: Float[Array, "n c"], valid: Bool[Array, " n"]) -> tuple[Array, Array]:
        if cropper.cropping.colors == "chroma" and "rgb" in cropper.channels:  # Callers give plain colours.
            color = cropper.columns_of("rgb")
            features = features.at[:, color].set(as_chroma(features[:, color]))
        regions = features[None, :, width].astype(jnp.int32) if network.reads_regions else None
        arrays = xyz[None], features[None, :, :width], valid[None], None, jnp.asarray(NO_KEY)[None]
        results = forward(network, variables, Batch(*arrays, None, bucket, regions))
        return results["log_probabilities"][0], results["overflow"][0]

    shapes = (
        ((bucket[0], 3), "float32"),
        ((bucket[0], width + network.reads_regions), "float32"),
        (bucket[:1], "bool"),
    )
    return jax.export.export(jax.jit(label), platforms=PLATFORMS)(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))


def write_export(segmenter: Segmenter, path: Path) -> None:
    """A zip of one program per bucket, and a model.json that says how to feed them."""
    ladder, cropper = segmenter.model.manifest.inference_ladder, segmenter.model.cropper
    if not getattr(segmenter.model.settings.for_stage("backbone").model, "sort_eigenvalues", True):
        raise UserError("This run cannot be exported, as its unsorted eigenvalues come from NumPy and not from JAX.")
    description = {
        "model": segmenter.model.settings.name,
        "step": segmenter.step,
        "codes": segmenter.classes.codes,
        "names": segmenter.classes.names,
        "features": [*cropper.feature_names, *[REGION] * segmenter.model.network.reads_regions],
        "fields": msgspec.to_builtins(cropper.field_scales),
        "scale": cropper.scale,
        "crop": to_plain(cropper.cropping),
        "programs": [
            {"file": f"bucket{number}.jaxexport", "points": bucket[0]} for number, bucket in enumerate(ladder)
        ],
    }
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        archive.writestr("model.json", json.dumps(description, indent=2))
        for number, bucket in enumerate(ladder):
            archive.writestr(f"bucket{number}.jaxexport", bytes(export_bucket(segmenter, bucket).serialize()))
    log.info("Wrote %s.", path)
