"""Puts a verdict into words."""

from itertools import groupby

from moetune._formats.engine import Engine
from moetune._kernel.candidate import TRITON
from moetune._kernel.setup import AUTOTUNER_FAILED
from moetune._records.backend_comparison import Advice
from moetune._records.result import Result, Setup
from moetune._records.traffic import Traffic
from moetune._records.verdict import Gain, Verdict, choose

_NOTICEABLE = 1.02


def headline(verdict: Verdict, cure: str = "") -> str:
    """Say what the server gains, what more it could gain, and what it gains without the plugin.

    `cure` follows the reason why it does not get the best set-up.
    """
    result, winner, best = verdict.result, verdict.winner, verdict.gains[0]
    if not verdict.is_known:
        return _unknown(result)
    under = "" if result.traffic.kind == "mixed" else f" under {result.traffic.kind} traffic"
    is_missed, over = best is not winner and best.layer > 1, own_backends(result)
    if winner and winner.layer > 1:
        step = "" if winner.step is None else f" and {winner.step:.2f}x in a whole step"
        sentences = [
            f"Gain over the server's {over}{under}: {winner.layer:.2f}x in the MoE layer{step}, "
            f"with {describe(result, winner.setup)}.",
            slower(result, winner),
        ]
    elif any(each.won for part in result.shapes for each in part.lora) and not is_missed:
        sentences = [f"The experts gain nothing{under} over {over}, but the LoRA kernels do."]
    elif is_missed:
        sentences = [f"The server stays as it is, with {over}."]
    else:
        sentences = [f"Nothing is faster{under} than the server as it is, with {over}."]
    if is_missed:
        sentences.append(
            f"Its MoE layer would be {best.layer:.2f}x as fast{under} with "
            f"{describe(result, best.setup)}, but {best.obstacle}.{cure}"
        )
    if best.setup.kernels and (plain := verdict.without_plugin) and plain is not winner:
        gain = f"the gain is {plain.layer:.2f}x, with {describe(result, plain.setup)}"
        if plain.layer > 1 or not is_missed:
            sentences.append(
                f"Without the plugin, {gain if plain.layer > 1 else 'nothing is faster'}."
            )
    return " ".join(filter(None, sentences))


def other_headlines(verdict: Verdict) -> list[str]:
    """Return the headline under each kind of traffic for which another backend wins."""
    result = verdict.result
    ranks, counts = result.traffic.ranks, {row.tokens for s in result.shapes for row in s.rows}
    decode, prefill = Traffic(kind="decode", ranks=ranks), Traffic(kind="prefill", ranks=ranks)
    # They share a count only if one of them has no tuned count of its own.
    if decode.weights(counts).keys() & prefill.weights(counts):
        return []
    others, own = (choose(result, each) for each in (decode, prefill)), verdict.gains[0].setup
    return [headline(each) for each in others if each.gains[0].setup.backend != own.backend]


def own_backends(result: Result) -> str:
    names = (part.backend.name if part.backend else TRITON.upper() for part in result.shapes)
    return ", ".join(dict.fromkeys(names))


def describe(result: Result, setup: Setup) -> str:
    has_files = result.is_read_with(setup)
    return setup_text(result.engine, setup.backend, files=has_files, plugin=bool(setup.kernels))


def setup_text(engine: Engine, backend: str | None, *, files: bool, plugin: bool) -> str:
    parts = [backend and engine.backend_flag(backend), files and "the tuned files"]
    *first, last = [each for each in (*parts, plugin and "the plugin") if each] or [
        "the tuned files"
    ]
    return f"{', '.join(first)} and {last}" if first else last


def slower(result: Result, gain: Gain) -> str:
    """Say at which token counts a set-up is slower than the server as it is."""
    tables = result.tables_of(gain.setup)
    counts = sorted({count for table in tables for count in table.speedups})
    ratios = {n: 1 / min(table.speedups.get(n, 1) for table in tables) for n in counts}
    runs = [
        list(run) for loses, run in groupby(counts, lambda n: ratios[n] >= _NOTICEABLE) if loses
    ]
    if not runs:
        return ""
    spans = ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs[:4])
    return f"It is slower at {spans} tokens, and takes up to {max(ratios.values()):.2f}x as long."


def recommendation(verdict: Verdict) -> str | None:
    """Return the advice of a comparison of all backends, or why it gives none."""
    compared = [part.standings for part in verdict.result.shapes if part.standings]
    if names := dict.fromkeys(name for each in compared for name in each.below_their_best):
        return f"No backend is recommended: {', '.join(names)} might win, but {AUTOTUNER_FAILED}."
    advice = advice_of(verdict)
    return str(advice) if advice else None


def advice_of(verdict: Verdict) -> Advice | None:
    """Return the backend that a comparison recommends, unless it has been refuted."""
    advice = verdict.result.advice
    refuted = {g.setup.backend for g in verdict.gains if g.refuted and not g.setup.kernels}
    return None if advice and advice.backend in refuted else advice


def _unknown(result: Result) -> str:
    part = next(part for part in result.shapes if not part.stock_us)
    name = part.backend.name if part.backend else ""
    why = (part.default and part.default.problem.rstrip(".")) or "it was not timed"
    flag = part.backend and part.backend.flag
    cure = f" Only with {flag} is the server sure to read the files." if flag else ""
    return f"The gain over the server's own backend, {name}, is not known: {why}.{cure}"
