"""The papers' own figures, offered only for a run whose data and protocol are theirs."""

from typing import Any

from iaf_jax.data.datasets.s3dis import NAMES
from iaf_jax.metrics.ipbm import KINDS, SUBSETS
from iaf_jax.settings.presets import preset
from iaf_jax.settings.schema import Settings, flatten_keys

_IAF_NET_IOU = (91.4, 98.6, 81.8, 0.0, 34.9, 62.0, 54.7, 79.7, 86.9, 49.9, 72.4, 74.8, 52.1)
_IAF_NET_IPBM = ((1.08, 2.03, 8.46), (2.40, 4.33, 13.76), (2.06, 3.37, 12.42))
REFL_NET_TABLE_II = {
    ("scannet", "minkunet34c"): (72.2, 73.4),
    ("s3dis", "minkunet18_wide"): (65.8, 66.5),
    ("s3dis", "kpconv_deformable"): (67.3, 67.7),
    ("s3dis", "point_transformer"): (70.4, 71.4),
}

_PUBLISHED: dict[tuple[str, str], dict[str, Any]] = {
    ("s3dis", "iaf_net"): {
        "source": "IAF-Net paper",
        "headline": {"mIoU": 64.6, "mAcc": 70.4, "OA": 88.4},
        "iou": dict(zip(NAMES, _IAF_NET_IOU, strict=True)),
        "ipbm": {
            name: dict(zip(KINDS[1:], row, strict=True)) for name, row in zip(SUBSETS, _IAF_NET_IPBM, strict=True)
        },
    },
    ("scannet", "iaf_net"): {"source": "IAF-Net paper", "headline": {"voxel accuracy": 85.8}},
    **{
        (dataset, prefix + name): {"source": "REFL-Net paper", "headline": {"mIoU": miou}}
        for (dataset, name), scores in REFL_NET_TABLE_II.items()
        for prefix, miou in zip(("", "refl_"), scores, strict=True)
    },
}


def published_figures(dataset: str, model: str) -> dict[str, float]:
    """By dotted key of results.json."""
    figures = _PUBLISHED[dataset, model]
    headline = {title.lower().replace(" ", "_"): figure for title, figure in figures["headline"].items()}
    return headline | flatten_keys({key: figures.get(key, {}) for key in ("iou", "ipbm")})


def published_scores(settings: Settings, scores: dict[str, Any]) -> dict[str, Any] | None:
    if (figures := _PUBLISHED.get((settings.data.kind, settings.name))) is None:
        return None
    recipe = preset(settings.name, settings.data.kind)
    same_test = all(
        getattr(settings.eval, key) == getattr(recipe.eval, key) for key in ("paper", "stride", "fill", "augmentations")
    )
    same_data = settings.data.test_area == 5 and not any("not the complete" in note for note in scores["notes"])
    if not (same_test and same_data and settings.crop == recipe.crop and scores["protocol"]["name"] == "paper"):
        return None
    return figures if settings.eval.ipbm == recipe.eval.ipbm else figures | {"ipbm": None}
