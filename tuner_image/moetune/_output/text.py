"""A result in words and tables, for the terminal and the page alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from moetune._formats.engines import EngineName, describe
from moetune._kernel.config import Config
from moetune._kernel.setup import Routing
from moetune._records.backend_comparison import Standings, leads, leads_text
from moetune._records.lora_result import LoraResult
from moetune._records.result import Result, Row, ShapeResult, backend_warning, mean_speedup

REPLAY_NOTICE = "REPLAY: these timings come from a recording. No GPU was used."
_NOT_FOR_LORA = (
    "Not for a server with --enable-lora, whose kernels the folder variable alone changes. "
    "For that, tune with --max-loras."
)
_FLAG_CAVEAT = (
    "One GPU's timing leaves out communication, and a pinned backend can refuse other layers of "
    "the model. Try the flag on a server first."
)


@dataclass(frozen=True)
class Section:
    lines: Sequence[str]
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    ends_in_text: bool = False  # The last column holds words, and not numbers.


def opening(result: Result) -> Iterator[str]:
    options = result.options
    alone = f", judged under {options.routing} routing alone"
    yield (
        f"{describe(result.environment)}: {result.configs_tried} configs in {result.seconds:.0f} s"
        f"{alone * (options.routing is not Routing.BOTH)}"
    )
    if options.engine is EngineName.VLLM and not options.lora:
        yield _NOT_FOR_LORA


def closing(result: Result) -> list[str]:
    return [str(advice), _FLAG_CAVEAT] if (advice := result.advice) else []


def notes(result: Result, part: ShapeResult) -> Iterator[tuple[str, bool]]:
    """Each with whether it is a warning."""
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
    yield from map(_lora, part.lora)
    if part.standings:
        yield _backends(part.standings)
        yield _permutes(part.standings)


def cells(result: Result, row: Row) -> tuple[str, ...]:
    down = Config.from_settings(row.down) if row.down else None
    config = str(Config.from_settings(row.after).with_down(down))
    if result.options.engine is EngineName.SGLANG and (row.down or {}).get("USE_TMA"):
        config += " USE_TMA=True"
    guest = [_us(row.candidate_us)] if result.options.candidate else []
    times = _us(row.before_us), *guest, _us(row.after_us), f"{row.speedup:.3f}x"
    return str(row.tokens), *times, config if row.won else f"{result.engine.title}'s choice"


def _experts(result: Result, part: ShapeResult) -> Section:
    theirs = f"{result.engine.title}'s {part.baseline}"
    lines = [f"Nothing repeatably beat {theirs}, so the file holds its choices."]
    if any(row.won for row in part.rows):
        lines = [
            f"Speed-up of the MoE layer over {theirs}: {mean_speedup(part.rows):.3f}x "
            f"on geometric mean, {max(row.speedup for row in part.rows):.3f}x at best."
        ]
    elif part.won_between:
        lines = [
            f"Nothing repeatably beat {theirs} at these token counts. Between them "
            f"{result.engine.title}'s heuristic did, and the file holds it there."
        ]
    guest = ["candidate (us)"] if result.options.candidate else []
    if ratios := [row.candidate_us / row.after_us for row in part.rows if row.candidate_us]:
        lines.append(
            f"Over the candidate: {geometric_mean(ratios):.3f}x, at the {len(ratios)} of "
            f"{len(part.rows)} token counts where it could be run."
        )
    elif guest:
        lines.append("None of the candidate's configs could be run here.")
    columns = ("tokens", "before (us)", *guest, "after (us)", "speed-up", "config")
    return Section(lines, columns, [cells(result, row) for row in part.rows], ends_in_text=True)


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


def _backends(standings: Standings) -> Section:
    lines = [f"Backends, with Triton tuned: {leads_text(standings.leads)}."]
    by_reason: dict[str, list[str]] = {}
    for name, reason in standings.not_run.items():
        by_reason.setdefault(reason.rstrip("."), []).append(name)
    lines += [f"Not run: {', '.join(names)}: {reason}." for reason, names in by_reason.items()]
    times = standings.times
    rows = [
        (str(n), *(_us(each[n]) for each in times.values()), min(times, key=lambda b: times[b][n]))
        for n in next(iter(times.values()))
    ]
    columns = ("tokens", *(f"{name} (us)" for name in times), "fastest")
    return Section(lines, columns, rows, ends_in_text=True)


def _permutes(standings: Standings) -> Section:
    if not standings.permutes:
        return Section([f"The permute kernels were not timed: {standings.permutes_not_run}."])
    by_count = {count: each.model_dump() for count, each in standings.permutes.items()}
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
