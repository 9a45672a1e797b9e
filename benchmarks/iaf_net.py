"""The full IAF-Net per 8192-point column, geometry included, in batches of 2."""

import resource

import numpy as np

from benchmarks.common import load_room, parser, run_peer, show, yardstick
from benchmarks.networks import Bench
from iaf_jax.data.crops import Cropper
from iaf_jax.data.scene import Scan, Scene
from iaf_jax.settings.configs import load_settings

# The authors' PyTorch code cannot be installed as a package. These are its costs on two AVX-512 cores, in G.
_AUTHORS = {"inference": 56, "training": 110}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--batch", type=int, default=2)
    arguments.add_argument("--dtype", default="float32")
    flags = arguments.parse_args()
    room, settings, rng = (
        load_room(flags.scan),
        load_settings("s3dis", {"dtype": flags.dtype}),
        np.random.default_rng(0),
    )
    scene, cropper = Scene.of(Scan(room.xyz, room.channels)), Cropper(settings.crop, ("rgb",))
    centers = rng.choice(scene.points["xyz"], flags.batch)
    cuts = [cropper.cut(scene, cropper.draw(cropper.rows_around(scene, at), rng), at, rng) for at in centers]
    xyz, rgb = np.stack([cut.xyz for cut in cuts]), np.stack([cut.features for cut in cuts])

    peer, unit, bench = run_peer(flags.peers, "iaf_net", xyz=xyz, rgb=rgb), yardstick(), Bench(settings, xyz, rgb)
    show("G", unit)
    for work, measure in (("inference", bench.inference_seconds), ("training", bench.training_seconds)):
        seconds = measure() / flags.batch
        peers = {"authors' code, from G": _AUTHORS[work] * unit, "plain PyTorch": peer.get(work, 0) / flags.batch}
        show(f"IAF-Net {work}", seconds, peers, [f"{seconds / unit:.1f} G"])
    print(
        f"Peak memory at batch {flags.batch}: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB"
    )


if __name__ == "__main__":
    main()
