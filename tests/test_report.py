import json
import re
import shutil
from io import BytesIO
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.image import imread

from iaf_jax.inputs.crops import Crop
from iaf_jax.main import main
from iaf_jax.metrics.confusion import summarise_confusion
from iaf_jax.metrics.ipbm import ipbm_in_detail
from iaf_jax.report import summary
from iaf_jax.report.embedding import FeatureSampler
from iaf_jax.report.published import published_scores
from iaf_jax.report.views import boundary_views
from iaf_jax.settings.configs import load_settings
from iaf_jax.settings.schema import Ipbm
from tests.helpers import train_arguments
from tests.test_s3dis import pointnet

HOSTILE = "</script><img src=x onerror=alert(1)>$\\frac$"


@pytest.fixture(scope="module")
def report(trained_run, rooms, tmp_path_factory):
    """Compares two copies of a run, in which a class and a scan have names that look like code."""
    root = tmp_path_factory.mktemp("report")
    for name in ("one", "two"):
        manifest = shutil.copytree(trained_run, root / name) / "run.json"
        manifest.write_text(manifest.read_text().replace('"floor"', json.dumps(HOSTILE)))
    (root / "scans").mkdir()
    shutil.copy(rooms / "val/room_0.ply", root / "scans/=<b>room.ply")
    shutil.copy(rooms / "val/room_1.ply", root / "scans")
    assert main(["report", f"--workdir={root / 'one'}", f"--compare={root / 'two'}", f"--data={root / 'scans'}"]) == 0
    return root / "one"


def test_the_pictures_and_the_csv(report):
    pictures = {path.name: imread(path) for path in (report / "report").glob("*.png")}
    assert {re.sub(r"-\d", "", name) for name in pictures} == {
        "boundaries-_b_room.png",
        "boundaries-room_1.png",
        "error-curve.png",
        "features.png",
        "features-compared.png",
        "mined-points.png",
        "scene-_b_room.png",
        "scene-room_1.png",
    }
    assert (np.abs(pictures["mined-points.png"][..., :3] - [0.85, 0.1, 0.1]).max(axis=-1) < 0.02).sum() > 100
    assert "scene,'=<b>room.ply" in (report / "report/scores.csv").read_text("utf-8-sig")


def test_the_boundary_panels_show_each_subset_in_its_classes():
    x = np.arange(100.0)
    truth, rgb = (x >= 40).astype(int), np.zeros((100, 3), np.uint8)
    rgb[80] = 255  # It differs from its neighbours far more than their distances do.
    settings = Ipbm(k=5, epsilon=0.05, color_weight=50)
    found = ipbm_in_detail(np.c_[x, 0 * x, 0 * x], truth, truth, rgb, settings)[2]
    views = {view.title: view.values for view in boundary_views(found, rgb, truth, ("a", "b"))}
    assert views["Category boundary: 4% of the points"].tolist() == [2] * 38 + [0, 0, 1, 1] + [2] * 58
    assert views["Geometry boundary: 5% of the points"].tolist() == [2] * 78 + [1] * 5 + [2] * 17
    assert views["Share of neighbours of another class"][37:43].tolist() == [0, 0.2, 0.4, 0.4, 0.2, 0]


def test_the_embedding_has_100_different_points_of_each_class_from_all_the_scenes():
    sampler, targets = FeatureSampler(4), np.repeat([0, 1, 2, -1, 4], [3000, 80, 7, 50, 50])  # 4 is a group of classes.
    rows = np.arange(len(targets))
    for scene in (0, 1):
        sampler.begin(f"scene {scene}", targets)
        for distance in (2.0, 1.0, 3.0):  # Each point is seen thrice.
            crop = Crop(np.zeros((len(rows), 3)), rows[:, None], rows, np.full(len(rows), distance), rows, rows)
            sampler(crop, {"features": np.c_[rows, 0 * rows + scene, crop.distance]}, None)
    truth, (row, scene, distance) = sampler.sample.truth, sampler.sample.features.T
    assert np.bincount(truth).tolist() == [100, 100, 14] and len({*zip(row, scene, strict=True)}) == 214
    assert (targets[row.astype(int)] == truth).all() and (sampler.sample.inputs[:, 3] == row).all()
    assert set(distance) == {1} and 0.3 < scene[truth == 0].mean() < 0.7 and 1200 < row[truth == 0].mean() < 1800
    walls, rare = (SimpleNamespace(counts=np.array(counts)) for counts in ([9000, 500, 0, 0, 9], [0, 0, 0, 3, 0]))
    assert sampler.richest_in_a_short_class([walls, rare]) is rare and not sampler.richest_in_a_short_class([walls])


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    flags = ["--enable-unsafe-swiftshader", "--use-angle=swiftshader", "--disable-quic"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=flags) as browser:
        yield browser


@pytest.fixture
def page(browser, report, request):
    """Whatever a test does, the page may raise no error and make no request."""
    size = {"width": getattr(request, "param", 1280), "height": 800}
    with browser.new_context(offline=True, viewport=size) as context:
        page, trouble = context.new_page(), []
        page.set_default_timeout(120_000)
        for event in ("pageerror", "dialog", "requestfailed"):
            page.on(event, lambda problem: trouble.append(problem))
        page.goto((report / "report.html").as_uri())
        yield page
        assert not trouble


def test_the_page_draws_each_view_offline_and_names_stay_text(page):
    def show(view):
        page.select_option("#view", view)
        pixels = imread(BytesIO(page.locator("#cloud").screenshot(timeout=120_000)))[:, :900, :3]
        mined_red = (np.abs(pixels - [0.85, 0.1, 0.1]).max(axis=-1) < 0.02).sum()
        return page.locator("#cloud .legendtext").all_text_contents(), mined_red

    def points_drawn():
        return page.evaluate("document.getElementById('cloud').data.reduce((n, trace) => n + trace.x.length, 0)")

    legend, red = show("Truth")
    assert HOSTILE in legend and "wall" in legend and "ceiling" not in legend and red < 20
    legend, red = show("Mined points (two)")
    assert legend == ["other", "mined"] and red > 500
    assert "correct" in show("Error kind (one)")[0]
    cut_away = points_drawn()
    page.uncheck("#cutaway")
    assert points_drawn() > 1.3 * cut_away and "ceiling" in show("Truth")[0]
    assert HOSTILE in page.inner_text("#classes") and "+0.00" in page.inner_text("#headline")
    assert "=<b>room.ply" in page.inner_text("#scenes") and page.locator("img, #scenes b").count() == 0
    assert page.locator("#curves .scatterlayer .trace").count() == 8


@pytest.mark.parametrize("page", [1280, 400], indirect=True)
def test_the_page_can_be_read_and_handled_at_any_width(page):
    def eye():
        return np.array(page.evaluate("Object.values(cloud._fullLayout.scene._scene.getCamera().eye)"))

    def hidden():
        return page.evaluate("cloud.data.filter((trace) => trace.visible !== true).map((trace) => trace.name)")

    opening = page.locator("#summary p", has_text="of every 100 points")
    assert opening.bounding_box()["y"] < 400 and "weakest" in page.inner_text("#summary")
    assert "(weak)" in page.inner_text("#classes tbody tr >> nth=0") and "intersection over union" in page.inner_text(
        "body"
    )
    assert "% of this scene's errors" in page.inner_text("#hidden")

    page.hover("#cloud")
    assert page.locator(".modebar-btn").count() == 0
    start, top = eye(), page.evaluate("scrollY")
    page.mouse.wheel(0, 120)
    page.wait_for_function(f"() => scrollY > {top}")
    assert eye() == pytest.approx(start)
    for key in ("ArrowLeft", "+"):
        page.press("#cloud", key)
    moved = eye()
    assert np.linalg.norm(moved) == pytest.approx(0.8 * np.linalg.norm(start)) and abs(moved[0] - 0.8 * start[0]) > 0.1

    page.select_option("#view", "Truth")
    page.locator("#cloud .traces", has_text="wall").locator(".legendtoggle").click()
    page.wait_for_function("() => cloud.data.some((trace) => trace.visible !== true)")
    for view, names in (("Prediction (one)", ["wall"]), ("Colour", [])):
        page.select_option("#view", view)
        assert hidden() == names and eye() == pytest.approx(moved, abs=1e-3)

    page.select_option("#scene", index=1)
    page.goto("about:blank")
    page.go_back()
    drawn = "cloud.data.reduce((n, trace) => n + trace.x.length, 0)"
    points = page.evaluate(drawn)
    page.dispatch_event("#scene", "change")
    assert page.evaluate(drawn) == points

    page.set_viewport_size({"width": page.viewport_size["width"] * 3 // 4 + 60, "height": 800})
    fits = "[...document.querySelectorAll('.js-plotly-plot')].every((x) => x._fullLayout.width <= x.offsetWidth + 1)"
    page.wait_for_function(f"() => {fits} && document.documentElement.scrollWidth <= innerWidth")


def test_the_opening_names_the_weakest_classes_and_what_would_help():
    scores = summarise_confusion(np.array([[900, 50, 0], [60, 40, 0], [9, 0, 1]]), ["wall", "door", "sign"])
    weak = summary.weaknesses(scores, {"door": 0.2, "sign": 0.001}, [{"iou": {"door": 30.0, "sign": 12.0}}])
    assert [(each.name, each.confusion) for each in weak] == [
        ("sign", "90% of it is taken for wall"),
        ("door", "60% of it is taken for wall"),
    ]
    quality, advice = summary.verdict(scores, weak)
    assert (
        "89 of every 100" in quality
        and advice == "More labels should help with sign. Longer training should help with door."
    )
    assert summary.weaknesses(scores, {}, [{"iou": {"door": 90.0}}])[1].needs_labels


def test_a_run_without_its_data_still_has_a_report(trained_run, rooms, tmp_path, cli):
    config = shutil.copytree(trained_run, tmp_path / "moved") / "config.json"
    config.write_text(config.read_text().replace(str(rooms), str(tmp_path / "gone")))
    assert cli("report", f"--workdir={config.parent}")[0] == 0
    miou = json.loads((trained_run / "results.json").read_text())["miou"]
    assert all(text in (config.parent / "report.html").read_text() for text in ("Pass --data", f"<td>{miou:.2f}</td>"))


def test_the_papers_figures_appear_only_beside_their_own_protocol():
    def shown(spec, changes=None, protocol="paper", notes=()):
        figures = published_scores(load_settings(spec, changes), {"protocol": {"name": protocol}, "notes": notes})
        return figures and figures["headline"]["mIoU"]

    assert (shown("s3dis"), shown("scannet:refl_minkunet34c")) == (64.6, 73.4)
    assert not any([shown("custom:iaf_net"), shown("s3dis:iaf_net_small"), shown("s3dis", protocol="coverage")])
    assert not any([shown("s3dis", {"eval.stride": 0.5}), shown("s3dis", {"data.test_area": 1})])
    assert not shown("s3dis", notes=["This is not the complete S3DIS"])


@pytest.mark.slow
def test_cross_validation_pools_its_folds(tmp_path, cli):
    for area in (1, 2, 5):
        pointnet(tmp_path / "s3dis", f"Area_{area}")
    arguments = train_arguments(tmp_path / "s3dis", tmp_path / "runs", "s3dis:iaf_net_small", **{"train.steps": 2})
    pooled = json.loads(cli("crossval", *arguments, "--json")[1])
    folds = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("runs/Area_*/results.json"))]
    assert [scene["name"] for scene in pooled["per_scene"]] == [f"Area_{area}_office_1" for area in (1, 2, 5)]
    assert pooled["confusion"] == np.sum([fold["confusion"] for fold in folds], axis=0).tolist()
    assert pooled["points"] == 390 and sum(pooled["ipbm"]["original"].values()) == pytest.approx(100 - pooled["oa"])
