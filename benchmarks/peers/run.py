"""Times one peer on the arrays in an .npz file, and prints the seconds as JSON. It runs in the peers' environment."""

import json
import sys
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np

from benchmarks.timing import best_seconds


def searches(xyz: np.ndarray, k: np.ndarray) -> dict[str, float]:
    import fpsample
    from pykdtree.kdtree import KDTree

    seconds = {"knn": best_seconds(lambda: KDTree(xyz).query(xyz, int(k)), 2)}
    if len(xyz) <= 100_000:
        seconds["fps"] = best_seconds(lambda: fpsample.bucket_fps_kdline_sampling(xyz, len(xyz) // 4, h=7))
    return seconds


def _time_network(network: "torch.nn.Module", loss: Callable) -> dict[str, float]:
    """Training is the forward and backward passes, with no optimiser."""
    import torch

    with torch.no_grad():
        network.eval()
        inference = best_seconds(loss, 2)
    network.train()
    return {"inference": inference, "training": best_seconds(lambda: loss().backward(), 2)}


def iaf_net(xyz: np.ndarray, rgb: np.ndarray) -> dict[str, float]:
    import torch

    from benchmarks.peers.iaf_net_torch import IafNet

    network = IafNet()
    assert sum(weights.numel() for weights in network.parameters()) == 11_513_614
    return _time_network(network, lambda: sum(x[..., 0].mean() for x in network(torch.tensor(xyz), torch.tensor(rgb))))


def point_transformer(xyz: np.ndarray, rgb: np.ndarray) -> dict[str, float]:
    import torch
    from open3d.ml.torch.models import PointTransformer

    network = PointTransformer(blocks=[2, 3, 4, 6, 3])
    batch = SimpleNamespace(point=torch.tensor(xyz), feat=torch.tensor(rgb), row_splits=torch.tensor([0, len(xyz)]))
    return _time_network(network, lambda: network(batch).log_softmax(-1)[:, 0].mean())


def sparse_convolution(cells: np.ndarray, width: np.ndarray) -> dict[str, float]:
    import spconv.pytorch as spconv
    import torch

    convolve = spconv.SubMConv3d(int(width), int(width), 3, bias=False, indice_key="map").eval()
    indices = torch.tensor(np.pad(cells, ((0, 0), (1, 0))), dtype=torch.int32)
    x = spconv.SparseConvTensor(torch.rand(len(cells), int(width)), indices, (cells.max(axis=0) + 1).tolist(), 1)
    with torch.no_grad():
        x = convolve(x)  # From here on it carries its kernel map.
        return {"forward": best_seconds(lambda: convolve(x))}


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (searches, iaf_net, point_transformer, sparse_convolution)}
    print(json.dumps(tasks[sys.argv[1]](**np.load(sys.argv[2]))))
