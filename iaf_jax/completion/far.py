"""The odds of the points that lie beyond the nodes of a large scan."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, Int
from tqdm import tqdm

from iaf_jax.completion.nodes import Nodes
from iaf_jax.completion.prior import Advice
from iaf_jax.completion.segments import segmentations
from iaf_jax.completion.site import Site
from iaf_jax.completion.spreading import Learner, described
from iaf_jax.data.classes import IGNORED, Classes
from iaf_jax.inference.prediction import Prediction, scratch_folder
from iaf_jax.inference.tiling import SpilledScan
from iaf_jax.io import CHUNK_POINTS
from iaf_jax.runtime.atomic import scratch_name

_TILE_POINTS = 700_000
_REACH = 0.5  # A tile's margin is three times this.


def tiled_odds(
    site: Site, far: Bool[np.ndarray, " n"], learner: Learner
) -> Iterator[tuple[Int[np.ndarray, " m"], Float[np.ndarray, "m classes"]]]:
    """The forest's, a tile at a time."""
    chunks = (site.scan.select(slice(start, start + CHUNK_POINTS)) for start in range(0, len(far), CHUNK_POINTS))
    with (
        tempfile.TemporaryDirectory(prefix=scratch_name(), dir=scratch_folder()) as scratch,
        tqdm(desc="Labelling", total=int(far.sum()), unit="pt", unit_scale=True, leave=False, disable=None) as bar,
    ):
        for scan, rows, owned, _ in SpilledScan(chunks, _REACH * site.scale, Path(scratch)).tiles(_TILE_POINTS):
            if (wanted := owned & far[rows]).any():
                nodes = Nodes.of(scan.xyz, np.arange(len(rows)), site.scale, len(rows))
                graph = site._replace(scan=scan, nodes=nodes).graph(learner.reference)
                traits = described(graph, segmentations(graph), learner.method)
                yield rows[wanted], learner.odds(graph, traits, np.full(len(graph), IGNORED))[0][nodes.owners[wanted]]
                bar.update(int(wanted.sum()))


def guessed_odds(guess: Prediction, rows: np.ndarray, classes: Classes, advice: Advice) -> np.ndarray:
    """A network's. The other classes share the rest evenly, as keeping all their odds would take too much memory."""
    chances = guess.confidence[rows, None]
    odds = np.where(guess.labels[rows, None] == classes.codes, chances, (1 - chances) / (len(classes) - 1))
    return advice.weighed(odds, rows)
