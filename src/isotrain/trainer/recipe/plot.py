"""A run's losses as an SVG, which needs no plotting library."""

import contextlib
import json
import math
import re
from pathlib import Path
from xml.sax.saxutils import escape

_SERIES = {"train/loss": ("training", "#2563eb"), "eval/loss": ("held out", "#d9480f")}
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 690, 48, 350
_MOST_POINTS = 2000


def plot_losses(metrics: Path, target: Path, title: str) -> None:
    """Draw the losses in a JSON Lines log, if it has any."""
    series = {name: points for name, points in _read(metrics).items() if points}
    if not series:
        return
    xs = _ticks(0, max(max(points) for points in series.values()), least_step=1)
    values = [value for points in series.values() for value in points.values()]
    ys = _ticks(min(values), max(values))

    def x(step: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * (step - xs[0]) / (xs[-1] - xs[0]):.1f}"

    def y(value: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * (value - ys[0]) / (ys[-1] - ys[0]):.1f}"

    shown = escape(re.sub("[\0-\x1f\ud800-\udfff]", " ", title[:50]))
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 400" width="720" height="400" '
        'font-family="sans-serif" font-size="12" fill="#333">',
        '<rect width="720" height="400" fill="white"/>',
        f'<text x="{_LEFT}" y="28" font-size="15">Loss of {shown}</text>',
        f'<text x="{(_LEFT + _RIGHT) / 2}" y="388" text-anchor="middle">step</text>',
    ]
    for tick in ys:
        parts.append(f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(
            f'<text x="{_LEFT - 8}" y="{y(tick)}" dy="4" text-anchor="end">{tick:g}</text>'
        )
    parts += [f'<text x="{x(t)}" y="368" text-anchor="middle">{t:,.0f}</text>' for t in xs]
    for number, (name, points) in enumerate(series.items()):
        label, colour = _SERIES[name]
        kept = list(points.items())[:: -math.ceil(len(points) / _MOST_POINTS)]
        line = " ".join(f"{x(step)},{y(value)}" for step, value in kept)
        parts.append(
            f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        )
        if len(kept) <= 60:
            parts += [f'<circle cx="{x(s)}" cy="{y(v)}" r="2.5" fill="{colour}"/>' for s, v in kept]
        parts.append(f'<text x="{570 + 70 * number}" y="28" fill="{colour}">{label}</text>')
    target.write_text("\n".join([*parts, "</svg>\n"]), encoding="utf-8")


def _read(metrics: Path) -> dict[str, dict[int, float]]:
    """Each series by step. Where a resumed run went over steps again, the later lines stand."""
    series: dict[str, dict[int, float]] = {name: {} for name in _SERIES}
    with contextlib.suppress(FileNotFoundError), metrics.open("rb") as file:
        for line in file:
            try:
                record = json.loads(line)
            except ValueError:
                continue  # A killed run left half a line.
            for name, points in series.items():
                if isinstance(value := record.get(name), float) and record.get("step") is not None:
                    while points and next(reversed(points)) >= record["step"]:
                        points.popitem()
                    points[record["step"]] = value
    return series


def _ticks(low: float, high: float, least_step: float = 1e-9) -> list[float]:
    """About five round values that span the range."""
    rough = max((high - low) / 5 or abs(high) / 5, least_step)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    first = math.floor(low / step)
    return [step * index for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
