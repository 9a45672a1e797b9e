"""Scores as a table for the terminal, and as CSV."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from iaf_jax.errors import UserError
from iaf_jax.runtime.atomic import replacing

SUBSET_TITLES = {
    "original": "all points",
    "category_boundary": "category boundary",
    "geometry_boundary": "geometry boundary",
}


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2f}"


def headline_scores(scores: dict[str, Any]) -> dict[str, float | None]:
    headline = {"mIoU": scores["miou"], "mAcc": scores["macc"], "OA": scores["oa"]}
    headline |= {f"mIoU of {name} classes": miou for name, miou in scores.get("miou_of", {}).items()}
    if "voxel_accuracy" in scores:
        headline["voxel accuracy"] = scores["voxel_accuracy"]
    if "backbone" in scores:
        headline["mIoU before the region module"] = scores["backbone"]["miou"]
    if "regions" in scores:
        headline["region entropy"] = scores["regions"]["entropy"]
        headline["region boundary recall"] = scores["regions"]["boundary_recall"]
    return headline


def describe_protocol(scores: dict[str, Any]) -> str:
    details = ", ".join(f"{key} {value}" for key, value in scores["protocol"].items() if key != "name" and value)
    return f"{scores['protocol']['name']} ({details})"


def format_scores(scores: dict[str, Any]) -> str:
    classes = [(name, "absent" if value is None else percent(value)) for name, value in scores["iou"].items()]
    blocks: list[list[tuple[str, ...]]] = [[("class", "IoU"), *classes]]
    if scores["ipbm"]:
        rows = [(SUBSET_TITLES[subset], *map(percent, kinds.values())) for subset, kinds in scores["ipbm"].items()]
        blocks.append([("IPBM", "ISA", "CBA", "CIA"), *rows])
    blocks.append([(name, percent(value)) for name, value in headline_scores(scores).items()])
    width = max(len(row[0]) for block in blocks for row in block)
    tables = [
        "\n".join(f"{name:<{width}}" + "".join(f"{cell:>8}" for cell in cells) for name, *cells in block)
        for block in blocks
    ]
    footer = f"{scores['points']:,} points in {scores['scenes']} scenes."
    footer += f" Checkpoint {scores['step']}." if "step" in scores else ""
    footer += f" Protocol: {describe_protocol(scores)}." if "protocol" in scores else ""
    return "\n\n".join(filter(None, [*tables, footer, describe_left_out(scores)]))


def describe_left_out(scores: dict[str, Any]) -> str:
    if not (counts := scores.get("left_out")):
        return ""
    total, reasons = sum(counts.values()), ", ".join(f"{count:,} with {reason}" for reason, count in counts.items())
    remedy = ' In your own data, naming a code under "classes" in dataset.json scores it.' * any(
        "code" in each for each in counts
    )
    return f"{total:,} points ({total / (total + scores['points']):.0%}) are left out: {reasons}.{remedy}"


def check_csv(path: Path) -> None:
    """Only an earlier table of scores may be replaced."""
    if path.is_file():
        with path.open("rb") as file:
            if (start := file.read(30)) and b"kind,name,points" not in start:
                raise UserError(f"{path} exists and is no table of scores, so it is not overwritten. Choose another.")


def write_scores_csv(path: Path, scores: dict[str, Any]) -> None:
    """One row for each class, then one for each scene."""
    rows: list[Sequence[Any]] = [("kind", "name", "points", "iou", "oa")]
    rows += [
        ("class", name, sum(row), iou, None)
        for (name, iou), row in zip(scores["iou"].items(), scores["confusion"], strict=True)
    ]
    rows += [("scene", scene["name"], scene["points"], scene["miou"], scene["oa"]) for scene in scores["per_scene"]]
    rows.append(("all", "", scores["points"], scores["miou"], scores["oa"]))
    write_csv(path, rows)


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    # The byte order mark makes spreadsheets read UTF-8.
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        csv.writer(file).writerows(map(_as_text, rows))


def _as_text(row: Iterable[Any]) -> list[Any]:
    """A spreadsheet would run a name that starts like a formula."""
    return [
        f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r\n")) else cell
        for cell in row
    ]
