"""A trained network as `jax.export` programs, which run with JAX alone."""

import json
import logging
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from iaf_jax.inference.forward import forward
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.inputs.batches import NO_KEY, Batch
from iaf_jax.inputs.buckets import Bucket
from iaf_jax.runtime.atomic import replacing
from iaf_jax.settings.schema import to_plain

log = logging.getLogger(__name__)

PLATFORMS = ("cpu", "cuda", "tpu")


def export_bucket(segmenter: Segmenter, bucket: Bucket) -> jax.export.Exported:
    """The searches and the network for one padded crop, with the weights built in."""
    variables = jax.device_get(segmenter.variables)

    def label(xyz: Float[Array, "n 3"], features: Float[Array, "n c"], valid: Bool[Array, " n"]) -> tuple[Array, Array]:
        batch = Batch(xyz[None], features[None], valid[None], None, jnp.asarray(NO_KEY)[None], None, bucket)
        results = forward(segmenter.network, variables, batch)
        return results["log_probabilities"][0], results["overflow"][0]

    shapes = (
        ((bucket[0], 3), "float32"),
        ((bucket[0], segmenter.batcher.feature_width), "float32"),
        (bucket[:1], "bool"),
    )
    return jax.export.export(jax.jit(label), platforms=PLATFORMS)(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))


def write_export(segmenter: Segmenter, path: Path) -> None:
    """A zip of one program per bucket, and a model.json that says how to feed them."""
    ladder, cropper = segmenter.manifest.inference_ladder, segmenter.cropper
    description = {
        "model": segmenter.settings.name,
        "step": segmenter.step,
        "codes": segmenter.classes.codes,
        "names": segmenter.classes.names,
        "features": cropper.feature_names,
        "scale": cropper.scale,
        "crop": to_plain(cropper.crop),
        "programs": [
            {"file": f"bucket{number}.jaxexport", "points": bucket[0]} for number, bucket in enumerate(ladder)
        ],
    }
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        archive.writestr("model.json", json.dumps(description, indent=2))
        for number, bucket in enumerate(ladder):
            archive.writestr(f"bucket{number}.jaxexport", bytes(export_bucket(segmenter, bucket).serialize()))
    log.info("Wrote %s.", path)
