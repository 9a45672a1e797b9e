from iaf_jax.sweeps import Row, Sweep, control

MODEL, NO_ATTENTION = "refl_minkunet34c", {"model.layers": 0}

SWEEP = Sweep(
    "REFL-Net, Table III: the parts of the region module",
    "scannet",
    [
        Row("I: the backbone", "minkunet34c", paper={"miou": 72.22}),
        control(MODEL),
        Row("II: semantic regions", MODEL, NO_ATTENTION | {"model.spatial": False}, {"miou": 72.37}),
        Row("III: spatial regions", MODEL, NO_ATTENTION | {"model.semantic": False}, {"miou": 72.37}),
        Row("IV: both", MODEL, NO_ATTENTION, {"miou": 72.80}),
        Row("V: with attention", MODEL, {"model.positions": False}, {"miou": 73.07}),
        Row("VI: with relative positions", MODEL, paper={"miou": 73.41}),
    ],
)
