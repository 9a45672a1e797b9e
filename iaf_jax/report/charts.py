"""The report's Plotly charts, as plain dictionaries, and the scenes that its 3D view draws."""

import base64
import html
from typing import Any

import numpy as np
from matplotlib.colors import to_hex

from iaf_jax.report.inspection import Inspection
from iaf_jax.report.views import View, cutaway

_RUN_COLORS = ("#4c78a8", "#f58518")


def plain(text: str) -> str:
    """Plotly reads tags in every label."""
    return html.escape(text, quote=False)


def _chart(title: str, traces: list[dict[str, Any]], x: str, y: str, **layout: Any) -> dict[str, Any]:
    axes = {
        f"{axis}axis": {"title": {"text": name}, "automargin": True} | layout.pop(f"{axis}axis", {})
        for axis, name in zip("xy", (x, y), strict=True)
    }
    frame = {
        "title": {"text": title, "font": {"size": 15}},
        "height": 340,
        "margin": {"t": 50, "r": 20, "l": 50},
        "legend": {"orientation": "h", "y": -0.3},
    }
    return {"data": traces, "layout": frame | axes | layout}


def curve_chart(title: str, key: str, rows_by_run: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    traces = []
    for (name, rows), color in zip(rows_by_run.items(), _RUN_COLORS, strict=False):
        sampled = [row for row in rows if row.get("protocol", {}).get("name") == "sample"]
        whole = [row for row in rows if row.get("protocol", {}).get("name") != "sample"]
        for label, part, marker in ((f"{name}, a sample", sampled, {}), (name, whole, {"size": 11} if sampled else {})):
            points = {"x": [row["step"] for row in part], "y": [row[key] for row in part], "marker": marker}
            mode = "lines" if len(part) > 12 else "lines+markers"
            traces += [{"name": plain(label), "mode": mode, "line": {"color": color}, **points}] * bool(part)
    return _chart(title, traces, "step", "")


def error_curve_chart(scores_by_run: dict[str, dict[str, Any]]) -> dict[str, Any]:
    traces, zeta = [], list[float]()
    for (name, scores), color in zip(scores_by_run.items(), _RUN_COLORS, strict=False):
        if scores["ipbm"]:
            curve, zeta = scores["ipbm_details"]["curve"], scores["ipbm_details"]["settings"]["zeta"]
            shares = ((np.arange(len(curve)) + 0.5) / len(curve)).tolist()
            traces.append({"name": plain(name), "x": shares, "y": curve, "mode": "lines", "line": {"color": color}})
    lines = [
        {"type": "line", "x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper", "line": {"dash": "dash", "color": "grey"}}
        for x in zeta
    ]
    return _chart(
        "Errors, from scattered to whole patches",
        traces,
        "share of its neighbours that are wrong too",
        "misclassified points",
        shapes=lines,
    )


def confusion_chart(run: str, scores: dict[str, Any]) -> dict[str, Any]:
    matrix, names = np.array(scores["confusion"]), [plain(name) for name in scores["iou"]]
    shares = np.round(100 * matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1), 1)
    text = [[f"{share:.0f}" if share >= 1 else "" for share in row] for row in shares]
    trace = {"type": "heatmap", "z": shares.tolist(), "x": names, "y": names, "text": text, "texttemplate": "%{text}"}
    trace |= {"colorscale": [[0, "#ffffff"], [1, "#08519c"]], "zmin": 0, "zmax": 100}  # type: ignore[dict-item]
    x, y = {"type": "category"}, {"type": "category", "autorange": "reversed"}
    title = f"{plain(run)}: % of each true class"
    return _chart(title, [trace], "predicted", "true", height=max(380, 160 + 26 * len(names)), xaxis=x, yaxis=y)


def scene_data(inspection: Inspection) -> dict[str, Any]:
    """Arrays travel as base64, at a few bytes a point."""
    low = inspection.xyz.min(axis=0)
    step = max(np.ptp(inspection.xyz, axis=0).max(), 1e-9) / 65535
    hiding, kinds = cutaway(inspection.xyz)[1], next(x.values for x in inspection.views if "Error kind" in x.title)
    wrong = (kinds > 0) & (kinds <= 3)
    return {
        "hidden_errors": int(100 * (wrong & hiding).sum() / max(wrong.sum(), 1) + 0.5) if hiding.any() else None,
        "name": inspection.name,
        "step": step,
        "xyz": _packed(np.rint((inspection.xyz - low) / step), "<u2"),
        "hiding": _packed(hiding, "u1"),
        "views": [_view_data(view) for view in inspection.views],
    }


def _view_data(view: View) -> dict[str, Any]:
    if view.palette is not None:
        legend = [
            {"name": plain(name), "color": to_hex(tuple(color))}
            for name, color in zip(view.legend, view.palette, strict=True)
        ]
        return {"title": view.title, "kind": "categories", "values": _packed(view.values, "<u2"), "legend": legend}
    values = np.rint(255 * view.values) if view.is_quantity else view.values
    return {"title": view.title, "kind": "quantity" if view.is_quantity else "colors", "values": _packed(values, "u1")}


def _packed(values: np.ndarray, dtype: str) -> str:
    return base64.b64encode(values.astype(dtype).tobytes()).decode()
