from iaf_jax.sweeps import Row, Sweep

PAPER = {
    "(a) points": ((1, 0, 0), 61.7),
    "(b) predictions": ((0, 1, 0), 62.1),
    "(c) features": ((0, 0, 1), 64.6),
    "(d) points and predictions": ((1 / 2, 1 / 2, 0), 62.5),
    "(e) all three": ((1 / 3, 1 / 3, 1 / 3), 63.7),
}
SWEEP = Sweep(
    "IAF-Net, Table 7: which local differences choose the hard points",
    "s3dis",
    [Row(name, "iaf_net", {"model.mu": mu}, {"miou": miou}) for name, (mu, miou) in PAPER.items()],
)
