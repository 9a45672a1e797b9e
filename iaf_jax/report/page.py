"""`report`: one HTML file that opens offline, with PNGs and a CSV beside it."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from iaf_jax.data.dataset import Dataset
from iaf_jax.errors import UserError
from iaf_jax.inference.evaluation import open_scenes, score_scenes
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.report import charts, pictures, summary, text
from iaf_jax.report.embedding import Sample
from iaf_jax.report.inspection import Inspection, inspect_scenes
from iaf_jax.report.published import published_scores
from iaf_jax.runtime.atomic import replacing
from iaf_jax.storage.logs import read_rows
from iaf_jax.storage.run_folder import RunFolder
from iaf_jax.storage.weights import find_run, is_shipped

log = logging.getLogger(__name__)


@dataclass
class _Run:
    name: str
    folder: RunFolder
    segmenter: Segmenter
    scores: dict[str, Any]


def write_report(workdir: Path, compare: Path | None = None, data: Path | None = None, scenes: int = 6) -> Path:
    """Shows the run's `scenes` worst scenes in 3D. Without its data, the rest of a finished run's report remains."""
    folders = [find_run(path) for path in (workdir, compare) if path]
    if is_shipped(folders[0]):
        raise UserError(
            f"A report is about a run of yours. To score `{workdir}`, use: eval --model={workdir} --data=DIR"
        )
    segmenters = [Segmenter.load(folder.path) for folder in folders]
    if segmenters[0].classes.codes != segmenters[-1].classes.codes:
        raise UserError(f"{workdir} and {compare} have different classes, so they cannot be compared.")
    dataset, notes = None, []
    if data or Path(segmenters[0].model.settings.data.root).exists() or not all(f.final_scores() for f in folders):
        dataset = open_scenes(segmenters[0], data)
    else:
        notes.append("The run's data was not found, so no scene is shown. Pass --data.")
        log.warning(notes[0])
    names = (
        [f.path.name for f in folders]
        if len({f.path.name for f in folders}) == len(folders)
        else ["first run", "second run"]
    )
    runs = [_Run(*run, _scores(*run[1:], dataset, bool(data))) for run in zip(names, folders, segmenters, strict=True)]

    ranked = sorted(
        (scene for scene in runs[0].scores["per_scene"] if scene["points"]), key=lambda scene: scene["miou"]
    )
    stored = {scene.name: scene for scene in dataset.validation} if dataset else {}
    worst = [stored[scene["name"]] for scene in ranked[:scenes] if scene["name"] in stored]
    inspected, samples = zip(
        *(inspect_scenes(run.segmenter, worst, dataset) if dataset and worst else ([], None) for run in runs),
        strict=True,
    )
    merged = [_side_by_side(dict(zip(names, each, strict=True))) for each in zip(*inspected, strict=True)]
    _write_files(runs[0], merged, dict(zip(names, samples, strict=True)))
    path = folders[0].path / "report.html"
    with replacing(path) as temporary:
        temporary.write_text(_render(runs, ranked, merged, notes), encoding="utf-8", errors="replace")
    log.info("Wrote %s, with pictures and a CSV in %s.", path, folders[0].report_files)
    return path


def _scores(folder: RunFolder, segmenter: Segmenter, dataset: Dataset | None, other_data: bool) -> dict[str, Any]:
    """The run's stored results, if they are of these scenes."""
    if not other_data and (stored := folder.final_scores()):
        scenes = [scene["name"] for scene in stored["per_scene"]]
        if dataset is None or scenes == [scene.name for scene in dataset.validation]:
            return stored
    assert dataset is not None
    return score_scenes(segmenter, dataset, "coverage") | {
        "model": segmenter.model.settings.name,
        "step": segmenter.step,
    }


def _side_by_side(by_run: dict[str, Inspection]) -> Inspection:
    first, *others = by_run.values()
    if not others:
        return first
    shared = [view for view in first.views if view.title in ("Colour", "Truth")]
    own = [
        view._replace(title=f"{view.title} ({name})")
        for name, each in by_run.items()
        for view in each.views[len(shared) :]
    ]
    return first._replace(views=shared + own)


def _write_files(run: _Run, merged: list[Inspection], samples: dict[str, Sample | None]) -> None:
    folder = run.folder.report_files
    for outdated in (*folder.glob("scene-*.png"), *folder.glob("boundaries-*.png")):
        outdated.unlink()
    text.write_scores_csv(folder / "scores.csv", run.scores)
    for rank, scene in enumerate(merged, 1):
        name = re.sub(r"[^\w-]+", "_", Path(scene.name).stem)[:80]
        pictures.save_views(folder / f"scene-{rank}-{name}.png", scene.xyz, scene.views)
        if scene.boundaries and run.scores["ipbm"]:
            pictures.save_views(folder / f"boundaries-{rank}-{name}.png", *scene.boundaries)
    if run.scores["ipbm"]:
        details = run.scores["ipbm_details"]
        pictures.save_error_curve(folder / "error-curve.png", details["curve"], details["settings"]["zeta"])
    if snapshots := {int(file.stem): file for file in run.folder.mined.glob("[0-9]*.npz")}:
        pictures.save_mined_points(folder / "mined-points.png", snapshots)
    for number, (name, sample) in enumerate(samples.items()):
        if sample and len(sample.truth) >= 10:
            features = {"Inputs": sample.inputs, f"Last layer ({name})": sample.features}
            path = folder / ("features-compared.png" if number else "features.png")
            pictures.save_embedding(path, features, sample.truth, run.segmenter.classes.names)


def _render(runs: list[_Run], ranked: list[dict[str, Any]], scenes: list[Inspection], notes: list[str]) -> str:
    logs = {
        kind: {run.name: read_rows(getattr(run.folder, f"{kind}_file")) for run in runs}
        for kind in ("metrics", "validation")
    }
    curves = [("Training loss", "loss", "metrics"), ("Training accuracy, %", "accuracy", "metrics")]
    curves += [("Validation mIoU, %", "miou", "validation"), ("Learning rate", "learning_rate", "metrics")]
    data = {
        "charts": {
            "curves": [charts.curve_chart(title, key, logs[kind]) for title, key, kind in curves],
            "confusion": [charts.confusion_chart(run.name, run.scores) for run in runs],
            "error-curve": [charts.error_curve_chart({run.name: run.scores for run in runs})]
            * any(run.scores["ipbm"] for run in runs),
        },
        "scenes": [charts.scene_data(scene) for scene in scenes],
    }
    columns = [{"source": run.name, "headline": text.headline_scores(run.scores)} | run.scores for run in runs]
    paper = published_scores(runs[0].segmenter.model.settings, runs[0].scores)
    first, experience = runs[0], runs[0].segmenter.model.manifest.experience
    shares = dict(zip(first.segmenter.classes.names, experience.shares, strict=True)) if experience else {}
    weak = summary.weaknesses(first.scores, shares, logs["metrics"][first.name])
    sizes = dict(zip(first.scores["iou"], map(sum, first.scores["confusion"]), strict=True))
    templates = jinja2.Environment(loader=jinja2.PackageLoader("iaf_jax.report"), autoescape=True)
    templates.filters |= {"percent": text.percent, "protocol": text.describe_protocol}
    return templates.get_template("report.html").render(
        runs=columns,
        columns=columns + ([paper] if paper else []),
        by_scene=[{scene["name"]: scene for scene in run.scores["per_scene"]} for run in runs],
        verdict=summary.verdict(first.scores, weak),
        weak={each.name: each for each in weak},
        sizes=dict(sorted(sizes.items(), key=lambda item: (not item[1], first.scores["iou"][item[0]] or 0))),
        left_out=text.describe_left_out(first.scores),
        worst=ranked[:20],
        subsets=text.SUBSET_TITLES,
        notes=list(dict.fromkeys(notes + [note for run in runs for note in run.scores["notes"]])),
        data=data,
        plotly=get_plotlyjs(),
    )
