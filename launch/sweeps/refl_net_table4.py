from iaf_jax.sweeps import Row, Sweep

# The table's other row takes its regions from SPNet, a network of its own. `model.given` reads such regions.
PAPER = {"regions.count": 278, "regions.entropy": 0.112, "regions.boundary_recall": 68.80, "miou": 73.41}
SWEEP = Sweep(
    "REFL-Net, Table IV: the quality of the regions",
    "scannet",
    [Row("semantic-spatial regions", "refl_minkunet34c", paper=PAPER)],
    columns=tuple(PAPER),
)
