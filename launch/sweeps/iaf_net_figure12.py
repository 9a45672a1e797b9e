from dataclasses import replace

from iaf_jax.sweeps import Sweep, grid

# The paper gives a figure only for its best setting.
ROWS = [
    replace(row, paper={"miou": 64.6}) if row.keys["model.tau"] == 4 else row
    for row in grid("iaf_net", {"model.tau": (2, 4, 8, 16)})
]
SWEEP = Sweep("IAF-Net, Figure 12: one point in tau is mined", "s3dis", ROWS)
