"""Charts as SVG. Each carries its own colours and background, so it can also stand alone as a file."""

from __future__ import annotations

import html
import math

from blazarr.bench.report.model import BarChart, Chart, LineChart
from blazarr.nodes.display import printable

_WIDTH, _MARGIN, _TOP, _ROW = 560, 18, 64, 24
_CHARACTER = 7.0  # a generous width at 12 px
_BOLD = 1.12
_INK, _FAINT, _RULE, _ACCENT, _PLAIN = "#1f2430", "#667085", "#e4e7ec", "#e8590c", "#8aa2bf"
_SERIES = ("#1c7ed6", "#2f9e44", "#9c36b5", "#0c8599", "#c9a100", "#5c677d", "#d6336c")
_DASHES = ("none", "5 3", "1.5 3")


def escape(text: object) -> str:
    return html.escape(printable(str(text)))


def _text(x: float, y: float, text: str, anchor: str = "start", fill: str = _INK, extra: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{fill}" {extra}>{escape(text)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, stroke: str, extra: str = "") -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" stroke="{stroke}" {extra}/>'


def draw(chart: Chart) -> str:
    width, height, parts = _bars(chart) if isinstance(chart, BarChart) else _lines(chart)
    width = max(width, 2 * _MARGIN + 8.6 * len(chart.title), 2 * _MARGIN + 6.4 * len(chart.subtitle))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:.0f} {height:.0f}" '
            f'width="{width:.0f}" height="{height:.0f}" role="img" aria-label="{escape(chart.title)}" '
            'font-family="system-ui, Helvetica, Arial, sans-serif" font-size="12">',
            '<rect width="100%" height="100%" rx="10" fill="#fff"/>',
            _text(_MARGIN, 28, chart.title, extra='font-size="15" font-weight="600"'),
            _text(_MARGIN, 46, chart.subtitle, fill=_FAINT),
            *parts,
            "</svg>",
        ]
    )


def _bars(chart: BarChart) -> tuple[float, float, list[str]]:
    bars = chart.bars
    left = _MARGIN + 8 + _CHARACTER * max((len(bar.label) * _BOLD**bar.highlight for bar in bars), default=0)
    right = _MARGIN + 8 + _CHARACTER * max((len(bar.text) for bar in bars), default=0)
    span = max(240, _WIDTH - left - right)
    ends = [max(bar.value or 0, bar.spread[1] if bar.spread else 0) for bar in bars]
    scale = span / (max([*ends, chart.reference or 0]) or 1)
    bottom = _TOP + _ROW * len(bars)
    parts = [_line(left, _TOP - 2, left, bottom, _RULE)]
    for number, (bar, end) in enumerate(zip(bars, ends, strict=True)):
        y = _TOP + _ROW * (number + 0.5)
        weight = 'font-weight="600"' if bar.highlight and chart.reference is None else ""
        parts.append(_text(left - 8, y + 4, bar.label, "end", _FAINT if bar.value is None else _INK, weight))
        if bar.value is not None:
            parts.append(
                f'<rect x="{left:.1f}" y="{y - 8:.1f}" width="{max(1.5, bar.value * scale):.1f}" height="16" '
                f'rx="2" fill="{_ACCENT if bar.highlight else _PLAIN}"/>'
            )
        if bar.spread:
            low, high = (left + value * scale for value in bar.spread)
            parts += [_line(low, y, high, y, _INK), *(_line(x, y - 3, x, y + 3, _INK) for x in (low, high))]
        x = left + max(end, chart.reference or 0) * scale + 7
        parts.append(_text(x, y + 4, bar.text, fill=_FAINT if bar.value is None else _INK))
    if chart.reference is not None:
        x = left + chart.reference * scale
        parts.append(_line(x, _TOP - 4, x, bottom + 2, _INK, 'stroke-dasharray="4 3"'))
    return left + span + right, bottom + _MARGIN, parts


def _lines(chart: LineChart) -> tuple[float, float, list[str]]:
    points = [point for series in chart.series.values() for point in series]
    xs = sorted({x for x, _ in points})
    low, high = min(y for _, y in points) / 1.15, max(y for _, y in points) * 1.15
    legend = _MARGIN + 38 + _CHARACTER * max(map(len, chart.series))
    left = 72
    right, bottom = max(left + 300, _WIDTH - legend), _TOP + max(220, 18 * len(chart.series))

    def at_x(x: float) -> float:
        return left + (right - left) * (math.log(x / xs[0]) / math.log(xs[-1] / xs[0]) if xs[1:] else 0.5)

    def at_y(y: float) -> float:
        return bottom - (bottom - _TOP) * math.log(y / low) / math.log(high / low)

    parts = []
    steps = (1,) if high / low > 300 else (1, 2, 5) if high / low > 5 else (1, 1.5, 2, 3, 4, 5, 7)
    for power in range(math.floor(math.log10(low)), math.ceil(math.log10(high))):
        for y in (y for step in steps if low <= (y := step * 10.0**power) <= high):
            parts.append(_line(left, at_y(y), right, at_y(y), _RULE))
            parts.append(_text(left - 8, at_y(y) + 4, chart.y_text(y), "end", _FAINT))
    for x in xs[:: -(-len(xs) // 5)]:
        parts.append(_line(at_x(x), bottom, at_x(x), bottom + 4, _FAINT))
        parts.append(_text(at_x(x), bottom + 18, chart.x_text(x), "middle", _FAINT))
    parts.append(_line(left, bottom, right, bottom, _FAINT))
    for number, (name, series) in reversed(list(enumerate(chart.series.items()))):
        colour = _ACCENT if name == "blazarr" else _SERIES[number % len(_SERIES)]
        width = 2.6 if name == "blazarr" else 1.5
        style = f'stroke-width="{width}" stroke-dasharray="{_DASHES[number // len(_SERIES) % len(_DASHES)]}"'
        places = [(at_x(x), at_y(y)) for x, y in sorted(series)]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" {style}/>')
        parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{width}" fill="{colour}"/>' for x, y in places]
        y = _TOP + 6 + 18 * number
        parts += [_line(right + 14, y, right + 32, y, colour, style), _text(right + 38, y + 4, name)]
    return right + legend, bottom + 18 + _MARGIN, parts
