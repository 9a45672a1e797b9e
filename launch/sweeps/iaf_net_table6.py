from iaf_jax.sweeps import Row, Sweep

BASELINE = {"model.focalisation": False, "model.aux_weights": (0,) * 5}
FOUR_LEVELS = {"model.aux_weights": (0,) * 4}

SWEEP = Sweep(
    "IAF-Net, Table 6: model size",
    "s3dis",
    [
        Row("baseline", "iaf_net", BASELINE, {"parameters": 9_300_000, "miou": 62.6}, small=FOUR_LEVELS),
        Row("IAF-Net", "iaf_net", paper={"parameters": 10_980_000, "miou": 64.6}),
    ],
    columns=("parameters", "miou"),
)
