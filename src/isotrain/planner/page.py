"""A report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from importlib import resources

import numpy as np

from isotrain.layout import Layout
from isotrain.planner.cost import LABELS, Prediction
from isotrain.planner.report import PlanReport
from isotrain.planner.timing import PARTS
from isotrain.units import size_text, time_text

_MOST_HOSTS, _MOST_EVENTS = 64, 6000
_STAGE_COLOURS = 8


def page(report: PlanReport) -> str:
    predictions, limit = report.predictions, report.ranking.limit
    best, (title, *facts) = predictions[0], report.heading
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    fullest = max(p.peak_bytes for p in predictions)
    # A limit that is far away would squeeze the bars into nothing.
    shown_limit = limit if limit <= 2 * fullest else None
    piped = next((p for p in predictions if p.layout.pp > 1), None)
    body = [
        _tag("h1", escape(report.name)),
        _tag("p", escape(title.removeprefix(f"{report.name}: "))),
        _tag("p", escape(facts[0])),
        _tag("p", escape(facts[1]), "note"),
        _tag("pre", escape(report.command)) if report.command else "",
        _tag("p", escape(report.advice), "" if report.ranking.fits else "refusal"),
        _table(report.table()),
        _tag("h2", "Time of a step"),
        _bars([(p.layout, p.time) for p in predictions], PARTS, time_text),
        _tag("h2", "Peak memory of the fullest rank"),
        _bars([(p.layout, p.memory) for p in predictions], best.memory, size_text, shown_limit),
        _tag("h2", f"Ranks over hosts: {_tag('code', escape(str(best.layout)))}"),
        _mesh(best, report.model.hardware.ranks_per_host),
        _timeline(piped) if piped else "",
    ]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>isotrain plan: {escape(report.name)}</title><style>{style}</style></head>\n"
        f"<body><main>{''.join(body)}</main></body></html>\n"
    )


def _tag(name: str, inner: str | Iterable[str], kind: str = "", **attributes: str) -> str:
    """`inner` is markup. Attributes are text."""
    pairs = ({"class": kind} | attributes).items()
    written = "".join(f' {key}="{escape(value)}"' for key, value in pairs if value)
    return f"<{name}{written}>{''.join(inner)}</{name}>"


def _breakable(text: str) -> str:
    return escape(text).replace(",", ",<wbr>")


def _table(rows: list[list[str]]) -> str:
    head = _tag("tr", (_tag("th", escape(cell)) for cell in rows[0]))
    lines = (_tag("tr", (_tag("td", _breakable(cell)) for cell in row)) for row in rows[1:])
    return _tag("div", _tag("table", [_tag("thead", head), _tag("tbody", lines)]), "scroll")


def _legend(entries: Iterable[tuple[str, str]]) -> str:
    items = (_tag("li", _tag("i", "", kind) + escape(label)) for kind, label in entries)
    return _tag("ul", items, "legend")


def _bars(
    rows: Sequence[tuple[Layout, Mapping[str, float]]],
    parts: Iterable[str],
    text: Callable[[float], str],
    limit: int | None = None,
) -> str:
    scale = max(limit or 0, *(sum(values.values()) for _, values in rows))
    used = [part for part in parts if any(values.get(part) for _, values in rows)]
    legend = [(part, LABELS.get(part, part)) for part in used]
    mark, cells = "", []
    if limit:
        legend.append(("limit", f"limit, {text(limit)}"))
        mark = _tag("b", "", "limit", style=f"left:{limit / scale:.3%}")
    for layout, values in rows:
        pieces = (
            _tag(
                "span",
                "",
                part,
                style=f"width:{values[part] / scale:.3%}",
                title=f"{LABELS.get(part, part)}: {text(values[part])}",
            )
            for part in used
            if values.get(part)
        )
        label, total = _tag("code", _breakable(str(layout))), text(sum(values.values()))
        cells += [label, _tag("div", [*pieces, mark], "bar"), _tag("div", total, "total")]
    return _legend(legend) + _tag("div", cells, "bars")


def _mesh(prediction: Prediction, per_host: int) -> str:
    layout = prediction.layout
    sizes = {"pp": layout.pp, "dp": layout.dp or 1, "cp": layout.cp, "tp": layout.tp}
    shown = min(layout.processes, _MOST_HOSTS * per_host)

    def cell(rank: int) -> str:
        place = dict(zip(sizes, map(int, np.unravel_index(rank, [*sizes.values()])), strict=True))
        where = "".join(f", {axis} {place[axis]}" for axis, size in sizes.items() if size > 1)
        kind = f"stage{place['pp'] % _STAGE_COLOURS}" + " odd" * (place["dp"] % 2)
        return _tag("span", str(place["dp"]), kind, title=f"rank {rank}{where}")

    def host(first: int) -> str:
        cells = _tag("div", map(cell, range(first, min(first + per_host, shown))))
        return _tag("div", [_tag("small", f"host {first // per_host}"), cells], "host")

    words = "Each square is a rank. Those with the same number work on the same rows."
    if shown < layout.processes:
        words += f" The first {_MOST_HOSTS} hosts are shown."
    stages = (
        (f"stage{first}", "stage " + ", ".join(map(str, range(first, layout.pp, _STAGE_COLOURS))))
        for first in range(min(layout.pp, _STAGE_COLOURS))
    )
    legend = _legend(stages) if layout.pp > 1 else ""
    return _tag("p", words) + legend + _tag("div", map(host, range(0, shown, per_host)), "hosts")


def _timeline(prediction: Prediction) -> str:
    timeline, cells = prediction.timeline, []
    count = _MOST_EVENTS // len(timeline)
    end = max(events[:count][-1].end for events in timeline)
    for rank, events in enumerate(timeline):
        spans = (
            _tag(
                "span",
                str(event.micro_batch) if event.end - event.start > end / 60 else "",
                f"{event.kind}-pass" + " odd" * (event.stage >= len(timeline)),
                style=f"left:{event.start / end:.3%};width:{(event.end - event.start) / end:.3%}",
                title=f"{event.kind}, micro-batch {event.micro_batch}, stage {event.stage}",
            )
            for event in events[:count]
        )
        cells += [_tag("small", f"stage {rank}"), _tag("div", spans, "lane")]
    names = {"forward": "forward", "backward": "backward", "weights": "weights' gradients"}
    kinds = {event.kind for event in timeline[0]}
    words = f"The first {time_text(end)} of a step. Gaps are the bubble."
    if any(event.stage >= len(timeline) for event in timeline[0]):
        words += " Paler passes are a rank's second run of blocks."
    return "".join(
        [
            _tag("h2", f"Pipeline: {_tag('code', escape(str(prediction.layout)))}"),
            _tag("p", words),
            _legend((f"{kind}-pass", name) for kind, name in names.items() if kind in kinds),
            _tag("div", cells, "timeline"),
        ]
    )
