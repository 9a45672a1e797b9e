"""The accuracy and cost of a trained run's paper's test protocol, against the coverage that `predict` uses."""

import argparse
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.table import duration
from iaf_jax.inference.evaluation import open_scenes, score_scenes
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.runtime.huge_pages import restart_with_huge_pages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--votes", type=int, nargs="+", default=[1, 2, 4, 8], help="values of `eval.votes`")
    flags = parser.parse_args()
    dataset = open_scenes(Segmenter.load(flags.workdir))
    print("| Protocol | Crops | Time | mIoU | OA |\n" + "|---" * 5 + "|")
    for votes in (*flags.votes, None):
        name = "coverage" if votes else "paper"
        segmenter = Segmenter.load(flags.workdir, overrides={"eval.votes": votes or 1})
        score_scenes(
            segmenter, replace(dataset, validation=dataset.validation[:1]), "coverage", quick=True
        )  # Compiles.
        crops = sum(len(list(segmenter.model.protocol(name).plan(scene.open()))) for scene in dataset.validation)
        start, scores = time.perf_counter(), score_scenes(segmenter, dataset, name, quick=True)
        label, seconds = f"Coverage, {votes} votes" if votes else "The paper's", time.perf_counter() - start
        print(f"| {label} | {crops} | {duration(seconds)} | {scores['miou']:.2f} | {scores['oa']:.2f} |", flush=True)


if __name__ == "__main__":
    restart_with_huge_pages()
    main()
