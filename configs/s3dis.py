"""S3DIS, tested on Area 5, with each model's own recipe. The default is IAF-Net as in its paper.

    python -m iaf_jax.main --config=configs/s3dis.py --config.data.root=DIR

The paper reports 64.6 mIoU after 200,000 steps on four GPUs. That run has not been repeated with this code.
"""

from ml_collections import ConfigDict

from iaf_jax.settings.configs import base_config


def get_config(model: str = "iaf_net") -> ConfigDict:
    config = base_config(model)
    config.data.kind = "s3dis"
    config.data.root = "data/s3dis"
    config.data.test_area = 5
    config.eval.checkpoint = "latest"  # Area 5 is the test set, so it must not choose the checkpoint.
    return config
