from iaf_jax.sweeps import Row, Sweep, control

MODEL, PUBLISHED = "refl_minkunet34c", ("miou", "time.attention_ms")
# The times are a V100's. We read them as milliseconds, although they are headed "s".
PAPER = {1: (72.95, 1.7), 2: (73.28, 3.7), 3: (73.41, 5.0), 4: (73.07, 6.7), 5: (73.00, 8.5)}
ROWS = [
    Row(f"model.layers={layers}", MODEL, {"model.layers": layers}, dict(zip(PUBLISHED, figures, strict=True)))
    for layers, figures in PAPER.items()
]
SWEEP = Sweep(
    "REFL-Net, Table VI: the number of attention layers",
    "scannet",
    [control(MODEL), *ROWS],
    columns=(*PUBLISHED, "parameters"),
)
