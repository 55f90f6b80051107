"""Describes a result in sentences and tables, for both the terminal and the page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from statistics import geometric_mean

from moetune._formats.engine import Feature
from moetune._formats.engines import describe
from moetune._kernel.candidate import TRITON
from moetune._kernel.config import Config
from moetune._kernel.setup import Routing
from moetune._records import headline as words
from moetune._records.backend_comparison import BackendComparison, DefaultBackend, leads, leads_text
from moetune._records.lora_result import LoraResult
from moetune._records.result import Result, backend_warning, untested_version
from moetune._records.shape_result import Row, ShapeResult, mean_speedup
from moetune._records.table import Table
from moetune._records.verdict import choose
from moetune._records.verification import Scope, Step

REPLAY_NOTICE = "REPLAY: these timings come from a recording. No GPU was used."
_NOT_FOR_LORA = (
    "Not for a server with --enable-lora, whose kernels the folder variable alone changes. "
    "For that, tune with --max-loras."
)
_FLAG_CAVEAT = (
    "One GPU's timing leaves out communication, and a pinned backend can refuse other layers of "
    "the model. Try the flag with moetune verify first."
)


@dataclass(frozen=True)
class Section:
    lines: Sequence[str]
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    ends_in_text: bool = False  # The last column holds words, and not numbers.


def opening(result: Result) -> Iterator[str]:
    options = result.options
    alone = f", validated under {options.routing} routing alone"
    yield (
        f"{describe(result.environment)}: {result.configs_tried} configs in {result.seconds:.0f} s"
        f"{alone * (options.routing is not Routing.BOTH)}"
    )
    if result.is_from_engine:
        yield f"The shapes and backends are {result.engine.title}'s own answer for this server."
    yield from filter(None, [result.planning and result.planning.note, untested_version(result)])
    if Feature.LORA in result.engine.features and not options.lora:
        yield _NOT_FOR_LORA


def closing(result: Result) -> list[str]:
    """Return the gain over the server as it is, and the advice that goes with it."""
    verdict = choose(result)
    lines = [words.headline(verdict), *words.other_headlines(verdict)]
    lines += filter(None, [words.recommendation(verdict)])
    best = verdict.gains[0].setup
    return [*lines, _FLAG_CAVEAT] if best.backend and not best.verifications else lines


def setup_sections(result: Result) -> Iterator[Section]:
    """Yield the list of set-ups, and then each verification."""
    verdict = choose(result)
    rows = [
        (
            gain.setup.name,
            f"{gain.layer:.3f}x",
            f"{words.describe(result, gain.setup)}: {verdict.reason(gain) or 'the best'}",
        )
        for gain in verdict.gains
    ]
    if len(rows) > 1:
        lines = ["Each set-up, over the server as it is."]
        yield Section(lines, ("set-up", "gain", "verdict"), rows, ends_in_text=True)
    for setup in result.setups:
        for each in setup.verifications:
            doubt = each.doubt(result.traffic)
            proof = (
                f"Not proven: {doubt}." if doubt else "Proven: it is faster, with the same outputs."
            )
            section = steps_section(
                each.flags, words.describe(result, setup), each.scope, each.steps
            )
            yield replace(section, lines=[*section.lines, proof])


def steps_section(
    flags: Sequence[str], change: str, scope: Scope, steps: Sequence[Step]
) -> Section:
    kept = f"ran with {' '.join(flags)}, and" if flags else "ran"
    lines = [f"The whole engine, as it is and with {change}."]
    lines.append(f"Both {kept} without the server's {'other ' * bool(flags)}flags.")
    rows = [
        (
            step.title,
            step.clock,
            *(f"{ms:.3f}" for ms in (step.before_ms, step.after_ms)),
            f"{step.before_ms / step.after_ms:.3f}x",
            "; ".join(filter(None, [step.outcome, step.note])),
        )
        for step in steps
    ]
    columns = ("step", "clock", "before (ms)", "after (ms)", "speed-up", "verdict")
    return Section([*lines, *filter(None, [str(scope)])], columns, rows, ends_in_text=True)


def notes(result: Result, part: ShapeResult) -> Iterator[tuple[str, bool]]:
    """Yield the notes on a shape, each with whether it is a warning."""
    if warning := backend_warning(part.backend, result.engine):
        yield warning, True
    elif part.backend:
        title = result.engine.title
        yield f"{title}'s MoE backend is {part.backend.name}, which reads this file.", False
    yield from ((warning, True) for warning in part.warnings)
    if part.reused:
        yield "Taken from the store or the model's folder, where an earlier run had left it.", False
    for reason, count in part.dropped.items():
        yield f"Dropped {count} of {part.configs_tried} configs: {reason}.", False


def sections(result: Result, part: ShapeResult) -> Iterator[Section]:
    yield _experts(result, part)
    yield from (_plugin(result, part, each) for each in part.tables if each.plugin)
    yield from map(_lora, part.lora)
    if part.default and part.default.time_ratios:
        yield _default(part, part.default)
    if part.standings:
        yield _backends(part.standings)
        yield _permutes(part.standings)


def cells(result: Result, row: Row) -> tuple[str, ...]:
    down = Config.from_settings(row.down) if row.down else None
    config = str(Config.from_settings(row.after).with_down(down))
    if result.engine.independent_down and (row.down or {}).get("USE_TMA"):
        config += " USE_TMA=True"
    user_candidate = [_us(row.candidate_us)] if result.options.candidate else []
    times = _us(row.before_us), *user_candidate, _us(row.after_us), f"{row.speedup:.3f}x"
    return str(row.tokens), *times, config if row.won else f"{result.engine.title}'s choice"


def _experts(result: Result, part: ShapeResult) -> Section:
    baseline = f"{result.engine.title}'s {part.baseline}"
    lines = [f"Nothing repeatably beat {baseline}, so the file holds its choices."]
    if any(row.won for row in part.rows):
        lines = [
            f"Speed-up of the Triton layer over {baseline}: {mean_speedup(part.rows):.3f}x "
            f"on geometric mean, {max(row.speedup for row in part.rows):.3f}x at best."
        ]
    elif part.won_between:
        lines = [
            f"Nothing repeatably beat {baseline} at these token counts. Between them "
            f"{result.engine.title}'s heuristic did, and the file holds it there."
        ]
    user_candidate = ["candidate (us)"] if result.options.candidate else []
    if ratios := [row.candidate_us / row.after_us for row in part.rows if row.candidate_us]:
        lines.append(
            f"Over the candidate: {geometric_mean(ratios):.3f}x, at the {len(ratios)} of "
            f"{len(part.rows)} token counts where it could be run."
        )
    elif user_candidate:
        lines.append("None of the candidate's configs could be run here.")
    columns = ("tokens", "before (us)", *user_candidate, "after (us)", "speed-up", "config")
    return Section(lines, columns, [cells(result, row) for row in part.rows], ends_in_text=True)


def _plugin(result: Result, part: ShapeResult, table: Table) -> Section:
    assert table.plugin is not None
    plugin, stock = table.plugin, part.stock_us
    base = (
        result.engine.backend_flag(table.backend) if table.backend else "the server's own backend"
    )
    if not plugin.ranges:
        why = plugin.problem.rstrip(".") or "its kernels did not repeatably win"
        return Section([f"The plugin is not used with {base}, since {why}."])
    served = plugin.for_plugin(result.environment)
    lines = [f"The plugin, with {base}: {served.summary()}.", *plugin.file(result.environment)]
    rows = [
        (
            str(row.tokens),
            *map(_us, (stock[row.tokens], after := stock[row.tokens] / speedup)),
            f"{speedup:.3f}x",
            f"{after / row.floor_us:.2f}x" if row.floor_us else "",
            f"the {found.kernel} kernel" if (found := served.at(row.tokens)) else "the backend",
        )
        for row in part.rows
        if stock and (speedup := table.speedups.get(row.tokens))
    ]
    columns = ("tokens", "as it is (us)", "after (us)", "speed-up", "over roofline", "served by")
    return Section(lines, columns, rows, ends_in_text=True)


def served_by(part: ShapeResult, table: Table) -> Section:
    """Return the implementation that serves each range of token counts, and what it gains."""
    ranges = table.plugin.ranges if table.plugin else ()
    up_to = part.backend.reads_up_to if part.backend else 0

    def implementation(count: int) -> str:
        if found := next((each for each in ranges if each.first <= count <= each.last), None):
            return f"moetune's {found.kernel} kernel"
        if table.backend == TRITON or (not table.backend and (part.is_read or count <= up_to)):
            return "Triton, with the tuned files" if part.won else "Triton"
        return table.backend or f"{part.backend and part.backend.name}, the server's own"

    edges = sorted({1, up_to + 1, *(n for each in ranges for n in (each.first, each.last + 1))})
    starts = [(next(counts), name) for name, counts in groupby(edges, implementation)]
    rows = []
    for (first, name), (end, _) in pairwise([*starts, (0, "")]):
        gains = sorted(s for n, s in table.speedups.items() if first <= n < (end or n + 1))
        span = " to ".join(dict.fromkeys(f"{each:.2f}x" for each in gains[:1] + gains[-1:]))
        last = " and more" if not end else f" to {end - 1:,}" if end - 1 > first else ""
        rows.append((f"{first:,}{last}", name, span or "not timed"))
    return Section([], ("Tokens in a step", "Served by", "Speed-up"), rows)


def _lora(lora: LoraResult) -> Section:
    plugin = f", and {lora.speedup(plugin=True):.3f}x with the plugin"
    line = (
        f"LoRA kernels, for {lora.adapters} only: {lora.speedup():.3f}x on geometric mean"
        f"{plugin * any(row.plugin_us for row in lora.rows)}."
    )
    columns = ("before (us)", "variable alone (us)", "after (us)", "with plugin (us)", "speed-up")
    rows = [
        (
            str(row.tokens),
            *map(_us, (row.before_us, row.unfiled_us, row.after_us, row.plugin_us)),
            f"{row.before_us / row.after_us:.3f}x",
        )
        for row in lora.rows
    ]
    return Section([line], ("tokens", *columns), rows)


def _default(part: ShapeResult, default: DefaultBackend) -> Section:
    rows = [
        (str(row.tokens), _us(row.after_us * ratio), _us(row.after_us), f"{ratio:.3f}x")
        for row in part.rows
        if (ratio := default.time_ratios.get(row.tokens))
    ]
    columns = ("tokens", f"{default.backend} (us)", "tuned Triton (us)", "speed-up")
    return Section(
        [f"Tuned Triton beside the server's own backend, {default.backend}."], columns, rows
    )


def _backends(comparison: BackendComparison) -> Section:
    lines = [f"Backends, with Triton tuned: {leads_text(comparison.leads)}."]
    by_reason: dict[str, list[str]] = {}
    for name, reason in comparison.not_run.items():
        by_reason.setdefault(reason.rstrip("."), []).append(name)
    lines += [f"Not run: {', '.join(names)}: {reason}." for reason, names in by_reason.items()]
    times = comparison.times
    rows = [
        (str(n), *(_us(each[n]) for each in times.values()), min(times, key=lambda b: times[b][n]))
        for n in next(iter(times.values()))
    ]
    columns = ("tokens", *(f"{name} (us)" for name in times), "fastest")
    return Section(lines, columns, rows, ends_in_text=True)


def _permutes(comparison: BackendComparison) -> Section:
    if not comparison.permutes:
        return Section([f"The permute kernels were not timed: {comparison.permutes_not_run}."])
    by_count = {count: each.model_dump() for count, each in comparison.permutes.items()}
    lines = []
    for step in ("permute", "unpermute"):
        times = {
            side: {count: each[f"{side.lower()}_{step}"] for count, each in by_count.items()}
            for side in ("Triton", "CUDA")
        }
        lines.append(f"{step.capitalize()}: {leads_text(leads(times))}.")
    columns = [f"{side} {step} (us)" for step in ("permute", "unpermute") for side in times]
    rows = [(str(count), *map(_us, each.values())) for count, each in by_count.items()]
    return Section(lines, ("tokens", *columns), rows)


def _us(microseconds: float | None) -> str:
    return "-" if microseconds is None else f"{microseconds:.1f}"
