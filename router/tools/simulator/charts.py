"""Draws charts as inline SVG. Colours come from the page's classes, so that they follow its theme."""

import math
from collections.abc import Callable, Sequence
from html import escape

from msgspec import Struct

WIDTH = 520
HEIGHT = 280
LEFT = 46
RIGHT = 490
TOP = 10
BOTTOM = 238
LABEL_CHARS = 21

Point = tuple[float, float]


class Axis(Struct):
    """Runs from its first tick to its last."""

    ticks: list[float]
    label: Callable[[float], str]
    logarithmic: bool = False

    def share(self, value: float) -> float:
        """Where `value` lies on the axis, from 0 to 1."""
        low = self.ticks[0]
        high = self.ticks[-1]
        value = min(max(value, low), high)
        return math.log(value / low, high / low) if self.logarithmic else (value - low) / (high - low)


class Series(Struct):
    """One line of a chart. `style` is its CSS class."""

    style: str
    name: str
    points: Sequence[Point]  # a single one is drawn as a dot


def linear_axis(high: float, label: Callable[[float], str]) -> Axis:
    """From zero, in round steps."""
    power = 10.0 ** math.floor(math.log10(high / 6))
    step = next(power * multiple for multiple in (1, 2, 5, 10, 20) if power * multiple * 6 >= high)
    return Axis([step * index for index in range(math.ceil(high / step - 1e-9) + 1)], label)


def log_axis(low: float, high: float, label: Callable[[float], str]) -> Axis:
    first = math.floor(math.log10(low))
    last = max(first + 1, math.ceil(math.log10(high)))
    return Axis([10.0**power for power in range(first, last + 1)], label, logarithmic=True)


def line_chart(series: list[Series], x: Axis, y: Axis, x_title: str) -> str:
    def place(point: Point) -> Point:
        left = LEFT + x.share(point[0]) * (RIGHT - LEFT)
        top = BOTTOM - y.share(point[1]) * (BOTTOM - TOP)
        return round(left, 1), round(top, 1)

    parts = [_text((LEFT + RIGHT) / 2, HEIGHT - 4, x_title)]
    for tick in x.ticks:
        left, _ = place((tick, 0))
        parts.append(f'<path class="grid" d="M{left} {TOP}V{BOTTOM}"/>')
        parts.append(_text(left, BOTTOM + 17, x.label(tick)))
    for tick in y.ticks:
        _, top = place((0, tick))
        parts.append(f'<path class="grid" d="M{LEFT} {top}H{RIGHT}"/>')
        parts.append(_text(LEFT - 7, top + 4, y.label(tick), "end"))
    drawn = [(each, [place(point) for point in each.points]) for each in series]
    for index, (each, places) in reversed(list(enumerate(drawn))):  # the first lies on top
        title = f"<title>{escape(each.name)}</title>"
        covers = sum(_is_hidden_by(places, above) for _, above in drawn[:index])  # it is drawn wider for each
        if len(places) == 1:
            left, top = places[0]
            parts.append(f'<circle class="{each.style}" cx="{left}" cy="{top}" r="{5 + 3 * covers}">{title}</circle>')
        elif places:
            path = " ".join(f"{left},{top}" for left, top in places)
            width = 2 + 4 * covers
            parts.append(f'<polyline class="{each.style}" stroke-width="{width}" points="{path}">{title}</polyline>')
    return _svg(WIDTH, HEIGHT, x_title, parts)


def _is_hidden_by(places: list[Point], above: list[Point]) -> bool:
    """Whether most of a line, or a dot, lies under another."""
    near = 5 if len(places) == 1 else 1.5
    covered = sum(math.dist(one, other) < near for one, other in zip(places, above, strict=False))
    return len(places) == len(above) and covered > 0.8 * len(places)


def heat_map(style: str, rows: dict[str, list[float]], notes: list[str], end_label: str) -> str:
    """A row of cells for each name, with a note after it. The highest value is fully coloured."""
    width = 340
    right = 290
    left = 14 + 7 * min(LABEL_CHARS, max(map(len, rows)))
    row_height = max(1.0, min(16.0, 400 / len(rows)))
    label_every = math.ceil(12 / row_height)
    highest = max(max(values) for values in rows.values()) or 1.0
    bottom = row_height * len(rows)
    parts = [_text(left, bottom + 14, "0", "start"), _text(right, bottom + 14, end_label, "end")]
    for index, ((name, values), note) in enumerate(zip(rows.items(), notes, strict=True)):
        top = index * row_height
        cell_width = (right - left) / len(values)
        box = f'y="{top:.1f}" height="{row_height * 0.9:.1f}"'
        parts.append(f'<g class="cells {style}"><title>{escape(name)}: {note}</title>')
        parts.append(f'<rect class="empty" x="{left}" width="{right - left}" {box}/>')
        parts += (
            f'<rect x="{left + n * cell_width:.2f}" width="{cell_width:.2f}" {box} opacity="{value / highest:.2f}"/>'
            for n, value in enumerate(values)
            if value
        )
        parts.append("</g>")
        if index % label_every == 0:
            parts.append(_text(left - 6, top + 11, name[-LABEL_CHARS:], "end"))
            parts.append(_text(width - 2, top + 11, note, "end"))
    return _svg(width, bottom + 18, "load on each worker over time", parts)


def _text(left: float, top: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{left:.1f}" y="{top:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(width: float, height: float, label: str, parts: list[str]) -> str:
    return f'<svg viewBox="0 0 {width} {height:.0f}" role="img" aria-label="{escape(label)}">{"".join(parts)}</svg>'
