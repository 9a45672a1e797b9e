from iaf_jax.report.published import REFL_NET_TABLE_II, published_figures
from iaf_jax.sweeps import Row, Sweep

SWEEP = Sweep(
    "REFL-Net, Table II: the region module on each backbone",
    "s3dis",
    [
        Row(f"{model}, {config}", model, paper=published_figures(config, model), config=config)
        for config, backbone in REFL_NET_TABLE_II
        for model in (backbone, f"refl_{backbone}")
    ],
)
