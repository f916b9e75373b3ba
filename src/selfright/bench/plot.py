"""Bar charts as SVG, which is plain enough to need no plotting library."""

from __future__ import annotations

from collections.abc import Mapping
from html import escape

# panel title -> group label -> series name -> value
Panels = Mapping[str, Mapping[str, Mapping[str, float]]]

_COLOURS = ("#1b6ca8", "#b4bcc4", "#e08a1e", "#4a9a5b")
_PANEL_WIDTH, _LABEL_WIDTH, _LONGEST_BAR, _BAR, _GAP = 400, 120, 210, 16, 10
_COLUMNS = 2


def bar_chart(title: str, panels: Panels) -> str:
    """Each panel has its own scale, from zero. A series keeps its colour across panels."""
    names = [name for groups in panels.values() for bars in groups.values() for name in bars]
    colours = {name: _COLOURS[i % len(_COLOURS)] for i, name in enumerate(dict.fromkeys(names))}
    shapes = [_text(16, 26, title, 'font-size="15" font-weight="bold"')]
    if len(colours) > 1:
        for index, (name, colour) in enumerate(colours.items()):
            x = 16 + 130 * index
            shapes += [_bar(x, 38, _BAR, colour), _text(x + 22, 50, name)]
    top = bottom = 64
    for index, (heading, groups) in enumerate(panels.items()):
        if index % _COLUMNS == 0:
            top = bottom
        left = 16 + index % _COLUMNS * _PANEL_WIDTH
        shapes.append(_text(left, top + 18, heading, 'font-weight="bold"'))
        longest = max((value for bars in groups.values() for value in bars.values()), default=0)
        x, y = left + _LABEL_WIDTH, top + 28
        for label, bars in groups.items():
            shapes.append(_text(x - 8, y + len(bars) * _BAR / 2 + 3, label, 'text-anchor="end"'))
            for name, value in bars.items():
                length = _LONGEST_BAR * value / (longest or 1)
                figure = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
                shapes += [_bar(x, y, length, colours[name]), _text(x + length + 5, y + 11, figure)]
                y += _BAR
            y += _GAP
        bottom = max(bottom, y)
    size = f'width="{16 + _COLUMNS * _PANEL_WIDTH}" height="{bottom + 8}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        f'<rect {size} fill="white"/>',
        *shapes,
        "</svg>\n",
    ]
    return "\n".join(lines)


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="#222" {style}>{escape(words)}</text>'


def _bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{_BAR - 2}" fill="{colour}"/>'
