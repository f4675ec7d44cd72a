"""Plots SLO attainment (the share of requests that meet their targets) against request rate, as SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape

LEFT, RIGHT, TOP, BOTTOM = 56, 620, 44, 290
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")  # distinguishable with colour blindness


def plot(
    curves: Mapping[str, Sequence[tuple[float, float]]], title: str = "Requests within their latency targets"
) -> str:
    """`curves` maps each server's name to its (rate, attainment) points."""
    highest = max((rate for points in curves.values() for rate, _ in points), default=1)
    unit = 10 ** math.floor(math.log10(highest / 2))
    tick = next(unit * step for step in (1, 2, 5) if highest <= 8 * unit * step)
    ticks = math.ceil(highest / tick)

    def to_pixel(rate: float, share: float) -> tuple[int, int]:
        return round(LEFT + (RIGHT - LEFT) * rate / tick / ticks), round(BOTTOM - (BOTTOM - TOP) * share)

    def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#333") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'

    parts = [text(LEFT, 22, title, "start")]
    for share in (0, 0.25, 0.5, 0.75, 0.9, 1):
        y = to_pixel(0, share)[1]
        style = 'stroke="#888" stroke-dasharray="4"' if share == 0.9 else 'stroke="#e4e4e4"'
        parts += [f'<path d="M{LEFT} {y}H{RIGHT}" {style}/>', text(LEFT - 8, y + 4, f"{share:.0%}", "end")]
    parts += [text(to_pixel(i * tick, 0)[0], BOTTOM + 18, f"{i * tick:g}") for i in range(ticks + 1)]
    parts.append(text((LEFT + RIGHT) / 2, BOTTOM + 38, "requests a second"))
    for index, (name, points) in enumerate(curves.items()):
        colour, pixels = COLOURS[index % len(COLOURS)], [to_pixel(*point) for point in points]
        line = " ".join(f"{x},{y}" for x, y in pixels)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="3.5" fill="{colour}"/>' for x, y in pixels]
        parts.append(text(LEFT + 8, BOTTOM - 10 - 17 * (len(curves) - 1 - index), name, "start", colour))
    head = '<svg xmlns="http://www.w3.org/2000/svg" width="640" height="340" style="font:13px sans-serif">'
    return "\n".join([head, '<rect width="640" height="340" fill="#fff"/>', *parts, "</svg>\n"])
