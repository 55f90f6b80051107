"""Draws values against token counts as an SVG figure."""

import math
from collections.abc import Callable, Mapping, Sequence

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 560, 300, 56, 44, 14
Series = Mapping[str, Sequence[tuple[int, float]]]  # A name is also its line's CSS class.


def plot_times(title: str, series: Series) -> str:
    values = [us for points in series.values() for _, us in points]
    decades = range(math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 2)
    steps = [n * 10.0**decade for decade in decades for n in (1, 2, 5)]
    first = max(step for step in steps if step <= min(values))
    last = min(step for step in steps if step > max(values))
    return _plot(title, series, [step for step in steps if first <= step <= last], math.log)


def plot_speedups(title: str, speedups: Mapping[int, float]) -> str:
    low, high = min(1, *speedups.values()), max(1.05, *speedups.values())
    least = (high - low) / 5
    stride = min(s for e in range(-2, 6) for n in (1, 2, 5) if (s := n * 10.0**e) >= least)
    steps = range(math.floor((low - 1) / stride), math.ceil((high - 1) / stride) + 1)
    return _plot(title, {"after": sorted(speedups.items())}, [1 + stride * n for n in steps], float)


def _plot(
    title: str, series: Series, ticks: Sequence[float], scale: Callable[[float], float]
) -> str:
    tokens = [count for count, _ in series["after"]]
    powers = range(int(math.log2(min(tokens))), math.ceil(math.log2(max(tokens))) + 1)

    def x(count: int) -> str:
        fraction = (math.log2(count) - powers[0]) / max(len(powers) - 1, 1)
        return f"{_LEFT + fraction * (_WIDTH - _LEFT - 2 * _MARGIN):.1f}"

    def y(value: float) -> str:
        fraction = (scale(value) - scale(ticks[0])) / (scale(ticks[-1]) - scale(ticks[0]))
        return f"{_HEIGHT - _BOTTOM - fraction * (_HEIGHT - _BOTTOM - _MARGIN):.1f}"

    def label(at_x: object, at_y: object, text: str, anchor: str = "middle") -> str:
        return f'<text x="{at_x}" y="{at_y}" dy="4" text-anchor="{anchor}">{text}</text>'

    marks = [label(_WIDTH // 2, _HEIGHT - 8, "tokens")]
    marks += [
        label(x(2**n), _HEIGHT - _BOTTOM + 14, str(2**n)) for n in powers[:: len(powers) // 9 + 1]
    ]
    for tick in ticks:
        marks.append(f'<line x1="{_LEFT}" x2="{_WIDTH - _MARGIN}" y1="{y(tick)}" y2="{y(tick)}"/>')
        marks.append(label(_LEFT - 8, y(tick), f"{tick:g}", "end"))
    drawn = {name: points for name, points in series.items() if points}
    for name, points in drawn.items():
        line = " ".join(f"{x(count)},{y(value)}" for count, value in points)
        dots = "".join(f'<circle cx="{x(n)}" cy="{y(value)}" r="2.5"/>' for n, value in points)
        marks.append(f'<g class="{name}"><polyline points="{line}"/>{dots}</g>')
    legend = "".join(f'<b class="{name}">{name}</b>' for name in drawn) if len(drawn) > 1 else ""
    return (
        f'<figure><figcaption>{title}{legend}</figcaption><svg role="img" aria-label="{title}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}">{"".join(marks)}</svg></figure>'
    )
