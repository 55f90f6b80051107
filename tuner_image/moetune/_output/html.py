"""Renders results as one HTML page, with no script and nothing to fetch."""

import math
from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path

from moetune._base.errors import MoetuneError
from moetune._base.files import prepare_folder, write_text
from moetune._output.text import (
    REPLAY_NOTICE,
    Section,
    closing,
    notes,
    opening,
    sections,
    setup_sections,
)
from moetune._records.result import Result
from moetune._records.shape_result import ShapeResult

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 560, 340, 56, 44, 14
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330; max-width: 1160px; margin: 24px auto; padding: 0 16px }
h1 { font-size: 22px } h2 { font-size: 17px; margin-top: 28px } p { margin: 4px 0; overflow-wrap: anywhere }
.warning { background: #fff3d1; padding: 6px 10px } .plots { display: flex; flex-wrap: wrap; gap: 16px }
figure { margin: 12px 0; flex: 1 1 420px } figcaption b { margin-left: 14px } svg { width: 100% }
svg text { font-size: 12px; fill: #556 } line { stroke: #e1e4ea } polyline { fill: none; stroke: currentColor; stroke-width: 2 }
circle { fill: currentColor } .before { color: #d9730d } .after { color: #1667c9 } .roofline { color: #7a8290; stroke-dasharray: 5 4 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums } td, th { padding: 2px 14px; text-align: right }
th { border-bottom: 1px solid #99a } tr > :last-child { text-align: left }
"""  # noqa: E501
_KEY = (
    "Before is what the Triton backend does without the file. The roofline is the time to read the "
    "experts' weights or do the arithmetic, whichever is longer. "
    "A config is its tile, group, warps and stages."
)
_Series = dict[str, list[tuple[int, float]]]


def write_report(results: Sequence[Result], page: Path) -> None:
    if page.is_dir():
        raise MoetuneError(f"--out names the page, but {page} is a folder.")
    if page.exists() and page.suffix.lower() == ".json":
        raise MoetuneError(f"The page would replace {page}. Give --out another name.")
    prepare_folder(page.parent)
    write_text(page, render_report(*results))


def render_report(*results: Result) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>moetune report</title>'
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>'
        f"<h1>moetune report</h1>{'<hr>'.join(map(_run, results))}{_paragraph(_KEY)}</html>\n"
    )


def _run(result: Result) -> str:
    notice = _paragraph(REPLAY_NOTICE, warning=True) if result.replay else ""
    gain, *advice = closing(result)
    head = f"<p><b>{escape(gain)}</b></p>" + "".join(map(_paragraph, [*advice, *opening(result)]))
    head += "".join(map(_section, setup_sections(result)))
    return notice + head + "".join(_shape(result, shape_result) for shape_result in result.shapes)


def _shape(result: Result, shape_result: ShapeResult) -> str:
    rows, (main, *others) = shape_result.rows, sections(result, shape_result)
    times = {
        "before": [(row.tokens, row.before_us) for row in rows],
        "after": [(row.tokens, row.after_us) for row in rows],
        "roofline": [(row.tokens, row.floor_us or 0) for row in rows if (row.floor_us or 0) > 1e-3],
    }
    values = [us for points in times.values() for _, us in points]
    decades = range(math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 2)
    steps = [n * 10.0**decade for decade in decades for n in (1, 2, 5)]
    first = max(step for step in steps if step <= min(values))
    last = min(step for step in steps if step > max(values))
    speedups = [row.speedup for row in rows]
    low, high = min(1, *speedups), max(1.05, *speedups)
    stride = math.ceil((high - low) / 5 * 100) / 100
    return "".join(
        [
            f"<h2>{escape(str(shape_result.shape))}</h2>",
            *map(_paragraph, (*shape_result.config_files, *main.lines)),
            *(_paragraph(text, warning=warning) for text, warning in notes(result, shape_result)),
            '<div class="plots">',
            _plot("Microseconds", times, [s for s in steps if first <= s <= last], math.log),
            _plot(
                "Speed-up",
                {"after": [(row.tokens, row.speedup) for row in rows]},
                [low + stride * n for n in range(6)],
                float,
            ),
            f"</div>{_table(main)}",
            *map(_section, others),
        ]
    )


def _plot(
    title: str, series: _Series, ticks: Sequence[float], scale: Callable[[float], float]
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


def _section(section: Section) -> str:
    return "<br>" + "".join(map(_paragraph, section.lines)) + _table(section)


def _table(section: Section) -> str:
    def line(tag: str, texts: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"

    rows = "".join(line("td", cells) for cells in section.rows)
    return f"<table>{line('th', section.columns)}{rows}</table>" if rows else ""


def _paragraph(text: str, *, warning: bool = False) -> str:
    return f'<p class="{"warning" if warning else "note"}">{escape(text)}</p>'
