"""Tunes one shape on a bench: search, judge, and write the outcome down."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import median

from moetune._base.errors import MoetuneError
from moetune._base.schema import digest
from moetune._formats.engines import ENGINES
from moetune._kernel.benchmark import Bench, ShapeBench
from moetune._kernel.config import KEYS, Config, Schedule
from moetune._kernel.setup import Environment, Load, Setup
from moetune._kernel.shape import Shape
from moetune._records.lora_result import LoraResult
from moetune._records.options import DEFAULT_TOKENS, Effort, Options
from moetune._records.result import Row, ShapeResult
from moetune._search.accept.finalists import Judge, Verdict
from moetune._search.accept.heuristic_fallback import spans, with_heuristic
from moetune._search.bayesian import Search
from moetune._search.space import candidates
from moetune._search.timings import Findings
from moetune._tuning.lora import tune_lora

_BUDGETS = {Effort.QUICK: 48, Effort.STANDARD: 144}
_SEARCH_SHARE = 0.75  # of a time limit. The rest is for the races.
_TOO_NOISY = 0.02
# Left out of a fingerprint while they are unset, so that runs from before them are still found.
_OPTIONAL = {"shared_experts", "down_block_shape", "joined_lora", "lora", "candidate"}


@dataclass(frozen=True)
class Watch:
    report: Callable[[float, str], None] = lambda share, text: None
    resume: Callable[[tuple[int, ...]], Findings] = Findings.empty
    save: Callable[[Findings], None] = lambda findings: None
    deadline: float | None = None  # on the monotonic clock


def fingerprint(environment: Environment, shape: Shape, options: Options) -> str:
    # A run that a time limit cut short is never reused, and one that it did not is the same.
    asked = options.model_dump(exclude={"time_limit", "engine", "compare_backends"})
    parts = (
        {k: v for k, v in d.items() if v or k not in _OPTIONAL} for d in (asdict(shape), asked)
    )
    return digest(environment, *parts)


def tune_shape(bench: ShapeBench, shape: Shape, options: Options, watch: Watch) -> ShapeResult:
    watch.report(0.05, f"loading on {bench.environment.device_name}")
    tokens = options.tokens or DEFAULT_TOKENS
    load = Load(shape, tokens, options.moe_backend, options.expert_counts, routing=options.routing)
    load = replace(load, with_lora=options.lora is not None)
    setup = bench.load(load)
    steps = setup.down.baseline.starts if setup.down else ()
    if options.portable:
        setup = replace(setup, optional_keys=(), low_tile=None, down=None)
    if options.search_space:
        setup = replace(setup, heuristic=None)
    usual = setup.grid.tokens if setup.grid else DEFAULT_TOKENS
    tokens = options.tokens or usual
    keys = sorted({*usual, *tokens})

    findings = watch.resume(tokens)
    guests = _guests(options, setup, tokens)
    cut_short = _search(bench, shape, options, setup, findings, guests, watch)
    watch.report(0.85, "racing the finalists against the engine's choice")
    edges, recorded = setup.grid is None, bool(load.expert_counts)
    judge = Judge(
        setup.baseline, keys, probe_edges=edges, other_steps=steps, guests=guests, recorded=recorded
    )
    verdicts = judge.decide(bench, findings)
    schedule = judge.schedule(verdicts)
    shares: dict[int, float] = {}
    if setup.heuristic:
        among = spans(tokens, keys, (*schedule.starts, *setup.heuristic.starts, *steps))
        schedule, shares = with_heuristic(bench, schedule, setup.heuristic, among)
        verdicts = [replace(v, after_us=v.after_us * shares.get(v.tokens, 1)) for v in verdicts]
    downs = setup.down.table(schedule, keys) if setup.down else {}
    lora, lora_cut_short = _tune_loras(bench, load, keys, options, watch)

    return ShapeResult(
        shape=shape,
        file=ENGINES[options.engine].file_name(shape, bench.environment.device_name),
        fingerprint=fingerprint(bench.environment, shape, options),
        baseline=setup.baseline_source,
        backend=setup.backend,
        configs_tried=len(findings.tried),
        dropped=Counter(reason.partition(":")[0][:80] for reason in findings.dropped.values()),
        warnings=_warnings(setup, verdicts, cut_short or lora_cut_short),
        rows=tuple(
            Row(
                tokens=verdict.tokens,
                before_us=round(verdict.before_us, 2),
                after_us=round(verdict.after_us, 2),
                floor_us=setup.floors.get(verdict.tokens),
                before=setup.baseline.at(verdict.tokens).settings(),
                after=schedule.at(verdict.tokens).settings(),
                down=dict(schedule.at(verdict.tokens).down) or None,
                candidate_us=round(share * verdict.before_us, 2)
                if (share := judge.guest_shares.get(verdict.tokens))
                else None,
            )
            for verdict in verdicts
        ),
        won_between=bool(shares.keys() - set(tokens)),
        configs={count: config.settings() for count, config in schedule.table(keys).items()},
        down_configs={count: config.settings() for count, config in downs.items()},
        lora=lora,
    )


def _tune_loras(
    bench: ShapeBench, load: Load, keys: Sequence[int], options: Options, watch: Watch
) -> tuple[tuple[LoraResult, ...], bool]:
    """With whether the deadline ended a search."""

    def go_on() -> bool:
        return watch.deadline is None or time.monotonic() < watch.deadline

    done = []
    for adapters in options.lora.adapters if options.lora else ():
        watch.report(0.9, f"tuning the LoRA kernels for {adapters}")
        done.append(tune_lora(bench, replace(load, adapters=adapters), keys, options.effort, go_on))
    return tuple(result for result, _ in done), not all(finished for _, finished in done)


def _guests(options: Options, setup: Setup, tokens: Sequence[int]) -> dict[int, Config]:
    """What the candidate would give at each token count, with only keys that this engine takes."""
    taken = {pair for extra in setup.optional_keys for pair in extra}
    table = {
        count: Config.from_settings(
            {k: v for k, v in settings.items() if k in KEYS or (k, v) in taken}
            | dict(setup.needed_keys)
        )
        for count, settings in (options.candidate or {}).items()
    }
    guests = {count: Schedule.nearest(table).at(count) for count in (tokens if table else ())}
    return {count: config for count, config in guests.items() if _can_run(config, setup)}


def _can_run(config: Config, setup: Setup) -> bool:
    if setup.grid:
        return config in setup.grid.members
    return config.block_k <= (setup.max_block_k or config.block_k)


def _search(
    bench: Bench,
    shape: Shape,
    options: Options,
    setup: Setup,
    findings: Findings,
    guests: dict[int, Config],
    watch: Watch,
) -> bool:
    """Adds to `findings`. True if the deadline ended it."""
    space = _space(shape, options, setup)
    budget = _BUDGETS.get(options.effort, len(space))
    if options.search_space:  # It says nothing of the down projection.
        setup = replace(setup, down=None)
    if options.search_space or options.effort is Effort.QUICK:
        setup = replace(setup, low_tile=None)
    prune = options.search_space is None
    search = Search(bench, shape, setup, space, findings, prune=prune, guests=guests)
    if findings.tried:
        watch.report(0.1, f"resuming after {len(findings.tried)} configs")
    started = time.monotonic()

    def go_on() -> bool:
        watch.save(findings)
        tried = len(findings.tried)
        text = f"{tried} configs tried, {sum(map(len, findings.times.values()))} timings"
        watch.report(0.1 + 0.7 * min(tried / min(budget, len(space)), 1), text)
        spent = (time.monotonic() - started) / _SEARCH_SHARE
        return watch.deadline is None or started + spent < watch.deadline

    finished = search.run(budget, go_on)
    watch.save(findings)
    return not finished


def _space(shape: Shape, options: Options, setup: Setup) -> list[Config]:
    given = options.search_space
    if setup.grid and given is None:
        return list(setup.grid.configs)
    if given and given.configs:
        space = list(map(Config.from_settings, given.configs))
    else:
        theirs = [config for _, config in setup.baseline.steps]
        space = candidates(shape, setup.shared_memory, given.values if given else None, theirs)
    if not (space := [config for config in space if _can_run(config, setup)]):
        where = "is in the recording" if setup.grid else "fits this GPU and these weights"
        raise MoetuneError(f"No config of the search space {where}.")
    return list(dict.fromkeys(config._replace(extra=setup.needed_keys) for config in space))


def _warnings(setup: Setup, verdicts: Sequence[Verdict], cut_short: bool) -> tuple[str, ...]:
    warnings = []
    if setup.shared_with:
        warnings.append(f"The GPU is shared: {setup.shared_with}. Timings may be off.")
    if (noise := median(verdict.noise for verdict in verdicts)) > _TOO_NOISY:
        warnings.append(f"The GPU is too noisy to judge small gains: timings vary by {noise:.0%}.")
    if cut_short:
        warnings.append("The time limit ended the search early. What it found is verified.")
    return tuple(warnings)
