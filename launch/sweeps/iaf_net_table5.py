from iaf_jax.sweeps import Row, Sweep

# Row a has the score of Table 6's baseline, which lacks the multi-stage loss too.
A = {"model.focalisation": False, "model.aux_weights": (0,) * 5}
B = A | {"model.pooling": "max"}
C = B | {"model.correlations": False}
FOUR_LEVELS = {"model.aux_weights": (0,) * 4}

SWEEP = Sweep(
    "IAF-Net, Table 5: ablations",
    "s3dis",
    [
        Row("(a) without IAF", "iaf_net", A, {"miou": 62.6}, small=FOUR_LEVELS),
        Row("(b) also max pooling", "iaf_net", B, {"miou": 60.6}, small=FOUR_LEVELS),
        Row("(c) also without correlations", "iaf_net", C, {"miou": 59.9}, small=FOUR_LEVELS),
        Row("(d) one scale", "iaf_net", {"model.multi_scale": False}, {"miou": 59.2}),
        Row("(e) the full network", "iaf_net", paper={"miou": 64.6}),
    ],
)
