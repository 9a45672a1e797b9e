"""Each model name's network, cropping, augmentation, optimiser and test protocol."""

from iaf_jax.errors import UserError
from iaf_jax.settings.networks import IafNetOptions
from iaf_jax.settings.schema import Augment, Crop, Eval, Optimizer, Settings, Train

_PAPERS = [
    # 200 epochs of 1000 steps, with the rate halved every 20.
    Settings(name="iaf_net", model=IafNetOptions(), train=Train(steps=200_000), eval=Eval(protocol="paper")),
]

_SMALL = [
    Settings(
        name="iaf_net_small",
        model=IafNetOptions(
            widths=(24, 48, 96, 128),
            neighbors=((6, 12), (8, 16), (8, 16), (8,)),
            aux_weights=(0.1, 0.1, 0.1, 0.1),
            context_level=3,
            tau=8,
            dropout=0.0,
            spacing=0.1,
        ),
        crop=Crop(points=2048, replace=False, origin="floor", scenes="by_size"),
        augment=Augment(flip=True, scale=0.1, color_jitter=0.2),
        optimizer=Optimizer(rate=8e-3, schedule="cosine", warmup=0.05, weight_decay=0.02),
        train=Train(batch_size=4, minutes=20, checkpoint_every=200, validations=2, label_smoothing=0.1, class_balance=0.5),
    ),
]

PRESETS = {settings.name: settings for settings in _PAPERS + _SMALL}


def preset(name: str) -> Settings:
    if name not in PRESETS:
        raise UserError(f"There is no model `{name}`. Choose from: {', '.join(PRESETS)}.")
    return PRESETS[name]
