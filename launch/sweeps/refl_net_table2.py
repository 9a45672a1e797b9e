from iaf_jax.report.published import REFL_NET_TABLE_II, published_figures
from iaf_jax.sweeps import Row, Sweep, control


def published(model: str, config: str) -> Row:
    return Row(f"{model}, {config}", model, paper=published_figures(config, model), config=config)


SWEEP = Sweep(
    "REFL-Net, Table II: the region module on each backbone",
    "s3dis",
    [
        row
        for config, backbone in REFL_NET_TABLE_II
        for row in (
            published(backbone, config),
            control(f"refl_{backbone}", f"control on {backbone}, {config}", config),
            published(f"refl_{backbone}", config),
        )
    ],
)
