"""Finds the fastest set-up in a result, and its gain over the server as it is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import geometric_mean

from moetune._formats.engine import Engine
from moetune._kernel.setup import AUTOTUNER_FAILED
from moetune._records.backend_comparison import TRITON, Advice, choose
from moetune._records.result import Result, ShapeResult
from moetune._records.traffic import Traffic
from moetune._records.verification import Verification, step_gain

_NOTICEABLE = 1.02
_Times = Mapping[int, float]  # microseconds, by token count


@dataclass(frozen=True)
class Gain:
    layer: float  # the speed-up of the MoE layer
    over: str  # the server's own backend, by the engine's name for it
    backend: str | None  # the --moe-backend that the gain needs
    needs: tuple[str, ...]  # that, as the server's flags
    decode_kernel: bool  # whether it also needs the plugin
    slower: str  # where that backend is slower than the server's own
    verifications: tuple[Verification, ...]
    step: float | None  # the speed-up of the whole engine's step
    harm: str | None  # what those verifications show against it


def gain_of(result: Result) -> Gain | None:
    """Return the gain under the result's traffic, or None if the server's backend was not timed."""
    parts, traffic = result.shapes, result.traffic
    stock = [times for part in parts if (times := _stock_times(part))]
    if len(stock) < len(parts):
        return None
    by_part = list(map(_setups, parts, stock))
    gains = {
        name: geometric_mean(map(traffic.gain, stock, (each[name] for each in by_part)))
        for name in by_part[0]
        if all(name in each for each in by_part)
    }
    backend = choose(gains, None)
    names = (part.backend.name if part.backend else TRITON.upper() for part in parts)
    on_triton = (part for part in parts if backend == TRITON or (not backend and part.is_read))
    decode = any(part.decode and part.decode.table for part in on_triton)
    verified = tuple(
        each
        for each in result.verifications
        if (each.backend, each.decode_kernel) == (backend, decode)
    )
    return Gain(
        layer=gains[backend],
        over=", ".join(dict.fromkeys(names)),
        backend=backend,
        needs=(result.engine.backend_flag(backend),) if backend else (),
        decode_kernel=decode,
        slower=_slower(stock, [each[backend] for each in by_part]),
        verifications=verified,
        step=step_gain(verified, traffic),
        harm=next(filter(None, (each.harm(traffic) for each in verified)), None),
    )


def files_gain(part: ShapeResult, traffic: Traffic) -> float:
    """Return the gain of a shape's files, for a server that reads them."""
    return traffic.gain({row.tokens: row.before_us for row in part.rows}, _tuned_times(part))


def unaided_gain(part: ShapeResult, traffic: Traffic) -> float | None:
    """Return the gain of a shape's files under the server's own backend, if that is known."""
    stock = _stock_times(part)
    return traffic.gain(stock, _with_files(part, stock)) if stock else None


def headline(result: Result, withheld: str | None = None) -> str:
    """Say what the server gains, and what that needs. `withheld` is why it does not get that."""
    if (gain := gain_of(result)) is None:
        part = next(part for part in result.shapes if _stock_times(part) is None)
        name = part.backend.name if part.backend else ""
        why = (part.default and part.default.problem.rstrip(".")) or "it was not timed"
        flag = part.backend and part.backend.flag
        cure = f" Only with {flag} is the server sure to read the files." if flag else ""
        return f"The gain over the server's own backend, {name}, is not known: {why}.{cure}"
    under = "" if result.traffic.kind == "mixed" else f" under {result.traffic.kind} traffic"
    if gain.layer <= 1 and any(each.won for part in result.shapes for each in part.lora):
        return f"The experts gain nothing{under} over {gain.over}, but the LoRA kernels do."
    if gain.layer <= 1:
        return f"Nothing is faster{under} than the server as it is, with {gain.over}."
    step = "" if gain.step is None else f" and {gain.step:.2f}x in a whole step"
    needs = setup_text(result.engine, gain.backend, decode_kernel=gain.decode_kernel)
    if obstacle := withheld or gain.harm:
        return (
            f"The server stays as it is, with {gain.over}. Its MoE layer would be "
            f"{gain.layer:.2f}x as fast{under} with {needs}, but {obstacle}."
        )
    return (
        f"Gain over the server's {gain.over}{under}: {gain.layer:.2f}x in the MoE layer{step}, "
        f"with {needs}. {gain.slower}"
    ).strip()


def other_headlines(result: Result) -> list[str]:
    """Return the headline under each kind of traffic for which another backend wins."""
    ranks, counts = result.traffic.ranks, {row.tokens for s in result.shapes for row in s.rows}
    decode, prefill = Traffic(kind="decode", ranks=ranks), Traffic(kind="prefill", ranks=ranks)
    # They share a count only if one of them has no tuned count of its own.
    if decode.weights(counts).keys() & prefill.weights(counts) or not (own := gain_of(result)):
        return []
    others = map(result.under, (decode, prefill))
    return [headline(each) for each in others if (g := gain_of(each)) and g.backend != own.backend]


def setup_text(engine: Engine, backend: str | None, *, decode_kernel: bool) -> str:
    parts = [engine.backend_flag(backend)] if backend else []
    parts += ["the tuned files"] if backend in (None, TRITON) else []
    *first, last = [*parts, "the plugin's decode kernel"] if decode_kernel else parts
    return f"{', '.join(first)} and {last}" if first else last


def recommendation(result: Result) -> str | None:
    """Return the advice of a comparison of all backends, or why it gives none."""
    compared = [part.standings for part in result.shapes if part.standings]
    if names := dict.fromkeys(name for each in compared for name in each.below_their_best):
        return f"No backend is recommended: {', '.join(names)} might win, but {AUTOTUNER_FAILED}."
    advice = advice_of(result)
    return str(advice) if advice else None


def advice_of(result: Result) -> Advice | None:
    """Return the backend that a comparison recommends, unless the whole engine spoke against it."""
    advice, gain = result.advice, gain_of(result)
    return None if advice and gain and gain.harm and gain.backend == advice.backend else advice


def _tuned_times(part: ShapeResult) -> _Times:
    return {row.tokens: row.after_us for row in part.rows}


def _stock_times(part: ShapeResult) -> _Times | None:
    if part.is_read:
        return {row.tokens: row.before_us for row in part.rows}
    return _scaled(part, part.default.time_ratios) if part.default else None


def _with_files(part: ShapeResult, stock: _Times) -> _Times:
    """Return the times under the server's own backend, which may read the files for some counts."""
    up_to = part.backend.reads_up_to if part.backend else 0
    return {
        n: us if part.is_read or n <= up_to else stock[n] for n, us in _tuned_times(part).items()
    }


def _scaled(part: ShapeResult, ratios: Mapping[int, float]) -> _Times | None:
    tuned = _tuned_times(part)
    return {n: us * ratios[n] for n, us in tuned.items()} if ratios.keys() >= tuned.keys() else None


def _setups(part: ShapeResult, stock: _Times) -> dict[str | None, _Times]:
    """Return a shape's times by --moe-backend. None leaves the server's flags as they are."""
    decode = part.decode.time_ratios if part.decode else {}
    ours = {count: us * decode.get(count, 1) for count, us in _tuned_times(part).items()}
    setups: dict[str | None, _Times] = {None: ours if part.is_read else _with_files(part, stock)}
    compared = part.standings.times if part.standings else {}
    for name, times in compared.items():
        ratios = {count: times[count] / us for count, us in compared[TRITON].items()}
        if name != TRITON and (scaled := _scaled(part, ratios)):
            setups[name] = scaled
    if part.is_read or (part.backend and part.backend.flag):
        setups[TRITON] = ours
    return setups


def _slower(stock: Sequence[_Times], ours: Sequence[_Times]) -> str:
    ratios = {
        count: max(
            new[count] / old[count] for old, new in zip(stock, ours, strict=True) if count in old
        )
        for count in sorted({count for each in stock for count in each})
    }
    runs = (
        list(run)
        for is_slower, run in groupby(ratios, lambda n: ratios[n] >= _NOTICEABLE)
        if is_slower
    )
    spans = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if not spans:
        return ""
    worst = max(ratios.values())
    return f"It is slower at {', '.join(spans[:4])} tokens, and takes up to {worst:.2f}x as long."
