"""Scores as a table for the terminal."""

from typing import Any


def format_scores(scores: dict[str, Any]) -> str:
    def percent(value: float | None) -> str:
        return "absent" if value is None else f"{value:6.2f}"

    means = {"mIoU": scores["miou"], "mAcc": scores["macc"], "OA": scores["oa"]}
    if "voxel_accuracy" in scores:
        means["voxel accuracy"] = scores["voxel_accuracy"]
    if "backbone" in scores:
        means["backbone's mIoU"] = scores["backbone"]["miou"]
    width = max(map(len, [*scores["iou"], *means]))
    lines = [f"{name:<{width}}  {percent(value)}" for name, value in scores["iou"].items()]
    lines += ["-" * (width + 8), *(f"{name:<{width}}  {percent(value)}" for name, value in means.items())]
    protocol = ", ".join(f"{key} {value}" for key, value in scores["protocol"].items() if key != "name" and value)
    lines.append(f"{scores['points']:,} points in {scores['scenes']} scenes, checkpoint {scores['step']}.")
    lines.append(f"Protocol: {scores['protocol']['name']} ({protocol}).")
    return "\n".join(lines)
