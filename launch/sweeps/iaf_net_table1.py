from iaf_jax.report.published import published_figures
from iaf_jax.sweeps import Row, Sweep

PAPER = {key: figure for key, figure in published_figures("s3dis", "iaf_net").items() if not key.startswith("ipbm.")}
SWEEP = Sweep("IAF-Net, Table 1: S3DIS Area 5", "s3dis", [Row("IAF-Net", "iaf_net", paper=PAPER)], columns=tuple(PAPER))
