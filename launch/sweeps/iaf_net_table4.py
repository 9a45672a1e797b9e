from iaf_jax.sweeps import Row, Sweep

SWEEP = Sweep(
    "IAF-Net, Table 4: ScanNet, semantic voxel labelling",
    "scannet",
    [Row("IAF-Net", "iaf_net", paper={"voxel_accuracy": 85.8}, small={"eval.accuracy_voxel": 0.0484})],
    columns=("voxel_accuracy",),
)
