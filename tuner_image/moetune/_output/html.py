"""Renders results as one HTML page, with no script and nothing to fetch.

The page leads with what each server gains, and what serves each range of token counts. The timings
behind that are folded away.
"""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

from moetune._base.errors import MoetuneError
from moetune._base.files import prepare_folder, write_text
from moetune._output import text
from moetune._output.plot import plot_speedups, plot_times
from moetune._output.text import Section
from moetune._records.result import Result, Setup
from moetune._records.shape_result import ShapeResult
from moetune._records.verdict import choose

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; max-width: 1160px; margin: 32px auto; padding: 0 16px }
h1 { font-size: 26px } h2 { font-size: 19px; margin: 36px 0 8px; border-top: 1px solid #d5d9e0; padding-top: 20px }
h3 { font-size: 15px; margin: 20px 0 4px } p, td, h2 { overflow-wrap: anywhere } p { margin: 6px 0 } .lead { font-size: 17px }
.warning { background: #fff3d1; padding: 6px 10px } .key, summary { color: #556 } summary { cursor: pointer; margin: 12px 0 }
.figures, .plots { display: flex; flex-wrap: wrap; gap: 16px 32px; align-items: start } .figures { margin: 20px 0 }
.figures p { flex: 1 1 180px; background: #f1f5fb; padding: 14px 18px } .figures b { display: block; font-size: 28px; color: #1667c9 }
figure, .plots > div { margin: 8px 0; flex: 1 1 420px; max-width: 560px } figcaption b { margin-left: 14px } svg { width: 100% }
svg text { font-size: 12px; fill: #556 } line { stroke: #e1e4ea } polyline { fill: none; stroke: currentColor; stroke-width: 2 }
circle { fill: currentColor } .before { color: #d9730d } .after { color: #1667c9 } .roofline { color: #7a8290; stroke-dasharray: 5 4 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 8px 0 } td, th { padding: 3px 12px; text-align: left; vertical-align: top }
th { border-bottom: 1px solid #99a } tr:nth-child(odd) td { background: #f6f7f9 } td:not(:first-child, :last-child) { overflow-wrap: normal }
"""  # noqa: E501
_KEY = (
    "A gain is over the server as it is. The MoE layer is only part of a step, so a step gains "
    "less. A step has one token for each request while it decodes, and thousands while it reads "
    "prompts."
)
_DETAILS_KEY = (
    "Before is what the Triton backend does without the file. The roofline is the time to read the "
    "experts' weights or do the arithmetic, whichever is longer. "
    "A config is its tile, group, warps and stages."
)


class Run(NamedTuple):
    """A result, with the verdict on it."""

    title: str
    result: Result
    verdict: Sequence[str]  # sentences, the gain first
    setup: Setup | None  # None if the server stays as it is

    @classmethod
    def of(cls, result: Result) -> "Run":
        winner = choose(result).winner
        title = result.environment.device_name
        return cls(title, result, text.closing(result), winner.setup if winner else None)


def write_report(html: str, page: Path) -> None:
    if page.is_dir():
        raise MoetuneError(f"--out names the page, but {page} is a folder.")
    if page.exists() and page.suffix.lower() == ".json":
        raise MoetuneError(f"The page would replace {page}. Give --out another name.")
    prepare_folder(page.parent)
    write_text(page, html)


def render_report(*results: Result) -> str:
    return _page(_summary(Run.of(each)) + _details(each) for each in results)


def render_servers(
    figures: Sequence[tuple[str, str]], servers: Section, runs: Sequence[Run], *, details: bool
) -> str:
    """`figures` open the page, each with what it counts."""
    cards = "".join(f"<p><b>{escape(value)}</b>{escape(what)}</p>" for value, what in figures)
    lines = (_paragraph(line, "key") for line in servers.lines)
    parts = (_summary(run) + (_details(run.result) if details else "") for run in runs)
    return _page([f'<div class="figures">{cards}</div>', _table(servers), *lines, *parts])


def _page(parts: Iterable[str]) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>moetune report</title>'
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>'
        f"<h1>moetune report</h1>{''.join(parts)}{_paragraph(_KEY, 'key')}</html>\n"
    )


def _summary(run: Run) -> str:
    result, (gain, *advice) = run.result, run.verdict
    parts = [f"<h2>{escape(run.title)}</h2>"]
    parts += [_paragraph(text.REPLAY_NOTICE, "warning")] if result.replay else []
    parts += [_paragraph(gain, "lead"), *map(_paragraph, advice)]
    tables = result.tables_of(run.setup) if run.setup else ()
    for part, table in zip(result.shapes, tables, strict=False):
        if table.speedups:
            plot = plot_speedups("Speed-up of the MoE layer", table.speedups)
            parts.append(f'<h3>{escape(str(part.shape))}</h3><div class="plots">{plot}')
            parts.append(f"<div>{_table(text.served_by(part, table))}</div></div>")
    return "".join(parts)


def _details(result: Result) -> str:
    parts = [*map(_paragraph, text.opening(result)), *map(_section, text.setup_sections(result))]
    parts += [_shape(result, part) for part in result.shapes]
    parts.append(_paragraph(_DETAILS_KEY, "key"))
    return f"<details><summary>All timings</summary>{''.join(parts)}</details>"


def _shape(result: Result, part: ShapeResult) -> str:
    rows, (main, *others) = part.rows, text.sections(result, part)
    times = {
        "before": [(row.tokens, row.before_us) for row in rows],
        "after": [(row.tokens, row.after_us) for row in rows],
        "roofline": [(row.tokens, row.floor_us or 0) for row in rows if (row.floor_us or 0) > 1e-3],
    }
    speedups = plot_speedups("Tuned over untuned Triton", {row.tokens: row.speedup for row in rows})
    return "".join(
        [
            f"<h3>{escape(str(part.shape))}</h3>",
            *map(_paragraph, (*part.config_files, *main.lines)),
            *(_paragraph(line, "warning" * warns) for line, warns in text.notes(result, part)),
            f'<div class="plots">{plot_times("Microseconds", times)}{speedups}</div>',
            _table(main),
            *map(_section, others),
        ]
    )


def _section(section: Section) -> str:
    return "<br>" + "".join(map(_paragraph, section.lines)) + _table(section)


def _table(section: Section) -> str:
    def line(tag: str, texts: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(each)}</{tag}>" for each in texts) + "</tr>"

    rows = "".join(line("td", cells) for cells in section.rows)
    return f"<table>{line('th', section.columns)}{rows}</table>" if rows else ""


def _paragraph(line: str, style: str = "") -> str:
    return f'<p class="{style}">{escape(line)}</p>'
