from iaf_jax.sweeps import Row, Sweep, control

PAPER = {100: 72.78, 200: 73.41, 300: 72.89, 400: 72.82}
SWEEP = Sweep(
    "REFL-Net, Table V: the size of a region",
    "scannet",
    [
        Row("no regions", "minkunet34c", paper={"miou": 72.22}),
        control("refl_minkunet34c"),
        *(Row(f"{size} points", "refl_minkunet34c", {"model.size": size}, {"miou": PAPER[size]}) for size in PAPER),
    ],
)
