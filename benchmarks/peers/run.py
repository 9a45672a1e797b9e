"""Times the peers on the arrays in an .npz file, and prints the seconds as JSON. It runs in the peers' environment."""

import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.timing import best_seconds

Timings = Iterator[tuple[str, str, float]]  # Work, peer, seconds.


def _torch() -> ModuleType:
    """PyTorch, on a GPU if there is one."""
    import torch

    if torch.cuda.is_available():
        torch.set_default_device("cuda")
        torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default.
    return torch


def _torch_seconds(work: Callable[[], Any]) -> float:
    torch = _torch()
    return best_seconds(lambda: (work(), torch.cuda.is_available() and torch.cuda.synchronize()))


def op(name: np.ndarray, xyz: np.ndarray, k: np.ndarray) -> Timings:
    for peer, seconds in _op(str(name), xyz, int(k)):
        yield str(name), peer, seconds


def _op(name: str, xyz: np.ndarray, k: int) -> Iterator[tuple[str, float]]:
    from scipy.spatial import cKDTree

    once, count = partial(best_seconds, warm_up=False), len(xyz)
    if name in ("knn", "three_nearest"):
        points, k = (xyz, k) if name == "knn" else (xyz[::4].copy(), 3)
        yield "SciPy", once(lambda: cKDTree(points).query(xyz, k, workers=-1))
        from pykdtree.kdtree import KDTree

        yield "pykdtree", once(lambda: KDTree(points).query(xyz, k))
    if name == "knn":
        import jax
        import jaxkd

        search = jax.jit(lambda xyz: jaxkd.build_and_query(xyz, xyz, k=k)).lower(xyz).compile()
        yield "jaxkd", once(lambda: jax.block_until_ready(search(xyz)))
    elif name == "fps":
        import fpsample

        height = max(3, int(np.log2(count / 256)))
        yield "fpsample", once(lambda: fpsample.bucket_fps_kdline_sampling(xyz, count // 4, h=height))
    elif name == "voxelize":
        cells = np.floor(xyz / 0.05).astype(np.int32)
        yield "NumPy", once(lambda: np.unique(cells, axis=0, return_index=True, return_inverse=True))
    elif name == "neighborhood_eigenvalues":
        near = cKDTree(xyz).query(xyz, k, workers=-1)[1]
        yield "NumPy", once(lambda: np.linalg.eigvalsh((offsets := xyz[near] - xyz[:, None]).mT @ offsets))
    elif name in ("top_k", "neighbor_max", "attention"):
        torch = _torch()
        x, scores, keys = torch.rand(count, 32), torch.rand(count), torch.rand(1, 1, 512, 32)
        near = torch.tensor(cKDTree(xyz).query(xyz, k, workers=-1)[1]) if name == "neighbor_max" else None
        work = {
            "top_k": lambda: scores.topk(count // 4),
            "neighbor_max": lambda: torch.nn.functional.embedding_bag(near, x, mode="max"),
            "attention": lambda: torch.nn.functional.scaled_dot_product_attention(x[None, None], keys, keys),
        }[name]
        yield "PyTorch", _torch_seconds(work)


def network(name: np.ndarray, xyz: np.ndarray, rgb: np.ndarray) -> Timings:
    """Training is the forward and backward passes, with no optimiser. Both include the searches."""
    builders = {"iaf_net": _iaf_net, "point_transformer": _point_transformer, "kpconv": _kpconv}
    if str(name) not in builders:
        return
    torch = _torch()
    peer, model, loss = builders[str(name)](torch, xyz, torch.tensor(rgb))
    with torch.no_grad():
        model.eval()
        yield "inference", peer, _torch_seconds(loss)
    model.train()
    yield "training", peer, _torch_seconds(lambda: loss().backward())


def _iaf_net(torch: ModuleType, xyz: np.ndarray, rgb: Any) -> tuple[str, Any, Callable]:
    from benchmarks.peers.iaf_net_torch import IafNet

    model = IafNet()
    assert sum(weights.numel() for weights in model.parameters()) == 11_513_614
    return "plain PyTorch", model, lambda: sum(x[..., 0].mean() for x in model(torch.tensor(xyz), rgb))


def _point_transformer(torch: ModuleType, xyz: np.ndarray, rgb: Any) -> tuple[str, Any, Callable]:
    from open3d.ml.torch.models import PointTransformer

    model = PointTransformer(blocks=[2, 3, 4, 6, 3])
    batch = SimpleNamespace(point=torch.tensor(xyz[0]), feat=rgb[0], row_splits=torch.tensor([0, xyz.shape[1]]))
    return "Open3D-ML", model, lambda: model(batch).log_softmax(-1)[:, 0].mean()


def _kpconv(torch: ModuleType, xyz: np.ndarray, rgb: Any) -> tuple[str, Any, Callable]:
    from open3d._ml3d.torch.dataloaders.concat_batcher import KPConvBatch
    from open3d.ml.torch.models import KPFCNN

    levels = ["simple", "resnetb", *["resnetb_strided", "resnetb", "resnetb"] * 4, *["nearest_upsample", "unary"] * 4]
    model = KPFCNN(architecture=levels, in_features_dim=3, first_subsampling_dl=0.03)
    assert abs(sum(weights.numel() for weights in model.parameters()) / 24_377_933 - 1) < 0.01
    batcher = KPConvBatch.__new__(KPConvBatch)
    batcher.cfg, batcher.neighborhood_limits = model.cfg, [28, 28, 32, 32, 32]

    def loss() -> Any:
        parts = batcher.segmentation_inputs(xyz[0], None, None, np.array([xyz.shape[1]], np.int32))
        kinds = enumerate(("points", "neighbors", "pools", "upsamples"))
        batch = {kind: [torch.as_tensor(x) for x in parts[5 * at :][:5]] for at, kind in kinds}
        return model(SimpleNamespace(features=rgb[0], **batch)).log_softmax(-1)[:, 0].mean()

    return "Open3D-ML", model, loss


def sparse_convolution(cells: np.ndarray, width: np.ndarray) -> Timings:
    import spconv.pytorch as spconv

    torch = _torch()
    convolve = spconv.SubMConv3d(int(width), int(width), 3, bias=False, indice_key="map").eval()
    indices = torch.tensor(np.pad(cells, ((0, 0), (1, 0))), dtype=torch.int32)
    x = spconv.SparseConvTensor(torch.rand(len(cells), int(width)), indices, (cells.max(axis=0) + 1).tolist(), 1)
    with torch.no_grad():
        x = convolve(x)  # From here on it carries its kernel map.
        yield "forward", "spconv", _torch_seconds(lambda: convolve(x))


if __name__ == "__main__":
    task = {each.__name__: each for each in (op, network, sparse_convolution)}[sys.argv[1]]
    found: dict[str, dict[str, float]] = defaultdict(dict)
    try:
        for work, peer, seconds in task(**np.load(sys.argv[2])):
            found[work][peer] = seconds
    except ModuleNotFoundError as error:
        print(f"{error.name} is not installed, so it is left out.", file=sys.stderr)
    print(json.dumps(found))
