from iaf_jax.sweeps import Row, Sweep

# The paper does not say why its first two figures exceed Table II's, which come from the same recipes here.
# Its times are a V100's, one for each model. We read them as milliseconds, although they are headed "s".
MINK = {"miou": 74.0, "time.network_ms": 217, "backbone.time.network_ms": 82}
PT = {"miou": 71.4, "time.network_ms": 1055, "backbone.time.network_ms": 784}
SWEEP = Sweep(
    "REFL-Net, Table I: ScanNet v2 validation and S3DIS Area 5",
    "s3dis",
    [
        Row("REFL-Net-Mink, ScanNet", "refl_minkunet34c", paper=MINK, config="scannet"),
        Row("REFL-Net-Mink, S3DIS", "refl_minkunet18_wide", paper={"miou": 66.9}),
        Row("REFL-Net-PT, S3DIS", "refl_point_transformer", paper=PT),
    ],
    columns=tuple(MINK),
)
