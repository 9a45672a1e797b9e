from iaf_jax.sweeps import Row, Sweep, control

SWEEP = Sweep(
    "REFL-Net, Table VI: the number of attention layers",
    "scannet",
    [
        control("refl_minkunet34c"),
        *(
            Row(f"model.layers={layers}", "refl_minkunet34c", {"model.layers": layers}, {"miou": miou})
            for layers, miou in enumerate((72.95, 73.28, 73.41, 73.07, 73.00), 1)
        ),
    ],
    columns=("miou", "parameters"),
)
