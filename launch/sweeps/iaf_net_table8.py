from iaf_jax.sweeps import Row, Sweep


def finest(count: int, levels: int) -> dict[str, tuple[float, ...]]:
    return {"model.aux_weights": tuple(0.1 * (level < count) for level in range(levels))}


# The small preset has four levels, so its last two rows are the same.
SWEEP = Sweep(
    "IAF-Net, Table 8: the multi-stage loss",
    "s3dis",
    [
        Row(f"losses on {count} levels", "iaf_net", finest(count, 5), {"miou": miou}, small=finest(count, 4))
        for count, miou in enumerate((57.7, 60.8, 61.2, 61.2, 61.9, 64.6))
    ],
)
