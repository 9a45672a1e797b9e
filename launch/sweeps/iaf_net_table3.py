from iaf_jax.data.datasets.s3dis import NAMES
from iaf_jax.sweeps import Row, Sweep

IOU = (93.3, 97.9, 81.9, 55.2, 42.7, 64.9, 74.7, 74.2, 71.8, 63.3, 66.2, 66.5, 60.5)
PAPER = {"miou": 70.3, "macc": 77.8, "oa": 88.8} | {f"iou.{name}": iou for name, iou in zip(NAMES, IOU, strict=True)}
SWEEP = Sweep(
    "IAF-Net, Table 3: S3DIS, 6-fold cross-validation",
    "s3dis",
    [Row("IAF-Net", "iaf_net", paper=PAPER)],
    columns=tuple(PAPER),
    crossval=True,
)
