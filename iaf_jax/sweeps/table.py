"""A sweep's results as mean and spread over seeds, beside the paper's figures."""

import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from iaf_jax.report.text import write_csv
from iaf_jax.runtime.atomic import replacing
from iaf_jax.settings.schema import flatten_keys
from iaf_jax.sweeps.definition import Sweep

_TITLES = {"miou": "mIoU", "macc": "mAcc", "oa": "OA", "steps_trained": "steps"}
_TITLES |= {f"ipbm.original.{kind}": kind.upper() for kind in ("isa", "cba", "cia")}
_TITLES |= {"time.network_ms": "ms", "time.attention_ms": "attention, ms", "backbone.time.network_ms": "backbone, ms"}


def summarise(sweep: Sweep, results: Mapping[str, Sequence[dict[str, Any] | None]]) -> list[dict[str, Any]]:
    """`results` has, by row name, each seed's results or None. The spread is the sample standard deviation."""
    lines = []
    for row in sweep.rows:
        finished, cells = [flatten_keys(result) for result in results[row.name] if result], {}
        for column in sweep.columns:
            values = [value for result in finished if isinstance(value := result.get(column), int | float)]
            mean, spread = (
                statistics.fmean(values) if values else None,
                statistics.stdev(values) if values[1:] else None,
            )
            cells[column] = {"mean": mean, "spread": spread, "values": values, "paper": row.paper.get(column)}
        lines.append({"name": row.name, "finished": len(finished), "trials": len(results[row.name]), "columns": cells})
    return lines


def as_markdown(title: str, lines: Sequence[dict[str, Any]], remark: str = "") -> str:
    columns = list(lines[0]["columns"])
    published = {name for name in columns if any(line["columns"][name]["paper"] is not None for line in lines)}
    table = [[""], *([_as_text(line["name"])] for line in lines)]
    for name in columns:
        table[0] += [_as_text(_TITLES.get(name, name)), *["Paper"] * (name in published)]
        for cells, line in zip(table[1:], lines, strict=True):
            mean, spread, _, paper = line["columns"][name].values()
            cells.append("" if mean is None else _figure(mean) + (f" ± {_figure(spread, mean)}" if spread else ""))
            cells += ["" if paper is None else f"{paper:,.10g}"] * (name in published)
    for cells, seeds in zip(table, ["Seeds", *(f"{x['finished']} of {x['trials']}" for x in lines)], strict=True):
        cells.append(seeds)
    rows = [f"| {' | '.join(cells)} |" for cells in table]
    rows.insert(1, "|---" * len(table[0]) + "|")
    return "\n\n".join(filter(None, [f"**{_as_text(title)}**", "\n".join(rows), _as_text(remark)]))


def write_tables(folder: Path, markdown: str, lines: Sequence[dict[str, Any]]) -> None:
    with replacing(folder / "table.md") as temporary:
        temporary.write_text(markdown + "\n", encoding="utf-8")
    fields = [(name, part) for name in lines[0]["columns"] for part in ("mean", "spread", "paper")]
    rows = [
        [x["name"], x["finished"], x["trials"], *(x["columns"][name][part] for name, part in fields)] for x in lines
    ]
    write_csv(folder / "table.csv", [["row", "finished", "trials", *map("_".join, fields)], *rows])


def _figure(value: float, like: float | None = None) -> str:
    size = abs(value if like is None else like)
    return f"{value:,.{0 if size >= 1000 else 1 if size >= 10 else 2}f}"


def _as_text(text: str) -> str:
    return re.sub(r"[\\|*<>`\[\]&]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))
