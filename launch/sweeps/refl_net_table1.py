from iaf_jax.sweeps import Row, Sweep

# The paper does not say why its first two figures exceed Table II's, which come from the same recipes here.
SWEEP = Sweep(
    "REFL-Net, Table I: ScanNet v2 validation and S3DIS Area 5",
    "s3dis",
    [
        Row("REFL-Net-Mink, ScanNet", "refl_minkunet34c", paper={"miou": 74.0}, config="scannet"),
        Row("REFL-Net-Mink, S3DIS", "refl_minkunet18_wide", paper={"miou": 66.9}),
        Row("REFL-Net-PT, S3DIS", "refl_point_transformer", paper={"miou": 71.4}),
    ],
)
